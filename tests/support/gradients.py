"""Chains whose weights come from several products, each with its answer in NumPy."""

import numpy as np
from scipy import special
from tvm import te, tirx, topi

from benchmarks.functions.gradients import AttentionGradient
from tests.support.chains import LOWEST, Chained
from tests.support.programs import FLOAT, HALF


class Gradient:
    def __init__(self, *sizes, **options):
        self.kind = AttentionGradient(*sizes, HALF, **options)
        self.func = self.kind.func()

    def arguments(self):
        """With the output and the log-sum-exp of a true forward pass."""
        kind, rng = self.kind, np.random.default_rng(0)
        shapes = (tuple(map(int, each.shape)) for each in self.func.params)
        q, k, v, y, dy, _, *results = (rng.standard_normal(x).astype(HALF) for x in shapes)
        scores = self._scores(self._by_head(q), self._by_head(k))[0]
        y[...] = (special.softmax(scores, -1) @ self._by_head(v)).transpose(kind.stored(0, 1, 2))
        return [q, k, v, y, dy, special.logsumexp(scores, -1).astype(FLOAT), *results]

    def check(self, run, arrays=None):
        kind, arrays = self.kind, arrays or self.arguments()
        q, k, v, y, dy = map(self._by_head, arrays[:5])
        scores, slope = self._scores(q, k)
        p = np.exp(scores - arrays[5][..., None])
        ds = p * (dy @ v.mT - (y * dy).sum(-1, keepdims=True)) * slope
        shared = (x.reshape(-1, kind.sharing, *x.shape[1:]).sum(1) for x in (ds.mT @ q, p.mT @ dy))
        run(*arrays)
        for got, want in zip(arrays[6:], (ds @ k, *shared), strict=True):
            want, floor = want.transpose(kind.stored(0, 1, 2)), 4e-3 * np.sqrt(np.mean(want**2))
            np.testing.assert_allclose(got.astype("float64"), want, rtol=4e-3, atol=floor)

    def _by_head(self, x):
        x = x.astype("float64").transpose(self.kind.stored(0, 1, 2))
        return x.repeat(self.kind.heads // len(x), 0)

    def _scores(self, q, k):
        """And their derivative by the products."""
        kind, slope = self.kind, self.kind.size**-0.5
        scores = q @ k.mT * slope
        if cap := kind.softcap:
            scores, slope = cap * np.tanh(scores / cap), slope / np.cosh(scores / cap) ** 2
        for seen in kind.sees(*np.indices(scores.shape[1:])):
            scores = np.where(seen, scores, LOWEST)
        return scores, slope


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
    "dense": Gradient(2, 70, 50, 64, causal=False, tokens_first=True),
    "grouped": Gradient(4, 80, 80, 32, sharing=2),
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
