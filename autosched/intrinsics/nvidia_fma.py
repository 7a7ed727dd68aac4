"""A warp's ordinary multiply-adds, for types that have no matrix core."""

from itertools import product

from autosched.intrinsics import ptx
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import ir

# The lanes form a 4 × 8 grid, and each multiplies a 4 × 4 piece of a by one of b.
_A = Layout.of(32, 16, lambda lane, value: (lane // 8 * 4 + value // 4, value % 4))
_B = Layout.of(32, 16, lambda lane, value: (lane % 8 * 4 + value // 4, value % 4))
_C = Layout.of(32, 16, lambda lane, value: (lane // 8 * 4 + value // 4, lane % 8 * 4 + value % 4))
# Multiply-adds in a cycle. Of float64 it is an A100's, which is half of its matrix cores'.
_RATES = {"float32": 128.0, "float64": 32.0, "int32": 128.0}
_MNEMONICS = {"float32": r"fma\.rn\.f32", "float64": r"fma\.rn\.f64", "int32": r"mad\.lo\.s32"}


def _emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
    return ir.sequence(
        c.store(c[4 * row + column] + a[4 * row + step] * b[4 * column + step], 4 * row + column)
        for step, row, column in product(range(4), repeat=3)
    )


INTRINSICS = tuple(
    Intrinsic(
        name=f"nvidia.fma.{dtype}",
        shape=(16, 32, 4),
        a=Operand(dtype, _A, scope=ptx.SHARED),
        b=Operand(dtype, _B, scope=ptx.SHARED),
        c=Operand(dtype, _C),
        emit=_emit,
        requires=frozenset({"cuda"}),
        rate=_RATES[dtype],
        lanes=32,
        copies=(ptx.CP_ASYNC,),
        lane_barrier=ptx.warp_barrier,
        mnemonic=mnemonic,
    )
    for dtype, mnemonic in _MNEMONICS.items()
)
