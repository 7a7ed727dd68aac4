"""Recurrences on a matrix, as their papers state them."""

from tvm.script import tirx as T

F = "float32"


def retention(heads, steps, depth, width, dtype="bfloat16"):
    """Mamba-2's: one decay for each step, given by its logarithm."""

    @T.prim_func(s_tir=True)
    def func(
        Q: T.Buffer((heads, steps, depth), dtype),
        K: T.Buffer((heads, steps, depth), dtype),
        V: T.Buffer((heads, steps, width), dtype),
        LogDecay: T.Buffer((heads, steps), F),
        Y: T.Buffer((heads, steps, width), dtype),
    ):
        for head, column in T.grid(heads, width):
            with T.sblock("Y"):
                h, c = T.axis.remap("SS", [head, column])
                S, total = T.sblock_alloc_buffer((depth,), F), T.sblock_alloc_buffer((1,), F)
                for r in range(depth):
                    S[r] = T.float32(0)
                for t in range(steps):
                    total[0] = T.float32(0)
                    for r in range(depth):
                        gain: T.let = T.Cast(F, K[h, t, r]) * T.Cast(F, V[h, t, c])
                        S[r] = T.exp(LogDecay[h, t]) * S[r] + gain
                        total[0] += T.Cast(F, Q[h, t, r]) * S[r]
                    Y[h, t, c] = T.Cast(dtype, total[0])

    return func


def gated_linear_attention(batch, heads, steps, depth, width, dtype="bfloat16"):
    """A decay for each channel, heads inside steps, and a first and a last state."""

    @T.prim_func(s_tir=True)
    def func(
        Q: T.Buffer((batch, steps, heads, depth), dtype),
        K: T.Buffer((batch, steps, heads, depth), dtype),
        V: T.Buffer((batch, steps, heads, width), dtype),
        LogDecay: T.Buffer((batch, steps, heads, depth), dtype),
        First: T.Buffer((batch, heads, depth, width), F),
        Y: T.Buffer((batch, steps, heads, width), dtype),
        Last: T.Buffer((batch, heads, depth, width), F),
    ):
        for sequence, head, column in T.grid(batch, heads, width):
            with T.sblock("Y"):
                b, h, c = T.axis.remap("SSS", [sequence, head, column])
                total = T.sblock_alloc_buffer((1,), F)
                for r in range(depth):
                    Last[b, h, r, c] = First[b, h, r, c]
                for t in range(steps):
                    for r in range(depth):
                        Last[b, h, r, c] *= T.exp(T.Cast(F, LogDecay[b, t, h, r]))
                        Last[b, h, r, c] += T.Cast(F, K[b, t, h, r]) * T.Cast(F, V[b, t, h, c])
                    total[0] = T.float32(0)
                    for r in range(depth):
                        total[0] += (
                            T.Cast(F, Q[b, t, h, r]) * T.float32(depth**-0.5) * Last[b, h, r, c]
                        )
                    Y[b, t, h, c] = T.Cast(dtype, total[0])

    return func


def normalised_linear_attention(heads, steps, depth, width, dtype="bfloat16"):
    """No decay. A second state sums the keys' features, for the denominator."""

    def feature(x):
        return T.if_then_else(x > 0, x + 1, T.exp(x))

    @T.prim_func(s_tir=True)
    def func(
        Q: T.Buffer((heads, steps, depth), dtype),
        K: T.Buffer((heads, steps, depth), dtype),
        V: T.Buffer((heads, steps, width), dtype),
        Y: T.Buffer((heads, steps, width), dtype),
    ):
        S = T.sblock_alloc_buffer((heads, depth, width), F)
        Z = T.sblock_alloc_buffer((heads, depth), F)
        Above, Below = T.sblock_alloc_buffer((heads, width), F), T.sblock_alloc_buffer((heads,), F)
        for head in range(heads):
            with T.sblock("Y"):
                h = T.axis.spatial(heads, head)
                for r in range(depth):
                    Z[h, r] = T.float32(0)
                    for c in range(width):
                        S[h, r, c] = T.float32(0)
                for t in range(steps):
                    Below[h] = T.float32(0)
                    for c in range(width):
                        Above[h, c] = T.float32(0)
                    for r in range(depth):
                        key: T.let = feature(T.Cast(F, K[h, t, r]))
                        query: T.let = feature(T.Cast(F, Q[h, t, r]))
                        Z[h, r] += key
                        Below[h] += query * Z[h, r]
                        for c in range(width):
                            S[h, r, c] += key * T.Cast(F, V[h, t, c])
                            Above[h, c] += query * S[h, r, c]
                    for c in range(width):
                        Y[h, t, c] = T.Cast(dtype, Above[h, c] / (Below[h] + T.float32(1e-6)))

    return func
