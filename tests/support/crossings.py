"""Programs that reduce one matrix both along its rows and down its columns."""

import numpy as np
from tvm import te, topi

from autosched.tir import dtypes, ir

F = "float32"


def _summed(shape, element, over):
    """Over the given dimensions of a function of all of them."""
    axes = {n: te.reduce_axis((0, shape[n])) for n in over}

    def total(*kept):
        own = iter(kept)
        at = [axes[n] if n in axes else next(own) for n in range(len(shape))]
        return te.sum(element(*at), axis=list(axes.values()))

    return te.compute([x for n, x in enumerate(shape) if n not in axes], total)


def norm_gradients(shape, centred=False, weights_first=False, dtype="float16"):
    """Of an RMSNorm, or with `centred` of a LayerNorm that has a bias too."""
    x, dy = (te.placeholder(shape, dtype) for _ in range(2))
    gain, n, rows = te.placeholder(shape[-1:], dtype), shape[-1], range(len(shape) - 1)

    def mean(element):
        return _summed(shape, lambda *at: element(*at) / n, [len(rows)])

    wide, given = topi.cast(x, F), topi.cast(dy, F)
    if centred:
        centre, raw = mean(wide), wide
        wide = te.compute(shape, lambda *at: raw[at] - centre[at[:-1]])
    squares = mean(lambda *at: wide[at] * wide[at])
    scale = te.compute(shape[:-1], lambda *at: te.rsqrt(squares[at] + 1e-5))
    normed = te.compute(shape, lambda *at: wide[at] * scale[at[:-1]])
    back = te.compute(shape, lambda *at: given[at] * gain[at[-1]].astype(F))
    along, level = mean(lambda *at: back[at] * normed[at]), mean(back) if centred else None

    def gradient(*at):
        rest = back[at] - normed[at] * along[at[:-1]]
        return (scale[at[:-1]] * (rest - level[at[:-1]] if centred else rest)).astype(dtype)

    downs = [_summed(shape, given, rows)] * centred
    downs += [topi.cast(_summed(shape, lambda *at: given[at] * normed[at], rows), dtype)]
    order = -1 if weights_first else 1
    outputs = [x for each in ([te.compute(shape, gradient)], downs)[::order] for x in each]

    def expected(x, dy, gain):
        x = x - x.mean(-1, keepdims=True) * centred
        scale = (np.square(x).mean(-1, keepdims=True) + 1e-5) ** -0.5
        normed, back = x * scale, dy * gain
        rest = back - normed * (back * normed).mean(-1, keepdims=True)
        downs = [dy.sum(tuple(rows))] * centred + [(dy * normed).sum(tuple(rows))]
        dx = scale * (rest - back.mean(-1, keepdims=True) * centred)
        return [x for each in ([dx], downs)[::order] for x in each]

    return te.create_prim_func([x, dy, gain, *outputs]), expected


def both_extremes(shape):
    x = te.placeholder(shape, F)
    func = te.create_prim_func([x, topi.max(x, 1), topi.min(x, 0)])
    return func, lambda x: [x.max(1), x.min(0)]


def softmax_loads(shape):
    """As a router's loss needs them: each column's total of the rows' softmaxes."""
    x = te.placeholder(shape, F)
    func = te.create_prim_func([x, topi.sum(topi.nn.softmax(x), 0)])
    return func, lambda x: [(np.exp(x) / np.exp(x).sum(1, keepdims=True)).sum(0)]


EXAMPLES = {
    "rms_norm": lambda m: norm_gradients((m, 256)),
    "layer_norm": lambda m: norm_gradients((m + 3, 200), centred=True),
    "weights_first": lambda m: norm_gradients((m, 96), centred=True, weights_first=True),
    "batches": lambda m: norm_gradients((4, m // 4, 128), dtype="bfloat16"),
    "extremes": lambda m: both_extremes((m + 1, 131)),
    "softmax_loads": lambda m: softmax_loads((m, 64)),
}


def check(func, expected, run):
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=ir.shape_of(x)).astype(dtypes.as_numpy(ir.element_type(x)))
        for x in func.params
    ]
    wanted = expected(*(x.astype("float64") for x in arrays[: expected.__code__.co_argcount]))
    run(*arrays)
    for got, want in zip(arrays[-len(wanted) :], wanted, strict=True):
        tolerance = max(2.0 ** (1 - dtypes.precision(str(got.dtype))), 1e-5)
        np.testing.assert_allclose(got.astype("float64"), want, tolerance, 1e-5 * abs(want).max())
