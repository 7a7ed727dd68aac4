"""mma.sp, from Ampere on: mma.sync with an a that keeps two of every four elements."""

from dataclasses import replace

from autosched.intrinsics import ptx
from autosched.intrinsics.nvidia_mma import mma
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import dtypes, ir


def positions(dtype: str, warps: int = 1) -> Operand:
    """The metadata register, for sparsity selector 0. Each warp has 16 rows."""

    def where(lane: int, value: int) -> tuple[int, int]:
        row = lane // 32 * 16 + lane % 32 // 4
        if dtypes.size(dtype) == 2:
            return row + value // 8 * 8, lane % 2 * 8 + value % 8
        return row + lane % 2 * 8, lane % 4 // 2 * 16 + value

    return Operand("uint2", Layout.of(32 * warps, 16, where), scope=ptx.SHARED)


def _mma_sp(dtype: str, total: str, rate: float) -> Intrinsic:
    """The elements that a keeps lie as those of the dense instruction do."""
    dense, in_word = mma(dtype, total, rate), 4 // dtypes.size(dtype)
    inputs, outputs = ptx.TYPE_NAMES[dtype], ptx.TYPE_NAMES[total]
    shape, types = f"m16n8k{2 * dense.shape[2]}", f"{outputs}.{inputs}.{inputs}.{outputs}"
    text = f"mma.sp::ordered_metadata.sync.aligned.{shape}.row.col.{types}"

    def in_b(lane: int, value: int) -> tuple[int, int]:
        word, place = divmod(value, in_word)
        return lane // 4, (lane % 4 + word * 4) * in_word + place

    def emit(c: Fragment, a: Fragment, b: Fragment, kept: Fragment) -> ir.Stmt:
        arguments = [ptx.registers(c, 16, "+"), ptx.registers(a, 16), ptx.registers(b, 16)]
        metadata = ptx.register(kept)
        return ptx.instruction(text, f"{text} $0, $1, $2, $0, $3, 0;", [*arguments, metadata])

    return replace(
        dense,
        name=f"nvidia.mma_sp.{dtype}",
        b=replace(dense.b, fragment=Layout.of(32, 4 * in_word, in_b)),
        positions=positions(dtype),
        emit=emit,
        mnemonic=text,
    )


INTRINSICS = (
    _mma_sp("float16", "float32", rate=1000),
    _mma_sp("bfloat16", "float32", rate=1000),
    _mma_sp("int8", "int32", rate=2000),
)
