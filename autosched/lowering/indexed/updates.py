"""A scatter as its kernels see it: numbered updates, each of which goes to a row's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.analysis.folds import Commutative
from autosched.analysis.scatters import Scatter
from autosched.lowering.indexed.marking import with_wrapping_marked
from autosched.lowering.indexed.writer import Writer, count
from autosched.tir import dtypes, ir


class Start(NamedTuple):
    """What a buffer holds, as a flat value of an element's offset."""

    offset: Var
    value: ir.Expr

    @classmethod
    def of(cls, code: Writer, fill: Scatter) -> "Start":
        offset = code.variable("offset", fill.size)
        axes = [axis for number in sorted(fill.columns) for axis in fill.columns[number]]
        (value,) = with_wrapping_marked(fill.axes, [fill.term])
        return cls(offset, code.flat(ir.substitute(value, unfuse(offset, axes))))

    @classmethod
    def as_it_is(cls, code: Writer, buffer: ir.Buffer) -> "Start":
        offset = code.variable("offset", prod(ir.shape_of(buffer)))
        return cls(offset, code.view(buffer)[offset])


@dataclass(frozen=True)
class Updates:
    """The expressions are flat, and in terms of the three variables."""

    buffer: ir.Buffer
    kind: type | None
    count: int
    rows: int
    columns: int
    update: Var
    row: Var
    column: Var
    guard: ir.Expr
    target: ir.Expr
    """An update's row."""
    term: ir.Expr
    offset: ir.Expr
    """Of a row's column."""

    @classmethod
    def of(
        cls, code: Writer, scatter: Scatter, dimensions: Sequence[int], order: Sequence[Axis]
    ) -> "Updates":
        """With these of its dimensions as the columns, and its other axes in this order."""
        along = [axis for number in dimensions for axis in scatter.columns[number]]
        axes = [axis for axis in order if axis.var not in {each.var for each in along}]
        places = [Axis(Var("index", "int32"), extent, False) for extent in scatter.shape]
        down = [each for n, each in enumerate(places) if n not in dimensions]
        counts = _points(axes), _points(down), _points(along)
        update, row, column = map(code.variable, ("update", "row", "column"), counts)
        marked = with_wrapping_marked(scatter.axes, [scatter.guard, scatter.term], scatter.indices)
        values = unfuse(update, axes) | unfuse(column, along)
        guard, term, *indices = map(code.flat, ir.substitute(marked, values))
        digits = unfuse(row, down) | unfuse(column, [places[n] for n in dimensions])
        target = offset = count(0)
        for number, (place, index) in enumerate(zip(places, indices, strict=True)):
            offset = offset * count(place.extent) + digits[place.var]
            if number not in dimensions:
                target = target * count(place.extent) + ir.cast("int32", index)
        expressions = guard, target, term, code.simplify(offset)
        return cls(scatter.buffer, scatter.kind, *counts, update, row, column, *expressions)

    @property
    def dtype(self) -> str:
        return ir.element_type(self.buffer)

    @property
    def total_type(self) -> str:
        """At least 32 bits, and unsigned where it may wrap around."""
        if self.kind is None:
            return self.dtype
        bits = max(32, 8 * dtypes.size(self.dtype))
        if dtypes.is_float(self.dtype):
            return f"float{bits}"
        is_signed = self.kind in (tirx.Min, tirx.Max) and self.dtype.startswith("int")
        return f"int{bits}" if is_signed else f"uint{bits}"

    @property
    def identity(self) -> ir.Expr:
        assert self.kind is not None
        return Commutative((), (self.kind,)).identity(0, self.total_type)

    def combined(self, total: ir.Expr, term: ir.Expr) -> ir.Expr:
        assert self.kind is not None
        return self.kind(ir.cast(self.total_type, total), ir.cast(self.total_type, term))

    def at(self, value: ir.Expr, update: ir.Expr) -> ir.Expr:
        return ir.substitute(value, {self.update: update})

    def place(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return ir.substitute(self.offset, {self.row: row, self.column: column})


def _points(axes: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in axes)
