"""Common operators as plain loop nests. Sums are float32 or int32; float8 gives bfloat16."""

from collections.abc import Callable
from math import sqrt

from tvm import te, tirx

from autosched import dtypes, ir
from autosched.errors import ArgumentError

__all__ = ["batch_matmul", "conv2d", "linear_gelu", "matmul", "quantized_linear"]


def matmul(m: int, n: int, k: int, dtype: str = "float16", layout: str = "nn") -> tirx.PrimFunc:
    """C[m, n] = A @ B. In `layout`, "t" for an operand means that it is stored transposed."""
    a, b, total = _product((), m, n, k, dtype, layout)
    return te.create_prim_func([a, b, _result(total, dtype)])


def batch_matmul(
    batch: int, m: int, n: int, k: int, dtype: str = "float16", layout: str = "nn"
) -> tirx.PrimFunc:
    """`matmul` with a leading batch axis on every argument."""
    a, b, total = _product((batch,), m, n, k, dtype, layout)
    return te.create_prim_func([a, b, _result(total, dtype)])


def linear_gelu(m: int, n: int, k: int, dtype: str = "float16") -> tirx.PrimFunc:
    """gelu(A[m, k] @ B[n, k].T + Bias[n]), with the exact GELU."""
    a, b, total = _product((), m, n, k, dtype, "nt")
    bias = te.placeholder((n,), dtype, "Bias")
    x = te.compute((m, n), lambda i, j: total[i, j] + _widened(bias[j]), "Biased")
    gelu = te.compute(
        (m, n), lambda i, j: x[i, j] * 0.5 * (1 + te.erf(x[i, j] * sqrt(0.5))), "Gelu"
    )
    return te.create_prim_func([a, b, bias, _result(gelu, dtype)])


def quantized_linear(
    m: int, n: int, k: int, bits: int = 4, group: int = 128, dtype: str = "float16"
) -> tirx.PrimFunc:
    """A[m, k] @ W.T, for W[n, k] = (Q - 2 ** (bits - 1)) * Scale[n, k // group].

    Each int32 of Q holds the unsigned values of neighbouring k, lowest bits first.
    """
    if bits not in (2, 4, 8):
        raise ArgumentError(f"bits is 2, 4 or 8, not {bits!r}.")
    in_word = 32 // bits
    a = te.placeholder((m, k), dtype, "A")
    packed = te.placeholder((n, -(-k // in_word)), "int32", "Q")
    scale = te.placeholder((n, -(-k // group)), dtype, "Scale")

    def weight(j: ir.Expr, r: ir.Expr) -> ir.Expr:
        value = (packed[j, r // in_word] >> r % in_word * bits) & 2**bits - 1
        return (value - 2 ** (bits - 1)).astype(dtype) * scale[j, r // group]

    w, r = te.compute((n, k), weight, "W"), te.reduce_axis((0, k), "k")
    total = te.compute(
        (m, n), lambda i, j: te.sum(_widened(a[i, r]) * _widened(w[j, r]), axis=r), "Sum"
    )
    return te.create_prim_func([a, packed, scale, _result(total, dtype)])


def conv2d(
    batch: int,
    height: int,
    width: int,
    channels: int,
    filters: int,
    size: int = 3,
    stride: int = 1,
    padding: int = 1,
    dtype: str = "float16",
) -> tirx.PrimFunc:
    """NHWC activations, OHWI weights."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    w = te.placeholder((filters, size, size, channels), dtype, "W")

    def pad(n: ir.Expr, i: ir.Expr, j: ir.Expr, c: ir.Expr) -> ir.Expr:
        inside = tirx.all(i >= padding, i < height + padding, j >= padding, j < width + padding)
        return tirx.if_then_else(inside, x[n, i - padding, j - padding, c], tirx.const(0, dtype))

    tall, wide = height + 2 * padding, width + 2 * padding
    padded = te.compute((batch, tall, wide, channels), pad, "Padded") if padding else x
    r, s = te.reduce_axis((0, size), "r"), te.reduce_axis((0, size), "s")
    c = te.reduce_axis((0, channels), "c")
    total = te.compute(
        (batch, (tall - size) // stride + 1, (wide - size) // stride + 1, filters),
        lambda n, i, j, o: te.sum(
            _widened(padded[n, i * stride + r, j * stride + s, c]) * _widened(w[o, r, s, c]),
            axis=[r, s, c],
        ),
        "Sum",
    )
    return te.create_prim_func([x, w, _result(total, dtype)])


NAMED: dict[str, Callable[[], tirx.PrimFunc]] = {
    "matmul": lambda: matmul(1024, 1024, 1024, "float32"),
    "gemm_4k": lambda: matmul(4096, 4096, 4096, layout="nt"),
    "gemm_4k_nn": lambda: matmul(4096, 4096, 4096, layout="nn"),
    "gemm_4k_tn": lambda: matmul(4096, 4096, 4096, layout="tn"),
    "gemm_4k_tt": lambda: matmul(4096, 4096, 4096, layout="tt"),
    "float8": lambda: matmul(4096, 4096, 4096, "float8_e4m3fn", "nt"),
    "decode_int4": lambda: quantized_linear(16, 14336, 4096),
    "gemm_1k": lambda: matmul(1024, 1024, 1024, layout="nt"),
    "mlp_up": lambda: matmul(2048, 14336, 4096, "bfloat16", "nt"),
    "decode": lambda: matmul(16, 14336, 4096, layout="nt"),
    "ragged": lambda: matmul(1000, 3000, 2056),
    "bias_gelu": lambda: linear_gelu(8192, 3072, 768),
    "bmm": lambda: batch_matmul(96, 512, 512, 64, layout="nt"),
    "int8": lambda: matmul(4096, 4096, 4096, "int8", "nt"),
    "sgemm": lambda: matmul(2048, 2048, 2048, "float32"),
    "conv3x3": lambda: conv2d(32, 28, 28, 128, 128),
}
"""The instances that the command line and the benchmarks know by name."""


def _product(
    batch: tuple[int, ...], m: int, n: int, k: int, dtype: str, layout: str
) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    if layout not in ("nn", "nt", "tn", "tt"):
        raise ArgumentError(f'layout is "nn", "nt", "tn" or "tt", not {layout!r}.')
    a_order, b_order = (-1 if letter == "t" else 1 for letter in layout)
    a = te.placeholder((*batch, *(m, k)[::a_order]), dtype, "A")
    b = te.placeholder((*batch, *(k, n)[::b_order]), dtype, "B")
    r = te.reduce_axis((0, k), "k")

    def element(*index: ir.Expr) -> ir.Expr:
        *outer, i, j = index
        left, right = a[(*outer, *(i, r)[::a_order])], b[(*outer, *(r, j)[::b_order])]
        return te.sum(_widened(left) * _widened(right), axis=r)

    return a, b, te.compute((*batch, m, n), element, "Sum")


def _widened(element: ir.Expr) -> ir.Expr:
    dtype = str(element.dtype)
    if dtypes.size(dtype) >= 4:
        return element
    return element.astype("float32" if dtypes.is_float(dtype) else "int32")


def _result(total: te.Tensor, dtype: str) -> te.Tensor:
    if not dtypes.is_float(dtype) or str(total.dtype) == dtype:
        return total
    dtype = "bfloat16" if dtypes.size(dtype) == 1 else dtype
    return te.compute(total.shape, lambda *index: total[index].astype(dtype), "Out")
