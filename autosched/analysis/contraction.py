"""Finding a sum of products in a stage, and the role of each of its axes."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import gcd, prod
from typing import NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import (
    VECTOR_BYTES,
    Runs,
    main_load,
    peel_zero_guards,
    pieces_of,
    steps_sharing,
)
from autosched.analysis.boxes import find_box
from autosched.analysis.pieces import find_pieces
from autosched.analysis.stage import Axis, Stage
from autosched.tir import dtypes, ir, symbolic
from autosched.tir.symbolic import is_symbolic, sampled


@dataclass(frozen=True)
class Factor:
    """One side of the product, seen as a matrix of its own axes by the reduction."""

    dtype: str
    """The narrowest type that holds its values."""
    plain: bool
    """Whether it is one load, or one of several pieces, perhaps with zeros around it."""
    depth_major: bool
    """Whether memory is closer along the reduction than along its own axes."""
    run: int
    """Aligned, consecutive elements in that direction, up to 16 bytes of them."""
    box_dimensions: int
    """Of the strided array that it is a window on, in that direction; 0 if it is none."""
    bytes_each: float
    """Memory that it comes from, for each of its elements: little if they repeat or are packed."""
    source: "Source | None" = None
    """Its main load, if that could be copied as it is."""
    format: str = ""
    """If an instruction is to decode the product: the dtype of what this array's elements hold."""
    span: Fraction = Fraction(1)
    """Then, the terms of the sum that one element serves."""
    further: "Factor | None" = None
    """And the array of its positions or its scales."""
    tests: int = 0
    """How many comparisons decide whether an element is zero, as at a padded window's edges."""
    joints: tuple[int, int] = (0, 0)
    """If it is a concatenation, its pieces meet at multiples of these rows and columns. Along a
    side that is not cut, 0."""

    @property
    def compact(self) -> bool:
        """Whether writing it out would take no more memory than it comes from."""
        return self.bytes_each >= dtypes.size(self.dtype)


class Source(NamedTuple):
    factor: Factor
    shares: tuple[int, int]
    """The steps along the factor's own axes, and along the depth, that one element serves."""
    has_side_loads: bool


@dataclass(frozen=True)
class Contraction:
    """out[batch, rows, columns] += a[batch, rows, depth] * b[batch, columns, depth].

    Each role lists axes by their position in the stage, outermost first.
    """

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    swapped: bool
    """Whether `a` is the second factor as written. Columns run along the output's memory."""
    batches: int
    shape: tuple[int, int, int]
    """Rows, columns and depth."""
    a: Factor
    b: Factor
    dtype: str
    """Of the sum."""
    batch_innermost: bool
    sides: tuple[tuple[int, ...], ...] = ()
    """If its term is regrouped, which of the written factors make the first side and the second.
    The others are a scale."""
    scale_period: int = 0
    """For how many steps of K the scale stays the same; 0 if for all."""

    @property
    def roles(self) -> tuple[tuple[int, ...], ...]:
        return self.batch, self.rows, self.columns, self.depth

    @property
    def is_encoded(self) -> bool:
        return bool(self.a.format)

    @property
    def arrays(self) -> list[Factor]:
        """The factors, and then their further arrays."""
        return [self.a, self.b, *filter(None, (self.a.further, self.b.further))]

    def flipped(self) -> "Contraction":
        """With rows and columns exchanged, so that rows run along the output's memory."""
        rows, columns, depth = self.shape
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            swapped=not self.swapped,
            shape=(columns, rows, depth),
            a=self.b,
            b=self.a,
        )


_DESCRIBED: dict[Hashable, Contraction] = {}


def summed_term(stage: Stage) -> ir.Expr | None:
    """The right side of `out += term`."""
    if stage.irregular or not stage.reduces or not isinstance(stage.store.value, tirx.Add):
        return None
    total, term = stage.store.value.a, stage.store.value.b
    if not _is_load_of(total, stage.store.buffer):
        total, term = term, total
    if not _is_load_of(total, stage.store.buffer) or stage.store.buffer in ir.variables(term):
        return None
    return term


def find_factors(stage: Stage) -> tuple[ir.Expr, ir.Expr] | None:
    """The two sides of `out += a * b`, each in the narrowest type that keeps its values."""
    return factors_of(summed_term(stage))


