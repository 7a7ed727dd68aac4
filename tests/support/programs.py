"""Small functions, each with its answer in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import erf
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

from autosched import workloads
from autosched.tir import dtypes, ir

HALF, FLOAT = "float16", "float32"


class Example(NamedTuple):
    func: tirx.PrimFunc
    answer: Callable
    """From the leading arguments, in float64, to the trailing ones."""
    inputs: int = 2
    floors: tuple = ()
    """For each result, a further absolute error, if the function rounds on the way."""

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        arrays = []
        for number, param in enumerate(self.func.params):
            shape, dtype = ir.shape_of(param), str(param.dtype)
            if not dtypes.is_float(dtype):
                values = rng.integers(0 if dtype[0] in "ub" else -100, 100, shape)
            else:
                values = (
                    rng.standard_normal(shape) if number < self.inputs else np.full(shape, np.nan)
                )
            arrays.append(np.asarray(values).astype(dtypes.as_numpy(dtype)))
        return arrays

    def check(self, run, seed=0):
        arrays = self.arguments(seed)
        before = [array.astype("float64") for array in arrays]
        expected = self.answer(*before[: self.inputs])
        expected = expected if isinstance(expected, tuple) else (expected,)
        run(*arrays)
        first = len(arrays) - len(expected)
        for got, given in zip(arrays[:first], before, strict=False):
            np.testing.assert_array_equal(got.astype("float64"), given, "an input changed")
        floors = self.floors or [0] * len(expected)
        for got, want, more in zip(arrays[first:], expected, floors, strict=True):
            close = {"bfloat16": 8e-3, HALF: 1e-3, FLOAT: 1e-5, "float64": 1e-12}.get(
                str(got.dtype), 0
            )
            floor = (
                min(close, 1e-3 if "float8" in str(arrays[0].dtype) else 1e-5)
                * np.abs(np.asarray(want, "float64")).max()
            )
            np.testing.assert_allclose(got.astype("float64"), want, rtol=close, atol=floor + more)


def without_threads(schedule):
    """The schedule as plain loops over global memory, compiled by TVM alone."""
    func = schedule.mod["main"]
    tiles = {
        buffer: ir.new_buffer(buffer.name, buffer.shape, str(buffer.dtype))
        for block in ir.find(func.body, s_tir.SBlock)
        for buffer in block.alloc_buffers
    }

    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    body = ir.rewrite(ir.substitute(func.body, tiles), tirx.For, serial)
    return on_tvm_tensors(tirx.build(func.with_body(body), target="llvm"))


def on_tvm_tensors(function, device=None):
    import tvm

    def run(*arrays):
        tensors = [tvm.runtime.tensor(array, device or tvm.cpu()) for array in arrays]
        function(*tensors)
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = tensor.numpy()

    return run


def matmul(m, n, k, dtype=HALF, layout="nn", batch=None):
    func = (
        workloads.matmul(m, n, k, dtype, layout)
        if batch is None
        else workloads.batch_matmul(batch, m, n, k, dtype, layout)
    )
    return Example(
        func, lambda a, b: (a.mT if layout[0] == "t" else a) @ (b.mT if layout[1] == "t" else b)
    )


def linear_gelu(m, n, k):
    def answer(a, b, bias):
        x = a @ b.T + bias
        return x * (1 + erf(x / np.sqrt(2))) / 2

    return Example(workloads.linear_gelu(m, n, k), answer, 3)


def conv2d(batch, side, channels, filters, size=3, stride=1, padding=1, dtype=HALF):
    def answer(x, w):
        x = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))
        return np.einsum("nhwcrs,orsc->nhwo", windows[:, ::stride, ::stride], w)

    func = workloads.conv2d(batch, side, side, channels, filters, size, stride, padding, dtype)
    return Example(func, answer)


def grouped_nchw_conv():
    """Two groups, dilation 2 and stride 2."""
    x, w = te.placeholder((2, 16, 13, 13), HALF, "X"), te.placeholder((2, 12, 8, 3, 3), HALF, "W")
    c, r, s = (te.reduce_axis((0, extent)) for extent in (8, 3, 3))

    def element(n, g, o, i, j):
        pixel = x[n, g * 8 + c, 2 * i + 2 * r, 2 * j + 2 * s].astype(FLOAT)
        return te.sum(pixel * w[g, o, c, r, s].astype(FLOAT), axis=[c, r, s])

    def answer(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(
            x.reshape(2, 2, 8, 13, 13), (5, 5), (3, 4)
        )
        return np.einsum("ngcijrs,gocrs->ngoij", windows[:, :, :, ::2, ::2, ::2, ::2], w)

    return Example(te.create_prim_func([x, w, te.compute((2, 2, 12, 5, 5), element)]), answer)


def _sum_of_products(shape, depth, term):
    k = te.reduce_axis((0, depth), "k")
    return te.compute(shape, lambda *at: te.sum(term(*at, k), axis=k), "C")


def transposed_result():
    a, b = te.placeholder((40, 48), HALF, "A"), te.placeholder((56, 48), HALF, "B")
    c = _sum_of_products(
        (56, 40), 48, lambda j, i, k: a[i, k].astype(FLOAT) * b[j, k].astype(FLOAT)
    )
    return Example(te.create_prim_func([a, b, c]), lambda a, b: b @ a.T)


def several_outputs():
    """The sum itself, a residual, and a transposed copy of that."""
    a, b = te.placeholder((48, 40), HALF, "A"), te.placeholder((40, 24), HALF, "B")
    skip = te.placeholder((48, 24), FLOAT, "Skip")
    c = _sum_of_products(
        (48, 24), 40, lambda i, j, k: a[i, k].astype(FLOAT) * b[k, j].astype(FLOAT)
    )
    d = te.compute((48, 24), lambda i, j: te.max(c[i, j], 0) + skip[i, j], "D")
    e = te.compute((24, 48), lambda j, i: (d[i, j] * 2).astype(HALF), "E")

    def answer(a, b, skip):
        d = np.maximum(a @ b, 0) + skip
        return a @ b, d, 2 * d.T

    return Example(te.create_prim_func([a, b, skip, c, d, e]), answer, 3)


def with_residual(m, n, k):
    a, b = te.placeholder((m, k), HALF, "A"), te.placeholder((n, k), HALF, "B")
    skip = te.placeholder((m, n), HALF, "Skip")
    c = _sum_of_products((m, n), k, lambda i, j, k: a[i, k].astype(FLOAT) * b[j, k].astype(FLOAT))
    d = te.compute((m, n), lambda i, j: (c[i, j] + skip[i, j].astype(FLOAT)).astype(HALF), "D")
    return Example(te.create_prim_func([a, b, skip, d]), lambda a, b, skip: a @ b.T + skip, 3)


def computed_operand():
    """Weights that are integers in memory."""
    a, q = te.placeholder((32, 64), HALF, "A"), te.placeholder((40, 64), "int8", "Q")
    w = te.compute((40, 64), lambda j, k: q[j, k].astype(HALF) * tirx.const(0.5, HALF), "W")
    c = _sum_of_products(
        (32, 40), 64, lambda i, j, k: a[i, k].astype(FLOAT) * w[j, k].astype(FLOAT)
    )
    return Example(te.create_prim_func([a, q, c]), lambda a, q: a @ q.T / 2)


def int4_weights(m, n, k, dtype=HALF, bits=4):
    def answer(a, packed, scale):
        values = packed.astype("int32")[:, :, None] >> np.arange(0, 32, bits) & 2**bits - 1
        weights = (values.reshape(n, k) - 2 ** (bits - 1)) * scale.repeat(32, 1)
        return a @ weights.astype(dtypes.as_numpy(dtype)).astype("float64").T

    return Example(workloads.quantized_linear(m, n, k, bits, 32, dtype), answer, 3)


def int4_weights_by_columns():
    """Words are packed along the depth but lie along the columns, and each column has a zero."""
    a, q = te.placeholder((12, 128), HALF, "A"), te.placeholder((16, 72), "int32", "Q")
    zero = te.placeholder((72,), HALF, "Zero")
    w = te.compute((128, 72), lambda k, j: (q[k // 8, j] >> k % 8 * 4 & 15).astype(HALF) - zero[j])
    c = _sum_of_products(
        (12, 72), 128, lambda i, j, k: a[i, k].astype(FLOAT) * w[k, j].astype(FLOAT)
    )

    def answer(a, q, zero):
        values = q.astype("int32")[:, None] >> np.arange(0, 32, 4)[:, None] & 15
        return a @ (values.reshape(128, 72) - zero).astype(HALF)

    return Example(te.create_prim_func([a, q, zero, c]), answer, 3)


def two_layers(depth=20):
    """From a depth of 257 they are no chain."""
    x, w, v = (te.placeholder(shape, FLOAT) for shape in ((24, depth), (depth, 36), (36, 28)))
    hidden = _sum_of_products((24, 36), depth, lambda i, j, k: x[i, k] * w[k, j])
    active = te.compute((24, 36), lambda i, j: te.max(hidden[i, j], 0), "C")
    y = _sum_of_products((24, 28), 36, lambda i, j, k: active[i, k] * v[k, j])
    return Example(te.create_prim_func([x, w, v, y]), lambda x, w, v: np.maximum(x @ w, 0) @ v, 3)


def padded_gram_matrix():
    """Both operands are one buffer, and the result is read under a condition."""
    x = te.placeholder((40, 24), HALF, "X")
    gram = _sum_of_products(
        (24, 24), 40, lambda i, j, k: x[k, i].astype(FLOAT) * x[k, j].astype(FLOAT)
    )
    framed = te.compute((24, 27), lambda i, j: tirx.if_then_else(j >= 3, gram[i, j - 3], 7.0))
    return Example(
        te.create_prim_func([x, framed]),
        lambda x: np.pad(x.T @ x, [(0, 0), (3, 0)], constant_values=7),
        1,
    )


def gathered_rows():
    """The last tile reaches past the indices, which may not be read there either."""
    x, ids, w = (
        te.placeholder((13, 64), HALF, "X"),
        te.placeholder((21,), "int32", "Ids"),
        te.placeholder((24, 64), HALF, "W"),
    )
    c = _sum_of_products(
        (21, 24), 64, lambda i, j, k: x[ids[i] % 13, k].astype(FLOAT) * w[j, k].astype(FLOAT)
    )
    return Example(
        te.create_prim_func([x, ids, w, c]), lambda x, ids, w: x[ids.astype(int) % 13] @ w.T, 3
    )


def wide_indices():
    m, n, depth, zero = (tirx.const(each, "int64") for each in (40, 24, 48, 0))
    a, b = te.placeholder((m, depth), "int8", "A"), te.placeholder((n, depth), "int8", "B")
    k = te.reduce_axis((zero, depth), "k")
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), axis=k)
    )
    return Example(te.create_prim_func([a, b, c]), lambda a, b: a @ b.T)


def accumulate():
    @T.prim_func(s_tir=True)
    def func(
        A: T.Buffer((40, 96), HALF), B: T.Buffer((96, 24), HALF), C: T.Buffer((40, 24), FLOAT)
    ):
        for k, i, j in T.grid(96, 40, 24):
            with T.sblock("update"):
                vk, vi, vj = T.axis.remap("RSS", [k, i, j])
                C[vi, vj] += T.Cast(FLOAT, A[vi, vk]) * T.Cast(FLOAT, B[vk, vj])

    return Example(func, lambda a, b, c: c + a @ b, 3)


def softmax(rows=37, columns=50):
    x = te.placeholder((rows, columns), FLOAT, "X")
    k, r = te.reduce_axis((0, columns)), te.reduce_axis((0, columns))
    top = te.compute((rows,), lambda i: te.max(x[i, k], axis=k), "Top")
    exp = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]), "Exp")
    total = te.compute((rows,), lambda i: te.sum(exp[i, r], axis=r), "Total")
    y = te.compute(x.shape, lambda i, j: exp[i, j] / total[i], "Y")
    return Example(te.create_prim_func([x, y]), lambda x: np.exp(x) / np.exp(x).sum(1)[:, None], 1)


def broadcast_add(dtype=FLOAT):
    a, b = te.placeholder((5, 33, 32), dtype, "A"), te.placeholder((33,), dtype, "B")
    c = te.compute(a.shape, lambda n, i, j: a[n, i, j] + b[i], "C")
    return Example(te.create_prim_func([a, b, c]), lambda a, b: a + b[:, None])


def column_sums():
    x, k = te.placeholder((90, 3, 48), FLOAT, "X"), te.reduce_axis((0, 90))
    y = te.compute((3, 48), lambda i, j: te.sum(x[k, i, j], axis=k), "Y")
    return Example(te.create_prim_func([x, y]), lambda x: x.sum(0), 1)


def prefix_sums():
    """A loop that carries a dependence."""

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((50,), FLOAT), Y: T.Buffer((50,), FLOAT)):
        for i in range(50):
            with T.sblock("scan"):
                v = T.axis.spatial(50, i)
                Y[v] = X[v] + T.if_then_else(v > 0, Y[v - 1], T.float32(0))

    return Example(func, np.cumsum, 1)


CONTRACTIONS = {
    "nt": matmul(64, 48, 128, HALF, "nt"),
    "nn_ragged": matmul(50, 72, 88, HALF, "nn"),
    "tn_bfloat16": matmul(48, 40, 70, "bfloat16", "tn"),
    "tt_batched": matmul(20, 24, 36, HALF, "tt", batch=3),
    "primes": matmul(31, 19, 43),
    "one_row": matmul(1, 40, 64, HALF, "nt"),
    "int8_nt": matmul(40, 48, 160, "int8", "nt"),
    "int8_nn": matmul(33, 32, 80, "int8", "nn"),
    "float32": matmul(36, 52, 28, FLOAT),
    "float64": matmul(17, 34, 22, "float64", "nt"),
    "gelu": linear_gelu(40, 56, 48),
    "conv": conv2d(2, 5, 16, 24),
    "conv_strided": conv2d(1, 9, 3, 16, size=5, stride=2, padding=2),
    "conv_grouped_nchw": grouped_nchw_conv(),
    "transposed_result": transposed_result(),
    "several_outputs": several_outputs(),
    "computed_operand": computed_operand(),
    "int4_weights": int4_weights(9, 40, 128),
    "float8": matmul(40, 48, 288, "float8_e4m3fn", "nt"),
    "two_layers": two_layers(),
    "padded_gram_matrix": padded_gram_matrix(),
    "gathered_rows": gathered_rows(),
    "wide_indices": wide_indices(),
    "accumulate": accumulate(),
}
OTHERS = {
    "softmax": softmax(),
    "broadcast_add": broadcast_add(),
    "broadcast_add_bfloat16": broadcast_add("bfloat16"),
    "column_sums": column_sums(),
    "prefix_sums": prefix_sums(),
}
EXAMPLES = CONTRACTIONS | OTHERS
