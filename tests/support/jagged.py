"""Products that conditions leave partly empty, each with its answer in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import te, tirx
from tvm.script import tirx as T

from autosched.tir import ir

HALF, FLOAT = "float16", "float32"
UNTOUCHED = 77
LENGTHS = (150, 0, 7, 64, 0)


class Jagged(NamedTuple):
    func: tirx.PrimFunc
    """Of X, W, integers and Y."""
    integers: list[int]
    answer: Callable
    """Takes X and W in float64, and writes into Y."""
    spoil: Callable = lambda x, w: None
    """Puts NaNs where the function does not read."""

    def check(self, run):
        rng, params = np.random.default_rng(0), self.func.params
        x, w = (rng.standard_normal(ir.shape_of(p)).astype(str(p.dtype)) for p in params[:2])
        got = np.full(ir.shape_of(params[3]), UNTOUCHED, str(params[3].dtype))
        self.spoil(x, w)
        self.answer(x.astype("float64"), w.astype("float64"), want := got.astype("float64"))
        run(x, w, np.array(self.integers, str(params[2].dtype)), got)
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3, equal_nan=False)


def _or_zero(condition, value):
    return tirx.if_then_else(condition, value, tirx.const(0, HALF))


def _guarded(shapes, grid, a, b, guard, place, value=None, integers="int32"):
    """`if guard: Y[place] = value(Sum)`, where Sum[e, i, j] adds up a * b over the grid's K."""
    (xs, ws, ns, ys), (count, m, n, k) = shapes, grid
    value = value or (lambda total, *_: total)

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer(xs, HALF),
        W: T.Buffer(ws, HALF),
        N: T.Buffer(ns, integers),
        Y: T.Buffer(ys, HALF),
    ):
        Sum = T.sblock_alloc_buffer((count, m, n), FLOAT)
        for loops in T.grid(count, m, n, k):
            with T.sblock("Sum"):
                e, i, j, r = T.axis.remap("SSSR", loops)
                with T.init():
                    Sum[e, i, j] = T.float32(0)
                Sum[e, i, j] += T.Cast(FLOAT, a(X, N, e, i, r)) * T.Cast(FLOAT, b(W, N, e, j, r))
        for loops in T.grid(count, m, n):
            with T.sblock("Y"):
                e, i, j = T.axis.remap("SSS", loops)
                if guard(N, e, i, j):
                    Y[place(N, e, i, j)] = T.Cast(HALF, value(Sum[e, i, j], W, Y, e, i, j))

    return func


def _spans(lengths):
    """The offsets, each batch's slice, and a total that leaves some rows over."""
    offsets = np.cumsum([3, *lengths]).tolist()
    return offsets, list(enumerate(map(slice, offsets, offsets[1:]))), offsets[-1] // 8 * 8 + 16


def _rows(X, N, e, i, r):
    return _or_zero(i < N[e + 1] - N[e], X[N[e] + i, r])


def _own(W, N, e, j, r):
    return W[e, j, r]


def experts(lengths=LENGTHS, n=64, k=80, integers="int32", biased=False):
    (offsets, spans, m), count = _spans(lengths), len(lengths)

    def answer(x, w, y):
        for e, rows in spans:
            total = x[rows] @ w[e].T
            y[rows] = np.maximum(total + w[e, :, 0], 0) if biased else total

    def activated(total, W, Y, e, i, j):
        return tirx.max(total + W[e, j, 0].astype(FLOAT), 0.0)

    func = _guarded(
        ((m, k), (count, n, k), (count + 1,), (m, n)),
        (count, m, n, k),
        _rows,
        _own,
        lambda N, e, i, j: i < N[e + 1] - N[e],
        lambda N, e, i, j: (N[e] + i, j),
        activated if biased else None,
        integers,
    )
    return Jagged(func, offsets, answer, lambda x, w: x[offsets[-1] :].fill(np.nan))


