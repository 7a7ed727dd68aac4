"""The bounds of a gathered window, tested all at once in the fields of one word.

Each bound compares a part that is fixed for a row of the tile with one that moves along K. So a row
keeps one register however many edges its window has, and a copy takes an addition and a mask.
"""

from functools import reduce
from operator import add, or_
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.lowering.tiles.emitter import Emitter
from autosched.tir import ir

_WORD_BITS = 31


class _Field(NamedTuple):
    """The top bit of the sum of its parts is set if a test fails."""

    fixed: ir.Expr
    moving: ir.Expr
    bits: int


def with_edges_packed(emitter: Emitter, condition: ir.Expr, row: Var, iteration: Var) -> ir.Expr:
    """`row` tells a thread's copies apart. Tests that they share stay as they are."""
    tests, others = ir.conjuncts(condition), list[ir.Expr]()
    if sum({row, iteration} <= ir.variables(test) for test in tests) < 2:
        return condition
    fixed, moving, mask, used = [], [], 0, 0
    for test in tests:
        field = _field(emitter, test, iteration) if row in ir.variables(test) else None
        if field is None or used + field.bits > _WORD_BITS:
            others.append(test)
            continue
        fixed.append(field.fixed << used)
        moving.append(field.moving * (1 << used))
        used += field.bits
        mask |= 1 << used - 1
    if not mask:
        return condition
    # An `or`, since the compiler would take a sum apart and keep each field in a register.
    word = reduce(or_, fixed) + reduce(add, moving)
    return ir.every([*others, tirx.EQ(word & mask, 0)])


def _field(emitter: Emitter, test: ir.Expr, iteration: Var) -> _Field | None:
    if not isinstance(test, tirx.LT | tirx.LE) or ir.loads(test):
        return None
    if ir.dtype_of(test.a) not in ("int32", "int64"):
        return None
    terms = ir.terms(test.a - test.b - int(isinstance(test, tirx.LE)))
    zero = ir.constant_like(test.a, 0)
    fixed, moving = (
        sum((x for x in terms if (iteration in ir.variables(x)) == moves), zero)
        for moves in (False, True)
    )
    bound = emitter.analyzer.const_int_bound(moving)
    least, span = int(bound.min_value), int(bound.max_value) - int(bound.min_value)
    if (bits := span.bit_length() + 1) > _WORD_BITS:
        return None
    # Further from the edge than the moving part reaches, the distance makes no difference.
    near = tirx.max(fixed + least, zero - (span + 1))
    top = 1 << bits - 1
    if emitter.analyzer.const_int_bound(near).max_value + span >= top:
        near = tirx.min(near, zero)
    return _Field(ir.cast("int32", near) + top, ir.cast("int32", moving - least), bits)
