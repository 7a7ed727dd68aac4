"""The loops in which a CPU's thread takes a row's columns."""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.lowering.sweeps.held import unrolled
from autosched.lowering.sweeps.views import with_digits_merged
from autosched.steps.editing import loop
from autosched.tir import ir

_RUN = 64
"""Terms after which a long sum is carried into float64."""
_MOST_TAPS = 16
_TAIL_LANES = 16, 4, 1
"""Lanes for the end of a row of unknown length. Each is another copy of the steps to compile."""


class ColumnLoops(NamedTuple):
    steps: list[ir.Stmt]
    """What is done for one column."""
    column: Var
    lanes: int
    turn: Callable[[ir.Expr, int], ir.Stmt]
    """The steps for so many columns from a first one."""
    carry: ir.Stmt | None

    def over(self, count: Any) -> ir.Stmt:
        if inner := _uneven_axis(self.steps, self.column, count, self.lanes):
            outer = Var("outer", "int32")
            return loop(outer, count // inner, self._stretch(outer * inner, inner))
        return self._stretch(0, count)

    def _stretch(self, start: Any, count: Any) -> ir.Stmt:
        """Whole vectors first. The rest is a shorter one, or several if its length is symbolic."""
        whole, left = count // self.lanes, count % self.lanes
        body, rest = [self._runs(start, whole)], start + whole * self.lanes
        if not isinstance(left, int):
            for lanes in (n for n in _TAIL_LANES if n < self.lanes):
                var, turns = Var("left", "int32"), left // lanes
                body.append(loop(var, turns, self.turn(rest + var * lanes, lanes)))
                rest, left = rest + turns * lanes, left % lanes
        elif left:
            body.append(self.turn(rest, left))
        return ir.sequence(body if self.carry is None else [*body, self.carry])

    def _runs(self, start: Any, vectors: Any) -> ir.Stmt:
        if self.carry is None:
            return self._turns(start, vectors)
        run = Var("run", "int32")
        most = tirx.min(ir.cast("int32", vectors) - run * _RUN, _RUN)
        body = ir.sequence([self._turns(start + run * (_RUN * self.lanes), most), self.carry])
        return loop(run, (vectors + _RUN - 1) // _RUN, body)

    def _turns(self, start: Any, vectors: Any) -> ir.Stmt:
        outer, inner = Var("turn", "int32"), Var("tap", "int32")
        is_scalar = isinstance(vectors, int) and self.lanes == 1
        taps = _taps(self.steps, self.column, vectors) if is_scalar else 1
        body = self.turn(start + (outer * taps + inner) * self.lanes, self.lanes)
        return loop(outer, vectors // taps, unrolled({inner: taps}, body))


def _taps(steps: list[ir.Stmt], column: Var, count: int) -> int:
    """The columns to unroll: all of a few, or else a row of a window, whose indices then fold."""
    rows = (x.b for x in ir.find(steps, tirx.FloorMod) if column in ir.variables(x.a))
    lengths = [count, *(x.value for x in rows if isinstance(x, tirx.IntImm))]
    return max((n for n in lengths if 0 < n <= _MOST_TAPS and count % n == 0), default=1)


def _uneven_axis(steps: list[ir.Stmt], column: Var, count: Any, lanes: int) -> int:
    """The innermost reduced axis's extent, if vectors across its ends would gather; else 0."""
    digits = ir.find(with_digits_merged(ir.sequence(steps)), (tirx.FloorDiv, tirx.FloorMod))
    extents: list[Any] = [
        ir.as_extent(x.b) if x.a.same_as(column) else None
        for x in digits
        if column in ir.variables(x.a)
    ]
    if not (extents and all(isinstance(n, int) for n in (count, *extents))):
        return 0
    inner = gcd(count, *extents)
    return inner if inner % lanes and 2 * inner > lanes else 0
