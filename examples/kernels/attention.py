"""Causal attention: two products with a softmax between them, whose scores stay on the chip.

python examples/kernels/attention.py [cuda]
"""

import sys

import numpy as np
import tvm

import autosched

heads, tokens, size = 2, 128, 64
func = autosched.workloads.attention(1, heads, tokens, tokens, size, causal=True)

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
q, k, v = rng.normal(size=(3, 1, heads, tokens, size)).astype("float16")
arrays = [q, k, v, np.empty_like(q)]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

weights = np.tril(np.exp(q.astype("float64") @ k.swapaxes(2, 3) / size**0.5))
expected = weights / weights.sum(3, keepdims=True) @ v
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-2)
