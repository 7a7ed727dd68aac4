"""Two products of one input and their epilogue: one kernel with two accumulators on a GPU.

python examples/kernels/gated_product.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm import te

import autosched

m, n, k = 64, 128, 256
X = te.placeholder((m, k), "float16", "X")
Gate, Up = (te.placeholder((n, k), "float16", name) for name in ("Gate", "Up"))


def linear(weight):
    r = te.reduce_axis((0, k))
    return te.compute(
        (m, n), lambda i, j: te.sum(X[i, r].astype("float32") * weight[j, r].astype("float32"), r)
    )


G, U = linear(Gate), linear(Up)
Out = te.compute((m, n), lambda i, j: G[i, j] * te.sigmoid(G[i, j]) * U[i, j], "Out")
func = te.create_prim_func([X, Gate, Up, Out])

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
inputs = [rng.normal(0, 0.25, (rows, k)).astype("float16") for rows in (m, n, n)]
arrays = [*inputs, np.empty((m, n), "float32")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

g, u = (inputs[0].astype("float64") @ weight.T for weight in inputs[1:])
expected = g / (1 + np.exp(-g)) * u
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-3)
