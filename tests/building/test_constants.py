"""Arguments that are declared never to change."""

import ml_dtypes
import numpy as np
import pytest
from tvm import te

import autosched
from autosched import workloads
from autosched.analysis.constants import with_constants
from autosched.logs import Workload
from tests.support import programs
from tests.support.checking import fault_in

EXAMPLE = programs.matmul(20, 40, 70, "int8", "nt")


def packing_kernel(func, target="cpu", **options):
    (schedule,) = autosched.sample(func, target, 1, constants=["B"], pack_b=True, **options)
    return autosched.compile(schedule, target)


def test_weights_are_packed_once_and_again_for_another_array():
    kernel, (a, b, out) = packing_kernel(EXAMPLE.func), EXAMPLE.arguments()
    first = a.astype("int32") @ b.T
    kernel(a, b, out)
    np.testing.assert_array_equal(out, first)

    # A broken promise shows that the array is not read again, whatever object stands for it.
    b[...] = b[::-1].copy()
    kernel(-a, b.view(), out)
    np.testing.assert_array_equal(out, -first)
    kernel(a, b.copy(), out)
    np.testing.assert_array_equal(out, first[:, ::-1])


def test_a_new_array_is_never_taken_for_one_that_was_dropped():
    kernel, (a, b, out) = packing_kernel(EXAMPLE.func), EXAMPLE.arguments()
    for value in range(1, 6):
        kernel(a, np.full_like(b, value), out)
        np.testing.assert_array_equal(out[:, 0], a.sum(1) * value)


def test_bfloat16_weights_are_packed():
    example = programs.matmul(20, 40, 70, "bfloat16")
    example.check(packing_kernel(example.func))


def test_the_check_packs_each_of_its_cases():
    assert fault_in(packing_kernel(EXAMPLE.func), EXAMPLE.func) is None


def normalised_weights():
    x, w = te.placeholder((12, 40), name="X"), te.placeholder((24, 40), name="B")
    r, k = te.reduce_axis((0, 40)), te.reduce_axis((0, 40))
    norm = te.compute((24,), lambda j: te.sum(w[j, r] * w[j, r], r), "Norm")
    out = te.compute((12, 24), lambda i, j: te.sum(x[i, k] * (w[j, k] * norm[j]), k), "Out")
    func = te.create_prim_func([x, w, out])
    return programs.Example(func, lambda x, w: x @ (w * (w * w).sum(1, keepdims=True)).T)


def test_whole_stages_of_constants_run_once():
    example = normalised_weights()
    kernel = packing_kernel(example.func, pack_a=False)
    assert kernel._binary.workspace_bytes == 0
    example.check(kernel)


@pytest.mark.slow
def test_a_search_logs_its_constants_apart(log):
    example = normalised_weights()
    result = autosched.tune(example.func, "cpu", trials=3, log=log, constants=["B"], pack_b=True)
    assert {trial.status for trial in result.trials} == {"ok"}
    kernel = autosched.build(example.func, "cpu", log=log, constants=["B"])
    assert kernel.tuned and len(kernel._binary.prepare.parameters) == 2
    example.check(kernel)
    assert autosched.replay(example.func, "cpu", log=log) is None


def test_a_logged_workload_keeps_its_constants():
    marked = [with_constants(EXAMPLE.func, names) for names in ([], ["A"], "B", ["B", "A"])]
    keys = [Workload.of(func).key for func in marked]
    assert keys[0] == Workload.of(EXAMPLE.func).key and len(set(keys)) == 4
    assert Workload.of(Workload.of(marked[2]).function()).key == keys[2]


def test_on_a_gpu_the_packing_kernel_is_left_out_of_each_call():
    binary = packing_kernel(
        workloads.matmul(64, 70, 90), "nvidia/nvidia-a100", pack_a=False, split_k=1
    )._binary
    assert binary.workspace_bytes == 0
    assert "mma" in binary.source and "mma" not in binary.prepare.source.split("__global__")[-1]


@pytest.mark.parametrize("names", [["W"], ["Sum"], [1], 7, [np.zeros(3)]])
def test_only_inputs_can_be_constant(names):
    with pytest.raises(autosched.ArgumentError, match=r"only reads.*There are: A, B\."):
        autosched.build(EXAMPLE.func, "cpu", constants=names)


def test_bad_arguments_are_named_and_leave_the_kernel_whole():
    kernel, (a, b, out) = packing_kernel(EXAMPLE.func), EXAMPLE.arguments()
    kernel(a, b, out)
    for arrays, message in [
        ((a, b), r"takes 3 arguments \(A, B, Sum\)"),
        ((a, b[:5].copy(), out), "B has shape"),
        ((a, b[:5], out), "B has shape"),
        ((a, b.astype(ml_dtypes.bfloat16), out), "Argument B"),
        ((a.astype("int16"), b, out), "A has dtype"),
    ]:
        with pytest.raises(autosched.ArgumentError, match=message):
            kernel(*arrays)
    EXAMPLE.check(kernel)
