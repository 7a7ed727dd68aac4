"""Kernels as PyTorch's custom operators."""

import pytest
from tvm import te
from tvm.script import tirx as T

torch = pytest.importorskip("torch")

import autosched  # noqa: E402
from autosched.analysis import accept  # noqa: E402
from autosched.hardware import describe  # noqa: E402
from autosched.lowering import compile_plain  # noqa: E402
from autosched.torch import custom_op  # noqa: E402
from tests.support.checking import compiled  # noqa: E402


@T.prim_func(s_tir=True)
def accumulate(
    X: T.Buffer((4, 8), "float32"),
    alpha: T.float32,
    Total: T.Buffer((4, 8), "float32"),
    Sums: T.Buffer((4,), "float32"),
):
    for i, j in T.grid(4, 8):
        with T.sblock("Total"):
            vi, vj = T.axis.remap("SS", [i, j])
            Total[vi, vj] += alpha * X[vi, vj]
    for i, j in T.grid(4, 8):
        with T.sblock("Sums"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                Sums[vi] = T.float32(0)
            Sums[vi] += X[vi, vj]


@pytest.fixture(scope="module")
def product():
    return compiled(autosched.workloads.matmul(8, 16, 32, "float32"))


def test_it_allocates_its_output_and_compiles_without_a_break(product):
    op = custom_op("tests::product", product)
    a, b = torch.randn(8, 32), torch.randn(16, 32).t()
    torch.library.opcheck(op, (a, b), test_utils=("test_schema", "test_faketensor"))
    whole = torch.compile(
        lambda a, b: torch.ops.tests.product(a, b).relu(), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(whole(a, b), (a @ b).relu())
    with pytest.raises(autosched.ArgumentError, match=r"A has shape \(7, 32\)"):
        op(a[1:], b)


def test_what_a_kernel_updates_is_passed_in():
    op = custom_op("tests::accumulate", compiled(accumulate))
    x, total = torch.randn(4, 8), torch.ones(8, 4).t()
    for calls, call in enumerate((op, torch.compile(op, backend="aot_eager", fullgraph=True)), 1):
        torch.testing.assert_close(call(x, 0.5, total), x.sum(1))
        torch.testing.assert_close(total, 1 + calls * x / 2)


def test_an_output_can_be_the_callers(product):
    a, b, c = torch.randn(8, 32), torch.randn(32, 16), torch.empty(8, 16)
    assert custom_op("tests::product_into", product, mutates=["Sum"])(a, b, c) is None
    torch.testing.assert_close(c, a @ b)


def test_outputs_take_their_symbolic_sizes_from_the_inputs():
    x = te.placeholder((n := te.var("n"),), "float32", "X")
    func = te.create_prim_func([x, te.compute((2 * n,), lambda i: x[i // 2], "Y")])
    kernel = autosched.Kernel(compile_plain(accept(func, symbolic=True), describe("cpu")))
    op = torch.compile(custom_op("tests::twice", kernel), backend="aot_eager", dynamic=True)
    for values in (torch.randn(3), torch.randn(10)):
        torch.testing.assert_close(op(values), values.repeat_interleave(2))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("product", {}, "namespace::op"), ("tests::bad", {"mutates": ["A"]}, r"writes \['Sum'\]")],
)
def test_a_bad_declaration_is_refused(product, name, options, message):
    with pytest.raises(autosched.ArgumentError, match=message):
        custom_op(name, product, **options)
