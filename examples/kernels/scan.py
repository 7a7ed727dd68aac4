"""A moving average, written as the loop that it is. Its steps are shared out as a scan.

python examples/kernels/scan.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm.script import tirx as T

import autosched

rows, steps = 8, 4096


@T.prim_func(s_tir=True)
def func(X: T.Buffer((rows, steps), "float32"), Y: T.Buffer((rows, steps), "float32")):
    for row in range(rows):
        with T.sblock("Y"):
            i = T.axis.spatial(rows, row)
            Y[i, 0] = X[i, 0]
            for t in range(1, steps):
                Y[i, t] = 0.75 * Y[i, t - 1] + 0.25 * X[i, t]


target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x = rng.normal(size=(rows, steps)).astype("float32")
arrays = [x, np.empty_like(x)]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = x.astype("float64")
for t in range(1, steps):
    expected[:, t] = 0.75 * expected[:, t - 1] + 0.25 * x[:, t]
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-5)
