"""Reductions and maps over the same rows, in one kernel that reads each row once.

python examples/kernels/layer_norm.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm import te

import autosched

rows, width = 64, 1000
X = te.placeholder((rows, width), "float32", "X")
a, b = (te.reduce_axis((0, width)) for _ in range(2))
Sum = te.compute((rows,), lambda i: te.sum(X[i, a], a), "Sum")
Centred = te.compute(X.shape, lambda i, j: X[i, j] - Sum[i] / width, "Centred")
Squares = te.compute((rows,), lambda i: te.sum(Centred[i, b] * Centred[i, b], b), "Squares")
Out = te.compute(X.shape, lambda i, j: Centred[i, j] / te.sqrt(Squares[i] / width), "Out")
func = te.create_prim_func([X, Out])

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x = rng.normal(3, 2, (rows, width)).astype("float32")
arrays = [x, np.empty_like(x)]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-4)
