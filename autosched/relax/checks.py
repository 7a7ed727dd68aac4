"""Finding out, as a region runs, whether some integers lie in their ranges."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import tirx

from autosched.graph import Graph, Value
from autosched.graph.addresses import analyzer_of
from autosched.graph.nodes import Reduction
from autosched.tir import ir, symbolic


class Span(NamedTuple):
    """As a range, whose ends may be symbolic."""

    start: int
    stop: int


class Check(NamedTuple):
    tensor: Any
    """Its variable, and later its value."""
    allowed: Span
    fault: str
    """What it means if an element lies outside."""


Flag = tuple[Value, list[str]]
"""An integer that is 1 if all is well, and what may be wrong if it is 0."""


def flags_of(graph: Graph, checks: Sequence[Check]) -> list[Flag]:
    """One for each shape of tensor. What is sure to hold gets none."""
    by_shape: dict[tuple[int, ...], dict[Any, Check]] = defaultdict(dict)
    for check in checks:
        value, allowed, _ = check
        if not _is_within(value, allowed):
            by_shape[value.shape].setdefault((graph.key_of(value), allowed), check)
    return [_flag(graph, shape, list(alike.values())) for shape, alike in by_shape.items()]


def _is_within(value: Value, allowed: Span) -> bool:
    if (
        symbolic.active()
        and (index := (known := symbolic.Indices(value.axes)).read(value.expr)) is not None
    ):
        return known.is_natural(index - allowed.start) and known.is_natural(
            allowed.stop - 1 - index
        )
    if symbolic.is_symbolic(*allowed):
        return False
    bound = analyzer_of(value.axes).const_int_bound(value.expr)
    return bool(allowed.start <= bound.min_value and bound.max_value < allowed.stop)


def _flag(graph: Graph, shape: Sequence[int], checks: Sequence[Check]) -> Flag:
    def term(*at: ir.Expr) -> ir.Expr:
        pairs = [(ir.cast("int64", each.tensor(*at)), each.allowed) for each in checks]
        edges = (edge for x, allowed in pairs for edge in (x >= allowed.start, x < allowed.stop))
        return ir.cast("int32", ir.every(edges))

    flag = graph.compute("check", [], "int32", term, Reduction(shape, tirx.Min, 1))
    return flag, list(dict.fromkeys(each.fault for each in checks))
