"""The check of scatters and sorts refuses no right kernel, and sees a wrong one."""

import numpy as np
import pytest
from tvm import te, topi

from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.measure.cuda_device import CudaDevice
from autosched.reference.cases import device_for
from benchmarks.checks.programs import first_fault
from tests.support import scatters
from tests.support.checking import compiled
from tests.support.selections import Selection


@pytest.mark.parametrize(
    ("order", "is_right"), [(slice(None, None, -1), True), (slice(1, None), False)]
)
@pytest.mark.slow
def test_a_scatter_may_add_in_any_order_but_not_leave_a_term_out(order, is_right):
    @np.errstate(all="ignore")
    def run(x, ids, y):
        y.fill(0)
        np.add.at(y, ids[order], x[order])

    assert (first_fault(scatters.embedding_gradient(600, 64, 150).func, 0, run) is None) == is_right


@pytest.mark.parametrize(
    ("make", "stays"),
    [
        (lambda: scatters.histogram(1 << 22, 256).func, False),
        (lambda: scatters.embedding_gradient(1 << 19, 64, 150).func, False),
        (workloads.NAMED["hstu"], True),
        (lambda: workloads.hstu_attention_backward(128, 1 << 17, 2048, 4, 128), True),
    ],
)
def test_a_long_scatter_leaves_the_gpu_unless_large_products_would_go_with_it(make, stays):
    gpu = CudaDevice(describe("nvidia/nvidia-h100"))
    assert device_for(accept(make()), gpu).is_gpu == stays


@pytest.mark.parametrize("length", [60, 3000])
def test_a_sort_must_break_ties_by_position(length):
    example = Selection((3, length), "int8", k=7)

    def run(x, values, indices, step=1):
        values[:], found = example.expected(x[:, ::step])
        indices[:] = found if step == 1 else length - 1 - found

    assert first_fault(example.func, 0, run) is None
    assert "indices_buf" in first_fault(example.func, 0, lambda *given: run(*given, step=-1))


@pytest.mark.slow
def test_a_sort_of_inexact_values_is_checked_where_they_lie_apart():
    x = te.placeholder((8, 300), "float32", "X")
    func = te.create_prim_func([x, *topi.topk(topi.exp(x), 10)])
    kernel = compiled(func)

    def swapping(x, values, indices):
        kernel(x, values, indices)
        indices[:, [3, 4]] = indices[:, [4, 3]]

    assert first_fault(func, 0, kernel) is None
    assert "should be" in first_fault(func, 0, swapping)
