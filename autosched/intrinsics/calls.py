"""Reading back the calls that an intrinsic emits."""

from tvm.ir import Call, StringImm
from tvm.target import codegen


def llvm_name(call: Call) -> str:
    """The name of the LLVM intrinsic that is called, which TVM may have turned into a number."""
    callee = call.args[0]
    if isinstance(callee, StringImm):
        return str(callee.value)
    return str(codegen.llvm_get_intrinsic_name(int(callee)))
