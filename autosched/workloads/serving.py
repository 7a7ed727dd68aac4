"""The operators of a language model's server whose work depends on tables. Sums are float32."""

from tvm import te, tirx
from tvm.script import tirx as T

from autosched.errors import ArgumentError
from autosched.tir import ir

_WIDE = "float32"


def paged_attention(
    batch: int,
    heads: int,
    longest: int,
    head_size: int,
    dtype: str = "bfloat16",
    *,
    page: int = 16,
    pages: int | None = None,
    kv_heads: int | None = None,
    queries: int = 1,
    layout: str = "nhd",
    latent: int | None = None,
    scale: float | None = None,
) -> tirx.PrimFunc:
    """Attention of each sequence's last `queries` tokens to a cache in pages.

    The arguments are Q[batch, queries, heads, head_size], K, V, Table, Lengths and Out. A cache is
    [pages, page, kv_heads, head_size], or with the layout "hnd" [pages, kv_heads, page, head_size].
    Token j of sequence b lies in page Table[b, j // page]. Nothing is read from Lengths[b] on, in
    the table or the caches. With `latent` there is no V: the values are so many first columns of K.
    """
    kv_heads, listed = kv_heads or heads, -(-longest // page)
    if layout not in ("nhd", "hnd") or heads % kv_heads or not 0 <= (latent or 0) <= head_size:
        raise ArgumentError(
            f'layout is "nhd" or "hnd", kv_heads divides heads, and latent is at most head_size; '
            f"here they are {layout!r}, {kv_heads} of {heads}, and {latent} of {head_size}."
        )
    order, sharing = 1 if layout == "nhd" else -1, heads // kv_heads
    cache = batch * listed if pages is None else pages, *(page, kv_heads)[::order], head_size
    q = te.placeholder((batch, queries, heads, head_size), dtype, "Q")
    k = te.placeholder(cache, dtype, "K")
    v = k if latent else te.placeholder(cache, dtype, "V")
    table = te.placeholder((batch, listed), "int32", "Table")
    lengths = te.placeholder((batch,), "int32", "Lengths")

    def token(x: te.Tensor, b: ir.Expr, h: ir.Expr, j: ir.Expr, d: ir.Expr) -> ir.Expr:
        element = x[table[b, j // page], *(j % page, h // sharing)[::order], d]
        return tirx.if_then_else(j < lengths[b], element, tirx.const(0, dtype)).astype(_WIDE)

    d, shape = te.reduce_axis((0, head_size), "d"), (batch, queries, heads, longest)
    products = te.compute(
        shape,
        lambda b, i, h, j: te.sum(q[b, i, h, d].astype(_WIDE) * token(k, b, h, j, d), axis=d),
        "Products",
    )

    def score(b: ir.Expr, i: ir.Expr, h: ir.Expr, j: ir.Expr) -> ir.Expr:
        value = products[b, i, h, j] * (head_size**-0.5 if scale is None else scale)
        return tirx.if_then_else(j <= lengths[b] - queries + i, value, tirx.min_value(_WIDE))

    scores = te.compute(shape, score, "Scores")
    m, s, r = (te.reduce_axis((0, longest), "j") for _ in range(3))
    top = te.compute(shape[:3], lambda *at: te.max(scores(*at, m), axis=m), "Max")
    exp = te.compute(shape, lambda *at: te.exp(scores(*at) - top(*at[:3])), "Exp")
    total = te.compute(shape[:3], lambda *at: te.sum(exp(*at, s), axis=s), "Sum")
    weights = te.compute(shape, lambda *at: (exp(*at) / total(*at[:3])).astype(dtype), "Weights")
    mixed = te.compute(
        (*shape[:3], latent or head_size),
        lambda b, i, h, e: te.sum(weights[b, i, h, r].astype(_WIDE) * token(v, b, h, r, e), axis=r),
        "Mixed",
    )
    out = te.compute(mixed.shape, lambda *at: mixed(*at).astype(dtype), "Out")
    return te.create_prim_func([q, k, *([] if latent else [v]), table, lengths, out])


def grouped_matmul(
    rows: int, columns: int, depth: int, groups: int, dtype: str = "bfloat16"
) -> tirx.PrimFunc:
    """Out[i] = X[i] @ W[g].T, for the rows i from Offsets[g] up to Offsets[g + 1].

    The arguments are X[rows, depth], W[groups, columns, depth], Offsets and Out. The offsets must
    ascend. Rows of Out that no group has are left alone.
    """

    def term(x: ir.Buffer, offsets: ir.Buffer, g: ir.Expr, i: ir.Expr, k: ir.Expr) -> ir.Expr:
        is_own = i < offsets[g + 1] - offsets[g]
        return tirx.if_then_else(is_own, x[offsets[g] + i, k], tirx.const(0, dtype)).astype(_WIDE)

    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((rows, depth), dtype),  # type: ignore[valid-type]
        W: T.Buffer((groups, columns, depth), dtype),  # type: ignore[valid-type]
        Offsets: T.Buffer((groups + 1,), "int32"),  # type: ignore[valid-type]
        Out: T.Buffer((rows, columns), dtype),  # type: ignore[valid-type]
    ) -> None:
        Sum = T.sblock_alloc_buffer((groups, rows, columns), _WIDE)
        for loops in T.grid(groups, rows, columns, depth):
            with T.sblock("Sum"):
                g, i, j, k = T.axis.remap("SSSR", loops)
                with T.init():
                    Sum[g, i, j] = T.float32(0)
                Sum[g, i, j] += term(X, Offsets, g, i, k) * T.Cast(_WIDE, W[g, j, k])
        for loops in T.grid(groups, rows, columns):
            with T.sblock("Out"):
                g, i, j = T.axis.remap("SSS", loops)
                if i < Offsets[g + 1] - Offsets[g]:
                    Out[Offsets[g] + i, j] = T.Cast(dtype, Sum[g, i, j])

    return main
