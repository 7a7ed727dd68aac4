"""Chains whose weights come from several products, each with its answer in NumPy."""

import numpy as np
from scipy import special
from tvm import te, tirx, topi
from tvm.ir import Call

from autosched import workloads
from autosched.tir import ir
from tests.support.chains import LOWEST, Chained
from tests.support.programs import FLOAT, HALF


def _masked_before_exp(node):
    if not ir.is_choice(node):
        return node
    seen, (power,) = node.args[0], node.args[1].args
    return tirx.exp(tirx.if_then_else(seen, power.a, tirx.min_value(FLOAT)) - power.b)


class Gradient:
    """Attention's, with masked scores at the lowest float32, as much training code has them."""

    def __init__(self, heads, queries, keys, size, causal=True, **options):
        func = workloads.attention_backward(1, heads, queries, keys, size, causal=causal, **options)
        self.func = func.with_body(ir.rewrite(func.body, Call, _masked_before_exp))
        self._heads, self._causal, self._options = heads, causal, options
        self._order = (1, 0, 2) if options.get("layout") == "bshd" else (0, 1, 2)

    def arguments(self):
        """With the output and the log-sum-exp of a true forward pass."""
        rng, shapes = np.random.default_rng(0), map(ir.shape_of, self.func.params)
        q, k, v, y, _, dy, *results = (rng.standard_normal(x).astype(HALF) for x in shapes)
        scores = self._scores(self._by_head(q), self._by_head(k))[0]
        y[...] = (special.softmax(scores, -1) @ self._by_head(v)).transpose(self._order)
        return [q, k, v, y, special.logsumexp(scores, -1).astype(FLOAT)[None], dy, *results]

    def check(self, run, arrays=None):
        arrays, shared = arrays or self.arguments(), self._options.get("kv_heads", self._heads)
        q, k, v, y, dy = map(self._by_head, (*arrays[:4], arrays[5]))
        scores, slope = self._scores(q, k)
        p = np.exp(scores - arrays[4][0, ..., None])
        ds = p * (dy @ v.mT - (y * dy).sum(-1, keepdims=True)) * slope
        summed = (x.reshape(shared, -1, *x.shape[1:]).sum(1) for x in (ds.mT @ q, p.mT @ dy))
        run(*arrays)
        for got, want in zip(arrays[6:], (ds @ k, *summed), strict=True):
            want, floor = want.transpose(self._order), 4e-3 * np.sqrt(np.mean(want**2))
            np.testing.assert_allclose(got[0].astype("float64"), want, rtol=4e-3, atol=floor)

    def _by_head(self, x):
        x = x[0].astype("float64").transpose(self._order)
        return x.repeat(self._heads // len(x), 0)

    def _scores(self, q, k):
        """And their derivative by the products."""
        slope = q.shape[-1] ** -0.5
        scores = q @ k.mT * slope
        if cap := self._options.get("softcap"):
            scores, slope = cap * np.tanh(scores / cap), slope / np.cosh(scores / cap) ** 2
        (queries, keys), (query, key) = scores.shape[1:], np.indices(scores.shape[1:])
        back = query + keys - queries - key
        is_near = abs(back) <= self._options.get("window", np.inf)
        return np.where(is_near & ((back >= 0) | (not self._causal)), scores, LOWEST), slope


def of_products(depths, weigh, answer, rows=70, keys=170):
    """Every other product has its keys innermost."""
    lefts = [te.placeholder((2, rows, n), HALF) for n in depths]
    orders = [(1, -1)[n % 2] for n in range(len(depths))]
    rights = [
        te.placeholder((2, *(keys, n)[::x]), HALF) for n, x in zip(depths, orders, strict=True)
    ]
    values, j = te.placeholder((2, keys, 24), HALF), te.reduce_axis((0, keys))

    def product(a, b, order):
        d = te.reduce_axis((0, a.shape[2]))
        return te.compute(
            (2, rows, keys),
            lambda h, i, n: te.sum(
                a[h, i, d].astype(FLOAT) * b(h, *(n, d)[::order]).astype(FLOAT), axis=d
            ),
        )

    weights = weigh(*map(product, lefts, rights, orders))
    out = te.compute(
        (2, rows, 24),
        lambda h, i, e: te.sum(
            weights[h, i, j].astype(HALF).astype(FLOAT) * values[h, j, e].astype(FLOAT), axis=j
        ),
    )

    def answered(*arrays):
        pairs = zip(arrays, arrays[len(depths) :], orders, strict=False)
        return answer(*(a @ (b.mT if x == 1 else b) for a, b, x in pairs)) @ arrays[-2]

    return Chained(te.create_prim_func([*lefts, *rights, values, out]), answered)


GRADIENTS = {
    "causal": Gradient(2, 150, 150, 32),
    "capped_window": Gradient(1, 100, 170, 40, window=40, softcap=2.0),
    "dense": Gradient(2, 70, 50, 64, causal=False, layout="bshd"),
    "grouped": Gradient(4, 80, 80, 32, kv_heads=2),
}
OF_PRODUCTS = {
    "gated": of_products(
        (32, 24), lambda x, y: x * topi.sigmoid(x) * y, lambda x, y: x * special.expit(x) * y
    ),
    "added_mask": of_products(
        (16, 16),
        lambda x, y: te.compute(
            x.shape,
            lambda h, i, j: te.exp(x[h, i, j] / 8 + tirx.Select(j <= i, 0.0, -np.inf)) * y[h, i, j],
        ),
        lambda x, y: np.tril(np.exp(x / 8) * y),
    ),
    "softmax_of_three": of_products(
        (32, 16, 48),
        lambda x, y, z: topi.nn.softmax(x * topi.sigmoid(y) + topi.tanh(z)),
        lambda x, y, z: special.softmax(x * special.expit(y) + np.tanh(z), -1),
    ),
}
