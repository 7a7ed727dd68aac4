"""Scatters as people spell them, each with its answer in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import te, tirx, topi
from tvm.script import tirx as T

from autosched.tir import dtypes

_COMBINED = {
    "add": (lambda a, b: a + b, np.add),
    "min": (tirx.min, np.minimum),
    "max": (tirx.max, np.maximum),
    "mul": (lambda a, b: a * b, np.multiply),
    "or": (lambda a, b: a | b, np.bitwise_or),
}


class Scatter(NamedTuple):
    func: tirx.PrimFunc
    bins: int
    """The arguments whose names begin with Ids lie below this."""
    update: Callable
    """Does to wide copies of the arguments what the function does."""
    least: int = 0

    def arguments(self, skew=0.0, seed=0, whole=True):
        """That share of the indices is one number. Sums of `whole` values are exact."""
        rng, arrays = np.random.default_rng(seed), []
        for param in self.func.params:
            shape = [int(n) for n in param.shape]
            values = rng.integers(-3, 4, shape) if whole else 3 * rng.standard_normal(shape)
            if param.name.startswith("Ids"):
                values = rng.integers(self.least, self.bins, shape)
                values[rng.random(shape) < skew] = self.bins // 2
            arrays.append(values.astype(dtypes.as_numpy(str(param.dtype))))
        return arrays

    def expected(self, arrays):
        wide = [x.astype("float64" if "float" in str(x.dtype) else "int64") for x in arrays]
        self.update(*wide)
        return [x.astype(like.dtype) for x, like in zip(wide, arrays, strict=True)]

    def check(self, run, skew=0.0, seed=0):
        wanted = self.expected(arrays := self.arguments(skew, seed))
        run(*arrays)
        for got, want in zip(arrays, wanted, strict=True):
            np.testing.assert_array_equal(got.astype("float64"), want.astype("float64"))


def embedding_gradient(m, n, rows, dtype="float32", how="add", index="int32"):
    combine, ufunc = _COMBINED[how]

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((m, n), dtype), Ids: T.Buffer((m,), index), Y: T.Buffer((rows, n), dtype)):
        for i, j in T.grid(rows, n):
            with T.sblock("Zero"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = T.Cast(dtype, 0)
        for j in range(n):
            with T.sblock("Add"):
                vj = T.axis.remap("S", [j])
                for i in range(m):
                    Y[Ids[i], vj] = combine(Y[Ids[i], vj], X[i, vj])

    return Scatter(func, rows, lambda x, ids, y: (y.fill(0), ufunc.at(y, ids, x)))


def histogram(m, bins, dtype="int32", index="int32"):
    @T.prim_func(s_tir=True)
    def func(Ids: T.Buffer((m,), index), Counts: T.Buffer((bins,), dtype)):
        for i in range(m):
            with T.sblock("Count"):
                v = T.axis.spatial(m, i)
                Counts[T.Cast("int32", Ids[v])] += T.Cast(dtype, 1)

    return Scatter(func, bins, lambda ids, counts: np.add.at(counts, ids, 1))


def segment_statistics(m, n, rows):
    """Two buffers in one loop, under a guard that leaves out the padding."""

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((m, n), "float16"),
        Ids: T.Buffer((m,), "int64"),
        Sums: T.Buffer((rows, n), "float32"),
        Counts: T.Buffer((rows,), "int32"),
    ):
        for i in range(m):
            with T.sblock("Gather"):
                T.reads(X[i, 0:n], Ids[i])
                T.writes(Sums[0:rows, 0:n], Counts[0:rows])
                row = Ids[i]
                if row >= 0:
                    Counts[row] += 1
                    for j in range(n):
                        Sums[row, j] -= T.Cast("float32", X[i, j])

    def update(x, ids, sums, counts):
        np.subtract.at(sums, ids[ids >= 0], x[ids >= 0])
        np.add.at(counts, ids[ids >= 0], 1)

    return Scatter(func, rows, update, least=-2)


def messages(edges, nodes, n):
    """A graph's: gathered, weighted by an earlier stage, and scattered onto a copy."""

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((nodes, n), "float32"),
        IdsFrom: T.Buffer((edges,), "int32"),
        IdsTo: T.Buffer((edges,), "int32"),
        W: T.Buffer((edges,), "float32"),
        Y: T.Buffer((nodes, n), "float32"),
    ):
        Message = T.sblock_alloc_buffer((edges, n), "float32")
        for i, j in T.grid(nodes, n):
            with T.sblock("Copy"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = X[vi, vj]
        for e, j in T.grid(edges, n):
            with T.sblock("Message"):
                ve, vj = T.axis.remap("SS", [e, j])
                Message[ve, vj] = W[ve] * X[IdsFrom[ve], vj]
        for e, j in T.grid(edges, n):
            with T.sblock("Add"):
                ve, vj = T.axis.remap("RS", [e, j])
                Y[IdsTo[ve], vj] += Message[ve, vj]

    def update(x, sources, targets, w, y):
        y[:] = x
        np.add.at(y, targets, w[:, None] * x[sources])

    return Scatter(func, nodes, update)


def along_rows(n, m, bins):
    """The index is the last, and the start is inside the loop over the others."""

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((n, m), "float32"),
        Ids: T.Buffer((m,), "int32"),
        Y: T.Buffer((n, bins), "float32"),
    ):
        for j in range(n):
            with T.sblock("Row"):
                for b in range(bins):
                    Y[j, b] = T.float32(1)
                for i in range(m):
                    Y[j, Ids[i]] += X[j, i]

    return Scatter(func, bins, lambda x, ids, y: (y.fill(1), np.add.at(y.T, ids, x.T)))


