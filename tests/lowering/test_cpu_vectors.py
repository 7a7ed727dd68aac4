"""Sweeps, chains and functions in a CPU's vectors."""

import resource

import numpy as np
import pytest
from scipy import special
from tvm import te, tirx, topi
from tvm.script import tirx as T
from tvm.target import Target

import autosched
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from tests.support import chains, fused, streaming

CHAINS = chains.CHAINS | fused.WITH_STATISTICS
FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "erf": special.erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "atan": np.arctan,
    "exp2": np.exp2,
    "exp10": special.exp10,
    "log2": np.log2,
    "log10": np.log10,
}
UNITS = {"exp": 1.1, "log": 1.1, "log1p": 1.1, "erf": 1.1, "tanh": 1.5, "sigmoid": 2.5}
SPECIAL = np.array(
    [0, 1e-45, 0.5, 1, 1 + 2**-23, 1.5, 2, 3, 127, 150, 2**24 - 1, 3e38, np.inf], "f"
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL, np.full(1, np.nan, "f")])


def compiled(func, **pins):
    return autosched.compile(autosched.sample(func, "cpu", 1, **pins)[0], "cpu")


def assert_within(units, got, function, *operands):
    with np.errstate(all="ignore"):
        exact = function(*(each.astype("float64") for each in operands))
        is_finite = np.isfinite(rounded := exact.astype("float32"))
        assert (abs(got - exact) <= units * np.spacing(abs(rounded)).astype(float))[is_finite].all()
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(np.signbit(got[is_finite]), np.signbit(rounded[is_finite]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_vectorised_and_right_for_floats_of_every_size(name):
    x = np.arange(0, 2**32, 2**12 + 1, "uint32").view("float32")
    x = np.append(x, np.array([-0.0, np.inf, -np.inf, 1, -1, 88.72, 88.73, -103.9], "float32"))
    x = x[~(x < -88)] if name == "sigmoid" else x  # As written, it overflows there.
    given, got = te.placeholder(x.shape), np.empty_like(x)
    result = te.compute(x.shape, lambda i: getattr(tirx, name)(given[i]))
    kernel = compiled(te.create_prim_func([given, result]), patch_0=8)
    kernel(x, got)
    assert "llvm.exp" not in kernel.source and f"@{name}f" not in kernel.source
    assert_within(2.5, got, FUNCTIONS[name], x)
    ours = abs(x) <= (2**20 if name in ("sin", "cos", "tan") else np.inf)
    assert_within(UNITS.get(name, 0.7), got[ours], FUNCTIONS[name], x[ours])


@pytest.mark.parametrize("exponent", [None, 0, 2, 3, -2, 15, 0.5, -0.5, 1.7, 33])
def test_a_power_is_vectorised_and_keeps_the_special_cases_of_c(exponent):
    rng = np.random.default_rng(0)
    x, y = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    x = np.append(x, more := rng.standard_cauchy(1 << 14).astype("f"))
    y = np.append(y, (rng.uniform(-160, 140, more.size) / np.log2(abs(more))).round(1).astype("f"))
    y = y if exponent is None else np.full_like(y, exponent)
    a, b, got = te.placeholder(x.shape), te.placeholder(x.shape), np.empty_like(x)
    known = exponent is not None and tirx.const(exponent, "float32")
    result = te.compute(x.shape, lambda i: tirx.power(a[i], b[i] if exponent is None else known))
    kernel = compiled(te.create_prim_func([a, b, result]), patch_0=8)
    kernel(x, y, got)
    assert "llvm.pow" not in kernel.source
    assert_within(0.7, got, np.power, x, y)


@pytest.mark.skipif("avx512f" not in describe("cpu").features, reason="needs AVX-512")
def test_exp_has_the_same_bits_with_and_without_an_instruction_that_scales():
    x = np.linspace(-110, 95, 1 << 16, dtype="float32")
    given, results = te.placeholder(x.shape), np.empty((2, x.size), "float32")
    func = te.create_prim_func([given, topi.exp(given)])
    for processor, out in zip(["haswell", "skylake-avx512"], results, strict=True):
        target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": processor})
        kernel = autosched.compile(*autosched.sample(func, target, 1, patch_0=16), target)
        kernel(x, out)
        assert ("ldexp" in kernel.source) == (processor != "haswell")
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("shape", [(3, 5, 14, 14), (70, 2, 5, 5), (2, 3, 35, 33), (4, 3, 2, 3)])
def test_a_sum_over_axes_that_hold_no_whole_vectors_takes_each_term_once(shape):
    x = te.placeholder(shape)
    kernel = compiled(te.create_prim_func([x, topi.sum(x, (0, 2, 3))]), width=16, split_k=1)
    given = np.random.default_rng(0).integers(-999, 999, shape).astype("float32")
    kernel(given, out := np.empty(shape[1], "float32"))
    np.testing.assert_array_equal(out, given.sum((0, 2, 3)))


@pytest.mark.parametrize("seed", range(3))
def test_an_epilogue_stops_at_an_odd_edge(seed):
    a, b = te.placeholder((37, 45)), te.placeholder((45, 83))
    func = te.create_prim_func([a, b, topi.tanh(topi.matmul(a, b))])
    kernel = autosched.compile(*autosched.sample(func, "cpu", 1, seed, swap=False), "cpu")
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal(each, "f") / 4 for each in [(37, 45), (45, 83)])
    kernel(left, right, (out := np.full((38, 83), 7, "float32"))[:37])
    np.testing.assert_allclose(out[:37], np.tanh(left.astype("d") @ right), atol=1e-6)
    np.testing.assert_array_equal(out[37], 7)


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("name", ["softmax", "first_argmin", "max_pool", "around_the_rows"])
def test_vectors_may_lie_along_the_columns_or_the_rows(name, width):
    example = streaming.STREAMING[name]
    whole = {"fused": 3} if name == "softmax" else {}
    kernel = compiled(example.func, width=width, split_k=1, **whole)
    example.check(kernel)
    assert kernel._binary.workspace_bytes == 0


@T.prim_func(s_tir=True)
def incremented(X: T.Buffer((63,), "float32")):
    for i in range(63):
        with T.sblock("X"):
            v = T.axis.spatial(63, i)
            X[v] = X[v] + T.float32(1)


def test_rows_that_are_updated_in_place_are_not_taken_twice():
    (schedule,) = autosched.sample(incremented, "cpu", 1, patch_0=8)
    autosched.compile(schedule, "cpu")(values := np.arange(63, dtype="float32"))
    assert "X_sweep" in schedule.mod.script()
    np.testing.assert_array_equal(values, np.arange(1, 64))


@pytest.mark.parametrize(("width", "parts"), [(1, 1), (16, 1), (16, 4)])
def test_a_long_sum_is_about_as_exact_as_a_pairwise_one(width, parts):
    x, out = te.placeholder((2, 1_000_003)), np.empty(2, "float32")
    kernel = compiled(te.create_prim_func([x, topi.sum(x, 1)]), width=width, split_k=parts)
    kernel(np.full((2, 1_000_003), 0.1, "float32"), out)
    np.testing.assert_allclose(out, 1_000_003 * float(np.float32(0.1)), rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in CHAINS if name != "one_query"])
