"""Functions out of the ordinary are compiled and called, or refused for their size."""

from functools import reduce

import numpy as np
import pytest
import tvm
from tvm import te, topi

import autosched
from autosched.analysis import accept
from autosched.logs import Workload
from autosched.tir import dtypes
from tests.support import awkward
from tests.support.checking import compiled, fault_in, unscheduled

GPU = "nvidia/nvidia-h100"
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        ("float32", 0.3), ("float32", 2), ("float64", 0.1), ("float16", 0.3), ("bfloat16", 3),
        ("bool", True), ("int8", -7), ("uint16", 60000), ("uint32", 2**32 - 5),
        ("int64", -(2**40)), ("uint64", 2**64 - 3),
    ],
)  # fmt: skip
def test_a_scalar_of_any_dtype_is_passed_as_a_number(dtype, alpha):
    kind, kernel = dtypes.as_numpy(dtype), compiled(awkward.scaled(dtype))
    x, y = RNG.integers(0, 5, 40).astype(kind), np.zeros(40, kind)
    for given in (alpha, kind.type(alpha)):
        kernel(given, x, y)
        np.testing.assert_array_equal(y, x * kind.type(alpha))
    assert fault_in(kernel, awkward.scaled(dtype)) is None
    assert "alpha" in compiled(awkward.scaled(dtype), GPU).source


@pytest.mark.parametrize(("alpha", "cause"), [(300, "cannot hold"), (0.5, "whole"), ("1", "str")])
def test_a_wrong_scalar_is_named(alpha, cause):
    x, y = np.ones(48, "int8")[:40], np.zeros(40, "int8")
    with pytest.raises(autosched.ArgumentError, match=f"Argument alpha .*{cause}"):
        compiled(awkward.scaled("int8"))(alpha, x, y)


def test_a_number_in_a_tensors_place_is_named_on_any_call():
    kernel = compiled(awkward.scaled())
    x, y = (tvm.runtime.tensor(np.ones(40, "float32")) for _ in range(2))
    for alpha in (2.0, 3.0):
        kernel(alpha, x, y)
        assert y.numpy().tolist() == [alpha] * 40
    with pytest.raises(autosched.ArgumentError, match="Argument X must be a tensor"):
        kernel(2.0, 2.0, y)


def test_a_scalar_reaches_a_tiled_nest():
    a, b = RNG.standard_normal((48, 32), "float32"), RNG.standard_normal((32, 64), "float32")
    compiled(awkward.scaled_matmul())(a, b, -1.5, out := np.zeros((48, 64), "float32"))
    np.testing.assert_allclose(out, -1.5 * a @ b, atol=1e-4)
    assert "alpha" in compiled(awkward.scaled_matmul("float16"), GPU).source


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [(0, 4), (4, 0), (0, 0)])
def test_empty_arrays_are_taken_and_still_checked(rows, dtype):
    kind, kernel = dtypes.as_numpy(dtype), compiled(awkward.joined(*rows, dtype))
    a, b, y = (RNG.standard_normal((n, 3)).astype(kind) for n in (*rows, sum(rows)))
    kernel(a, b, y)
    np.testing.assert_array_equal(y, np.concatenate([a, b]))
    with pytest.raises(autosched.ArgumentError, match="Argument A has shape"):
        kernel(np.zeros((1, 3), kind), b, y)
    assert fault_in(kernel, awkward.joined(*rows, dtype)) is None
    assert compiled(awkward.joined(*rows, dtype), GPU).source


OPAQUE = {
    "between stages": (awkward.sorted_rows(), lambda x: np.sort(2 * x) + 1),
    "only a call": (awkward.only_a_call(), np.sort),
    "only a block": (awkward.only_an_extern_block(), lambda x: x.cumsum(1)),
    "matched": (awkward.matched_rows, lambda x: x[:, ::-1]),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_blocks_are_compiled_and_checked(name):
    func, answer = OPAQUE[name]
    kernel = compiled(func)
    assert fault_in(kernel, func) is None and Workload.of(accept(func)).key
    x, y = RNG.standard_normal((6, 9), "float32"), np.zeros((6, 9), "float32")
    kernel(x, y)
    np.testing.assert_allclose(y, answer(x), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_argmax_of_small_floats_matches_numpy(dtype):
    x = te.placeholder((9, 30), dtype)
    func = te.create_prim_func([x, topi.argmax(x, 1)])
    kernel, given = compiled(func), RNG.standard_normal((9, 30)).astype(dtypes.as_numpy(dtype))
    kernel(given, found := np.zeros(9, "int32"))
    np.testing.assert_array_equal(found, given.argmax(1))
    assert fault_in(kernel, func) is None


def test_a_packed_call_is_refused_for_a_gpu():
    with pytest.raises(autosched.WorkloadError, match=r'tvm\.contrib\.sort\.argsort_nms.*"cpu"'):
        compiled(awkward.packed_call(), GPU)


def turned(x, times):
    return reduce(lambda last, _: np.roll(last, -1) + last[::-1], range(times), x)


@pytest.mark.parametrize("size", [4, 640])
def test_a_chain_of_stages_needs_room_for_two_of_them(size):
    kernel = unscheduled(awkward.chain(12, size))
    assert kernel._binary.workspace_bytes == 2 * max(256, 4 * size)
    x = RNG.integers(-99, 99, size, "int32")
    kernel(x, y := np.zeros_like(x))
    np.testing.assert_array_equal(y, turned(x, 12))


def test_overlap_is_found_among_many_arguments():
    kernel, x = unscheduled(awkward.chain(20, outputs=20)), RNG.integers(-9, 9, 64, "int32")
    outputs = list(np.zeros((20, 64), "int32"))
    kernel(x, *outputs)
    np.testing.assert_array_equal(outputs[-1], turned(x, 20))
    for arguments in ([outputs[-1], *outputs], [x, *outputs[:-1], outputs[-2]]):
        with pytest.raises(autosched.ArgumentError, match="overlap"):
            kernel(*arguments)


def repeated(step, times):
    x = te.placeholder((4,), name="X")
    y = te.compute((4,), lambda i: reduce(lambda value, _: step(value), range(times), x[i]))
    return te.create_prim_func([x, y])


@pytest.mark.slow
def test_a_function_is_taken_up_to_each_limit_and_refused_past_it():
    assert Workload.of(accept(awkward.chain(256))).key
    with pytest.raises(autosched.WorkloadError, match=r"257 blocks.*256.*Split"):
        accept(awkward.chain(257))
    deep = accept(repeated(te.tanh, 190))
    assert Workload.of(deep).key and fault_in(compiled(deep), deep) is None
    with pytest.raises(autosched.WorkloadError, match=r"nested 2\d\d deep"):
        accept(repeated(te.tanh, 200))
    with pytest.raises(autosched.WorkloadError, match="100,000 expression nodes"):
        accept(repeated(lambda value: value * value, 16))
