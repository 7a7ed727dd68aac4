"""The block-scaled mma.sync of sm_120: MXFP8, MXFP4 and NVFP4."""

from dataclasses import replace

from autosched.intrinsics import ptx
from autosched.intrinsics.nvidia_mma import mma
from autosched.intrinsics.records import BlockScales, Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import ir


def _mma_scaled(name: str, kind: str, dtype: str, scale: str, block: int, rate: float) -> Intrinsic:
    plain = mma("int8", "int32", rate) if "float8" in dtype else mma("int4", "int32", rate)
    count, element = plain.shape[2] // block, ptx.TYPE_NAMES[dtype]
    text = (
        f"mma.sync.aligned.m16n8k{plain.shape[2]}.row.col.kind::{kind}.block_scale"
        f".scale_vec::{count}X.f32.{element}.{element}.f32.{ptx.SCALE_NAMES[scale]}"
    )

    def emit(
        c: Fragment, a: Fragment, b: Fragment, a_scales: Fragment, b_scales: Fragment
    ) -> ir.Stmt:
        arguments = [ptx.registers(c, 16, "+"), ptx.registers(a, 16), ptx.registers(b, 8)]
        arguments += (ptx.register(x) for x in (a_scales, b_scales))
        # The selectors take the first bytes, of the first lanes of each four.
        return ptx.instruction(
            text, f"{text} $0, $1, $2, $0, $3, {{0, 0}}, $4, {{0, 0}};", arguments
        )

    by_row = Layout.of(32, count, lambda lane, value: (lane // 4 + lane % 2 * 8, value))
    by_column = Layout.of(32, count, lambda lane, value: (lane // 4, value))
    return replace(
        plain,
        name=f"nvidia.mma_scaled.{name}",
        a=replace(plain.a, dtype=dtype),
        b=replace(plain.b, dtype=dtype),
        c=replace(plain.c, dtype="float32"),
        scales=BlockScales(
            block, *(Operand(scale, x, scope=ptx.SHARED) for x in (by_row, by_column))
        ),
        emit=emit,
        requires=frozenset({"sm_120f"}),
        mnemonic=text,
        confirmed=False,
    )


INTRINSICS = (
    _mma_scaled("mxfp8", "mxf8f6f4", "float8_e4m3fn", "float8_e8m0fnu", 32, rate=1024),
    _mma_scaled("mxfp8_e5m2", "mxf8f6f4", "float8_e5m2", "float8_e8m0fnu", 32, rate=1024),
    _mma_scaled("mxfp4", "mxf4", "float4_e2m1fn", "float8_e8m0fnu", 32, rate=2048),
    _mma_scaled("nvfp4", "mxf4nvf4", "float4_e2m1fn", "float8_e4m3fn", 16, rate=2048),
)