def factors_of(term: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
    # A float product may be kept unrounded; an integer one would lose its wrap-around.
    if isinstance(term, tirx.Cast) and all(
        dtypes.is_float(ir.dtype_of(each)) for each in (term, term.value)
    ):
        term = term.value
    if not isinstance(term, tirx.Mul) or not ir.loads(term.a) or not ir.loads(term.b):
        return None
    return narrowest(term.a), narrowest(term.b)


def find_contraction(stage: Stage) -> Contraction | None:
    factors = find_factors(stage)
    return None if factors is None else describe(stage, factors)


def describe(
    stage: Stage, factors: tuple[ir.Expr, ir.Expr], batched: Sequence[int] = ()
) -> Contraction:
    """The `batched` axes count as batch axes even if only one factor has them."""
    if symbolic.active():
        return _describe(stage, factors, batched)
    # A graph's fusion asks about the same product in one function after another.
    parts = [[axis.var for axis in stage.axes], stage.store.indices, *factors]
    arrays = [(ir.shape_of(x.source), ir.dtype_of(x)) for x in ir.loads(parts)]
    axes, total = [axis[1:] for axis in stage.axes], ir.element_type(stage.store.buffer)
    key = tvm_ffi.structural_hash(parts, map_free_vars=True), *arrays, *axes, total, *batched
    if (found := _DESCRIBED.get(key)) is None:
        found = _DESCRIBED[key] = _describe(stage, factors, batched)
    return found


def _describe(
    stage: Stage, factors: tuple[ir.Expr, ir.Expr], batched: Sequence[int]
) -> Contraction:
    stored = (stage.position_of(index) for index in stage.store.indices)
    spatial = list(dict.fromkeys(n for n in stored if n is not None and stage.axes[n].extent != 1))
    in_a, in_b = (_axes_used(stage, factor) for factor in factors)
    batch = [n for n in spatial if (n in in_a and n in in_b) or n in batched]
    free = [n for n in spatial if n not in batch]
    swapped = bool(free) and free[-1] not in in_b
    a, b = factors[::-1] if swapped else factors
    columns = [n for n in free if (n in in_b) != swapped]
    rows = [n for n in free if n not in columns]
    depth = order_depth(stage, (a, b))

    def size(positions: Iterable[int]) -> int:
        return prod(stage.axes[n].extent for n in positions)

    return Contraction(
        batch=tuple(batch),
        rows=tuple(rows),
        columns=tuple(columns),
        depth=tuple(depth),
        swapped=swapped,
        batches=size(batch),
        shape=(size(rows), size(columns), size(depth)),
        a=_with_source(stage, a, batch, rows, depth),
        b=_with_source(stage, b, batch, columns, depth),
        dtype=ir.element_type(stage.store.buffer),
        batch_innermost=bool(spatial) and spatial[-1] in batch,
    )


def unfuse(fused: ir.Expr, axes: Sequence[Axis]) -> dict[Var, ir.Expr]:
    """The value of each axis, given their row-major position."""
    values, inner = {}, 1
    for place, axis in reversed(list(enumerate(axes))):
        values[axis.var] = _digit(fused, inner, axis.extent if place else None)
        inner *= axis.extent
    return values


def _digit(position: ir.Expr, unit: int, base: int | None) -> ir.Expr:
    def beside(extent: int) -> ir.Expr:
        return ir.cast(ir.dtype_of(position), extent) if is_symbolic(extent) else extent

    digit = position // beside(unit)
    return digit if base is None else digit % beside(base)


def _is_load_of(expr: ir.Expr, buffer: ir.Buffer) -> bool:
    return isinstance(expr, TensorLoad) and expr.source.same_as(buffer)


def narrowest(expr: ir.Expr) -> ir.Expr:
    if isinstance(expr, tirx.Cast) and dtypes.holds(ir.dtype_of(expr), ir.dtype_of(expr.value)):
        return narrowest(expr.value)
    condition, value = peel_zero_guards(expr)
    if value.same_as(expr):
        return expr
    value = narrowest(value)
    return tirx.if_then_else(condition, value, tirx.const(0, ir.dtype_of(value)))


def _axes_used(stage: Stage, expr: ir.Expr) -> set[int]:
    used = ir.variables(expr)
    return {n for n, axis in enumerate(stage.axes) if axis.var in used}


def stride_along(stage: Stage, factor: ir.Expr, position: int) -> float:
    """Mean elements between two steps along an axis, in the factor's largest buffer."""
    load = max(ir.loads(factor), key=lambda x: sampled(prod(ir.shape_of(x.source))))
    offset = ir.flat_offset(load.source, load.indices)
    origin, axis = {each.var: 0 for each in stage.axes}, stage.axes[position]
    steps = max(1, sampled(axis.extent) - 1)
    moved = ir.substitute(offset, origin | {axis.var: steps})
    distance = ir.as_extent(ir.analyzer_over({}).simplify(moved - ir.substitute(offset, origin)))
    return abs(sampled(distance)) / steps if distance not in (None, 0) else float("inf")


def order_depth(stage: Stage, factors: tuple[ir.Expr, ir.Expr]) -> list[int]:
    """Reduction axes, with those along which memory is closest innermost."""
    depth = [n for n, axis in enumerate(stage.axes) if axis.reduction and axis.extent != 1]
    return sorted(
        depth, key=lambda n: sorted(stride_along(stage, f, n) for f in factors), reverse=True
    )


def _with_source(
    stage: Stage, expr: ir.Expr, batch: list[int], own: list[int], depth: list[int]
) -> Factor:
    factor, load = describe_factor(stage, expr, batch, own, depth), main_load(expr)
    if load is None or not own or not depth:
        return factor
    axes, shares = list(stage.axes), []
    for n in (own[-1], depth[-1]):
        extents = {axis.var: axis.extent for axis in axes}
        shares.append(share := steps_sharing(load, axes[n].var, extents))
        if axes[n].extent % share or axes[n].extent == share:
            return factor
        load = ir.substitute(load, {axes[n].var: axes[n].var * share})
        axes[n] = axes[n]._replace(extent=axes[n].extent // share)
    load = ir.analyzer_over({axis.var: axis.extent for axis in axes}).simplify(load)
    stored = factor
    if shares != [1, 1] or not ir.same(load, expr):
        stored = describe_factor(replace(stage, axes=tuple(axes)), load, batch, own, depth)
    return replace(factor, source=Source(stored, (shares[0], shares[1]), len(ir.loads(expr)) > 1))


def describe_factor(
    stage: Stage, expr: ir.Expr, batch: Sequence[int], own: Sequence[int], depth: Sequence[int]
) -> Factor:
    own_stride, depth_stride = (
        stride_along(stage, expr, axes[-1]) if axes else float("inf") for axes in (own, depth)
    )
    depth_major = depth_stride <= own_stride
    dtype = ir.dtype_of(expr)
    run = VECTOR_BYTES // dtypes.size(dtype)
    along = [stage.axes[n] for n in (depth if depth_major else own)]
    while run > 1 and not is_consecutive(stage, expr, along, run):
        run //= 2
    roles = (batch, own, depth) if depth_major else (batch, depth, own)
    dimensions = box_dimensions(stage, expr, roles) if isinstance(expr, TensorLoad) else 0
    condition, value = peel_zero_guards(expr)
    joints = 0, 0
    if value.same_as(expr) and len(pieces_of(expr)) > 1:
        dimensions, joints = _pieced(stage, expr, roles)
    plain, tests = bool(pieces_of(value)), len(ir.find(condition, ir.COMPARISONS))
    elements = prod(stage.axes[n].extent for n in (*batch, *own, *depth))
    sources = {load.source for load in ir.loads(expr)}
    stored = sum(ir.bytes_of(source) for source in sources)
    return Factor(
        dtype, plain, depth_major, run, dimensions, stored / elements, tests=tests, joints=joints
    )


def box_dimensions(stage: Stage, access: TensorLoad, roles: Sequence[Sequence[int]]) -> int:
    """Of the box that an access is, when these axes are fused into batch, row and column; or 0."""
    placed, fused = _fused(stage, access, roles)
    box = find_box(placed.source, placed.indices, ir.every([]), fused)
    return len(box.dimensions) if box else 0


def _pieced(
    stage: Stage, expr: ir.Expr, roles: Sequence[Sequence[int]]
) -> tuple[int, tuple[int, int]]:
    """A concatenation's `box_dimensions` and `joints`."""
    placed, fused = _fused(stage, expr, roles)
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in fused})
    placed = ir.rewrite(placed, ir.COMPARISONS, analyzer.simplify)
    if (pieces := find_pieces(placed, ir.every([]), fused)) is None:
        return 0, (0, 0)
    rows, columns = (gcd(*pieces.joints) * (x is pieces.axis) for x in fused[1:])
    return max(len(box.dimensions) for box in pieces.boxes), (rows, columns)


