"""Functions whose arguments or blocks are out of the ordinary."""

from tvm import te, tirx, topi
from tvm.script import tirx as T

FLOAT = "float32"


def scaled(dtype=FLOAT, count=40):
    """Y = X * alpha, with the scalar first."""
    alpha, x = te.var("alpha", dtype), te.placeholder((count,), dtype, "X")
    combine = tirx.And if dtype == "bool" else tirx.Mul
    y = te.compute((count,), lambda i: combine(x[i], alpha), "Y")
    return te.create_prim_func([alpha, x, y])


def scaled_matmul(dtype=FLOAT):
    alpha, k = te.var("alpha", FLOAT), te.reduce_axis((0, 32), "k")
    a, b = te.placeholder((48, 32), dtype, "A"), te.placeholder((32, 64), dtype, "B")
    c = te.compute(
        (48, 64), lambda i, j: te.sum(a[i, k].astype(FLOAT) * b[k, j].astype(FLOAT), axis=k), "C"
    )
    return te.create_prim_func([a, b, alpha, te.compute(c.shape, lambda i, j: c[i, j] * alpha)])


def joined(rows, other_rows, dtype=FLOAT):
    """Two arrays end to end; either may be empty."""
    a, b = te.placeholder((rows, 3), dtype, "A"), te.placeholder((other_rows, 3), dtype, "B")
    y = te.compute(
        (rows + other_rows, 3),
        lambda i, j: tirx.if_then_else(i < rows, a[i, j], b[i - rows, j]),
        "Y",
    )
    return te.create_prim_func([a, b, y])


def sorted_rows():
    """A packed call between two ordinary stages."""
    x = te.placeholder((6, 9), FLOAT, "X")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, "Doubled")

    def sort(ins, outs):
        return tirx.call_packed("tvm.contrib.sort.sort", ins[0], outs[0], 1, True)

    ordered = te.extern(x.shape, [doubled], sort, dtype=FLOAT, name="Ordered")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: ordered[i, j] + 1, "Y")])


def packed_call():
    """Of a function that is no plain sort."""
    x, counts = te.placeholder((6, 9), FLOAT, "X"), te.placeholder((6,), "int32", "Counts")
    return te.create_prim_func([x, counts, topi.argsort(x, counts)])


def only_a_call():
    x = te.placeholder((6, 9), FLOAT, "X")
    return te.create_prim_func([x, topi.sort(x, 1)])


def only_an_extern_block():
    x = te.placeholder((6, 9), FLOAT, "X")
    return te.create_prim_func([x, topi.cumsum(x, 1)])


@T.prim_func(s_tir=True)
def matched_rows(X: T.Buffer((6, 9), FLOAT), Y: T.Buffer((6, 9), FLOAT)):
    for i in range(6):
        with T.sblock("reverse"):
            row = T.axis.spatial(6, i)
            source = T.match_buffer(X[row, 0:9], (9,), FLOAT, offset_factor=1)
            result = T.match_buffer(Y[row, 0:9], (9,), FLOAT, offset_factor=1)
            for j in range(9):
                result[j] = source[8 - j]


@T.prim_func(s_tir=True)
def segment_sums(
    Offsets: T.Buffer((21,), "int32"),
    Ids: T.Buffer((150,), "int64"),
    Table: T.Buffer((37,), FLOAT),
    Y: T.Buffer((20,), FLOAT),
):
    for i in range(20):
        with T.sblock("segment"):
            s = T.axis.spatial(20, i)
            Y[s] = T.float32(0)
            for at in range(Offsets[s], Offsets[s + 1]):
                Y[s] += Table[Ids[at]]


def lookup(index=lambda ids, i, j: ids[i], rows=50):
    """Y[i, j] = Table[index]."""
    table, ids = te.placeholder((rows,), FLOAT, "Table"), te.placeholder((300,), "int32", "Ids")
    y = te.compute((300, 4), lambda i, j: table[index(ids, i, j)], "Y")
    return te.create_prim_func([table, ids, y])


def chain(length, size=64, outputs=1):
    """Each stage is the one before it, turned by one place and added to its own mirror image."""
    stages = [te.placeholder((size,), "int32", "X")]
    for _ in range(length):
        last = stages[-1]
        stages.append(te.compute((size,), _turner(last, size), "Turn"))
    return te.create_prim_func([stages[0], *stages[-outputs:]])


def _turner(last, size):
    return lambda i: last[(i + 1) % size] + last[size - 1 - i]
