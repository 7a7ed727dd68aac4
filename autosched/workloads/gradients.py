"""The backward passes of attention and its relatives, stage by stage as their formulas read."""

from typing import Any

from tvm import te, tirx
from tvm.script import tirx as T

from autosched.tir import ir
from autosched.workloads.chains import check_heads, hstu_sees, sees

_WIDE = "float32"


def _dot(a: ir.Expr, b: ir.Expr, *axes: Any) -> ir.Expr:
    return te.sum(a.astype(_WIDE) * b.astype(_WIDE), axis=list(axes))


def attention_backward(
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_size: int,
    dtype: str = "float16",
    *,
    layout: str = "bhsd",
    kv_heads: int | None = None,
    value_size: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: bool = False,
    causal: bool = False,
    window: int | None = None,
    padded: bool = False,
) -> tirx.PrimFunc:
    """Of `attention(..., lse=True)` with the same options. The arguments are Q, K, V, [Bias],
    [Lengths], Out, Lse and dOut, and then the results dQ, dK and dV.

    The bias gets no gradient, and a query that sees no key adds to none.
    """
    kv_heads, value_size = kv_heads or heads, value_size or head_size
    check_heads(layout, heads, kv_heads)
    order, sharing = 1 if layout == "bhsd" else -1, heads // kv_heads
    rate, square = head_size**-0.5 if scale is None else scale, (batch, heads, queries, keys)

    def at(b: ir.Expr, head: ir.Expr, token: ir.Expr, feature: ir.Expr) -> tuple[ir.Expr, ...]:
        return b, *(head, token)[::order], feature

    q = te.placeholder(at(batch, heads, queries, head_size), dtype, "Q")
    k = te.placeholder(at(batch, kv_heads, keys, head_size), dtype, "K")
    v = te.placeholder(at(batch, kv_heads, keys, value_size), dtype, "V")
    y, dy = (te.placeholder(at(*square[:3], value_size), dtype, x) for x in ("Out", "dOut"))
    added = te.placeholder(square[1:], dtype, "Bias")
    lengths = te.placeholder((batch,), "int32", "Lengths")
    lse = te.placeholder(square[:3], _WIDE, "Lse")

    def with_keys(x: Any, z: Any, name: str) -> Any:
        d = te.reduce_axis((0, x.shape[3]), "d")
        return te.compute(
            square,
            lambda b, h, i, j: _dot(x[at(b, h, i, d)], z[at(b, h // sharing, j, d)], d),
            name,
        )

    def squashed(*place: ir.Expr) -> ir.Expr:
        return te.tanh(products[place] * (rate / (softcap or 1)))

    def weight(b: ir.Expr, h: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        x = products[b, h, i, j] * rate if softcap is None else softcap * squashed(b, h, i, j)
        x = te.exp((x + added[h, i, j].astype(_WIDE) if bias else x) - lse[b, h, i])
        seen = sees(i + (keys - queries), j, causal, window, lengths[b] if padded else None)
        return tirx.if_then_else(tirx.all(*seen), x, 0.0) if seen else x

    def of_scores(b: ir.Expr, h: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        x = p[b, h, i, j] * (dp[b, h, i, j] - delta[b, h, i])
        slope = squashed(b, h, i, j)
        return (x if softcap is None else x * (1 - slope * slope)).astype(dtype)

    def over_queries(x: Any, z: Any, name: str) -> Any:
        r, i = te.reduce_axis((0, sharing), "r"), te.reduce_axis((0, queries), "i")

        def total(b: ir.Expr, g: ir.Expr, j: ir.Expr, e: ir.Expr) -> ir.Expr:
            h = g * sharing + r if sharing > 1 else g
            return _dot(x[b, h, i, j].astype(dtype), z[at(b, h, i, e)], *[r] * (sharing > 1), i)

        return te.compute((batch, kv_heads, keys, z.shape[3]), total, name)

    def result(x: Any, factor: float, name: str) -> Any:
        def element(*place: ir.Expr) -> ir.Expr:
            return (x[at(*place)] if factor == 1 else x[at(*place)] * factor).astype(dtype)

        return te.compute(at(*x.shape), element, name)

    e, key = te.reduce_axis((0, value_size), "e"), te.reduce_axis((0, keys), "j")
    products, dp = with_keys(q, k, "Products"), with_keys(dy, v, "dWeights")
    p = te.compute(square, weight, "Weights")
    delta = te.compute(
        lse.shape, lambda b, h, i: _dot(y[at(b, h, i, e)], dy[at(b, h, i, e)], e), "Delta"
    )
    ds = te.compute(square, of_scores, "dScores")
    over_keys = te.compute(
        (*square[:3], head_size),
        lambda b, h, i, d: _dot(ds[b, h, i, key], k[at(b, h // sharing, key, d)], key),
        "ForQ",
    )
    dq, dk = result(over_keys, rate, "dQ"), result(over_queries(ds, q, "ForK"), rate, "dK")
    dv = result(over_queries(p, dy, "ForV"), 1, "dV")
    given = [q, k, v, *[added] * bias, *[lengths] * padded, y, lse, dy]
    return te.create_prim_func([*given, dq, dk, dv])


def hstu_attention_backward(
    sequences: int,
    tokens: int,
    longest: int,
    heads: int,
    head_size: int,
    dtype: str = "bfloat16",
    *,
    alpha: float | None = None,
    window: int | None = None,
    contextual: int = 0,
) -> tirx.PrimFunc:
    """Of `hstu_attention` with the same options. The arguments are Q, K, V, Offsets, Targets and
    dOut, and then the results dQ, dK and dV, whose rows outside every sequence are left alone."""
    shape, square = (tokens, heads, head_size), (sequences, heads, longest, longest)
    scale, padded = 1 / head_size if alpha is None else alpha, (*square[:3], head_size)

    def length(offsets: ir.Buffer, b: ir.Expr) -> ir.Expr:
        return offsets[b + 1] - offsets[b]

    def token(
        x: ir.Buffer, offsets: ir.Buffer, b: ir.Expr, h: ir.Expr, i: ir.Expr, d: ir.Expr
    ) -> ir.Expr:
        is_there = i < length(offsets, b)
        return tirx.if_then_else(is_there, x[offsets[b] + i, h, d], tirx.const(0, dtype)).astype(
            _WIDE
        )

    def seen(value: ir.Expr, n: ir.Expr, targets: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        is_seen = tirx.all(i < n, j < n, hstu_sees(i, j, n, targets, window, contextual))
        return tirx.if_then_else(is_seen, value, 0.0).astype(dtype)

    def silu(x: ir.Expr) -> ir.Expr:
        return x * tirx.sigmoid(x)

    def slope(x: ir.Expr) -> ir.Expr:
        return tirx.sigmoid(x) * (1 + x * (1 - tirx.sigmoid(x)))

    @T.prim_func(s_tir=True)
    def main(
        Q: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        K: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        V: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        Offsets: T.Buffer((sequences + 1,), "int32"),  # type: ignore[valid-type]
        Targets: T.Buffer((sequences,), "int32"),  # type: ignore[valid-type]
        dOut: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        dQ: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        dK: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        dV: T.Buffer(shape, dtype),  # type: ignore[valid-type]
    ) -> None:
        Products = T.sblock_alloc_buffer(square, _WIDE)
        dWeights = T.sblock_alloc_buffer(square, _WIDE)
        Weights = T.sblock_alloc_buffer(square, dtype)
        dScores = T.sblock_alloc_buffer(square, dtype)
        ForQ = T.sblock_alloc_buffer(padded, _WIDE)
        ForK = T.sblock_alloc_buffer(padded, _WIDE)
        ForV = T.sblock_alloc_buffer(padded, _WIDE)
        for loops in T.grid(*square, head_size):
            with T.sblock("Products"):
                b, h, i, j, d = T.axis.remap("SSSSR", loops)
                with T.init():
                    Products[b, h, i, j] = T.float32(0)
                Products[b, h, i, j] += token(Q, Offsets, b, h, i, d) * token(
                    K, Offsets, b, h, j, d
                )
        for loops in T.grid(*square, head_size):
            with T.sblock("dWeights"):
                b, h, i, j, d = T.axis.remap("SSSSR", loops)
                with T.init():
                    dWeights[b, h, i, j] = T.float32(0)
                dWeights[b, h, i, j] += token(dOut, Offsets, b, h, i, d) * token(
                    V, Offsets, b, h, j, d
                )
        for loops in T.grid(*square):
            with T.sblock("Weights"):
                b, h, i, j = T.axis.remap("SSSS", loops)
                Weights[b, h, i, j] = seen(
                    silu(Products[b, h, i, j] * scale), length(Offsets, b), Targets[b], i, j
                )
        for loops in T.grid(*square):
            with T.sblock("dScores"):
                b, h, i, j = T.axis.remap("SSSS", loops)
                dScores[b, h, i, j] = seen(
                    dWeights[b, h, i, j] * slope(Products[b, h, i, j] * scale),
                    length(Offsets, b),
                    Targets[b],
                    i,
                    j,
                )
        for loops in T.grid(*padded, longest):
            with T.sblock("ForQ"):
                b, h, i, e, j = T.axis.remap("SSSSR", loops)
                with T.init():
                    ForQ[b, h, i, e] = T.float32(0)
                ForQ[b, h, i, e] += T.Cast(_WIDE, dScores[b, h, i, j]) * token(
                    K, Offsets, b, h, j, e
                )
        for loops in T.grid(*padded):
            with T.sblock("dQ"):
                b, h, i, e = T.axis.remap("SSSS", loops)
                if i < length(Offsets, b):
                    dQ[Offsets[b] + i, h, e] = T.Cast(dtype, ForQ[b, h, i, e] * (scale / longest))
        for loops in T.grid(*padded, longest):
            with T.sblock("ForK"):
                b, h, j, e, i = T.axis.remap("SSSSR", loops)
                with T.init():
                    ForK[b, h, j, e] = T.float32(0)
                ForK[b, h, j, e] += T.Cast(_WIDE, dScores[b, h, i, j]) * token(
                    Q, Offsets, b, h, i, e
                )
        for loops in T.grid(*padded):
            with T.sblock("dK"):
                b, h, i, e = T.axis.remap("SSSS", loops)
                if i < length(Offsets, b):
                    dK[Offsets[b] + i, h, e] = T.Cast(dtype, ForK[b, h, i, e] * (scale / longest))
        for loops in T.grid(*padded, longest):
            with T.sblock("ForV"):
                b, h, j, e, i = T.axis.remap("SSSSR", loops)
                with T.init():
                    ForV[b, h, j, e] = T.float32(0)
                ForV[b, h, j, e] += T.Cast(_WIDE, Weights[b, h, i, j]) * token(
                    dOut, Offsets, b, h, i, e
                )
        for loops in T.grid(*padded):
            with T.sblock("dV"):
                b, h, i, e = T.axis.remap("SSSS", loops)
                if i < length(Offsets, b):
                    dV[Offsets[b] + i, h, e] = T.Cast(dtype, ForV[b, h, i, e] * (1 / longest))

    return main
