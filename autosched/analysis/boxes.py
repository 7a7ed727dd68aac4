"""Seeing a guarded access as a window on a strided array, which a copy engine can move whole."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import TensorLoad

from autosched import dtypes, ir
from autosched.analysis.stage import Axis

_ALIGNMENT = 16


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
    in_line = _ALIGNMENT // dtypes.size(ir.element_type(buffer))
    conditions = ir.conjuncts(guard)
    dimensions = []
    for axis in (column, row):
        own = [each for each in conditions if axis.var in ir.variables(each)]
        conditions = [each for each in conditions if axis.var not in ir.variables(each)]
        bounded, stride = _bounded_coordinate(axis, own), _coefficient(offset, axis)
        if bounded is None or stride is None or (stride <= 0 and bounded[1] > 1):
            return None
        offset = analyzer.simplify(offset - bounded[0] * stride)
        dimensions.append(Dimension(*bounded, stride or (in_line if axis is row else 1)))
    if conditions or ir.variables(offset) - {batch.var}:
        return None

    start = 0
    for term in ir.terms(offset):
        term = analyzer.simplify(term)
        if isinstance(term, tirx.IntImm):
            start += int(term.value)
            continue
        scaled = isinstance(term, tirx.Mul) and isinstance(term.b, tirx.IntImm)
        coordinate, stride = (term.a, int(term.b)) if scaled else (term, 1)
        bound = analyzer.const_int_bound(coordinate)
        if bound.min_value < 0 or stride <= 0:
            return None
        dimensions.append(Dimension(coordinate, int(bound.max_value) + 1, stride))
    steps = [start, *(dimension.stride for dimension in dimensions[1:])]
    if dimensions[0].stride != 1 or start < 0 or any(step % in_line for step in steps):
        return None
    return Box(buffer, start, tuple(dimensions))


def find_loose_box(
    load: TensorLoad, guard: ir.Expr, axes: Sequence[Axis]
) -> tuple[Box | None, ir.Expr]:
    """The whole buffer as a box with its corner anywhere, and the guard that its edges leave."""
    _, row, column = axes
    shape, indices = ir.shape_of(load.source), list(load.indices)
    places = [
        [n for n, x in enumerate(indices) if axis.var in ir.variables(x)] for axis in (column, row)
    ]
    in_line = _ALIGNMENT // dtypes.size(ir.dtype_of(load))
    if ir.loads(indices) or not indices[-1].same_as(column.var) or shape[-1] % in_line:
        return None, guard
    if list(map(len, places)) != [1, 1] or _coefficient(indices[places[1][0]], row) != 1:
        return None, guard
    order = dict.fromkeys([*places[0], *places[1], *reversed(range(len(shape)))])
    dimensions = tuple(Dimension(indices[n], shape[n], prod(shape[n + 1 :])) for n in order)
    edges = [each.coordinate < each.extent for each in dimensions]
    left = (x for x in ir.conjuncts(guard) if not any(ir.same(x, edge) for edge in edges))
    return Box(load.source, 0, dimensions), ir.every(left)


def _coefficient(expr: ir.Expr, axis: Axis) -> int | None:
    linear = tvm.sym.detect_linear_equation(expr, [axis.var])
    return int(linear[0]) if len(linear) and isinstance(linear[0], tirx.IntImm) else None


def _bounded_coordinate(axis: Axis, conditions: list[ir.Expr]) -> tuple[ir.Expr, int] | None:
    if not conditions:
        return axis.var, axis.extent
    first = conditions[0]
    bounds = isinstance(first, tirx.LT) and isinstance(first.b, tirx.IntImm)
    if len(conditions) > 1 or not bounds or _coefficient(first.a, axis) != 1:
        return None
    return first.a, int(first.b)
