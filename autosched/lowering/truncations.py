"""Keeping TVM from misjudging a vector's truncated division.

Its simplifier divides evenly spaced lanes by dividing the first. That is wrong if they fall, or if
their signs differ.
"""

import tvm
from tvm import tirx
from tvm.ir import Var

from autosched.tir import ir

_TRUNCATED = tirx.Div, tirx.Mod


def floor_divisions() -> tvm.transform.Pass:
    """A pass after which what differs among lanes is divided by floors. It precedes vectorising."""

    def transform(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        if not any(map(_is_signed, ir.find(func.body, _TRUNCATED))):
            return func
        return func.with_body(_floored(func.body))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="autosched.FloorDivisions")


def _floored(body: ir.Stmt) -> ir.Stmt:
    analyzer, varying = ir.analyzer_within(body), set[Var]()
    for loop in ir.find(body, tirx.For):
        if loop.kind == tirx.ForKind.VECTORIZED:
            varying |= {loop.loop_var, *(x.var for x in ir.find(loop, (tirx.Bind, tirx.Let)))}

    def floored(division: ir.Expr) -> ir.Expr:
        a, b = division.a, division.b
        if not _is_signed(division) or varying.isdisjoint(ir.unloaded_variables(a)):
            return division
        is_quotient = isinstance(division, tirx.Div)
        if analyzer.can_prove(a >= 0) and analyzer.can_prove(b > 0):
            return a // b if is_quotient else a % b
        is_rounded_up = tirx.And(
            tirx.Select(b > 0, a < 0, a > 0), tirx.NE(a % b, ir.constant_like(a, 0))
        )
        step = ir.cast(ir.dtype_of(a), is_rounded_up)
        return a // b + step if is_quotient else a % b - step * b

    return ir.rewrite(body, _TRUNCATED, floored)


def _is_signed(division: ir.Expr) -> bool:
    return ir.dtype_of(division).startswith("int")
