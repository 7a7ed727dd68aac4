"""The largest values of each row, from TOPI's own operator.

python examples/kernels/top_k.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm import te, topi

import autosched

rows, width, k = 8, 2000, 5
X = te.placeholder((rows, width), "float32", "X")
func = te.create_prim_func([X, topi.topk(X, k, -1, "values")])

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x = rng.normal(size=(rows, width)).astype("float32")
arrays = [x, np.empty((rows, k), "float32")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = -np.sort(-x)[:, :k]
np.testing.assert_allclose(tensors[-1].numpy(), expected)