def experts_by_range(lengths=LENGTHS, n=64, k=80):
    """Rows keep their own numbers, and only the store has a condition."""
    plain, count, (_, _, m) = experts(lengths, n, k), len(lengths), _spans(lengths)
    func = _guarded(
        ((m, k), (count, n, k), (count + 1,), (m, n)),
        (count, m, n, k),
        lambda X, N, e, i, r: X[i, r],
        _own,
        lambda N, e, i, j: tirx.all(N[e] <= i, i < N[e + 1]),
        lambda N, e, i, j: (i, j),
    )
    return plain._replace(func=func)


def overlapping_rows(m=64, n=32, k=32):
    """Each batch writes one row more than its own."""
    return _guarded(
        ((m, k), (3, n, k), (4,), (m, n)),
        (3, m, n, k),
        _rows,
        _own,
        lambda N, e, i, j: i <= N[e + 1] - N[e],
        lambda N, e, i, j: (N[e] + i, j),
    )


def jagged_columns(lengths=LENGTHS, m=72, k=80):
    (offsets, spans, n), count = _spans(lengths), len(lengths)

    def answer(x, w, y):
        for e, columns in spans:
            y[:, columns] = x[e] @ w[columns].T

    func = _guarded(
        ((count, m, k), (n, k), (count + 1,), (m, n)),
        (count, m, n, k),
        _own,
        _rows,
        lambda N, e, i, j: j < N[e + 1] - N[e],
        lambda N, e, i, j: (i, N[e] + j),
    )
    return Jagged(func, offsets, answer)


def padded_batch(lengths=LENGTHS, m=160, n=64, k=80):
    """All sequences share the weights."""
    count = len(lengths)

    def answer(x, w, y):
        for e, length in enumerate(lengths):
            y[e, : max(length, 0)] = x[e, : max(length, 0)] @ w.T

    func = _guarded(
        ((count, m, k), (n, k), (count,), (count, m, n)),
        (count, m, n, k),
        _own,
        lambda W, N, e, j, r: W[j, r],
        lambda N, e, i, j: i < N[e],
        lambda N, e, i, j: (e, i, j),
    )
    return Jagged(func, list(lengths), answer)


def triangular_result(m=200, k=80):
    """The lower half is added to, as by syrk."""

    def answer(x, w, y):
        y += np.tril(x @ w.T)

    func = _guarded(
        ((m, k), (m, k), (1,), (m, m)),
        (1, m, m, k),
        lambda X, N, e, i, r: X[i, r],
        lambda W, N, e, j, r: W[j, r],
        lambda N, e, i, j: j <= i,
        lambda N, e, i, j: (i, j),
        lambda total, W, Y, e, i, j: total + Y[i, j].astype(FLOAT),
    )
    return Jagged(func, [0], answer)


def masked_rows(m=72, n=40, k=32):
    """A flag for each row skips nothing, and must not be read past the last row."""
    flags = np.arange(m) % 3

    def answer(x, w, y):
        y[flags > 0] = x[flags > 0] @ w.T

    def plain(X, N, e, i, r):
        return X[i, r]

    shapes, grid = ((m, k), (n, k), (m,), (m, n)), (1, m, n, k)
    func = _guarded(shapes, grid, plain, plain, lambda N, e, i, j: N[i] > 0, lambda *at: at[2:])
    return Jagged(func, flags.tolist(), answer)


