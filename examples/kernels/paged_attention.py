"""A decoding step over a cache in pages, with eight heads that share one set of keys.

python examples/kernels/paged_attention.py [cuda]
"""

import sys

import numpy as np
import tvm

import autosched

batch, heads, longest, size, page = 2, 8, 128, 64, 16
func = autosched.workloads.paged_attention(batch, heads, longest, size, "float16", kv_heads=1)

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
q = rng.normal(size=(batch, 1, heads, size)).astype("float16")
k, v = rng.normal(size=(2, batch * longest // page, page, 1, size)).astype("float16")
table, lengths = rng.permutation(len(k)).reshape(batch, -1), np.array([100, 7])
arrays = [q, k, v, table.astype("int32"), lengths.astype("int32"), np.empty_like(q)]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

keys, values = (each[table].reshape(batch, 1, longest, size).astype("float64") for each in (k, v))
is_seen = np.arange(longest) < lengths[:, None, None, None]
weights = np.exp(q @ keys.swapaxes(2, 3) / size**0.5) * is_seen
expected = weights / weights.sum(3, keepdims=True) @ values
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-2)