def compared(m, rows):
    """A maximum as a test of the element, behind one that keeps its index in range."""

    @T.prim_func(s_tir=True)
    def func(
        X: T.Buffer((m,), "int32"), Ids: T.Buffer((m,), "int32"), Y: T.Buffer((rows,), "int32")
    ):
        for i in range(m):
            with T.sblock("Keep"):
                if Ids[i] >= 0 and X[i] > Y[Ids[i]]:
                    Y[Ids[i]] = X[i]

    return Scatter(func, rows, lambda x, ids, y: np.maximum.at(y, ids[ids >= 0], x[ids >= 0]), -3)


def _in_turn(how, y, places, terms):
    if how in _COMBINED:
        _COMBINED[how][1].at(y, places, terms)
        return
    for *place, term in zip(*places, terms, strict=True):
        y[*place] = term if how == "update" else (y[*place] + term) / 2


def elements(shape, updates, axis, how="add", dtype="float32"):
    x, ids = te.placeholder(shape, dtype, "X"), te.placeholder(updates, "int64", "Ids")
    terms = te.placeholder(updates, dtype, "Terms")

    def update(x, ids, terms, y):
        y[:], places = x, list(np.indices(ids.shape))
        places[axis] = ids
        _in_turn(how, y, tuple(each.ravel() for each in places), terms.ravel())

    func = te.create_prim_func([x, ids, terms, topi.scatter_elements(x, ids, terms, axis, how)])
    return Scatter(func, shape[axis], update, least=-shape[axis])


def slices(shape, count, depth, how="add", dtype="float32"):
    x, ids = te.placeholder(shape, dtype, "X"), te.placeholder((depth, count), "int32", "Ids")
    terms = te.placeholder((count, *shape[depth:]), dtype, "Terms")

    def update(x, ids, terms, y):
        y[:] = x
        _in_turn(how, y, tuple(ids), terms)

    func = te.create_prim_func([x, ids, terms, topi.scatter_nd(x, ids, terms, how)])
    return Scatter(func, min(shape[:depth]), update)


def one_hot(m, n, rows):
    """Indices that are out of range match no row."""
    x, ids = te.placeholder((m, n), "float32", "X"), te.placeholder((m,), "int32", "Ids")
    k = te.reduce_axis((0, m), "k")
    y = te.compute(
        (rows, n), lambda i, j: te.sum(tirx.if_then_else(ids[k] == i, x[k, j], 0.0), k), "Y"
    )

    def update(x, ids, y):
        y[:] = (np.arange(rows)[:, None] == ids) @ x

    return Scatter(te.create_prim_func([x, ids, y]), rows + 3, update, least=-3)


EXAMPLES = {
    "embedding_gradient": lambda: embedding_gradient(150, 24, 20),
    "sparse_gradient": lambda: embedding_gradient(20, 8, 300, "bfloat16", index="int64"),
    "segment_max": lambda: embedding_gradient(140, 3, 9, "float32", "max"),
    "segment_min_of_bytes": lambda: embedding_gradient(140, 4, 50, "int8", "min"),
    "sum_of_doubles": lambda: embedding_gradient(140, 2, 9, "float64"),
    "flags": lambda: embedding_gradient(60, 1, 30, "int64", "or"),
    "histogram": lambda: histogram(700, 11, index="uint8"),
    "segment_statistics": lambda: segment_statistics(150, 8, 7),
    "messages": lambda: messages(140, 12, 4),
    "along_rows": lambda: along_rows(5, 140, 6),
    "elements_add": lambda: elements((3, 7, 4), (3, 20, 4), 1),
    "elements_max": lambda: elements((5, 9), (5, 30), 1, "max", "float16"),
    "elements_update": lambda: elements((6, 5), (25, 5), 0, "update"),
    "elements_mean": lambda: elements((30, 5), (9, 5), 0, "mean"),
    "slices_add": lambda: slices((4, 5, 2, 4), 140, 2),
    "slices_mul": lambda: slices((40, 6), 25, 1, "mul", "int32"),
    "one_slice": lambda: slices((9, 8), 1, 1, "update"),
    "compared": lambda: compared(90, 40),
    "one_hot": lambda: one_hot(150, 4, 40),
}
