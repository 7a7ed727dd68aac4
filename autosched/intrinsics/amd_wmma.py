"""The matrix instructions of AMD's RDNA3, issued by waves of 32 lanes."""

from tvm import tirx

from autosched.intrinsics import amd_waves
from autosched.intrinsics.records import Fragment, Intrinsic, Operand
from autosched.layout import Layout
from autosched.tir import ir

# Both halves of the wave hold the whole of each input, and take turns at the rows of the sums.
_INPUT = Layout.of(32, 16, lambda lane, value: (lane % 16, value))
_SUMS = Layout.of(32, 8, lambda lane, value: (2 * value + lane // 16, lane % 16))


def _wmma(dtype: str, total: str, name: str, carrier: str | None) -> Intrinsic:
    def emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
        left, right = (amd_waves.operand(each, 16, carrier) for each in (a, b))
        arguments = [left, right, c.vector(8)]
        if dtype == "int8":
            signed, saturating = tirx.const(True, "bool"), tirx.const(False, "bool")
            arguments = [signed, left, signed, right, c.vector(8), saturating]
        call = tirx.call_llvm_pure_intrin(f"{total}x8", f"llvm.amdgcn.wmma.{name}", *arguments)
        return c.store(call)

    given = Operand(dtype, _INPUT, scope=amd_waves.LDS)
    return Intrinsic(
        name=f"amd.wmma.{dtype}",
        shape=(16, 16, 16),
        a=given,
        b=given,
        c=Operand(total, _SUMS),
        emit=emit,
        requires=frozenset({"rdna3"}),
        rate=512,
        lanes=32,
        lane_barrier=amd_waves.wave_barrier,
        confirmed=False,
        mnemonic=f"v_wmma_{name.replace('.', '_')}",
    )


INTRINSICS = (
    _wmma("float16", "float32", "f32.16x16x16.f16", None),
    _wmma("bfloat16", "float32", "f32.16x16x16.bf16", "int16x16"),
    _wmma("int8", "int32", "i32.16x16x16.iu8", "int32x4"),
)
