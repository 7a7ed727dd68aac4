"""AVX-512 BF16: each of 16 sums gains two products of bfloat16."""

from tvm import tirx
from tvm.ir import StringImm

from autosched.intrinsics.bytewise import row_major
from autosched.intrinsics.records import Fragment, Intrinsic, Operand, Setup
from autosched.tir import ir

_NAME = "autosched_dpbf16ps"
_ON_WORDS = f"""
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @{_NAME}(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {{
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %d = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %d
}}
"""
"""TVM has no type that becomes LLVM's bfloat."""


def _define() -> ir.Stmt:
    return tirx.AttrStmt(0, "pragma_import_llvm", StringImm(_ON_WORDS), _nothing())


def _nothing() -> ir.Stmt:
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))


def _emit(c: Fragment, a: Fragment, b: Fragment) -> ir.Stmt:
    left = tirx.Broadcast(tirx.reinterpret("int32", a.vector(2)), 16)
    right = tirx.reinterpret("int32x16", b.vector(32))
    return c.store(tirx.call_pure_extern("float32x16", _NAME, c.vector(16), left, right))


INTRINSICS = (
    Intrinsic(
        name="x86.avx512bf16",
        shape=(1, 16, 2),
        a=Operand("bfloat16", row_major(1, 2), interleave=32),
        b=Operand("bfloat16", row_major(16, 2), interleave=2),
        c=Operand("float32", row_major(1, 16)),
        emit=_emit,
        requires=frozenset({"avx512bf16", "avx512bw"}),
        rate=64,
        setup=Setup(_define, _nothing),
        mnemonic="vdpbf16ps",
    ),
)
