"""Attention and its relatives, stage by stage as their formulas read. Sums are float32."""

from tvm import te, tirx
from tvm.script import tirx as T

from autosched.errors import ArgumentError
from autosched.tir import ir

_WIDE = "float32"


def attention(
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
    out_dtype: str | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: bool = False,
    causal: bool = False,
    window: int | None = None,
    padded: bool = False,
    lse: bool = False,
) -> tirx.PrimFunc:
    """softmax(scale * Q @ K.T) @ V. The arguments are Q, K, V, [Bias], [Lengths], Out and [Lse].

    Scores are scaled, capped by softcap * tanh(score / softcap), biased by Bias[head, query, key]
    and masked with the lowest float32, in that order. The last query lines up with the last key.
    A query sees keys no later than itself if `causal`, at most `window` away, and, if `padded`,
    before Lengths[batch]. Lse[batch, head, query] is the log-sum-exp of its scores, in float32.
    """
    kv_heads, value_size = kv_heads or heads, value_size or head_size
    check_heads(layout, heads, kv_heads)
    order, sharing = 1 if layout == "bhsd" else -1, heads // kv_heads

    def laid_out(
        b: ir.Expr, head: ir.Expr, token: ir.Expr, feature: ir.Expr
    ) -> tuple[ir.Expr, ...]:
        return b, *(head, token)[::order], feature

    q = te.placeholder(laid_out(batch, heads, queries, head_size), dtype, "Q")
    k = te.placeholder(laid_out(batch, kv_heads, keys, head_size), dtype, "K")
    v = te.placeholder(laid_out(batch, kv_heads, keys, value_size), dtype, "V")
    added, lengths = (
        te.placeholder((heads, queries, keys), dtype, "Bias"),
        te.placeholder((batch,), "int32", "Lengths"),
    )
    d, shape = te.reduce_axis((0, head_size), "d"), (batch, heads, queries, keys)
    products = te.compute(
        shape,
        lambda b, h, i, j: te.sum(
            q[laid_out(b, h, i, d)].astype(_WIDE)
            * k[laid_out(b, h // sharing, j, d)].astype(_WIDE),
            axis=d,
        ),
        "Products",
    )

    def score(b: ir.Expr, h: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        value = products[b, h, i, j] * (head_size**-0.5 if scale is None else scale)
        value = value if softcap is None else softcap * te.tanh(value / softcap)
        value = value + added[h, i, j].astype(_WIDE) if bias else value
        seen = sees(i + (keys - queries), j, causal, window, lengths[b] if padded else None)
        return tirx.if_then_else(tirx.all(*seen), value, tirx.min_value(_WIDE)) if seen else value

    scores = te.compute(shape, score, "Scores")
    m, s, r = (te.reduce_axis((0, keys), "j") for _ in range(3))
    top = te.compute(shape[:3], lambda b, h, i: te.max(scores[b, h, i, m], axis=m), "Max")
    exp = te.compute(shape, lambda b, h, i, j: te.exp(scores[b, h, i, j] - top[b, h, i]), "Exp")
    total = te.compute(shape[:3], lambda b, h, i: te.sum(exp[b, h, i, s], axis=s), "Sum")
    weights = te.compute(
        shape, lambda b, h, i, j: (exp[b, h, i, j] / total[b, h, i]).astype(dtype), "Weights"
    )
    mixed = te.compute(
        (batch, heads, queries, value_size),
        lambda b, h, i, e: te.sum(
            weights[b, h, i, r].astype(_WIDE) * v[laid_out(b, h // sharing, r, e)].astype(_WIDE),
            axis=r,
        ),
        "Mixed",
    )
    out = te.compute(
        laid_out(batch, heads, queries, value_size),
        lambda b, x, y, e: mixed[laid_out(b, x, y, e)].astype(out_dtype or dtype),
        "Out",
    )
    logs = te.compute(shape[:3], lambda b, h, i: te.log(total[b, h, i]) + top[b, h, i], "Lse")
    return te.create_prim_func([q, k, v, *[added] * bias, *[lengths] * padded, out, *[logs] * lse])


def check_heads(layout: str, heads: int, kv_heads: int) -> None:
    if layout not in ("bhsd", "bshd") or heads % kv_heads:
        raise ArgumentError(
            f'layout is "bhsd" or "bshd", and kv_heads divides heads; here they are {layout!r}, '
            f"{kv_heads} and {heads}."
        )


def sees(
    own: ir.Expr, j: ir.Expr, causal: bool, window: int | None, length: ir.Expr | None
) -> list[ir.Expr]:
    """What must hold for the query that lines up with key `own` to see key `j`."""
    seen = [j <= own] * causal + ([] if length is None else [j < length])
    return seen + ([] if window is None else [own - j <= window, j - own <= window])


def hstu_sees(
    i: ir.Expr, j: ir.Expr, n: ir.Expr, targets: ir.Expr, window: int | None, contextual: int
) -> ir.Expr:
    mine, theirs = (tirx.min(x, n - targets) for x in (i, j))
    if contextual:
        mine, theirs = (tirx.max(x - (contextual - 1), 0) for x in (mine, theirs))
    seen = tirx.any(tirx.EQ(i, j), mine > theirs)
    seen = seen if window is None else tirx.all(seen, mine - theirs <= window)
    return tirx.any(seen, tirx.all(i < contextual, j < n - targets)) if contextual else seen


def hstu_attention(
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
    """Out[i] = sum of silu(alpha * Q[i] . K[j]) / longest * V[j], over the j that i sees.

    The arguments are Q, K, V, Offsets, Targets and Out. Sequence b is rows Offsets[b] up to
    Offsets[b + 1] of [tokens, heads, head_size], at most `longest` of them; other rows of Out are
    left alone. A token sees itself and earlier positions, at most `window` back. The last
    Targets[b] tokens share one position, and so do the first `contextual`, which also see every
    token that is no target. `alpha` defaults to 1 / head_size.
    """
    shape, square = (tokens, heads, head_size), (sequences, heads, longest, longest)
    scale = 1 / head_size if alpha is None else alpha

    def length(offsets: ir.Buffer, b: ir.Expr) -> ir.Expr:
        return offsets[b + 1] - offsets[b]

    def token(
        x: ir.Buffer, offsets: ir.Buffer, b: ir.Expr, h: ir.Expr, i: ir.Expr, d: ir.Expr
    ) -> ir.Expr:
        element = tirx.if_then_else(
            i < length(offsets, b), x[offsets[b] + i, h, d], tirx.const(0, dtype)
        )
        return element.astype(_WIDE)

    def weight(product: ir.Expr, n: ir.Expr, targets: ir.Expr, i: ir.Expr, j: ir.Expr) -> ir.Expr:
        seen = hstu_sees(i, j, n, targets, window, contextual)
        x = product * scale
        value = tirx.if_then_else(tirx.all(j < n, seen), x * tirx.sigmoid(x) / longest, 0.0)
        return value.astype(dtype)

    @T.prim_func(s_tir=True)
    def main(
        Q: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        K: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        V: T.Buffer(shape, dtype),  # type: ignore[valid-type]
        Offsets: T.Buffer((sequences + 1,), "int32"),  # type: ignore[valid-type]
        Targets: T.Buffer((sequences,), "int32"),  # type: ignore[valid-type]
        Out: T.Buffer(shape, dtype),  # type: ignore[valid-type]
    ) -> None:
        Products = T.sblock_alloc_buffer(square, _WIDE)
        Weights = T.sblock_alloc_buffer(square, dtype)
        Mixed = T.sblock_alloc_buffer((sequences, heads, longest, head_size), _WIDE)
        for loops in T.grid(sequences, heads, longest, longest, head_size):
            with T.sblock("Products"):
                b, h, i, j, d = T.axis.remap("SSSSR", loops)
                with T.init():
                    Products[b, h, i, j] = T.float32(0)
                Products[b, h, i, j] += token(Q, Offsets, b, h, i, d) * token(
                    K, Offsets, b, h, j, d
                )
        for loops in T.grid(sequences, heads, longest, longest):
            with T.sblock("Weights"):
                b, h, i, j = T.axis.remap("SSSS", loops)
                Weights[b, h, i, j] = weight(
                    Products[b, h, i, j], length(Offsets, b), Targets[b], i, j
                )
        for loops in T.grid(sequences, heads, longest, head_size, longest):
            with T.sblock("Mixed"):
                b, h, i, e, j = T.axis.remap("SSSSR", loops)
                with T.init():
                    Mixed[b, h, i, e] = T.float32(0)
                Mixed[b, h, i, e] += T.Cast(_WIDE, Weights[b, h, i, j]) * token(
                    V, Offsets, b, h, j, e
                )
        for loops in T.grid(sequences, heads, longest, head_size):
            with T.sblock("Out"):
                b, h, i, e = T.axis.remap("SSSS", loops)
                if i < length(Offsets, b):
                    Out[Offsets[b] + i, h, e] = T.Cast(dtype, Mixed[b, h, i, e])

    return main
