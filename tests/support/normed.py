"""Norms of few rows before products, each with its answer."""

import numpy as np
from scipy.special import expit
from tvm import te

from autosched.tir import dtypes
from tests.support.fused import along_rows, product
from tests.support.programs import FLOAT, HALF, Example

_ONE_ULP_OF_AN_OPERAND = 0.02


def normed(m, n, k, centred=False, then="plain", dtype=HALF, also_returned=False):
    """An RMS norm, or a layer norm if it is `centred`, rounded to its dtype. `then` come one
    product, two that are "gated", or one whose weights are "joined" from two arguments."""
    shapes = [(m, k), (k,), *[(n, k)] * (1 if then == "plain" else 2)]
    x, gain, *weights = inputs = [
        te.placeholder(each, dtype, f"In{n}") for n, each in enumerate(shapes)
    ]
    mean = along_rows(te.sum, lambda i, c: x[i, c].astype(FLOAT) / k, (m,), k, "Mean")

    def shifted(i, c):
        return x[i, c].astype(FLOAT) - mean[i] if centred else x[i, c].astype(FLOAT)

    squares = along_rows(te.sum, lambda i, c: shifted(i, c) * shifted(i, c), (m,), k, "Squares")
    factor = te.compute((m,), lambda i: te.rsqrt(squares[i] / k + 1e-5), "Factor")
    y = te.compute(
        (m, k), lambda i, c: (shifted(i, c) * factor[i] * gain[c].astype(FLOAT)).astype(dtype), "Y"
    )
    if then == "joined":
        first, second = weights
        weights = [
            te.compute(
                (2 * n, k), lambda j, c: te.if_then_else(j < n, first[j, c], second[j - n, c])
            )
        ]
    out, *_ = sums = [product(y, w, f"Product{number}") for number, w in enumerate(weights)]
    if then == "gated":
        out = te.compute((m, n), lambda i, j: te.sigmoid(sums[0][i, j]) * sums[1][i, j])

    def answer(x, gain, *weights):
        x = x - centred * x.mean(1, keepdims=True)
        y = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain
        y = y.astype(dtypes.as_numpy(dtype)).astype("float64")
        sums = [y @ each.T for each in weights]
        return expit(sums[0]) * sums[1] if then == "gated" else np.hstack(sums)

    func = te.create_prim_func([*inputs, *[y] * also_returned, out])
    return Example(func, answer, len(inputs), (_ONE_ULP_OF_AN_OPERAND,))


_PROLOGUE = {"fusion": "prologue", "repeat_rows": 1, "group_columns": 1, "split_k": 1}
_REPEATED = {"fusion": "repeated", "cluster": 1}
NORMED = {
    "one_row": (normed(1, 72, 128), _PROLOGUE | {"steps": 4, "tma": True}),
    "layer_norm": (normed(11, 128, 96, centred=True), _PROLOGUE | {"steps": 1, "group_rows": 2}),
    "gated_in_a_cluster": (
        normed(5, 64, 512, then="gated", dtype="bfloat16"),
        _PROLOGUE | {"split_k": 4, "steps": 4},
    ),
    "joined": (normed(3, 64, 256, then="joined"), _PROLOGUE | {"steps": 8}),
    "long_rows": (normed(2, 16, 2304), _PROLOGUE | {"steps": 16}),
    "many_rows": (normed(64, 64, 64), _PROLOGUE | {"steps": 2}),
    "swept": (
        normed(1, 20, 512),
        _REPEATED | {"across": 64, "passes": 1, "patch_0": 4, "width": 8},
    ),
    "swept_and_gated": (normed(1, 24, 200, True, "gated"), _REPEATED | {"across": 32}),
    "swept_and_joined": (normed(3, 8, 512, then="joined"), _REPEATED | {"passes": 1, "across": 32}),
}
"""Each with pins for one kernel."""
