"""Products of concatenations, with the decisions under which TMA loads each piece."""

import numpy as np
from tvm import te, topi

from tests.support import fused
from tests.support.programs import FLOAT, HALF, Example


def _of_parts(sizes, axis, transposed=False):
    """The weights of a layer from 192 to 192 features are parts, along that axis of theirs."""
    x = te.placeholder((136, 192), HALF, "X")
    shapes = [(n, 192) if axis == 0 else (192, n) for n in sizes]
    parts = [te.placeholder(shape, HALF, f"W{n}") for n, shape in enumerate(shapes)]
    w, k = topi.concatenate(parts, axis), te.reduce_axis((0, 192))

    def element(i, j):
        return te.sum(x[i, k].astype(FLOAT) * (w[k, j] if transposed else w[j, k]).astype(FLOAT), k)

    def answer(x, *parts):
        w = np.concatenate(parts, axis)
        return x @ (w if transposed else w.T)

    func = te.create_prim_func([x, *parts, te.compute((136, 192), element, "Y")])
    return Example(func, answer, 1 + len(parts))


_WGMMA = {"intrinsics": ["nvidia.wgmma.shared"], "copy_a": "tma", "copy_b": "tma"}
_PIECED = _WGMMA | {"fusion": "pieced"}
PIECED = {
    "added products": (fused.added_products(k=128, rank=64), _PIECED),
    "a short last piece": (fused.added_products(k=128, rank=24), _PIECED | {"steps": 4}),
    "a low-rank update": (fused.added_products(k=128, rank=16, scale=0.3), _PIECED),
    "in a cluster": (fused.added_products(256, 64, 64, 64), _PIECED | {"cluster": 2}),
    "along K": (_of_parts([64, 32, 96], 1), _WGMMA),
    "along K, transposed": (_of_parts([128, 64], 0, transposed=True), _WGMMA),
    "along the columns": (_of_parts([64, 64, 64], 0), _WGMMA),
    "along the columns, transposed": (_of_parts([128, 64], 1, transposed=True), _WGMMA),
}