def _fused(
    stage: Stage, expr: ir.Expr, roles: Sequence[Sequence[int]]
) -> tuple[ir.Expr, list[Axis]]:
    values: dict[Var, ir.Expr] = {axis.var: 0 for axis in stage.axes}
    fused = []
    for positions in roles:
        axes = [stage.axes[n] for n in positions]
        fused.append(Axis(Var("fused", "int32"), prod(axis.extent for axis in axes), False))
        values |= unfuse(fused[-1].var, axes)
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in fused})
    return ir.narrow_indices(ir.substitute(expr, values), analyzer), fused


def is_consecutive(stage: Stage, expr: ir.Expr, along: list[Axis], width: int) -> bool:
    """Whether runs are guarded as a whole, and each load is one vector or one element in them."""
    extent = prod(axis.extent for axis in along)
    if extent % width:
        return False
    others = {axis.var: Var(axis.var.name, "int32") for axis in stage.axes}
    analyzer = ir.analyzer_over({others[axis.var]: axis.extent for axis in stage.axes})
    runs = Runs(analyzer, extent, width)
    placed = ir.substitute(expr, others | unfuse(runs.position, along))
    condition, value = peel_zero_guards(ir.narrow_indices(placed, analyzer))
    offsets = [ir.flat_offset(load.source, load.indices) for load in ir.loads(value)]
    starts = [runs.start(offset) for offset in offsets if runs.uniform(offset) is None]
    pieces = pieces_of(value)
    return (
        all(runs.uniform(x) is not None for x in (condition, *(each.condition for each in pieces)))
        and len(starts) >= len(pieces)
        and all(start is not None and runs.alignment(start) == width for start in starts)
    )
