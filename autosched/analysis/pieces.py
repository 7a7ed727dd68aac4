"""Seeing a concatenation as boxes that lie end to end, so that a copy engine can move its tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from autosched.analysis.access import pieces_of
from autosched.analysis.boxes import Box, find_box
from autosched.analysis.stage import Axis
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class Pieces(NamedTuple):
    axis: Axis
    joints: list[int]
    """Where on that axis each but the first starts."""
    boxes: list[Box]


def find_pieces(value: ir.Expr, guard: ir.Expr, axes: Sequence[Axis]) -> Pieces | None:
    """If it is one of several loads, chosen by the row or the column. `axes` are `find_box`'s."""
    pieces = pieces_of(value)
    tests = [each.condition for each in pieces[:-1]]
    axis = next((x for x in axes[1:] if tests and x.var in ir.variables(tests)), None)
    if axis is None:
        return None
    if all(isinstance(test, tirx.LE) for test in tests):  # It tests for the last piece first.
        pieces, tests = pieces[::-1], [tirx.LT(test.b, test.a) for test in reversed(tests)]
    edges = [x for x in ir.conjuncts(guard) if axis.var in ir.variables(x)]
    rest = ir.every(x for x in ir.conjuncts(guard) if axis.var not in ir.variables(x))
    ends = [_bound_of(axis, test) for test in (*tests, *edges)] + [axis.extent] * (not edges)
    if len(ends) != len(pieces) or is_symbolic(*ends):
        return None
    boxes = []
    for (_, load), start, end in zip(pieces, [0, *ends], ends, strict=False):
        own = [x._replace(extent=end - start) if x is axis else x for x in axes]
        indices = ir.substitute(list(load.indices), {axis.var: axis.var + start})
        if end <= start or (box := find_box(load.source, indices, rest, own)) is None:
            return None
        back = {axis.var: axis.var - start}
        placed = (x._replace(coordinate=ir.substitute(x.coordinate, back)) for x in box.dimensions)
        boxes.append(box._replace(dimensions=tuple(placed)))
    return Pieces(axis, ends[:-1], boxes)


def _bound_of(axis: Axis, test: ir.Expr) -> int:
    """If it is `axis < bound`; otherwise 0."""
    is_bound = isinstance(test, tirx.LT) and test.a.same_as(axis.var)
    return int(test.b) if is_bound and isinstance(test.b, tirx.IntImm) else 0
