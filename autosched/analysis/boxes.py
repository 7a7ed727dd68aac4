"""Seeing a guarded access as a window on a strided array, which a copy engine can move whole."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import VECTOR_BYTES
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir, symbolic
from autosched.tir.shields import Analyzer

_LEAST_PAGE = 8
"""Rows: one period of a tile's swizzle."""
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod


class Dimension(NamedTuple):
    coordinate: ir.Expr
    extent: int
    """The guard fails exactly where a coordinate reaches its extent."""
    stride: int
    """In elements."""


class Box(NamedTuple):
    buffer: ir.Buffer
    start: int
    dimensions: tuple[Dimension, ...]
    """The tile's columns, which are consecutive; its rows; then any that the batch selects."""
    page: int = 0
    """If not 0, only runs of so many rows are neighbours, and coordinates may load a table."""


def is_whole_vectors(elements: int, buffer: ir.Buffer) -> bool:
    return elements * dtypes.size(ir.element_type(buffer)) % VECTOR_BYTES == 0


def find_box(
    buffer: ir.Buffer, indices: Sequence[ir.Expr], guard: ir.Expr, axes: Sequence[Axis]
) -> Box | None:
    """`axes` are the batch, row and column that the access is written in. Rows start aligned."""
    batch, row, column = axes
    if ir.loads([*indices, guard]):
        return None
    analyzer = ir.analyzer_over({batch.var: batch.extent})
    for axis in (row, column):
        # Wider than the axis, so that one of extent 1 is not simplified away.
        ir.bind_extent(analyzer, axis.var, axis.extent + 1)
    offset = analyzer.simplify(ir.merged_offset(buffer, indices, analyzer))
    if ir.dtype_of(offset) != "int32":
        return None
    summands = _Summands(offset, analyzer)
    in_line = VECTOR_BYTES // dtypes.size(ir.element_type(buffer))
    conditions = ir.conjuncts(guard)
    dimensions = []
    for axis in (column, row):
        own = [each for each in conditions if axis.var in ir.variables(each)]
        conditions = [each for each in conditions if axis.var not in ir.variables(each)]
        bounded, stride = _bounded_coordinate(axis, own), summands.stride(axis)
        if bounded is None or stride is None or (stride <= 0 and bounded[1] > 1):
            return None
        summands.remove(bounded[0], stride)
        dimensions.append(Dimension(*bounded, stride or (in_line if axis is row else 1)))
    if conditions:
        return None

    start = 0
    for coordinate, stride in summands.left():
        if coordinate is None:
            start += stride
            continue
        bound = analyzer.const_int_bound(coordinate)
        if ir.variables(coordinate) - {batch.var} or bound.min_value < 0 or stride <= 0:
            return None
        dimensions.append(Dimension(coordinate, _count(coordinate, batch, bound), stride))
    steps = [start, *(dimension.stride for dimension in dimensions[1:])]
    if dimensions[0].stride != 1 or start < 0 or any(step % in_line != 0 for step in steps):
        return None
    return Box(buffer, start, tuple(dimensions))


def find_loose_box(
    load: TensorLoad, guard: ir.Expr, axes: Sequence[Axis]
) -> tuple[Box | None, ir.Expr]:
    """The whole buffer as a box with its corner anywhere, and the guard that its edges leave."""
    _, row, column = axes
    shape, indices = ir.shape_of(load.source), list(map(_narrowed, load.indices))
    places = [
        [n for n, x in enumerate(indices) if axis.var in ir.variables(x)] for axis in (column, row)
    ]
    in_line = VECTOR_BYTES // dtypes.size(ir.dtype_of(load))
    if ir.loads(indices) or places[0] != [len(shape) - 1] or shape[-1] % in_line != 0:
        return None, guard
    if (
        len(places[1]) != 1
        or places[0] == places[1]
        or _coefficient(indices[places[1][0]], row) != 1
    ):
        return None, guard
    analyzer = ir.analyzer_over({})
    start = analyzer.simplify(indices[-1] - column.var)
    if column.var in ir.variables(start) or not analyzer.can_prove_equal(start % in_line, 0):
        return None, guard
    order = dict.fromkeys([*places[0], *places[1], *reversed(range(len(shape)))])
    dimensions = tuple(Dimension(indices[n], shape[n], prod(shape[n + 1 :])) for n in order)
    edges = [each.coordinate < each.extent for each in dimensions]
    left = (x for x in ir.conjuncts(guard) if not any(ir.same(x, edge) for edge in edges))
    return Box(load.source, 0, dimensions), ir.every(left)


def find_any_box(
    load: TensorLoad, guard: ir.Expr, axes: Sequence[Axis]
) -> tuple[Box | None, ir.Expr]:
    """One whose edges are the guard, or else a loose one; and the guard that is left."""
    box = find_box(load.source, load.indices, guard, axes)
    return (box, ir.every([])) if box else find_loose_box(load, guard, axes)


