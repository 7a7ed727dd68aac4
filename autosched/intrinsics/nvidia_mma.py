"""NVIDIA's mma.sync, from Ampere on. The layouts are those of the PTX manual."""

from autosched.intrinsics import ptx
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import dtypes, ir


def mma(dtype: str, total: str, rate: float, rows: int = 16, arch: str = "sm_80") -> Intrinsic:
    """A register holds a word of narrow elements, or one float64."""
    size = dtypes.size(dtype)
    in_word, halves = max(1, 32 // dtypes.bits(dtype)), rows // 8
    depth = 4 * halves * in_word

    def in_a(lane: int, value: int) -> tuple[int, int]:
        word, place = divmod(value, in_word)
        return lane // 4 + word % 2 * 8, (lane % 4 + word // 2 * 4) * in_word + place

    def in_b(lane: int, value: int) -> tuple[int, int]:
        word, place = divmod(value, in_word)
        return lane // 4, (lane % 4 + word * 4) * in_word + place

    def in_c(lane: int, value: int) -> tuple[int, int]:
        return lane // 4 + value // 2 * 8, lane % 4 * 2 + value % 2

    is_tf32 = dtype == "float32"
    inputs, outputs = "tf32" if is_tf32 else ptx.TYPE_NAMES[dtype], ptx.TYPE_NAMES[total]
    types = f"{outputs}.{inputs}.{inputs}.{outputs}"
    text = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{types}"
    loads = ptx.ldmatrix(dtype) if size <= 4 else ()
    left, right = (
        Operand(dtype, layout, loads, ptx.SHARED, rounded=ptx.to_tf32 if is_tf32 else None)
        for layout in (Layout.of(32, rows * depth // 32, in_a), Layout.of(32, depth // 4, in_b))
    )
    sums = Operand(total, Layout.of(32, 2 * halves, in_c))

    def emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
        factors = ptx.registers(a, left.bytes), ptx.registers(b, right.bytes)
        arguments = [ptx.registers(c, sums.bytes, "+"), *factors]
        return ptx.instruction(text, f"{text} $0, $1, $2, $0;", arguments)

    family = "nvidia.mma" if rows == 16 else f"nvidia.mma.{rows}x8x{depth}"
    return Intrinsic(
        name=f"{family}.{'tf32' if is_tf32 else dtype}",
        shape=(rows, 8, depth),
        a=left,
        b=right,
        c=sums,
        emit=emit,
        requires=frozenset({arch}),
        rate=rate,
        lanes=32,
        copies=(ptx.CP_ASYNC,),
        lane_barrier=ptx.warp_barrier,
        approximate=is_tf32,
        pair_fma=ptx.pair_fma,
        quick=ptx.QUICK,
        mnemonic=text,
    )


INTRINSICS = (
    mma("float16", "float32", rate=1280),
    mma("bfloat16", "float32", rate=1280),
    mma("int8", "int32", rate=2560),
    mma("float32", "float32", rate=640),
    # Hopper runs only the larger shape at its full rate.
    mma("float64", "float64", rate=128, arch="sm_90"),
    mma("float64", "float64", rate=64, rows=8),
)
