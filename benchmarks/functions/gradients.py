"""Attention's backward pass, stage by stage as its formulas read."""

from dataclasses import dataclass

from tvm import te, tirx


def _dot(a, b, *axes):
    return te.sum(a.astype("float32") * b.astype("float32"), axis=list(axes))


@dataclass(frozen=True)
class AttentionGradient:
    """Takes Q, K, V, the output, its gradient and the log-sum-exp, and gives dQ, dK and dV. The
    last query lines up with the last key."""

    heads: int
    queries: int
    keys: int
    size: int
    dtype: str = "bfloat16"
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sharing: int = 1
    """Heads that have the same keys and values."""
    tokens_first: bool = False

    def sees(self, query, key) -> list:
        back = query + (self.keys - self.queries) - key
        return [back >= 0] * self.causal + ([] if self.window is None else [back <= self.window])

    def stored(self, head, token, feature) -> tuple:
        return (token, head, feature) if self.tokens_first else (head, token, feature)

    def func(self) -> tirx.PrimFunc:
        at, dtype, sharing, scale = self.stored, self.dtype, self.sharing, self.size**-0.5
        square, shared = (self.heads, self.queries, self.keys), self.heads // sharing
        q, y, dy = (te.placeholder(at(*square[:2], self.size), dtype, x) for x in ("Q", "Y", "dY"))
        k, v = (te.placeholder(at(shared, self.keys, self.size), dtype, x) for x in "KV")
        lse = te.placeholder(square[:2], "float32", "Lse")

        def with_keys(x, z, name):
            d = te.reduce_axis((0, self.size), "d")
            return te.compute(
                square, lambda h, i, j: _dot(x[at(h, i, d)], z[at(h // sharing, j, d)], d), name
            )

        def capped(*place):
            x, cap = products[place] * scale, self.softcap
            return x if cap is None else cap * te.tanh(x / cap)

        def weight(h, i, j):
            x, seen = capped(h, i, j), self.sees(i, j)
            x = tirx.if_then_else(tirx.all(*seen), x, tirx.min_value("float32")) if seen else x
            return te.exp(x - lse[h, i])

        def of_scores(h, i, j):
            x = p[h, i, j] * (dp[h, i, j] - delta[h, i]) * scale
            if self.softcap:
                x *= 1 - capped(h, i, j) * capped(h, i, j) / self.softcap**2
            return x.astype(dtype)

        def over_queries(x, z, name):
            r, i = te.reduce_axis((0, sharing), "r"), te.reduce_axis((0, self.queries), "i")

            def total(g, j, e):
                h = g * sharing + r if sharing > 1 else g
                return _dot(x[h, i, j].astype(dtype), z[at(h, i, e)], *[r] * (sharing > 1), i)

            return te.compute((shared, self.keys, self.size), total, name)

        def result(x):
            return te.compute(at(*x.shape), lambda *i: x[at(*i)].astype(dtype), f"{x.name}_out")

        d, j = te.reduce_axis((0, self.size), "d"), te.reduce_axis((0, self.keys), "j")
        products, dp = with_keys(q, k, "Products"), with_keys(dy, v, "dP")
        p = te.compute(square, weight, "P")
        delta = te.compute(
            lse.shape, lambda h, i: _dot(y[at(h, i, d)], dy[at(h, i, d)], d), "Delta"
        )
        ds = te.compute(square, of_scores, "dS")
        dq = te.compute(
            (*square[:2], self.size),
            lambda h, i, e: _dot(ds[h, i, j], k[at(h // sharing, j, e)], j),
            "dQ",
        )
        results = map(result, (dq, over_queries(ds, q, "dK"), over_queries(p, dy, "dV")))
        return te.create_prim_func([q, k, v, y, dy, lse, *results])
