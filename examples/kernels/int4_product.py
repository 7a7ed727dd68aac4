"""A product with weights that are packed two to a byte, and decoded on their way in.

python examples/kernels/int4_product.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm import te

import autosched

m, n, k = 16, 128, 256
X, Packed = te.placeholder((m, k), "float16", "X"), te.placeholder((n, k // 2), "uint8", "Packed")
r = te.reduce_axis((0, k))


def weight(j):
    nibble = (Packed[j, r // 2].astype("int32") >> (r % 2 * 4)) & 15
    return (nibble - 8).astype("float16").astype("float32")


Out = te.compute((m, n), lambda i, j: te.sum(X[i, r].astype("float32") * weight(j), r), "Out")
func = te.create_prim_func([X, Packed, Out])

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x, nibbles = rng.normal(size=(m, k)).astype("float16"), rng.integers(0, 16, (n, k), "uint8")
arrays = [x, nibbles[:, ::2] | nibbles[:, 1::2] << 4, np.empty((m, n), "float32")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = x.astype("float64") @ (nibbles - 8.0).T
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-2)
