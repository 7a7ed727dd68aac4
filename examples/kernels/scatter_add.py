"""Rows that are added where an index says. Collisions are summed in the same order every run.

python examples/kernels/scatter_add.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm.script import tirx as T

import autosched

rows, width, bins = 500, 32, 20


@T.prim_func(s_tir=True)
def func(
    X: T.Buffer((rows, width), "float32"),
    Index: T.Buffer((rows,), "int32"),
    Sums: T.Buffer((bins, width), "float32"),
):
    for column in range(width):
        with T.sblock("Sums"):
            j = T.axis.spatial(width, column)
            for i in range(rows):
                Sums[Index[i], j] += X[i, j]


target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x, index = rng.normal(size=(rows, width)).astype("float32"), rng.integers(0, bins, rows, "int32")
arrays = [x, index, np.zeros((bins, width), "float32")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = np.eye(bins)[index].T @ x
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-4)
