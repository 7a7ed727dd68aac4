"""Products of weights that are 2:4 sparse or block-scaled, and compressing weights for the first.

Their loops give every pattern of bits the meaning that the matrix cores give it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import te, tirx

from autosched.errors import ArgumentError
from autosched.tir import dtypes, ir
from autosched.workloads.operators import narrowed, widened

_IN_WORD = 16
"""Positions."""
FORMATS = {
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def sparse_linear(m: int, n: int, k: int, dtype: str = "float16") -> tirx.PrimFunc:
    """A[m, k] @ W.T, for the W[n, k] that `compress` made Values and Positions of."""
    if k % 4:
        raise ArgumentError(f"k must be a multiple of 4, not {k}.")
    a = te.placeholder((m, k), dtype, "A")
    values = te.placeholder((n, k // 2), dtype, "Values")
    positions = te.placeholder((-(-k // 2 // _IN_WORD), n), "int32", "Positions")
    r = te.reduce_axis((0, k // 2), "k")

    def element(i: ir.Expr, j: ir.Expr) -> ir.Expr:
        kept = kept_index(positions(r // _IN_WORD, j), r.var)
        return te.sum(widened(a[i, kept]) * widened(values[j, r]), axis=r)

    total = te.compute((m, n), element, "Sum")
    return te.create_prim_func([a, values, positions, narrowed(total, dtype)])


def kept_index(word: ir.Expr, number: ir.Expr) -> ir.Expr:
    """Where in a dense row its nth kept value belongs, given the word with its position.

    The two of a pair are made distinct and ascending, which those from `compress` already are.
    """
    shift = ir.cast("int32", number // 2 % (dtypes.bits(ir.dtype_of(word)) // 4) * 4)
    first, second = (ir.cast("int32", word) >> shift + n & 3 for n in (0, 2))
    first = tirx.min(first, 2)
    return number // 2 * 4 + tirx.Select(number % 2 == 0, first, tirx.max(second, first + 1))


def compress(weights: Any, *, prune: bool = False) -> tuple[Any, Any]:
    """Values and Positions, as NumPy arrays, of a matrix with two zeros among every four along
    its rows. With `prune`, the two of least magnitude are taken for zeros."""
    weights = np.asarray(weights)
    if weights.ndim != 2 or weights.shape[1] % 4:
        raise ArgumentError(
            f"The weights must be a matrix with a multiple of 4 columns, not {weights.shape}."
        )
    fours = weights.reshape(len(weights), -1, 4)
    sizes = np.nan_to_num(
        np.abs(fours.astype("float32" if fours.itemsize < 4 else "float64")), nan=np.inf
    )
    if not prune and len(full := np.argwhere(np.count_nonzero(sizes, axis=2) > 2)):
        row, first = full[0] * (1, 4)
        raise ArgumentError(
            f"The weights are not 2:4 sparse: row {row} has more than two nonzero elements in "
            f"columns {first} to {first + 3}. With prune=True, the two largest are kept."
        )
    kept = np.sort(np.argsort(-sizes, axis=2, kind="stable")[..., :2], axis=2)
    values = np.take_along_axis(fours, kept, axis=2).reshape(len(weights), -1)
    fields = np.pad(kept.reshape(values.shape), ((0, 0), (0, -values.shape[1] % _IN_WORD)))
    words = (fields.reshape(len(weights), -1, _IN_WORD) << 2 * np.arange(_IN_WORD)).sum(2)
    return values, np.ascontiguousarray(words.T).astype("uint32").view("int32")


def scaled_matmul(m: int, n: int, k: int, format: str = "mxfp8") -> tirx.PrimFunc:
    """A[m, k] @ B[n, k].T in bfloat16, where each has a scale for every block along its rows."""
    if format not in FORMATS:
        raise ArgumentError(f"format is {', '.join(FORMATS)}, not {format!r}.")
    dtype, scale_type, block = FORMATS[format]
    if k % 2 and dtypes.bits(dtype) < 8:
        raise ArgumentError(f"k must be even, since a byte holds two elements, not {k}.")
    r = te.reduce_axis((0, k), "k")
    a, b = (stored(rows, k, dtype, name) for rows, name in ((m, "A"), (n, "B")))
    scales = [stored(x.shape[0], -(-k // block), scale_type, f"Scale{x.name}") for x in (a, b)]

    def element(*at: ir.Expr) -> ir.Expr:
        left, right = (
            ir.cast("float32", decoded(partial(x, i), r.var, dtype))
            * decoded_scale(y(i, r // block))
            for x, y, i in zip((a, b), scales, at, strict=True)
        )
        return te.sum(left * right, axis=r)

    total = te.compute((m, n), lambda i, j: element(i, j), "Sum")
    return te.create_prim_func([a, scales[0], b, scales[1], narrowed(total, "float8_e4m3fn")])


def stored(rows: int, columns: int, dtype: str, name: str) -> te.Tensor:
    """As bytes, if no buffer can have the dtype."""
    is_plain = dtypes.bits(dtype) >= 8 and dtype != "float8_e8m0fnu"
    shape = rows, columns // max(1, 8 // dtypes.bits(dtype))
    return te.placeholder(shape, dtype if is_plain else "uint8", name)


def decoded(row: Callable[[ir.Expr], ir.Expr], column: ir.Expr, dtype: str) -> ir.Expr:
    """An element in a row of what `stored` gave. Of two in a byte, the first is the lower."""
    if dtypes.bits(dtype) >= 8:
        return row(column)
    code = ir.cast("int32", row(column // 2)) >> ir.cast("int32", column % 2 * 4) & 15
    if not dtypes.is_float(dtype):
        return code if dtype == "uint4" else (code ^ 8) - 8
    # Twice the sizes are 0, 1, 2, 3, 4, 6, 8 and 12.
    exponent, fraction = code >> 1 & 3, code & 1
    doubled = tirx.Select(exponent == 0, fraction, (2 + fraction) << exponent >> 1)
    return ir.cast("float32", tirx.Select(code < 8, doubled, -doubled)) * 0.5


def decoded_scale(scale: ir.Expr) -> ir.Expr:
    """A byte is an e8m0: a power of two, or NaN. The sign of a float counts for nothing."""
    if dtypes.is_float(ir.dtype_of(scale)):
        return tirx.abs(ir.cast("float32", scale))
    power = tirx.exp2(ir.cast("float32", scale) - 127)
    return tirx.Select(ir.cast("int32", scale) == 255, tirx.const(float("nan"), "float32"), power)
