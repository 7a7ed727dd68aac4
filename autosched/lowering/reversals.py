"""Keeping TVM from misplacing accesses that run backwards.

As it flattens a buffer, TVM may join `(c - i) // n` and `(c - i) % n` into a wrong address. If `c`
is an argument or is loaded, it may drop `c`.
"""

import tvm
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.tir import ir

_FLOORED = tirx.FloorDiv, tirx.FloorMod


def forward_divisions() -> tvm.transform.Pass:
    """A pass after which no index divides what only falls. It must come right before flattening,
    as simplifying would undo it."""

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        counters = {loop.loop_var for loop in ir.find(func.body, tirx.For)}
        counters |= {thread.var for thread in ir.find(func.body, tirx.IterVar)}

        def forward(division: ir.Expr) -> ir.Expr:
            return _mirrored(division) if _falls(division, counters) else division

        def in_access(access: ir.Expr) -> ir.Expr:
            indices = ir.rewrite(list(access.indices), _FLOORED, forward)
            if isinstance(access, TensorLoad):
                return tirx.BufferLoad(access.source, indices)
            return tirx.BufferStore(access.buffer, access.value, indices)

        if not any(_falls(each, counters) for each in ir.find(func.body, _FLOORED)):
            return func
        return func.with_body(ir.rewrite(func.body, (TensorLoad, tirx.BufferStore), in_access))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="autosched.ForwardDivisions")


def _falls(division: ir.Expr, counters: set[Var]) -> bool:
    is_plain = isinstance(division.b, tirx.IntImm) and ir.dtype_of(division) in ("int32", "int64")
    if not is_plain or int(division.b) < 1 or counters & ir.variables(ir.loads(division.a)):
        return False
    factors = [_factor(term) for term in ir.terms(division.a) if counters & ir.variables(term)]
    return bool(factors) and max(factors) < 0


def _factor(term: ir.Expr) -> int:
    is_scaled = isinstance(term, tirx.Mul) and isinstance(term.b, tirx.IntImm)
    return _factor(term.a) * int(term.b) if is_scaled else 1


def _mirrored(division: ir.Expr) -> ir.Expr:
    last = division.b - 1
    rising = type(division)(last - division.a, division.b)
    return -rising if isinstance(division, tirx.FloorDiv) else last - rising
