"""A recurrence on a matrix. On a GPU it becomes products within chunks of steps.

python examples/kernels/linear_attention.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm.script import tirx as T

import autosched

steps, size = 128, 32
shape = steps, size


@T.prim_func(s_tir=True)
def func(
    Q: T.Buffer(shape, "float16"),
    K: T.Buffer(shape, "float16"),
    V: T.Buffer(shape, "float16"),
    Y: T.Buffer(shape, "float16"),
):
    State, Sum = T.sblock_alloc_buffer((size, size)), T.sblock_alloc_buffer((size,))
    for column in range(size):
        with T.sblock("Y"):
            j = T.axis.spatial(size, column)
            for i in range(size):
                State[i, j] = 0.0
            for t in range(steps):
                Sum[j] = 0.0
                for i in range(size):
                    State[i, j] += T.Cast("float32", K[t, i]) * T.Cast("float32", V[t, j])
                    Sum[j] += T.Cast("float32", Q[t, i]) * State[i, j]
                Y[t, j] = T.Cast("float16", Sum[j])


target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
q, k, v = rng.normal(0, 0.25, (3, *shape)).astype("float16")
arrays = [q, k, v, np.empty_like(v)]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = np.tril(q.astype("float64") @ k.T) @ v
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=2e-2)
