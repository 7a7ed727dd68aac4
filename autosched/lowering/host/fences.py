"""Keeping a CPU's divisions from a fault in LLVM's loop vectoriser.

If a masked access's address holds an unsigned division that is the same in all lanes, LLVM 22
computes it only if the first lane is on. With that lane off, the others use an undefined address.
"""

import re

from tvm import tirx

from autosched.tir import dtypes, ir

_MASKED_ACCESS = re.compile(r"@llvm\.masked\.(load|store)")
_BY_A_VARIABLE = re.compile(r"= u(div|rem) .*, %")


def may_mask_an_address(code: str) -> bool:
    """Of optimised LLVM IR, in which signed divisions of natural numbers have become unsigned."""
    return bool(_MASKED_ACCESS.search(code) and _BY_A_VARIABLE.search(code))


def with_divisions_fenced(body: ir.Stmt) -> ir.Stmt:
    """Hides that all lanes get the same result. LLVM's fence takes only floats, hence the casts."""

    def fenced(division: ir.Expr) -> ir.Expr:
        dtype = ir.dtype_of(division)
        if isinstance(division.b, tirx.IntImm) or not re.fullmatch(r"u?int\d+", dtype):
            return division
        bits = max(32, 8 * dtypes.size(dtype))
        whole, real = f"int{bits}", f"float{bits}"
        hidden = tirx.reinterpret(real, ir.cast(whole, division))
        hidden = tirx.call_llvm_pure_intrin(real, "llvm.arithmetic.fence", hidden)
        return ir.cast(dtype, tirx.reinterpret(whole, hidden))

    return ir.rewrite(body, (tirx.Div, tirx.Mod), fenced)
