"""A padded convolution, which is tiled as a product without being written out as one.

python examples/kernels/convolution.py [cuda]
"""

import sys

import numpy as np
import tvm
from tvm import te, tirx

import autosched

side, channels, filters = 16, 32, 64
X = te.placeholder((side, side, channels), "float16", "X")
W = te.placeholder((filters, 3, 3, channels), "float16", "W")
dy, dx, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))


def term(y, x, f):
    y, x = y + dy - 1, x + dx - 1
    inside = tirx.all(y >= 0, y < side, x >= 0, x < side)
    pixel = tirx.if_then_else(inside, X[y, x, c], tirx.const(0, "float16"))
    return te.sum(pixel.astype("float32") * W[f, dy, dx, c].astype("float32"), [dy, dx, c])


func = te.create_prim_func([X, W, te.compute((side, side, filters), term, "Out")])

target = sys.argv[1] if sys.argv[1:] else "cpu"
kernel = autosched.build(func, target)  # After autosched.tune(func, target), the tuned one.

rng = np.random.default_rng(0)
image = rng.normal(size=(side, side, channels)).astype("float16")
weights = rng.normal(size=(filters, 3, 3, channels)).astype("float16")
arrays = [image, weights, np.empty((side, side, filters), "float32")]
tensors = [tvm.runtime.tensor(each, tvm.device(target)) for each in arrays]
kernel(*tensors)

padded = np.pad(image.astype("float64"), ((1, 1), (1, 1), (0, 0)))
windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
expected = np.einsum("yxcij,fijc->yxf", windows, weights)
np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-2)
