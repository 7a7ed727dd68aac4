"""SSE2's pmaddwd for autosched: each of four sums gains two products of 16-bit integers."""

import numpy as np
from tvm import tirx

from autosched.intrinsics import Intrinsic, Operand
from autosched.layout import Layout


def emit(c, a, b):
    pair = tirx.reinterpret("int32", a.vector(2))
    pairs = tirx.reinterpret("int16x8", tirx.Broadcast(pair, 4))
    products = tirx.call_llvm_pure_intrin("int32x4", "llvm.x86.sse2.pmadd.wd", pairs, b.vector(8))
    return c.store(c.vector(4) + products)


def model(warp, x, y):
    """From Intel's manual: sum n is x[2n] * y[2n] + x[2n + 1] * y[2n + 1], of signed words."""
    products = x.view(np.int16).astype(np.int32) * y.view(np.int16)
    return products[:, 0::2] + products[:, 1::2]


PMADDWD = Intrinsic(
    name="example.pmaddwd",
    shape=(1, 4, 2),
    a=Operand("int16", Layout.of(1, 2, lambda lane, value: (0, value))),
    b=Operand("int16", Layout.of(1, 8, lambda lane, value: (value // 2, value % 2)), interleave=2),
    c=Operand("int32", Layout.of(1, 4, lambda lane, value: (0, value))),
    emit=emit,
    requires=frozenset({"sse2"}),
    rate=12,
    mnemonic="pmaddwd|vpdpwssd",
    models={r"llvm\.x86\.sse2\.pmadd\.wd": model},
)
