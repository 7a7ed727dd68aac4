"""The matrix cores of AMD's CDNA2 (gfx90a) and CDNA3 (gfx942), issued by waves of 64 lanes.

The instruction is given b as its first operand, and so computes the transpose. A lane then holds
neighbours in a row of c, which it can store as a vector, or pass on as a row of another product.
"""

from tvm import tirx

from autosched.intrinsics import amd_waves
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import ir

_LANES = 64
_LLVM_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64",
    "int8": "i8", "int32": "i32",
}  # fmt: skip


def _mfma(dtype: str, side: int, depth: int, requires: str, rate: int) -> Intrinsic:
    total = {"int8": "int32", "float64": "float64"}.get(dtype, "float32")
    rows_of_lanes = _LANES // side
    inputs, sums = depth // rows_of_lanes, side // rows_of_lanes
    run = 1 if dtype == "float64" else 4

    def in_input(lane: int, value: int) -> tuple[int, int]:
        return lane % side, lane // side * inputs + value

    def in_sums(lane: int, value: int) -> tuple[int, int]:
        return lane % side, (value // run * rows_of_lanes + lane // side) * run + value % run

    size, kind = f"{side}x{side}x{depth}", _LLVM_TYPES[dtype]
    suffix = {"bfloat16": "bf16.1k", "int8": ".i8" if inputs == 8 else "i8"}.get(dtype, kind)
    name = f"llvm.amdgcn.mfma.{_LLVM_TYPES[total]}.{size}{suffix}"
    carrier = {"bfloat16": "int16x4", "int8": f"int{8 * inputs}"}.get(dtype)

    def emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
        first, second = (amd_waves.operand(each, inputs, carrier) for each in (b, a))
        # The zeros switch off the broadcasts between blocks and lanes.
        arguments = first, second, c.vector(sums), 0, 0, 0
        return c.store(tirx.call_llvm_pure_intrin(f"{total}x{sums}", name, *arguments))

    given = Operand(dtype, Layout.of(_LANES, inputs, in_input), scope=amd_waves.LDS)
    return Intrinsic(
        name=f"amd.mfma.{size}.{dtype}",
        shape=(side, side, depth),
        a=given,
        b=given,
        c=Operand(total, Layout.of(_LANES, sums, in_sums)),
        emit=emit,
        requires=frozenset({requires}),
        rate=rate,
        lanes=_LANES,
        lane_barrier=amd_waves.wave_barrier,
        confirmed=False,
        mnemonic=f"v_mfma_{_LLVM_TYPES[total]}_{size}_?{kind}",
    )


# The dtype, the depth for 16 × 16 sums, the feature, and CDNA2's rate where both have it.
_KINDS = (
    ("float16", 16, "mfma", 512),
    ("bfloat16", 16, "mfma", 512),
    ("int8", 16, "gfx90a", 512),
    ("int8", 32, "gfx942", 2048),
    ("float32", 4, "mfma", 128),
)

INTRINSICS = (
    *(
        _mfma(dtype, side, depth * 16 // side, requires, rate)
        for dtype, depth, requires, rate in _KINDS
        for side in (16, 32)
    ),
    _mfma("float64", 16, 4, "mfma", 128),
)