def find_paged_box(
    load: TensorLoad, guard: ir.Expr, axes: Sequence[Axis], rows: int
) -> tuple[Box | None, ir.Expr]:
    """A loose box for each of the longest runs of a tile's `rows` that never leave a page, as in
    `cache[table[row // 16], row % 16]`; and the guard that its edges leave."""
    batch, row, column = axes
    for page in (n for n in range(rows, 0, -_LEAST_PAGE) if rows % n == n % _LEAST_PAGE == 0):
        run, within = Var("run", "int32"), Axis(Var("within", "int32"), page, False)
        extents = {batch.var: batch.extent, run: -(-row.extent // page), within.var: page}
        analyzer = ir.analyzer_over(extents | {column.var: column.extent})
        placed = ir.substitute(list(load.indices), {row.var: run * page + within.var})
        placed = ir.rewrite(ir.narrow_indices(placed, analyzer), _DIVISIONS, analyzer.simplify)
        if not {within.var, column.var}.isdisjoint(ir.variables(ir.loads(placed))):
            continue
        lookups: dict[Var, ir.Expr] = {}
        indices = [_without_lookups(index, {within.var, column.var}, lookups) for index in placed]
        in_page = tirx.BufferLoad(load.source, indices)
        box, left = find_loose_box(in_page, guard, (batch, within, column))
        if box is None:
            continue
        back = {run: row.var // page, within.var: row.var % page}
        dimensions = (
            x._replace(coordinate=ir.substitute(ir.substitute(x.coordinate, lookups), back))
            for x in box.dimensions
        )
        return Box(box.buffer, box.start, tuple(dimensions), page), left
    return None, guard


def _without_lookups(index: ir.Expr, moving: set[Var], lookups: dict[Var, ir.Expr]) -> ir.Expr:
    """With a new variable for each term that loads, and that is the same along `moving` ones."""
    index = _narrowed(index)
    if ir.loads(index) and moving.isdisjoint(ir.variables(index)):
        lookups[var := Var("looked_up", "int32")] = index
        return var
    if isinstance(index, tirx.Add | tirx.Sub):
        return type(index)(*(_without_lookups(x, moving, lookups) for x in (index.a, index.b)))
    return index


def _narrowed(index: ir.Expr) -> ir.Expr:
    """Offsets may have 64 bits, but a coordinate has 32."""
    if ir.dtype_of(index) == "int32":
        return index
    if isinstance(index, tirx.Add | tirx.Sub):
        return type(index)(_narrowed(index.a), _narrowed(index.b))
    is_widened = isinstance(index, tirx.Cast) and ir.dtype_of(index.value) == "int32"
    return index.value if is_widened else ir.cast("int32", index)


class _Summands:
    """An offset as coordinates times strides. TVM does not multiply symbolic strides out."""

    def __init__(self, offset: ir.Expr, analyzer: Analyzer) -> None:
        self._analyzer, self._offset = analyzer, offset
        self._symbolic = symbolic.active() is not None
        self._removed: list[tuple[ir.Expr, int]] = []

    def stride(self, axis: Axis) -> int | None:
        if not self._symbolic:
            return _coefficient(self._offset, axis)
        return sum(stride for each, stride in self.left() if axis.var.same_as(each))

    def remove(self, coordinate: ir.Expr, stride: int) -> None:
        if self._symbolic:
            self._removed += _spread(self._analyzer.simplify(coordinate), -stride)
        else:
            self._offset = self._analyzer.simplify(self._offset - coordinate * stride)

    def left(self) -> list[tuple[ir.Expr, int]]:
        """The constant has None for its coordinate."""
        terms = (self._analyzer.simplify(term) for term in ir.terms(self._offset))
        totals: dict[Any, tuple[ir.Expr, int]] = {}
        for each, stride in (*(x for term in terms for x in _spread(term, 1)), *self._removed):
            key = tvm_ffi.StructuralKey(each)
            totals[key] = each, stride + totals.get(key, (None, 0))[1]
        return [pair for pair in totals.values() if pair[1] != 0]


def _spread(expr: ir.Expr, scale: int) -> list[tuple[ir.Expr, int]]:
    if (constant := ir.as_extent(expr)) is not None:
        return [(None, constant * scale)]
    if isinstance(expr, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(expr, tirx.Add) else -1
        return _spread(expr.a, scale) + _spread(expr.b, sign * scale)
    for factor, other in ((expr.b, expr.a), (expr.a, expr.b)) if type(expr) is tirx.Mul else ():
        if (constant := ir.as_extent(factor)) is not None:
            return _spread(other, constant * scale)
    return [(expr, scale)]


def _count(coordinate: ir.Expr, batch: Axis, bound: Any) -> int:
    """Of the values that a digit of the batch takes, or more."""
    if symbolic.is_symbolic(batch.extent) and coordinate.same_as(batch.var):
        return batch.extent
    if isinstance(coordinate, tirx.FloorDiv | tirx.FloorMod):
        base = ir.as_extent(coordinate.b)
        if isinstance(coordinate, tirx.FloorMod) and symbolic.is_symbolic(base):
            return ir.extent_of(base)
        is_leading = isinstance(coordinate, tirx.FloorDiv) and coordinate.a.same_as(batch.var)
        if is_leading and base is not None and symbolic.is_symbolic(batch.extent):
            return (batch.extent - 1) // ir.extent_of(base) + 1
    return int(bound.max_value) + 1


def _coefficient(expr: ir.Expr, axis: Axis) -> int | None:
    linear = tvm.sym.detect_linear_equation(expr, [axis.var])
    return int(linear[0]) if len(linear) and isinstance(linear[0], tirx.IntImm) else None


def _bounded_coordinate(axis: Axis, conditions: list[ir.Expr]) -> tuple[ir.Expr, int] | None:
    if not conditions:
        return axis.var, axis.extent
    first = conditions[0]
    bounds = isinstance(first, tirx.LT) and ir.as_extent(first.b) is not None
    if len(conditions) > 1 or not bounds or _coefficient(first.a, axis) != 1:
        return None
    return first.a, ir.extent_of(first.b)
