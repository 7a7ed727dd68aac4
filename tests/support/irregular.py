"""Functions that are more than loops around one store, each with its answer in NumPy."""

import numpy as np
from tvm.script import tirx as T

from tests.support.programs import FLOAT, Example


@T.prim_func(s_tir=True)
def _decaying_sums(X: T.Buffer((90, 37), FLOAT), Y: T.Buffer((90, 37), FLOAT)):
    """The dependent loop is the outer one."""
    for t, c in T.grid(90, 37):
        with T.sblock("scan"):
            vt, vc = T.axis.remap("SS", [t, c])
            Y[vt, vc] = X[vt, vc] + T.if_then_else(vt > 0, Y[vt - 1, vc] * 0.5, T.float32(0))


def _decayed(x):
    lag = np.subtract.outer(np.arange(90), np.arange(90))
    return np.tril(0.5 ** np.abs(lag)) @ x


@T.prim_func(s_tir=True)
def _halvings(N: T.Buffer((150,), "uint8"), Steps: T.Buffer((150,), "int32")):
    for i in range(150):
        with T.sblock("halve"):
            v = T.axis.spatial(150, i)
            left = T.sblock_alloc_buffer((1,), "int32")
            left[0] = T.Cast("int32", N[v])
            Steps[v] = 0
            while left[0] > 0:
                left[0] = left[0] // 2
                Steps[v] = Steps[v] + 1


@T.prim_func(s_tir=True)
def _leading_sums(
    N: T.Buffer((70,), "uint8"), X: T.Buffer((70, 16), FLOAT), Y: T.Buffer((70,), FLOAT)
):
    for i in range(70):
        with T.sblock("row"):
            v = T.axis.spatial(70, i)
            Y[v] = T.float32(0)
            for k in range(T.Cast("int32", N[v]) % 16):
                Y[v] = Y[v] + X[v, k]


@T.prim_func(s_tir=True)
def _add_rows(
    Ids: T.Buffer((60,), "uint8"), X: T.Buffer((60, 40), FLOAT), Y: T.Buffer((5, 40), FLOAT)
):
    """Rows collide, but columns do not."""
    with T.sblock("scatter"):
        for i, j in T.grid(60, 40):
            Y[T.Cast("int32", Ids[i]) % 5, j] += X[i, j]


@T.prim_func(s_tir=True)
def _histogram(Ids: T.Buffer((300,), "uint8"), Counts: T.Buffer((7,), "int32")):
    for i in range(300):
        with T.sblock("count"):
            v = T.axis.spatial(300, i)
            Counts[T.Cast("int32", Ids[v]) % 7] += 1


@T.prim_func(s_tir=True)
def _interleave(X: T.Buffer((9, 50), FLOAT), Y: T.Buffer((900,), FLOAT)):
    for i, j in T.grid(9, 50):
        with T.sblock("even"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi * 100 + vj * 2] = X[vi, vj]
        with T.sblock("odd"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi * 100 + vj * 2 + 1] = -X[vi, vj]


@T.prim_func(s_tir=True)
def _overlapping(X: T.Buffer((40,), FLOAT), Y: T.Buffer((81,), FLOAT)):
    """Each iteration overwrites the last element of the one before."""
    for i in range(40):
        with T.sblock("smear"):
            v = T.axis.spatial(40, i)
            for k in range(3):
                Y[2 * v + k] = X[v]


@T.prim_func(s_tir=True)
def _one_scratch(X: T.Buffer((40,), FLOAT), Y: T.Buffer((40,), FLOAT)):
    last = T.sblock_alloc_buffer((1,), FLOAT)
    for i in range(40):
        with T.sblock("through"):
            v = T.axis.spatial(40, i)
            last[0] = X[v] * 2
            Y[v] = last[0] + 1


@T.prim_func(s_tir=True)
def large_scratch(X: T.Buffer((2, 5000), FLOAT), Y: T.Buffer((2, 5000), FLOAT)):
    for i in range(2):
        with T.sblock("flip"):
            v = T.axis.spatial(2, i)
            row = T.sblock_alloc_buffer((5000,), FLOAT)
            for j in range(5000):
                row[4999 - j] = X[v, j]
            for j in range(5000):
                Y[v, j] = row[j]


@T.prim_func(s_tir=True)
def _growing_windows(X: T.Buffer((8, 21), FLOAT), Y: T.Buffer((8, 6), FLOAT)):
    """Window w has w + 1 elements, and its reduction is a block of its own."""
    for i, w in T.grid(8, 6):
        with T.sblock("window"):
            vi, vw = T.axis.remap("SS", [i, w])
            for k in range(vw + 1):
                with T.sblock("sum"):
                    vk = T.axis.reduce(vw + 1, k)
                    with T.init():
                        Y[vi, vw] = T.float32(0)
                    Y[vi, vw] += X[vi, vw * (vw + 1) // 2 + vk]


PARALLEL = {
    "uneven_windows": Example(
        _growing_windows, lambda x: np.add.reduceat(x, [0, 1, 3, 6, 10, 15], 1), 1
    ),
    "scan": Example(_decaying_sums, _decayed, 1),
    "while": Example(_halvings, lambda n: np.ceil(np.log2(n + 1)), 1),
    "data_dependent_extent": Example(
        _leading_sums, lambda n, x: (x * (np.arange(16) < n[:, None] % 16)).sum(1)
    ),
    "scatter_of_rows": Example(
        _add_rows, lambda ids, x, y: y + (np.arange(5)[:, None] == ids % 5) @ x, 3
    ),
    "two_blocks_in_a_loop": Example(_interleave, lambda x: np.stack([x, -x], -1).ravel(), 1),
}
SERIAL = {
    "count": Example(_histogram, lambda ids, n: n + np.bincount(ids.astype(int) % 7, minlength=7)),
    "smear": Example(_overlapping, lambda x: np.append(x.repeat(2), x[-1]), 1),
    "through": Example(_one_scratch, lambda x: 2 * x + 1, 1),
}
"""By the name of the block that must stay so."""
