"""Keeping a CPU's addresses from two faults in LLVM 22's loop vectoriser."""

import re
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.tir import dtypes, effects, ir, shields

_MASKED_ACCESS = re.compile(r"@llvm\.masked\.(load|store)")
_BY_A_VARIABLE = re.compile(r"= u(div|rem) .*, %")
_ACCESSES = TensorLoad, tirx.BufferStore
_BINDINGS = tirx.Bind, tirx.Let


def may_mask_an_address(code: str) -> bool:
    """Of optimised LLVM IR, in which signed divisions of natural numbers have become unsigned."""
    return bool(_MASKED_ACCESS.search(code) and _BY_A_VARIABLE.search(code))


def with_divisions_fenced(body: ir.Stmt) -> ir.Stmt:
    """If a masked access's address holds an unsigned division that is the same in all lanes, LLVM
    computes it only if the first lane is on. With that lane off, the address is undefined."""
    return ir.rewrite(
        body, (tirx.Div, tirx.Mod), lambda x: x if isinstance(x.b, tirx.IntImm) else _fenced(x)
    )


def with_wraps_fenced(body: ir.Stmt) -> ir.Stmt:
    """LLVM loads `x[(j - 1) & 63]` as one vector after testing that the index does not wrap within
    the loop. It leaves that test out if it has one for a wider index."""
    if not (varying := _varying_by_lane(body)):
        return body
    addressing = ir.variables([each.indices for each in ir.find(body, _ACCESSES)])
    for bind in reversed(ir.find(body, _BINDINGS)):
        if bind.var in addressing:
            addressing |= ir.variables(bind.value)

    def fenced(node: ir.Expr) -> ir.Expr:
        varies = _keeps_low_bits(node) and varying & ir.unloaded_variables(node)
        return _fenced(node) if varies else node

    def in_addresses(node: Any) -> Any:
        hidden = partial(ir.rewrite, kind=(tirx.BitwiseAnd, tirx.Mod, tirx.Cast), replace=fenced)
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(node.buffer, node.value, hidden(node.indices))
        return hidden(node) if isinstance(node, TensorLoad) or node.var in addressing else node

    return ir.rewrite(body, (*_ACCESSES, *_BINDINGS), in_addresses)


def _varying_by_lane(body: ir.Stmt) -> set[Var]:
    """The variables of the loops that LLVM may vectorise, and those computed from them."""
    varying: set[Var] = set()
    for loop in ir.find(body, tirx.For):
        if loop.loop_var not in varying and _may_be_vectorised(loop):
            varying |= {each.loop_var for each in ir.find(loop, tirx.For)}
    for bind in ir.find(body, _BINDINGS):
        if varying & ir.unloaded_variables(bind.value):
            varying.add(bind.var)
    return varying


def _may_be_vectorised(loop: tirx.For) -> bool:
    """Not if it has vectors already, or hands an address to a call such as a prefetch."""
    indices = (index for each in ir.find(loop, _ACCESSES) for index in each.indices)
    calls = map(effects.call_name, ir.find(loop, Call))
    return not any("x" in ir.dtype_of(index) for index in indices) and "address_of" not in calls


def _keeps_low_bits(node: ir.Expr) -> bool:
    if isinstance(node, tirx.Cast):
        return ir.dtype_of(node) in shields.NARROW_INTEGERS
    if isinstance(node, tirx.Mod):
        return isinstance(node.b, tirx.IntImm) and abs(node.b.value).bit_count() == 1
    return True


def _fenced(value: ir.Expr) -> ir.Expr:
    """Hides how an integer came about. LLVM's fence takes only floats, hence the casts."""
    if not re.fullmatch(r"u?int\d+", dtype := ir.dtype_of(value)):
        return value
    bits = max(32, 8 * dtypes.size(dtype))
    whole, real = f"int{bits}", f"float{bits}"
    hidden = tirx.reinterpret(real, ir.cast(whole, value))
    hidden = tirx.call_llvm_pure_intrin(real, "llvm.arithmetic.fence", hidden)
    return ir.cast(dtype, tirx.reinterpret(whole, hidden))
