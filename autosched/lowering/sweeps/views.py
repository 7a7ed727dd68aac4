"""Buffers as a sweep sees them: with few dimensions, and a value beyond their edges."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched.errors import ScheduleError
from autosched.lowering.tiles.emitter import Emitter
from autosched.tir import dtypes, ir


class Backing(NamedTuple):
    flat: ir.Buffer
    start: int
    beyond: ir.Expr
    """What a load out of bounds gives."""


class Views:
    """A view is a buffer that exists only until its accesses have been planned."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.backing: dict[ir.Buffer, Backing] = {}
        self._made: dict[Any, ir.Buffer] = {}

    def over(
        self, flat: ir.Buffer, start: int, shape: Sequence[int], beyond: ir.Expr = None
    ) -> ir.Buffer:
        dtype = ir.element_type(flat)
        if beyond is None:
            # A compiler may assume that an integer divisor is not zero, and drop the guard.
            beyond = tirx.const(int(not dtypes.is_float(dtype)), dtype)
        key = flat, start, tuple(shape), repr(beyond.value)
        if key not in self._made:
            extents = [ir.cast(ir.index_type(n), n) for n in shape]
            self._made[key] = ir.new_buffer(flat.name, extents, dtype)
            self.backing[self._made[key]] = Backing(flat, start, beyond)
        return self._made[key]

    def element(
        self, buffer: ir.Buffer, indices: Sequence[ir.Expr], beyond: ir.Expr = None
    ) -> TensorLoad:
        shape, merged = _merged(ir.shape_of(buffer), indices)
        return tirx.BufferLoad(self.over(self._emitter.view(buffer), 0, shape, beyond), merged)

    def stored(self, store: ir.Stmt) -> TensorLoad:
        """Each axis gets a dimension of its own, so that what lies past its edge is not stored."""
        pairs = zip(ir.shape_of(store.buffer), store.indices, strict=True)
        digits = [digit for pair in pairs for digit in _apart(*pair)]
        shape, merged = _merged([size for size, _ in digits], [index for _, index in digits])
        return tirx.BufferLoad(self.over(self._emitter.view(store.buffer), 0, shape), merged)

    def viewed(self, expr: ir.Expr, known: dict[ir.Buffer, ir.Expr]) -> ir.Expr:
        """With loads made through views, or replaced by what is `known` of their buffer."""

        def load(node: TensorLoad, beyond: ir.Expr = None) -> ir.Expr:
            if node.source in known:
                return known[node.source]
            return self.element(node.source, [self.viewed(x, known) for x in node.indices], beyond)

        def call(node: Call, mutator: Any) -> ir.Expr:
            padded = _as_padding(node) if ir.is_choice(node) else None
            if padded is None or padded[0].source in known:
                return mutator.default_mutate(node)
            return load(*padded)

        return tvm_ffi.structural_mutate(expr, [(TensorLoad, lambda x, _: load(x)), (Call, call)])

    def offset(self, view: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ir.flat_offset(view, indices) + self.backing[view].start

    def inside(self, view: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ir.every(map(self._emitter.simplify, _bounds(view, indices)))

    def guarded(self, view: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
        """One element, from memory."""
        flat, _, beyond = self.backing[view]
        element = flat[self.offset(view, indices)]
        return tirx.if_then_else(self.inside(view, indices), element, beyond)


def with_digits_merged(body: ir.Stmt) -> ir.Stmt:
    """For plain loops, in which TVM would take a position's digits apart in every lane."""

    def merged(node: Any) -> Any:
        is_load = isinstance(node, TensorLoad)
        buffer = node.source if is_load else node.buffer
        shape = ir.shape_of(buffer)
        if len(shape) < 2:
            return node
        sizes, indices = _merged(shape, node.indices)
        if len(sizes) >= sum(size != 1 for size in shape):
            return node
        offset = ir.flat_offset(ir.new_buffer("merged", sizes, "uint8"), indices)
        at = [*[ir.constant_like(offset, 0)] * (len(shape) - 1), offset]
        return tirx.BufferLoad(buffer, at) if is_load else tirx.BufferStore(buffer, node.value, at)

    return ir.rewrite(body, (TensorLoad, tirx.BufferStore), merged)


def _bounds(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
    bounds = []
    for index, size in zip(indices, ir.shape_of(buffer), strict=True):
        is_wide = ir.dtype_of(index) == "int64" or size >= ir.INT32_LIMIT
        index = ir.cast("int64" if is_wide else "int32", index)
        bounds += [index >= 0, index < size]
    return bounds


def _as_padding(choice: Call) -> tuple[TensorLoad, ir.Expr] | None:
    """The load and the constant, if the choice takes the load wherever that is in bounds."""
    condition, load, constant = choice.args
    if isinstance(constant, TensorLoad):
        condition, load, constant = tirx.Not(condition), constant, load
    if not (isinstance(load, TensorLoad) and isinstance(constant, tirx.IntImm | tirx.FloatImm)):
        return None
    analyzer = ir.analyzer_over({})
    condition, *bounds = map(analyzer.simplify, (condition, *_bounds(load.source, load.indices)))
    with ExitStack() as assumptions:
        for bound in bounds:
            assumptions.enter_context(analyzer.constraint_scope(bound))
        return (load, constant) if analyzer.can_prove(condition) else None


def _merged(shape: Sequence[int], indices: Sequence[ir.Expr]) -> tuple[list[int], list[ir.Expr]]:
    """Neighbouring digits of one position become one dimension, along which vectors can run."""
    sizes: list[int] = []
    merged: list[ir.Expr] = []
    for size, index in zip(shape, indices, strict=True):
        if size == 1 and ir.is_constant(index, 0):
            continue
        position, unit, base = _as_digit(index)
        if merged and base == size:
            *start, last = ir.operands(merged[-1], tirx.Add)
            outer, outer_unit, outer_base = _as_digit(last)
            if outer_unit == unit * size and ir.same(outer, position):
                whole = position // unit
                merged[-1] = whole % (outer_base * size) if outer_base != 0 else whole
                merged[-1] = sum((ir.cast(ir.dtype_of(whole), x) * size for x in start), merged[-1])
                sizes[-1] *= size
                continue
        sizes.append(size)
        merged.append(index)
    assert prod(sizes) == prod(shape)
    return sizes or [1], merged or [tirx.const(0, "int32")]


def _apart(size: int, index: ir.Expr) -> list[tuple[int, ir.Expr]]:
    """A dimension whose index is `outer * n + inner`, as two."""
    bare = index.value if isinstance(index, tirx.Cast) else index
    if not isinstance(bare, tirx.Add):
        return [(size, index)]
    outer = bare.a.value if isinstance(bare.a, tirx.Cast) else bare.a
    if not isinstance(outer, tirx.Mul) or (inner := ir.as_extent(outer.b)) is None:
        raise ScheduleError(f"A sweep cannot store at {index}.")
    return [*_apart(size // inner, outer.a), (inner, bare.b)]


def _as_digit(index: ir.Expr) -> tuple[ir.Expr, int, int]:
    """As position // unit % base; the base is 0 for a leading digit."""
    unit, base = 1, 0
    while isinstance(index, tirx.Cast) and ir.dtype_of(index.value) in ("int32", "int64"):
        if ir.dtype_of(index) not in ("int32", "int64"):
            break
        index = index.value
    if isinstance(index, tirx.FloorMod) and ir.as_extent(index.b) is not None:
        index, base = index.a, ir.extent_of(index.b)
    if isinstance(index, tirx.FloorDiv) and ir.as_extent(index.b) is not None:
        index, unit = index.a, ir.extent_of(index.b)
    return index, unit, base
