"""Loads whose indices are clamped, reflected or wrapped, as loads of whole vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.lowering.bounds import Bounds
from autosched.tir import ir

_MOST_CHOICES = 2
"""How deep selects may nest. Each level may double the loads."""
_DENSE_STRIDES = -1, 0, 1, 2
"""Between neighbouring lanes, in elements."""


class Spelling(NamedTuple):
    """Another way to write an index or a load."""

    value: ir.Expr
    needs: list[ir.Expr]
    """Tests that must hold for it to be right."""


def dense_spellings(load: TensorLoad, lane: Var, bounds: Bounds) -> Iterator[Spelling]:
    """First a select among loads, one for each case of the last index, which is right at a row's
    ends too. All of them run, and may read past their row. Then the load that the middle of a row
    takes, alone: in a buffer of one row, the others would leave the buffer."""
    if not load.indices or ir.loads(load.indices) or lane in ir.variables(load.indices[:-1]):
        return
    last = _with_choices(load.indices[-1], lane)
    if not _choices(last.value, lane):
        return
    rows = [_as_in_the_middle(index, bounds) for index in load.indices[:-1]]

    def in_cases(index: ir.Expr, room: int) -> ir.Expr | None:
        if not (choices := _choices(index, lane)):
            line = list(tvm.sym.detect_linear_equation(bounds.analyzer.simplify(index), [lane]))
            is_dense = line and any(ir.is_constant(line[0], n) for n in _DENSE_STRIDES)
            indices = [*(row.value for row in rows), index]
            return tirx.BufferLoad(load.source, indices) if is_dense else None
        cases = [
            (test, _replaced(index, choices[-1], side))
            for test, side in _sides(choices[-1], bounds)
        ]
        if (sure := next((x for test, x in cases if bounds.proves(test)), None)) is not None:
            return in_cases(sure, room)
        values = [in_cases(each, room - 1) if room else None for _, each in cases]
        return None if any(x is None for x in values) else tirx.Select(cases[0][0], *values)

    needs = [*last.needs, *(test for row in rows for test in row.needs)]
    for index, more in (Spelling(last.value, []), _as_in_the_middle(last.value, bounds)):
        if (value := in_cases(index, _MOST_CHOICES)) is not None:
            yield Spelling(value, [*needs, *more])


def _with_choices(index: ir.Expr, lane: Var) -> Spelling:
    """With selects for the minima, maxima and remainders that differ from lane to lane."""
    needs = []

    def spelt_out(node: ir.Expr) -> ir.Expr:
        a, b = node.a, node.b
        if lane not in ir.variables(node):
            return node
        if not isinstance(node, tirx.FloorMod):
            return tirx.Select(a < b, *((a, b) if isinstance(node, tirx.Min) else (b, a)))
        needs.extend([a + b >= 0, a - b < b])
        return tirx.Select(a < b, tirx.Select(a < 0, a + b, a), a - b)

    return Spelling(ir.rewrite(index, (tirx.Min, tirx.Max, tirx.FloorMod), spelt_out), needs)


def _as_in_the_middle(index: ir.Expr, bounds: Bounds) -> Spelling:
    """As it is away from the edges: without choices and wraps, whose intervals are too wide."""
    needs = []

    def settled(node: ir.Expr) -> ir.Expr:
        is_wrap = isinstance(node, tirx.FloorMod)
        sides = [(tirx.And(node.a >= 0, node.a < node.b), node.a)] if is_wrap else []
        for test, side in sides or _sides(node, bounds):
            if bounds.holds_in_the_middle(test):
                needs.extend(ir.conjuncts(test))
                return side
        return node

    return Spelling(ir.rewrite(index, (tirx.Select, Call, tirx.FloorMod), settled), needs)


def _sides(choice: ir.Expr, bounds: Bounds) -> list[tuple[ir.Expr, ir.Expr]]:
    """Both sides, each with the test that picks it; none if it is no choice."""
    if (parts := ir.choice_parts(choice)) is None:
        return []
    return [(parts[0], parts[1]), (bounds.analyzer.simplify(tirx.Not(parts[0])), parts[2])]


def _choices(index: ir.Expr, lane: Var) -> list[ir.Expr]:
    """Those that depend on the lane, outermost first."""
    found = ir.find(index, (tirx.Select, Call))
    return [x for x in found if ir.choice_parts(x) and lane in ir.variables(x)]


def _replaced(root: ir.Expr, old: ir.Expr, new: ir.Expr) -> ir.Expr:
    return ir.rewrite(root, type(old), lambda x: new if ir.same(x, old) else x)
