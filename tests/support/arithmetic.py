"""Checks of arithmetic on any target. `run(schedule, arrays)` writes the last array."""

import numpy as np
from tvm import te, tirx, topi
from tvm.script import tirx as T

import autosched
from tests.support.formulas import Formula, converted, differences, special_values

_BIG = np.float32(1.5 * 2**23)
TEMPTING = {
    "by way of bfloat16": (
        "float32",
        [lambda x: x.astype("bfloat16"), lambda x: x.astype("float32")],
        lambda x: converted(x, "bfloat16").astype("float32"),
    ),
    "by way of float8": (
        "float32",
        [lambda x: x.astype("float8_e4m3fn"), lambda x: x.astype("float32")],
        lambda x: converted(x, "float8_e4m3fn").astype("float32"),
    ),
    "rounding by a large sum": (
        "float32",
        [lambda x: x + float(_BIG), lambda x: x - float(_BIG)],
        lambda x: x + _BIG - _BIG,
    ),
    "a product that wraps": (
        "int32",
        [lambda x: x * 1664525, lambda x: x.astype("int64")],
        lambda x: (x * np.int32(1664525)).astype("int64"),
    ),
    "a sum that wraps": (
        "int32",
        [lambda x: x + 1, lambda x: x > -(2**31)],
        lambda x: x != 2**31 - 1,
    ),
    "not less": (
        "float32",
        [lambda x: x < 2, tirx.Not],
        lambda x: ~(x < 2),
    ),
}
"""The input's dtype, the stages, and the answer."""
TRUNCATED = {
    "falling": (lambda i, j: 1 + 16 * i - j, 16),
    "falling and positive": (lambda i, j: 300 + 16 * i - 3 * j, 16),
    "rising by whole periods": (lambda i, j: 16 * j - 17 - i, 4),
    "falling by whole periods": (lambda i, j: 1 + i - 8 * j, 8),
    "by a negative number": (lambda i, j: 8 * j - 17 - i, -4),
}
"""The dividend and the divisor."""
UNFOLDED = {
    "a constant that TVM does not fold": lambda j, larger: (larger(j, 100) ^ 2) % 16,
    "a constant that does not fit": lambda j, _: (j - 33).astype("uint8").astype("int32") % 64,
    "a stride that does not fit": lambda j, _: (9 - j).astype("uint8").astype("int32") % 64,
}
"""Indices, of a position and a maximum."""
LONG_SUMS = {
    "whole": (1, 1 << 22),
    "rows": (8, 1 << 19),
    "columns": (1 << 18, 16),
    "product": (8, 1 << 18),
}


def check_bits(seed, target, run):
    formula = Formula(seed)
    *given, got = arrays = formula.special_arguments()
    run(autosched.sample(formula.func, target, 1, seed)[0], arrays)
    assert not differences(got, formula.plainly(*given)).any(), formula.func.script()


def check_truncation(name, target, run):
    """Of a position, as a value and as an index."""
    dividend, divisor = TRUNCATED[name]
    x, positions = te.placeholder((1024,), "int32"), np.arange(64)

    def element(i, j):
        a = dividend(i, j)
        return x[tirx.truncmod(a, divisor) + 16] + 100 * tirx.truncdiv(a, divisor)

    func = te.create_prim_func([x, te.compute((64, 64), element)])
    given, a = np.arange(1024, dtype="int32")[::-1].copy(), dividend(positions[:, None], positions)
    want = given[np.fmod(a, divisor) + 16] + 100 * np.trunc(a / divisor)
    for schedule in autosched.sample(func, target, 2):
        run(schedule, [given, got := np.zeros((64, 64), "int32")])
        np.testing.assert_array_equal(got, want)


def check_unfolded(name, target, run):
    index, x = UNFOLDED[name], te.placeholder((64, 64), "int32")
    picked = te.compute((64, 64), lambda i, j: x[index(i, tirx.max), index(j, tirx.max)])
    given = np.random.default_rng(0).integers(0, 999, (64, 64), "int32")
    at = index(np.arange(64), np.maximum)
    for out, want in ((picked, given[at][:, at]), (topi.max(picked, 0), given[at][:, at].max(0))):
        (schedule,) = autosched.sample(te.create_prim_func([x, out]), target, 1)
        run(schedule, [given, got := np.zeros(want.shape, "int32")])
        np.testing.assert_array_equal(got, want)


def check_kept(name, target, run):
    dtype, stages, answer = TEMPTING[name]
    first = last = te.placeholder((256,), dtype)
    for stage in stages:
        last = te.compute((256,), (lambda f, x: lambda i: f(x[i]))(stage, last))
    with np.errstate(all="ignore"):
        want = answer(x := special_values(dtype, (256,), np.random.default_rng(0)))
    (schedule,) = autosched.sample(te.create_prim_func([first, last]), target, 1)
    run(schedule, [x, got := np.zeros_like(want)])
    assert not differences(got, want).any()


def check_long_sum(name, target, run):
    """Of equal terms, whose errors in one running float32 would add up to whole percents."""
    shape = LONG_SUMS[name]
    x, k = te.placeholder(shape), te.reduce_axis((0, terms := max(shape)))
    if name == "product":
        y = te.compute((8, 8), lambda i, j: te.sum(x[i, k] * x[j, k], k))
    else:
        y = te.compute(
            (min(shape),), lambda i: te.sum(x[k, i] if name == "columns" else x[i, k], k)
        )
    given, term = np.full(shape, 0.7, "float32"), float(np.float32(0.7))
    # A GPU's product is one running float32 in each part. So small a one gets the most parts.
    pins = {"split_k": 32} if name == "product" and target != "cpu" else {}
    for schedule in autosched.sample(te.create_prim_func([x, y]), target, 3, **pins):
        run(schedule, [given, got := np.zeros([int(n) for n in y.shape], "float32")])
        want, close = (term * term, 1e-4) if name == "product" else (term, 5e-6)
        np.testing.assert_allclose(got, terms * want, rtol=close)


@T.prim_func(s_tir=True)
def sums_onto_the_row_before(X: T.Buffer((3, 300), "float32"), Y: T.Buffer((3,), "float32")):
    for loops in T.grid(3, 300):
        with T.sblock("Y"):
            i, k = T.axis.remap("SR", loops)
            with T.init():
                Y[i] = T.float32(0)
            Y[i] = Y[T.max(i - 1, 0)] + X[i, k]
