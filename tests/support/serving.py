"""Attention and products as a server runs them, each with its answer in NumPy."""

import numpy as np
from scipy import special
from tvm import te, tirx

from autosched import workloads
from autosched.intrinsics.catalog import select
from tests.support import fused, programs
from tests.support.chains import LOWEST, Chained, attention
from tests.support.programs import FLOAT, HALF


class Paged(Chained):
    """Past a sequence's length, the table holds -1 and the caches NaN."""

    def __init__(self, lengths, heads, longest, size, dtype=HALF, **options):
        self.lengths, self.longest, self.options = lengths, longest, {"page": 16} | options
        page, batch = self.options["page"], len(lengths)
        listed = -(-longest // page)
        table = np.random.default_rng(1).permutation(batch * listed).reshape(batch, listed)
        table[np.arange(listed) * page >= np.reshape(lengths, (-1, 1))] = -1
        func = workloads.paged_attention(batch, heads, longest, size, dtype, **self.options)
        super().__init__(func, self._answer, [table, lengths])

    def arguments(self, spread=1):
        _, *caches, table, _, _ = arrays = super().arguments(spread)
        for cache in map(self._by_token, caches):
            is_used = np.zeros(cache.shape[:2], bool)
            for b in range(len(table)):
                is_used[self._places(table, b)] = True
            cache[~is_used] = np.nan
        return arrays

    def _by_token(self, cache):
        return cache.swapaxes(1, 2) if self.options.get("layout") == "hnd" else cache

    def _places(self, table, b):
        page, within = np.divmod(np.arange(self.lengths[b]), self.options["page"])
        return table[b, page], within

    def _answer(self, q, *rest):
        *caches, table, _, out = rest
        expected, (_, queries, heads, size) = np.zeros(out.shape), q.shape
        for b, length in filter(lambda pair: pair[1], enumerate(self.lengths)):
            k, v = (self._by_token(caches[n])[self._places(table, b)] for n in (0, -1))
            k, v = (x.repeat(heads // x.shape[1], 1) for x in (k, v[..., : out.shape[-1]]))
            seen = np.arange(length) <= length - queries + np.arange(queries)[:, None, None]
            scores = np.where(seen, np.einsum("ihd,jhd->ihj", q[b], k) * size**-0.5, LOWEST)
            expected[b] = np.einsum("ihj,jhd->ihd", special.softmax(scores, -1), v)
        return expected


def unguarded(shape, place, page, size=32, longest=128, index="int32"):
    """Two sequences of four heads read two, of a cache whose element `place` gives."""
    q, table = te.placeholder((2, 4, size), HALF), te.placeholder((2, longest // page), index)
    cache, d = te.placeholder(shape, HALF), te.reduce_axis((0, size))
    m, s, r = (te.reduce_axis((0, longest)) for _ in range(3))

    def token(cache, table, which, b, h, j, d):
        return cache[place(which, table[b, j // page], j % page, h // 2, d)]

    def dot(a, b, axis):
        return te.sum(a.astype(FLOAT) * b.astype(FLOAT), axis=axis)

    x = te.compute(
        (2, 4, longest), lambda b, h, j: dot(q[b, h, d], token(cache, table, 0, b, h, j, d), d)
    )
    top = te.compute((2, 4), lambda b, h: te.max(x[b, h, m], axis=m))
    exp = te.compute(x.shape, lambda b, h, j: tirx.exp(x[b, h, j] - top[b, h]))
    total = te.compute((2, 4), lambda b, h: te.sum(exp[b, h, s], axis=s))
    weights = te.compute(x.shape, lambda b, h, j: (exp[b, h, j] / total[b, h]).astype(HALF))
    out = te.compute(
        q.shape, lambda b, h, e: dot(weights[b, h, r], token(cache, table, 1, b, h, r, e), r)
    )

    def answer(q, cache, table, _):
        k, v = (token(cache, table, n, *np.indices((2, 4, longest, size))) for n in range(2))
        weights = special.softmax(np.einsum("bhd,bhjd->bhj", q, k), -1)
        return np.einsum("bhj,bhjd->bhd", weights, v)

    pages = np.random.default_rng(1).permutation(2 * longest // page).reshape(2, -1)
    return Chained(te.create_prim_func([q, cache, table, out]), answer, [pages])


PAGED = {
    "pages_of_16": Paged([150, 0, 64], 4, 160, 32, kv_heads=2),
    "heads_first": Paged([200, 17], 4, 200, 64, "bfloat16", kv_heads=2, page=24, layout="hnd"),
    "several_queries": Paged([130, 3], 4, 256, 16, kv_heads=2, page=128, queries=3),
    "one_cache": unguarded((2, 8, 32, 2, 32), lambda n, p, j, h, d: (n, p, j, h, d), 32),
    "slots": unguarded(
        (256, 128), lambda n, p, j, h, d: (p * 16 + j, (2 * n + h) * 32 + d), 16, index="int64"
    ),
}
BY_THREADS = {
    "pages_of_1": Paged([100, 7], 2, 100, 32, kv_heads=1, page=1),
    "keys_innermost": unguarded((16, 2, 2, 32, 16), lambda n, p, j, h, d: (p, n, h, d, j), 16),
}
WIDE = {
    "latent": Paged([150, 70], 20, 192, 576, "bfloat16", kv_heads=1, page=64, latent=512),
    "narrow_latent": Paged([100], 8, 128, 96, kv_heads=1, latent=64),
    "heads_of_320": attention(1, 1, 80, 80, 320, causal=True),
    "heads_of_512": attention(1, 1, 20, 90, 512),
    "deep_keys": attention(1, 1, 70, 64, 400, value_size=72),
}
SERVING = PAGED | BY_THREADS | WIDE

_SHARED, _REGISTERS = "nvidia.wgmma.shared", "nvidia.wgmma.registers"
_MMA = {"intrinsic": [each.name for each in select("nvidia.mma")]}
"""Only a family with roles tells the rules of clusters, so that is pinned and not selected."""
_TILE = {"repeat_rows": 1, "repeat_columns": 2, "group_rows": 1, "group_columns": 1}
_THIN = _TILE | {"swap": True}
IN_CLUSTERS = {
    "few_rows": (programs.matmul(9, 72, 128, HALF, "nt"), _SHARED, _THIN | {"split_k": 4}),
    "three_parts": (programs.matmul(9, 72, 104, HALF, "nt"), _SHARED, _THIN | {"split_k": 3}),
    "ragged_depth": (
        programs.linear_gelu(70, 32, 264),
        _SHARED,
        _TILE | {"split_k": 8, "group_rows": 2, "store": "tma", "tma": True},
    ),
    "by_threads": (
        programs.matmul(20, 24, 72, HALF, "nn", batch=2),
        _REGISTERS,
        _TILE | {"split_k": 2, "swap": False, "tma": False, "store": "direct"},
    ),
    "gated": (fused.gated(4, 64, 128), _SHARED, {"split_k": 2, "fusion": "products", "swap": True}),
    "block_scaled": (
        fused.block_scaled(m=16, n=64),
        _SHARED,
        _TILE | {"split_k": 4, "fusion": "products"},
    ),
    "int4_weights": (
        programs.int4_weights(9, 40, 512),
        _REGISTERS,
        _THIN | {"split_k": 2, "steps": 4, "late_a": True},
    ),
    "in_place": (programs.accumulate(), "nvidia", _MMA | {"split_k": 2, "store": "direct"}),
    "integers": (
        programs.matmul(40, 32, 288, "int8", "nt"),
        "nvidia",
        _MMA | _TILE | {"split_k": 4, "group_rows": 2, "store": "staged"},
    ),
}
"""Each with its family of intrinsics, and pins."""
