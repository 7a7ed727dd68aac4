"""The functions of `quick_math`, on float32 results that hide none of their errors."""

import numpy as np
from scipy import special
from tvm import s_tir, te, tirx

import autosched
from autosched.steps import marks
from autosched.tir import ir

H100 = "nvidia/nvidia-h100"
SIDE = 64
FUNCTIONS = {
    "exp": (te.exp, np.exp),
    "sigmoid": (te.sigmoid, special.expit),
    "tanh": (te.tanh, np.tanh),
    "erf": (te.erf, special.erf),
    "log": (te.log, np.log),
    "log1p": (tirx.log1p, np.log1p),
    "sqrt": (te.sqrt, np.sqrt),
    "sin": (te.sin, np.sin),
    "cos": (te.cos, np.cos),
    "shifted_erf": (lambda x: 0.5 + 0.5 * te.erf(x), lambda x: special.erfc(-x) / 2),
    "shifted_tanh": (lambda x: 1 - te.tanh(x), lambda x: 1 - np.tanh(x)),
}
_SPECIAL = 0, 1, 2.0**-149, 2.0**-127, 2.0**-126, 88.7, 2.0**17, 2.0**126, 3.4e38, np.inf, np.nan


def arguments(rows, seed=0):
    """Any bits at all, moderate numbers, those near 1, and the special ones."""
    rng, count = np.random.default_rng(seed), rows * SIDE // 4
    with np.errstate(invalid="ignore"):
        anything = rng.integers(0, 1 << 32, count, "uint32").view("float32").astype("float64")
    sizes = 2 ** rng.uniform(-8, 7, 2 * count) * rng.choice([-1, 1], 2 * count)
    x = np.concatenate([anything, sizes, 1 + rng.normal(0, 0.1, count)]).astype("float32")
    x[: 2 * len(_SPECIAL)] = [*_SPECIAL, *np.negative(_SPECIAL)]
    return x.reshape(rows, SIDE)


def evaluate(function, given, run, in_epilogue=False):
    """The rules would not mark this kernel, since its results have 32 bits."""
    shape = given[0].shape
    inputs = [te.placeholder(shape, "float32") for _ in given]
    value = lambda *at: function(*(x[at] for x in inputs))  # noqa: E731
    if in_epilogue:
        a, b = (te.placeholder((n, 16), "float16") for n in shape)
        k, (x,) = te.reduce_axis((0, 16)), inputs
        sums = te.compute(
            shape, lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)
        )
        value = lambda *at: function(x[at] - sums[at])  # noqa: E731
        inputs, given = [x, a, b], [*given, *(np.zeros((n, 16), "float16") for n in shape)]
    func = te.create_prim_func([*inputs, te.compute(shape, value)])
    (schedule,) = autosched.sample(func, H100, 1, split_k=1)
    block = ir.find(schedule.mod["main"].body, s_tir.SBlock)[1]
    schedule.annotate(schedule.get_sblock(block.name_hint), marks.QUICK, 1)
    run(schedule, [*given, got := np.zeros(shape, "float32")])
    return got


def check_function(name, run, rows, in_epilogue=False):
    (function, exact), x = FUNCTIONS[name], arguments(rows)
    got = evaluate(function, [x], run, in_epilogue)
    with np.errstate(all="ignore"):
        expected = exact(x.astype("float64")).astype("float32")
    floor = np.full(x.shape, 2.0**-127 if name == "sigmoid" else 2.0**-147)
    if name.startswith("shifted"):
        floor[:] = 2.0**-20
    elif name in ("sin", "cos"):
        floor[np.abs(x) > 2**17] = 2.0**-21
    close = np.isclose(got, expected, rtol=2.0**-17, atol=floor, equal_nan=True)
    assert close.all(), (x[~close][:4], got[~close][:4], expected[~close][:4])
    if name in ("sigmoid", "tanh", "erf", "sin", "cos"):
        assert not (np.abs(got) > 1).any()
    assert got[0, 0] == expected[0, 0] or name.startswith("shifted")


def check_division(run, rows):
    a, b = arguments(rows), arguments(rows, 1)
    a[1:9], b[1:9] = (x.reshape(-1, SIDE)[:8] for x in _every_pair(a[0, : 2 * len(_SPECIAL)]))
    a[-1], b[-1] = np.arange(SIDE) * np.arange(1, SIDE + 1), np.arange(1, SIDE + 1)
    got = evaluate(lambda a, b: a / b, [a, b], run)
    with np.errstate(all="ignore"):
        expected = a / b
    np.testing.assert_allclose(got, expected, rtol=2.0**-22, atol=2.0**-148)
    np.testing.assert_array_equal(got[-1], np.arange(SIDE))
    is_plain = (np.abs(a) > 2.0**-100) & (np.abs(expected) > 2.0**-126)
    assert (got != expected)[is_plain].mean() < 1e-4
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def _every_pair(values):
    return (np.resize(each, 8 * SIDE) for each in np.meshgrid(values, values))
