"""Products, convolutions and norms. Sums are float32 or int32; float8 gives bfloat16."""

from math import sqrt

from tvm import te, tirx

from autosched.errors import ArgumentError
from autosched.tir import dtypes, ir


def matmul(m: int, n: int, k: int, dtype: str = "float16", layout: str = "nn") -> tirx.PrimFunc:
    """C[m, n] = A @ B. In `layout`, "t" for an operand means that it is stored transposed."""
    a, b, total = _product((), m, n, k, dtype, layout)
    return te.create_prim_func([a, b, narrowed(total, dtype)])


def batch_matmul(
    batch: int, m: int, n: int, k: int, dtype: str = "float16", layout: str = "nn"
) -> tirx.PrimFunc:
    """`matmul` with a leading batch axis on every argument."""
    a, b, total = _product((batch,), m, n, k, dtype, layout)
    return te.create_prim_func([a, b, narrowed(total, dtype)])


def linear_gelu(m: int, n: int, k: int, dtype: str = "float16") -> tirx.PrimFunc:
    """gelu(A[m, k] @ B[n, k].T + Bias[n]), with the exact GELU."""
    a, b, total = _product((), m, n, k, dtype, "nt")
    bias = te.placeholder((n,), dtype, "Bias")
    x = te.compute((m, n), lambda i, j: total[i, j] + widened(bias[j]), "Biased")
    gelu = te.compute(
        (m, n), lambda i, j: x[i, j] * 0.5 * (1 + te.erf(x[i, j] * sqrt(0.5))), "Gelu"
    )
    return te.create_prim_func([a, b, bias, narrowed(gelu, dtype)])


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
        (m, n), lambda i, j: te.sum(widened(a[i, r]) * widened(w[j, r]), axis=r), "Sum"
    )
    return te.create_prim_func([a, packed, scale, narrowed(total, dtype)])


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
    padded, sides = _padded(x, padding), _window_counts(x, size, stride, padding)
    r, s = te.reduce_axis((0, size), "r"), te.reduce_axis((0, size), "s")
    c = te.reduce_axis((0, channels), "c")
    total = te.compute(
        (batch, *sides, filters),
        lambda n, i, j, o: te.sum(
            widened(padded[n, i * stride + r, j * stride + s, c]) * widened(w[o, r, s, c]),
            axis=[r, s, c],
        ),
        "Sum",
    )
    return te.create_prim_func([x, w, narrowed(total, dtype)])


def depthwise_conv2d(
    batch: int,
    height: int,
    width: int,
    channels: int,
    size: int = 3,
    stride: int = 1,
    padding: int = 1,
    dtype: str = "float16",
) -> tirx.PrimFunc:
    """NHWC activations, HWC weights."""
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    w = te.placeholder((size, size, channels), dtype, "W")
    padded, sides = _padded(x, padding), _window_counts(x, size, stride, padding)
    r, s = te.reduce_axis((0, size), "r"), te.reduce_axis((0, size), "s")
    total = te.compute(
        (batch, *sides, channels),
        lambda n, i, j, c: te.sum(
            widened(padded[n, i * stride + r, j * stride + s, c]) * widened(w[r, s, c]),
            axis=[r, s],
        ),
        "Sum",
    )
    return te.create_prim_func([x, w, narrowed(total, dtype)])


def softmax(rows: int, columns: int, dtype: str = "float16") -> tirx.PrimFunc:
    """Of each row, in four stages: maximum, exponential, sum and division."""
    x = te.placeholder((rows, columns), dtype, "X")
    k, r = te.reduce_axis((0, columns), "k"), te.reduce_axis((0, columns), "r")
    top = te.compute((rows,), lambda i: te.max(widened(x[i, k]), axis=k), "Max")
    exp = te.compute(x.shape, lambda i, j: te.exp(widened(x[i, j]) - top[i]), "Exp")
    total = te.compute((rows,), lambda i: te.sum(exp[i, r], axis=r), "Sum")
    out = te.compute(x.shape, lambda i, j: (exp[i, j] / total[i]).astype(dtype), "Out")
    return te.create_prim_func([x, out])


def rms_norm(rows: int, columns: int, dtype: str = "float16", eps: float = 1e-6) -> tirx.PrimFunc:
    """X[i, j] / sqrt(mean(X[i] ** 2) + eps) * Weight[j]."""
    x, weight = (
        te.placeholder((rows, columns), dtype, "X"),
        te.placeholder((columns,), dtype, "Weight"),
    )
    k = te.reduce_axis((0, columns), "k")
    total = te.compute(
        (rows,), lambda i: te.sum(widened(x[i, k]) * widened(x[i, k]), axis=k), "Sum"
    )
    scale = te.compute((rows,), lambda i: te.rsqrt(total[i] / columns + eps), "Scale")
    out = te.compute(
        x.shape,
        lambda i, j: (widened(x[i, j]) * scale[i] * widened(weight[j])).astype(dtype),
        "Out",
    )
    return te.create_prim_func([x, weight, out])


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
        return te.sum(widened(left) * widened(right), axis=r)

    return a, b, te.compute((*batch, m, n), element, "Sum")


def _padded(x: te.Tensor, padding: int) -> te.Tensor:
    batch, height, width, channels = x.shape

    def pad(n: ir.Expr, i: ir.Expr, j: ir.Expr, c: ir.Expr) -> ir.Expr:
        inside = tirx.all(i >= padding, i < height + padding, j >= padding, j < width + padding)
        return tirx.if_then_else(inside, x[n, i - padding, j - padding, c], tirx.const(0, x.dtype))

    shape = batch, height + 2 * padding, width + 2 * padding, channels
    return te.compute(shape, pad, "Padded") if padding else x


def _window_counts(x: te.Tensor, size: int, stride: int, padding: int) -> list[int]:
    return [(int(side) + 2 * padding - size) // stride + 1 for side in x.shape[1:3]]


def widened(element: ir.Expr) -> ir.Expr:
    dtype = str(element.dtype)
    if dtypes.size(dtype) >= 4:
        return element
    return element.astype("float32" if dtypes.is_float(dtype) else "int32")


def narrowed(total: te.Tensor, dtype: str) -> te.Tensor:
    if not dtypes.is_float(dtype) or str(total.dtype) == dtype:
        return total
    dtype = "bfloat16" if dtypes.size(dtype) == 1 else dtype
    return te.compute(total.shape, lambda *index: total[index].astype(dtype), "Out")