def test_a_chain_is_fused_and_matches_float64(name):
    kernel = compiled(CHAINS[name].func, fusion="none")
    CHAINS[name].check(kernel)
    assert kernel._binary.workspace_bytes == 0


def test_a_chain_is_the_same_program_in_the_tile_ir_and_may_be_left_apart():
    example = chains.CHAINS["causal"]
    (schedule,) = autosched.sample(example.func, "cpu", 1, fusion="none")
    example.check(lambda *arrays: interpret(schedule, arrays, "cpu"))
    example.check(kernel := compiled(example.func, fusion="apart"))
    assert kernel._binary.workspace_bytes > 0


def test_keys_that_a_mask_hides_from_a_whole_strip_are_not_read():
    func = autosched.workloads.attention(1, 1, 64, 64, 16, causal=True, dtype="float32")
    q, k, v, out = np.ones((4, 1, 1, 64, 16), "float32")
    v[..., 48:, :] = np.nan
    compiled(func, fusion="none", repeat_rows=1, keys=16)(q, k, v, out)
    np.testing.assert_allclose(out[..., :48, :], 1, rtol=1e-6)


@pytest.mark.parametrize("vectors", [3, 5])
def test_a_strip_of_queries_may_be_any_number_of_vectors(vectors):
    if vectors > 3 and describe("cpu").registers < 32:
        pytest.skip("this processor has too few vector registers for so long a strip")
    example = chains.attention(1, 2, 197, 50, 24)
    example.check(compiled(example.func, fusion="none", repeat_rows=vectors))


def test_the_sum_of_a_long_row_of_weights_does_not_drift():
    func = autosched.workloads.attention(1, 1, 16, 1 << 16, 8, dtype="float32")
    q, out = np.ones((2, 1, 1, 16, 8), "float32")
    k, v = np.ones((2, 1, 1, 1 << 16, 8), "float32")
    k[..., 0, :], v[..., 1:, :] = 2, 0
    compiled(func, fusion="none", keys=64)(q, k, v, out)
    np.testing.assert_allclose(out, 1 / (1 + (2**16 - 1) * np.exp(-(8**0.5))), rtol=3e-5)


@pytest.mark.slow
def test_tuned_attention_passes_the_check(log):
    example = chains.attention(1, 2, 20, 24, 16, causal=True)
    result = autosched.tune(example.func, "cpu", trials=2, log=log, fusion="none")
    assert [trial.error for trial in result.trials] == [None] * 2
    example.check(autosched.build(example.func, "cpu", log=log))


@pytest.mark.parametrize(
    ("triple", "processor", "vector"),
    [("x86_64-linux-gnu", "sapphirerapids", 16), ("aarch64-linux-gnu", "neoverse-n1", 8)],
)
def test_a_chain_compiles_for_other_processors(triple, processor, vector):
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": processor})
    (schedule,) = autosched.sample(chains.CHAINS["causal"].func, target, 1, fusion="none")
    assert f"fmuladd.v{vector}f32" in autosched.compile(schedule, target).source


def test_workspace_is_kept_from_call_to_call():
    x = te.placeholder((4096, 8))
    kernel = compiled(te.create_prim_func([x, topi.sum(topi.nn.dense(x, x), 1)]))
    given, out, faults = np.ones((4096, 8), "float32"), np.empty(4096, "float32"), []
    for _ in range(3):
        kernel(given, out)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    np.testing.assert_array_equal(out, 4096 * 8)
    assert faults[2] - faults[1] < kernel._binary.workspace_bytes / 4096 / 10