def gated_experts(lengths=LENGTHS, n=64, k=80):
    (offsets, spans, m), count = _spans(lengths), len(lengths)

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((m, k), HALF),
        W: T.Buffer((2, count, n, k), HALF),
        N: T.Buffer((count + 1,), "int32"),
        Y: T.Buffer((m, n), HALF),
    ):
        Gate = T.sblock_alloc_buffer((count, m, n), FLOAT)
        Up = T.sblock_alloc_buffer((count, m, n), FLOAT)
        Silu = T.sblock_alloc_buffer((count, m, n), FLOAT)
        for loops in T.grid(count, m, n, k):
            with T.sblock("Gate"):
                e, i, j, r = T.axis.remap("SSSR", loops)
                with T.init():
                    Gate[e, i, j] = T.float32(0)
                Gate[e, i, j] += T.Cast(FLOAT, _rows(X, N, e, i, r)) * T.Cast(FLOAT, W[0, e, j, r])
        for loops in T.grid(count, m, n, k):
            with T.sblock("Up"):
                e, i, j, r = T.axis.remap("SSSR", loops)
                with T.init():
                    Up[e, i, j] = T.float32(0)
                Up[e, i, j] += T.Cast(FLOAT, _rows(X, N, e, i, r)) * T.Cast(FLOAT, W[1, e, j, r])
        for loops in T.grid(count, m, n):
            with T.sblock("Silu"):
                e, i, j = T.axis.remap("SSS", loops)
                Silu[e, i, j] = Gate[e, i, j] * T.sigmoid(Gate[e, i, j])
        for loops in T.grid(count, m, n):
            with T.sblock("Y"):
                e, i, j = T.axis.remap("SSS", loops)
                if i < N[e + 1] - N[e]:
                    Y[N[e] + i, j] = T.Cast(HALF, Silu[e, i, j] * Up[e, i, j])

    def answer(x, w, y):
        for e, rows in spans:
            gate, up = x[rows] @ w[:, e].swapaxes(1, 2)
            y[rows] = gate / (1 + np.exp(-gate)) * up

    return Jagged(func, offsets, answer)


def _whole(shapes, grid, a, b, value=lambda total, *_: total):
    """Every element is stored. It is written with te, whose axes have 64 bits."""
    X, W, N = map(te.placeholder, shapes, (HALF, HALF, "int32"), "XWN")
    r = te.reduce_axis((0, grid[3]), "r")

    def term(e, i, j):
        return te.sum(a(X, N, e, i, r).astype(FLOAT) * b(W, N, e, j, r).astype(FLOAT), axis=r)

    total = te.compute(grid[:3], term, "Sum")
    Y = te.compute(grid[:3], lambda *at: value(total(*at).astype(HALF), N, *at), "Y")
    return te.create_prim_func([X, W, N, Y])


def weight_gradient(lengths=LENGTHS, m=72, n=64):
    (offsets, spans, k), count = _spans(lengths), len(lengths)

    def answer(x, w, y):
        for e, rows in spans:
            y[e] = x[rows].T @ w[rows]

    def turned(X, N, e, i, r):
        return _rows(X, N, e, r, i)

    def spoil(x, w):
        x[offsets[-1] :] = w[offsets[-1] :] = np.nan

    func = _whole(((k, m), (k, n), (count + 1,)), (count, m, n, k), turned, turned)
    return Jagged(func, offsets, answer, spoil)


def triangular_operand(m=200, n=64):
    """The upper half, whose terms start at the diagonal."""

    def answer(x, w, y):
        y[0] = np.triu(x) @ w

    def spoil(x, w):
        x[np.tril_indices(m, -1)] = np.nan

    func = _whole(
        ((m, m), (m, n), (1,)),
        (1, m, n, m),
        lambda X, N, e, i, r: _or_zero(r >= i, X[i, r]),
        lambda W, N, e, j, r: W[r, j],
    )
    return Jagged(func, [0], answer, spoil)


def zeroed_padding(lengths=LENGTHS, m=160, n=64, k=80):
    def answer(x, w, y):
        y[:] = np.where(np.arange(m)[:, None] < np.array(lengths)[:, None, None], x @ w.T, 0)

    func = _whole(
        ((len(lengths), m, k), (n, k), (len(lengths),)),
        (len(lengths), m, n, k),
        _own,
        lambda W, N, e, j, r: W[j, r],
        lambda total, N, e, i, j: _or_zero(i < N[e], total),
    )
    return Jagged(func, list(lengths), answer)


JAGGED = {
    "experts": experts,
    "biased_experts": lambda: experts(integers="int64", biased=True),
    "experts_by_range": experts_by_range,
    "gated_experts": gated_experts,
    "jagged_columns": jagged_columns,
    "padded_batch": lambda: padded_batch((150, -4, 7, 999, 0)),
    "triangular_result": triangular_result,
    "masked_rows": masked_rows,
    "weight_gradient": weight_gradient,
    "triangular_operand": triangular_operand,
    "zeroed_padding": zeroed_padding,
}
