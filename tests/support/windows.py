"""Convolutions of every kind as users spell them, each with its answer."""

from itertools import product

import numpy as np
from scipy.special import expit
from tvm import te, topi

from benchmarks.functions.convolutions import Convolution
from tests.support import programs
from tests.support.programs import FLOAT, HALF, Example


def _answer(x, w, sides, stride, pad, gap, groups, transposed):
    """Tap by tap, on channels-first arrays."""
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    w = w.reshape(groups, -1, *w.shape[1:])
    w = w.swapaxes(1, 2) if transposed else w
    y = np.zeros((len(x), groups, w.shape[1], *sides))
    coarse, fine = (x.shape[3:], sides) if transposed else (sides, x.shape[3:])
    for taps in product(*map(range, w.shape[3:])):
        places = [np.arange(n) * stride + t * gap - pad for n, t in zip(coarse, taps, strict=True)]
        kept = [(each >= 0) & (each < n) for each, n in zip(places, fine, strict=True)]
        spread = np.ix_(*(each[inside] for each, inside in zip(places, kept, strict=True)))
        source, to = (np.ix_(*kept), spread) if transposed else (spread, np.ix_(*kept))
        y[(..., *to)] += np.einsum("ngc...,gfc->ngf...", x[(..., *source)], w[(..., *taps)])
    return y.reshape(len(x), -1, *sides)


def convolution(*sizes, **options):
    kind = Convolution(*sizes, **options)
    window = kind.sides, kind.stride, kind.pad, kind.gap, kind.groups, kind.transposed

    def answer(x, w, bias):
        x, w = (np.moveaxis(a, -1, 1) if n in kind.last else a for a, n in ((x, "x"), (w, "w")))
        y = np.moveaxis(_answer(x, w, *window), 1, -1) + bias
        y = y * expit(y) if kind.activation == "silu" else np.maximum(y, 0)
        return y if "y" in kind.last else np.moveaxis(y, -1, 1)

    return Example(kind.func(), answer, 3)


def as_topi_transposes():
    """Its input is dilated and padded, and its weights are mirrored."""
    x, w = te.placeholder((1, 8, 7, 6), FLOAT, "X"), te.placeholder((8, 8, 4, 4), FLOAT, "W")
    y = topi.nn.conv2d_transpose_nchw(x, w, (2, 2), (1, 1), FLOAT, (0, 0))
    return Example(
        te.create_prim_func([x, w, y]), lambda x, w: _answer(x, w, (14, 12), 2, 1, 1, 1, True)
    )


def picked_weights(rows=150, block=32):
    """Each block of rows has a weight of its own, which is looked up."""
    x, w = te.placeholder((rows, 48), HALF, "X"), te.placeholder((4, 40, 48), HALF, "W")
    picks, k = te.placeholder((-(-rows // block),), "uint8", "Picks"), te.reduce_axis((0, 48))

    def total(i, j):
        picked = w[picks[i // block].astype("int32") % 4, j, k]
        return te.sum(x[i, k].astype(FLOAT) * picked.astype(FLOAT), axis=k)

    def answer(x, w, picks):
        return np.einsum("ik,ijk->ij", x, w[picks.astype(int).repeat(block)[:rows] % 4])

    return Example(te.create_prim_func([x, w, picks, te.compute((rows, 40), total)]), answer, 3)


WINDOWS = {
    "channels_first": convolution((2, 16, 12, 10), 40),
    "odd_sides": convolution((2, 24, 9, 7), 16, pad=0),
    "few_channels": convolution((2, 3, 11, 11), 24, taps=5, stride=2, pad=2),
    "grouped": convolution((2, 32, 8, 8), 48, groups=2),
    "odd_groups": convolution((3, 18, 40), 24, groups=3, gap=2, last="xy"),
    "even_phases": convolution((3, 16, 7, 6), 8, 4, 2, transposed=True, last="xy"),
    "even_phases_first": convolution((2, 16, 9, 8), 24, 4, 2, transposed=True),
    "uneven_phases": convolution((2, 16, 7, 6), 24, 3, 2, 0, transposed=True),
    "long_stride": convolution((2, 16, 40), 8, 16, 8, 4, transposed=True),
    "dilated_phases": convolution((2, 16, 30), 16, 3, 3, 1, 2, 2, transposed=True),
    "shared_divisor": convolution((2, 8, 6, 5), 16, 3, 2, 1, 2, transposed=True, last="xy"),
    "volume": convolution((1, 8, 2, 3, 4), 8, 3, 2, transposed=True, dtype="bfloat16"),
    "one_tap": convolution((2, 16, 9, 8), 16, 1, 2, 0, transposed=True, last="xw"),
    "turned_result": convolution((2, 16, 12, 10), 72, last="xw", activation="silu"),
    "odd_rows": programs.matmul(260, 257, 45, layout="nt"),
    "as_topi": as_topi_transposes(),
    "picked_weights": picked_weights(),
}
