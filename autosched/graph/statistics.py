"""Means, variances and the positions of extremes, in forms that suit how their data lies."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple

from tvm import tirx

from autosched.graph.addresses import is_huge, strides_in
from autosched.graph.nodes import Graph, Reduction, Value, widened
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_SHORT, _LONGEST_HELD = 1 << 10, 1 << 17
"""Columns that a few threads hold however they lie; and that a cluster of blocks does."""
_FEW_ROWS, _ONE_BLOCK = 128, 1 << 14
_WHOLE_RUN = 64
"""Neighbouring elements that are worth reading for one row alone."""


class Moments(NamedTuple):
    """Widened, and without the axes that were reduced."""

    mean: Value
    variance: Value


def moments(graph: Graph, name: str, x: Value, reduced: Sequence[int]) -> Moments:
    """The variance is about the mean. A mean square less a squared mean would cancel in float32,
    so that form, which reads a row only once, is in float64."""
    rows = [n for n in range(len(x.shape)) if n not in reduced]
    x, cut = graph.permute(x, [*rows, *reduced]), len(rows)
    shape, columns, wide = x.shape[:cut], x.shape[cut:], widened(x.dtype)

    def mean_of(term: Callable[..., ir.Expr]) -> Value:
        total = graph.compute(name, shape, wide, term, Reduction(columns))
        count = _count(columns, wide)
        return graph.compute(name, shape, wide, lambda *at: total(*at) / count)

    def centred(*at: ir.Expr) -> ir.Expr:
        return x(*at) - mean(*at[:cut])

    if wide == "float32" and not stays_on_chip(x, range(cut, len(x.shape))):
        return _in_one_pass(graph, name, x, cut)
    mean = mean_of(x)
    return Moments(mean, mean_of(lambda *at: centred(*at) * centred(*at)))


def _count(shape: Sequence[int], dtype: str) -> ir.Expr:
    return ir.cast(dtype, ir.cast("int64" if is_huge(shape) else "int32", prod(shape)))


def stays_on_chip(x: Value, reduced: Sequence[int]) -> bool:
    """Whether the threads that read a row can hold it for a second pass."""
    shape = list(map(sampled, x.shape))
    length = prod(shape[n] for n in reduced)
    if length <= _SHORT or prod(shape) <= _ONE_BLOCK:
        return True
    run = prod(shape[n] for n in _innermost(x, reduced))
    is_many = prod(shape) // length >= _FEW_ROWS
    return run >= _WHOLE_RUN and length <= (_LONGEST_HELD if is_many else _ONE_BLOCK)


def _innermost(x: Value, reduced: Sequence[int]) -> list[int]:
    """The reduced axes along which memory is closer than along any other."""
    strides = strides_in(x.expr, x.axes)
    kept = min((each for n, each in enumerate(strides) if n not in reduced), default=inf)
    return [n for n in reduced if strides[n] <= kept]


def _in_one_pass(graph: Graph, name: str, x: Value, cut: int) -> Moments:
    """Of the axes from `cut` on. A few neighbouring columns, as a group's channels may be, are
    summed last, so that the long sums read whole lines."""
    reduced = range(cut, len(x.shape))
    late = _innermost(x, reduced)
    late = late if 1 < prod(sampled(x.shape[n]) for n in late) < _WHOLE_RUN else []
    x = graph.permute(x, [*range(cut), *late, *(n for n in reduced if n not in late)])
    shape, middle, count = x.shape[:cut], cut + len(late), _count(x.shape[cut:], "float64")

    def exact(*at: ir.Expr) -> ir.Expr:
        return ir.cast("float64", x(*at))

    terms = exact, lambda *at: exact(*at) * exact(*at)
    over = Reduction(x.shape[middle:])
    sums, squares = (graph.compute(name, x.shape[:middle], "float64", each, over) for each in terms)

    def whole(term: Callable[..., ir.Expr]) -> Callable[..., ir.Expr]:
        over = Reduction(x.shape[cut:middle])
        return graph.compute(name, shape, "float64", term, over) if late else term

    def mean(*at: ir.Expr) -> ir.Expr:
        return total(*at[:cut]) / count

    def variance(*at: ir.Expr) -> ir.Expr:
        return tirx.Select(spread(*at) < 0, tirx.const(0, "float64"), spread(*at) / count)

    total = whole(sums)
    spread = whole(lambda *at: squares(*at) - mean(*at) * sums(*at))
    return Moments(*(graph.compute(name, shape, "float32", each) for each in (mean, variance)))


def position_of_extreme(graph: Graph, x: Value, reduced: Sequence[int], kind: type) -> Value:
    """The first, counted in row-major order. A NaN counts as infinite, and so wins."""
    rows = [n for n in range(len(x.shape)) if n not in reduced]
    x, wide = graph.permute(x, [*rows, *reduced]), widened(x.dtype)
    shape, columns = x.shape[: len(rows)], x.shape[len(rows) :]
    if prod(columns) == 1:
        return graph.compute("zeros", shape, "int32", lambda *_: tirx.const(0, "int32"))
    limits = (-inf, inf) if dtypes.is_float(wide) else dtypes.limits(wide)
    worst, best = (tirx.const(each, wide) for each in limits[:: 1 if kind is tirx.Max else -1])

    def term(*at: ir.Expr) -> ir.Expr:
        return tirx.Select(tirx.isnan(x(*at)), best, x(*at)) if dtypes.is_float(wide) else x(*at)

    name = "argmax" if kind is tirx.Max else "argmin"
    return graph.compute(name, shape, "int32", term, Reduction(columns, kind, worst, finds=True))
