"""Small memory-bound functions, each with its answer in NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from tvm import te, tirx, topi
from tvm.script import tirx as T

from autosched import workloads
from tests.support.programs import FLOAT, HALF, Example


def unary(shape, operator, answer, dtype=FLOAT):
    x = te.placeholder(shape, dtype, "X")
    results = operator(x)
    return Example(
        te.create_prim_func([x, *(results if isinstance(results, list) else [results])]), answer, 1
    )


def softmax(rows, columns, dtype=FLOAT):
    return Example(workloads.softmax(rows, columns, dtype), lambda x: special.softmax(x, 1), 1)


def rms_norm(rows, columns):
    return Example(
        workloads.rms_norm(rows, columns),
        lambda x, w: x / np.sqrt((x * x).mean(1)[:, None] + 1e-6) * w,
    )


def layer_norm(rows, columns):
    def operator(x):
        centred = x - topi.sum(x, 1, keepdims=True) / columns
        return centred * topi.rsqrt(topi.sum(centred * centred, 1, keepdims=True) / columns)

    return unary((rows, columns), operator, lambda x: (x - x.mean(1)[:, None]) / x.std(1)[:, None])


def log_sum_exp(shape, axis):
    def operator(x):
        top = topi.max(x, axis, keepdims=True)
        return topi.log(topi.sum(topi.exp(x - top), axis, keepdims=True)) + top

    return unary(shape, operator, lambda x: special.logsumexp(x, axis, keepdims=True))


def argmax_with_ties(shape, last):
    """Of 200 values, so that a long row has its largest several times."""

    def answer(x):
        return shape[1] - 1 - x[:, ::-1].argmax(1) if last else x.argmax(1)

    return unary(shape, lambda x: topi.argmax(x, 1, select_last_index=last), answer, "int8")


def first_argmin(length):
    """Its ties are settled by the order of the steps alone."""

    def operator(x):
        def update(kept, new):
            return tuple(
                tirx.Select(kept[1] <= new[1], *pair) for pair in zip(kept, new, strict=True)
            )

        start = tirx.const(-1, "int32"), tirx.max_value("int8")
        k, reducer = te.reduce_axis((0, length)), te.comm_reducer(update, lambda *_: start)
        return list(te.compute((), lambda: reducer((k.var, x[k]), axis=k)))

    return unary((length,), operator, lambda x: (x.argmin(), x.min()), "int8")


def depthwise(side, channels, stride=1):
    def answer(x, w):
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return np.einsum("nhwcrs,rsc->nhwc", windows[:, ::stride, ::stride], w)

    return Example(workloads.depthwise_conv2d(2, side, side, channels, stride=stride), answer)


def max_pool():
    def answer(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
        return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))

    return unary(
        (2, 3, 10, 32),
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1,) * 4, "max"),
        answer,
        HALF,
    )


def turned_pool(shape, taps, stride, to_last=True):
    """Of a batch of images, given channels-first, whose channels move to the other end."""
    order = (0, 2, 3, 1) if to_last else (0, 3, 1, 2)
    layout, sides = ("NCHW", (2, 3)) if to_last else ("NHWC", (1, 2))
    steps = [slice(None, None, stride if n in sides else 1) for n in range(4)]

    def operator(x):
        window = (taps, taps), (stride, stride), (1, 1), (0,) * 4
        return topi.transpose(topi.nn.pool2d(x, *window, "max", layout=layout), order)

    def answer(x):
        return sliding_window_view(x, (taps, taps), sides)[*steps].max((4, 5)).transpose(order)

    return unary(shape if to_last else (shape[0], *shape[2:], shape[1]), operator, answer, HALF)


def transpose(rows, columns, dtype=HALF):
    return unary((rows, columns), topi.transpose, np.transpose, dtype)


def gather():
    table, ids = te.placeholder((13, 24), FLOAT), te.placeholder((30, 5), "int64")
    k = te.reduce_axis((0, 5))
    bags = te.compute((30, 24), lambda i, j: te.sum(table[ids[i, k] % 13, j], axis=k))
    return Example(
        te.create_prim_func([table, ids, bags]), lambda t, i: t[i.astype(int) % 13].sum(1)
    )


def rolled_by_data():
    x, by = te.placeholder((7, 40), FLOAT), te.placeholder((7,), "int32")
    rolled = te.compute(x.shape, lambda i, j: x[i, (j - by[i]) % 40])
    return Example(
        te.create_prim_func([x, by, rolled]),
        lambda x, by: np.stack(list(map(np.roll, x, by.astype(int)))),
    )


def picked_by_argmax():
    """An index that the kernel itself computes."""

    def operator(x):
        at = topi.argmax(x, 1)
        return te.compute((9,), lambda i: x[i, (at[i] + 1) % 70])

    return unary((9, 70), operator, lambda x: x[np.arange(9), (x.argmax(1) + 1) % 70])


@T.prim_func(s_tir=True)
def _add_and_scale(
    X: T.Buffer((6, 520), FLOAT), Skip: T.Buffer((6, 520), FLOAT), Y: T.Buffer((6, 520), FLOAT)
):
    top = T.sblock_alloc_buffer((6,), FLOAT)
    for i, j in T.grid(6, 520):
        with T.sblock("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            Skip[vi, vj] += X[vi, vj]
    for i, j in T.grid(6, 520):
        with T.sblock("top"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                top[vi] = T.float32(1)
            top[vi] = T.max(top[vi], Skip[vi, vj])
    for i, j in T.grid(6, 520):
        with T.sblock("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Skip[vi, vj] / top[vi]


@T.prim_func(s_tir=True)
def _horner(X: T.Buffer((50, 77), FLOAT), Y: T.Buffer((50,), FLOAT)):
    for i, k in T.grid(50, 77):
        with T.sblock("horner"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Y[vi] = T.float32(0)
            Y[vi] = Y[vi] * 0.5 + X[vi, vk]


ROW_CHAINS = {
    "softmax": softmax(5, 264, HALF),
    "rms_norm": rms_norm(7, 200),
    "layer_norm": layer_norm(6, 131),
    "log_sum_exp": log_sum_exp((3, 90, 5), 1),
    "argmax": argmax_with_ties((3, 700), last=False),
    "last_argmax": argmax_with_ties((3, 700), last=True),
    "picked_by_argmax": picked_by_argmax(),
    "in_place_then_scaled": Example(
        _add_and_scale, lambda x, s: (x + s, (x + s) / (x + s).max(1)[:, None])
    ),
}
STREAMING = ROW_CHAINS | {
    "first_argmin": first_argmin(1500),
    "in_order": Example(_horner, lambda x: x @ 0.5 ** np.arange(77)[::-1], 1),
    "around_the_rows": unary(
        (6, 3, 41), lambda x: topi.sum(x, (0, 2)) / 246, lambda x: x.mean((0, 2))
    ),
    "any": unary((40, 33), lambda x: topi.any(topi.greater(x, 2), 0), lambda x: (x > 2).any(0)),
    "scalar": unary((), lambda x: topi.exp(x) * x, lambda x: np.exp(x) * x),
    "two_outputs": unary(
        (7, 143),
        lambda x: [
            topi.floor_divide(x, tirx.const(7, x.dtype)),
            topi.less(x, tirx.const(0, x.dtype)),
        ],
        lambda x: (x // 7, x < 0),
        "int16",
    ),
    "depthwise": depthwise(7, 16),
    "strided_depthwise": depthwise(9, 6, stride=2),
    "max_pool": max_pool(),
    "pool_to_channels_last": turned_pool((2, 24, 6, 22), 2, 2),
    "pool_to_channels_first": turned_pool((2, 20, 7, 19), 3, 2, to_last=False),
    "transpose": transpose(72, 40),
    "odd_transpose": transpose(37, 67, FLOAT),
    "reversed": unary((5, 64), lambda x: topi.flip(x, 1), lambda x: x[:, ::-1], HALF),
    "gather": gather(),
    "rolled_by_data": rolled_by_data(),
    "negative_maximum": unary(
        (9, 70), lambda x: topi.max(topi.negative(topi.abs(x) + 1)), lambda x: -1 - abs(x).min()
    ),
}
