"""Loads whose indices are clamped, reflected or wrapped, as loads of whole vectors."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.lowering.bounds import Bounds
from autosched.lowering.wraps import laps, with_floor_wraps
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


def dense_spellings(
    load: TensorLoad, lane: Var, within: Collection[Var], bounds: Bounds
) -> Iterator[Spelling]:
    """First a select among loads, one for each case of the last index, which is right at a row's
    ends too. All of them run, and may read past their row. Then the load that the middle of a row
    takes, alone: in a buffer of one row, the others would leave the buffer. The variables
    `within` a patch include the `lane`."""
    if not load.indices or ir.loads(load.indices) or lane in ir.variables(load.indices[:-1]):
        return
    always: list[ir.Expr] = []
    *first, last = (with_floor_wraps(index, always) for index in load.indices)
    if not _choices((cases := _with_choices(last, lane, bounds)).value, lane):
        return
    rows = [_as_in_the_middle(index, within, bounds) for index in first]
    always += [test for row in rows for test in row.needs]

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

    for index, needs in (cases, _as_in_the_middle(last, within, bounds)):
        if (value := in_cases(index, _MOST_CHOICES)) is not None:
            yield Spelling(value, [*needs, *always])


def _with_choices(index: ir.Expr, lane: Var, bounds: Bounds) -> Spelling:
    """With selects for the minima, maxima and wraps that differ from lane to lane."""
    needs = []

    def spelt_out(node: ir.Expr) -> ir.Expr:
        a, b = node.a, node.b
        if lane not in ir.variables(node):
            return node
        if not isinstance(node, tirx.FloorMod):
            return tirx.Select(a < b, *((a, b) if isinstance(node, tirx.Min) else (b, a)))
        a -= min(laps(node, bounds), key=abs) * b
        needs.extend([a + b >= 0, a - b < b])
        return tirx.Select(a < b, tirx.Select(a < 0, a + b, a), a - b)

    return Spelling(ir.rewrite(index, (tirx.Min, tirx.Max, tirx.FloorMod), spelt_out), needs)


def _as_in_the_middle(index: ir.Expr, within: Collection[Var], bounds: Bounds) -> Spelling:
    """As it is away from edges and seams: without choices and wraps, whose intervals are wide."""
    needs = []

    def settled(node: ir.Expr) -> ir.Expr:
        if isinstance(node, tirx.FloorMod):
            a, b, (early, late) = node.a, node.b, laps(node, bounds)
            first = ir.substitute(a, dict.fromkeys(within, 0))
            a = a - early * b if early == late else a - first + first % b
            needs.extend([a >= 0, a < b])
            return a
        for test, side in _sides(node, bounds):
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
