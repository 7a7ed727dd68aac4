"""A mixture of experts: each run of rows has weights of its own, and empty tiles are skipped.

python examples/kernels/grouped_product.py [cuda]
"""

import sys

import numpy as np
import tvm

import autosched

rows, n, k, experts = 200, 64, 128, 4
func = autosched.workloads.grouped_matmul(rows, n, k, experts, "float16")

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
x, w = (rng.normal(0, 0.25, shape).astype("float16") for shape in ((rows, k), (experts, n, k)))
offsets = np.array([0, 130, 130, 137, rows], "int32")
arrays = [x, w, offsets, np.empty((rows, n), "float16")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

expected = np.einsum("ik,ijk->ij", x.astype("float64"), w.repeat(np.diff(offsets), 0))
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-2)
