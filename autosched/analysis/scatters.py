"""Stores at indices that the data gives, which may therefore collide."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Expr, StringImm, TensorLoad, Var

from autosched.analysis.access import unconditional_loads
from autosched.analysis.folds import Commutative, find_fold
from autosched.analysis.stage import Axis, Stage, has_hidden_effects, read_stage, take_digits
from autosched.tir import dtypes, ir

_ANY_ORDER = (tirx.Add, tirx.Min, tirx.Max, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_FEWEST_BINS = 32
"""With fewer, a reduction that tests each term against each bin is as quick as a scatter."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """For each point of its axes in order, where the guard holds, one element gets a new value."""

    axes: tuple[Axis, ...]
    guard: ir.Expr
    buffer: ir.Buffer
    shape: tuple[int, ...]
    """As the indices see the buffer."""
    indices: tuple[ir.Expr, ...]
    kind: type | None
    """The operator that combines the element with the term, if their order does not matter."""
    term: ir.Expr
    """Without a kind it is the new value, in which `held` stands for the old one."""
    held: Var
    declared: frozenset[Var] = frozenset()
    """The axes whose loops the function declares parallel."""

    @property
    def dtype(self) -> str:
        return ir.element_type(self.buffer)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def iterations(self) -> int:
        return prod(axis.extent for axis in self.axes)

    @property
    def overwrites(self) -> bool:
        return self.kind is None and self.held not in ir.variables(self.term)

    @property
    def is_float_sum(self) -> bool:
        return self.kind is tirx.Add and dtypes.is_float(self.dtype)

    @cached_property
    def digits(self) -> dict[int, list[Axis]]:
        """By dimension, the axes whose row-major position is its index."""
        unplaced, found = {axis.var: axis.extent for axis in self.axes}, {}
        for number, index in enumerate(self.indices):
            left = dict(unplaced)
            if axes := None if ir.loads(index) else take_digits(_uncast(index), left):
                found[number], unplaced = axes, left
        return found

    @cached_property
    def columns(self) -> dict[int, list[Axis]]:
        """Those of the `digits` that fill their dimension and steer nothing else. All of an
        update's columns go to the same row."""
        return {
            number: axes
            for number, axes in self.digits.items()
            if prod(axis.extent for axis in axes) == self.shape[number]
            and ir.variables(
                [self.guard, *self.indices[:number], *self.indices[number + 1 :]]
            ).isdisjoint(axis.var for axis in axes)
        }

    @property
    def trailing(self) -> list[int]:
        """The dimensions of the columns that lie side by side in memory."""
        first = max(n for n in range(len(self.shape)) if n not in self.columns) + 1
        return list(range(first, len(self.shape)))

    @property
    def width(self) -> int:
        """The columns of a row."""
        return prod(self.shape[number] for number in self.columns)

    @property
    def rows(self) -> int:
        return prod(extent for n, extent in enumerate(self.shape) if n not in self.columns)

    @property
    def update_axes(self) -> list[Axis]:
        along = {axis.var for axes in self.columns.values() for axis in axes}
        return [axis for axis in self.axes if axis.var not in along]

    @property
    def updates(self) -> int:
        return prod(axis.extent for axis in self.update_axes)

    @property
    def colliding(self) -> list[Axis]:
        """Iterations that touch one element differ only in these."""
        apart = {axis.var for axes in self.digits.values() for axis in axes} | self.declared
        return [axis for axis in self.axes if axis.var not in apart]

    @property
    def most_hits(self) -> int:
        return prod(axis.extent for axis in self.colliding)

    @property
    def is_fill(self) -> bool:
        """Whether it gives each element a value, once."""
        is_whole = not self.update_axes and self.rows == 1 and not ir.loads(list(self.indices))
        return is_whole and self.overwrites and ir.is_constant(self.guard, 1)

    def inlining(self, definitions: Mapping[ir.Buffer, ir.Stmt]) -> "Scatter":
        guard, term, *indices = inlined([self.guard, self.term, *self.indices], definitions)
        return replace(self, guard=guard, term=term, indices=tuple(indices))


def inlined(values: Sequence[ir.Expr], definitions: Mapping[ir.Buffer, ir.Stmt]) -> list[ir.Expr]:
    """Each definition is a store at plain variables."""

    def expanded(load: TensorLoad) -> ir.Expr:
        if (store := definitions.get(load.source)) is None:
            return load
        return ir.substitute(store.value, dict(zip(store.indices, load.indices, strict=True)))

    return list(ir.rewrite(list(values), TensorLoad, expanded))


def read_scatters(nest: ir.Stmt) -> list[Scatter]:
    """A nest as fills and scatters that can run one after another; nothing if it is not."""
    if (stage := read_stage(nest)).reduces:
        return _one_hot(stage)
    try:
        found = list(_stores(nest, _Place((), (), {})))
    except _Unreadable:
        return []
    is_known = all(x.is_fill or ir.loads(list(x.indices)) for x in found)
    return found if is_known and all(_may_part(*x) for x in combinations(found, 2)) else []


class _Unreadable(Exception):
    pass


class _Place(NamedTuple):
    loops: tuple[tuple[Axis, bool], ...]
    """Each with whether it is declared parallel."""
    conditions: tuple[ir.Expr, ...]
    values: dict[Var, ir.Expr]
    """Of variables, and of buffers of one element, which is None until they are given one."""

    def resolved(self, root: Any) -> Any:
        def known(load: TensorLoad) -> ir.Expr:
            if (value := self.values.get(load.source, load)) is None:
                raise _Unreadable
            return value

        named = {var: x for var, x in self.values.items() if not tirx.is_buffer_var(var)}
        return ir.substitute(ir.rewrite(root, TensorLoad, known), named)

    def under(self, condition: ir.Expr, body: ir.Stmt) -> "_Place":
        _require_lasting(condition := self.resolved(condition), body)
        return self._replace(conditions=(*self.conditions, condition))

    def knowing(self, var: Var, value: ir.Expr) -> "_Place":
        return self._replace(values=self.values | {var: self.resolved(value)})


def _in_sequence(
    statements: list[ir.Stmt], own: list[ir.Buffer], place: _Place
) -> Iterator[Scatter]:
    """They may give values to their `own` scalars, and to those that they allocate."""
    scalars = {*own, *(x.buffer for x in statements if isinstance(x, tirx.AllocBuffer))}
    if not all(ir.is_constant(extent, 1) for each in scalars for extent in each.shape):
        raise _Unreadable
    place = place._replace(values=place.values | dict.fromkeys(scalars))
    for number, each in enumerate(statements):
        is_assignment = isinstance(each, tirx.BufferStore) and each.buffer in scalars
        if is_assignment or isinstance(each, tirx.Bind):
            place = place.knowing(name := each.buffer if is_assignment else each.var, each.value)
            _require_lasting(place.values[name], statements[number + 1 :], scalars)
        elif not isinstance(each, tirx.AllocBuffer):
            yield from _stores(each, place)


def _require_lasting(value: ir.Expr, users: Any, scalars: Set[ir.Buffer] = frozenset()) -> None:
    """It is evaluated again where it is used, so no store that changes it may come between."""
    stores = [each for each in ir.find(users, tirx.BufferStore) if each.buffer not in scalars]
    is_changed = any(each.buffer in ir.variables(value) for each in stores)
    if has_hidden_effects(value) or (is_changed and (len(stores) > 1 or ir.find(users, tirx.For))):
        raise _Unreadable


def _stores(node: ir.Stmt, place: _Place) -> Iterator[Scatter]:
    if isinstance(node, tirx.SeqStmt):
        yield from _in_sequence(list(node.seq), [], place)
    elif isinstance(node, tirx.For):
        if (extent := ir.as_extent(node.extent)) is None or node.step is not None or extent < 1:
            raise _Unreadable
        axis = Axis(Var(node.loop_var.name, "int32"), extent, False)
        counter = ir.cast(ir.dtype_of(node.loop_var), axis.var)
        place = place.knowing(node.loop_var, node.min if extent == 1 else counter + node.min)
        own = ((axis, node.kind == tirx.ForKind.PARALLEL),) * (extent != 1)
        yield from _stores(node.body, place._replace(loops=place.loops + own))
    elif isinstance(node, s_tir.SBlockRealize):
        block, place = node.block, place.under(node.predicate, node)
        if block.init is not None or block.match_buffers:
            raise _Unreadable
        for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
            place = place.knowing(axis.var, value)
            _require_lasting(place.values[axis.var], block.body)
        yield from _in_sequence(tirx.stmt_list(block.body), list(block.alloc_buffers), place)
    elif isinstance(node, tirx.IfThenElse):
        yield from _stores(node.then_case, place.under(node.condition, node))
        if node.else_case is not None:
            yield from _stores(node.else_case, place.under(tirx.Not(node.condition), node))
    elif isinstance(node, tirx.AttrStmt) and isinstance(node.value, StringImm | tirx.IntImm):
        yield from _stores(node.body, place)
    elif isinstance(node, tirx.BufferStore) and node.buffer not in place.values:
        yield _scatter(place.resolved(node), place)
    else:
        raise _Unreadable


def _scatter(store: ir.Stmt, place: _Place) -> Scatter:
    buffer, held = store.buffer, Var("held", ir.element_type(store.buffer))

    def posed(load: TensorLoad) -> ir.Expr:
        is_own = load.source.same_as(buffer) and ir.same(load.indices, store.indices)
        return held if is_own else load

    written = [each for condition in place.conditions for each in ir.conjuncts(condition)]
    value, *conditions = ir.rewrite([store.value, *written], TensorLoad, posed)
    if buffer in ir.variables([value, conditions, store.indices]):
        raise _Unreadable
    if has_hidden_effects(store) or "x" in ir.dtype_of(value):
        raise _Unreadable
    first = next((n for n, x in enumerate(conditions) if held in ir.variables(x)), len(conditions))
    if first < len(conditions):
        # The element is now always loaded, so no such test may be what keeps it in bounds.
        if buffer not in {load.source for load in unconditional_loads([written[first]])}:
            raise _Unreadable
        value = tirx.if_then_else(ir.every(conditions[first:]), value, held)
    axes = tuple(axis for axis, _ in place.loops)
    shape, indices = _view(buffer, list(store.indices), axes)
    # TOPI's index_put declares its only loop parallel, though its iterations collide.
    declared = frozenset(axis.var for axis, is_parallel in place.loops[:-1] if is_parallel)
    kind, term = _combination(value, held)
    guard = ir.every(conditions[:first])
    return Scatter(axes, guard, buffer, shape, indices, kind, term, held, declared)


def _combination(value: ir.Expr, held: Var) -> tuple[type | None, ir.Expr]:
    if isinstance(value, tirx.Sub) and value.a.same_as(held):
        is_float = dtypes.is_float(ir.dtype_of(value))
        zero = ir.constant_like(value, 0)
        negated = value.b * ir.constant_like(value, -1) if is_float else tirx.Sub(zero, value.b)
        return (None, value) if held in ir.variables(negated) else (tirx.Add, negated)
    if (kind := type(value)) in _ANY_ORDER and ir.dtype_of(value) != "bool":
        operands = ir.operands(value, kind)
        terms = [each for each in operands if not each.same_as(held)]
        if len(terms) == len(operands) - 1 and held not in ir.variables(terms):
            return kind, reduce(kind, terms)
    return None, value


def _view(
    buffer: ir.Buffer, indices: list[ir.Expr], axes: Sequence[Axis]
) -> tuple[tuple[int, ...], tuple[ir.Expr, ...]]:
    """TOPI computes a flat offset, and takes it apart again. That is read as a row and a column
    if it has them, and else as an index into a flat buffer."""
    shape, offset = ir.shape_of(buffer), flat_source(buffer, indices)
    if offset is None:
        return shape, tuple(indices)
    analyzer, size = ir.analyzer_over({axis.var: axis.extent for axis in axes}), prod(shape)
    terms = ir.terms(offset)
    for axis in axes:
        rest = [each for each in terms if not _uncast(each).same_as(axis.var)]
        if len(rest) == len(terms) - 1 and rest and axis.var not in ir.variables(rest):
            start, width = sum(rest[1:], rest[0]), ir.cast(ir.dtype_of(offset), axis.extent)
            if size % axis.extent == 0 and analyzer.can_prove(tirx.EQ(start % width, width * 0)):
                return (size // axis.extent, axis.extent), (start // width, axis.var)
    return (size,), (offset,)


def flat_source(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr | None:
    """The offset of which the indices are the digits, if they are spelt so."""
    if len(indices) < 2 or not isinstance(indices[-1], tirx.FloorMod):
        return indices[0] if len(indices) == 1 else None
    offset = indices[-1].a
    var = Var("offset", ir.dtype_of(offset))
    digits = ir.rewrite(list(indices), Expr, lambda each: var if ir.same(each, offset) else each)
    whole = tirx.const(0, ir.dtype_of(var))
    for extent, digit in zip(ir.shape_of(buffer), digits, strict=True):
        whole = whole * ir.cast(ir.dtype_of(var), extent) + ir.cast(ir.dtype_of(var), digit)
    return offset if ir.analyzer_over({}).simplify(whole).same_as(var) else None


def _uncast(index: ir.Expr) -> ir.Expr:
    """A sum of multiples of counters in 32 bits, whatever width it is written in."""
    if isinstance(index, tirx.Add | tirx.Mul) and not ir.loads(index):
        a, b = _uncast(index.a), _uncast(index.b)
        return type(index)(a, b) if ir.dtype_of(a) == ir.dtype_of(b) else index
    if isinstance(index, tirx.IntImm) and abs(index.value) < ir.INT32_LIMIT:
        return tirx.const(index.value, "int32")
    is_widened = isinstance(index, tirx.Cast) and ir.dtype_of(index) == "int64"
    return _uncast(index.value) if is_widened else index


def _may_part(first: Scatter, second: Scatter) -> bool:
    """Whether all of the first may run before any of the second."""
    shared = {axis.var for axis in first.axes} & {axis.var for axis in second.axes}
    for one, other in ((first, second), (second, first)):
        if shared and one.buffer in ir.variables([other.guard, other.term, *other.indices]):
            return False
    if not first.buffer.same_as(second.buffer) or (first.kind and first.kind is second.kind):
        return True
    alike = (
        n for n in first.digits if ir.same(first.indices[n : n + 1], second.indices[n : n + 1])
    )
    apart = {x.var for n in alike for x in first.digits[n]} if first.shape == second.shape else ()
    return shared.issubset(apart)


def _one_hot(stage: Stage) -> list[Scatter]:
    """A reduction whose term counts only where one of its result's indices equals a loaded one,
    which is how `te.compute` has to spell a scatter."""
    fold = None if stage.irregular or stage.init is None else find_fold(stage.stores)
    if not isinstance(fold, Commutative) or fold.kinds[0] not in _ANY_ORDER:
        return []
    store, term, dtype = stage.store, fold.terms[0], ir.dtype_of(stage.store.value)
    if isinstance(term, tirx.Cast) and ir.dtype_of(term.value) == "bool":
        term = tirx.Select(term.value, tirx.const(1, dtype), tirx.const(0, dtype))
    test, taken, other = ir.choice_parts(term) or [None] * 3
    idle = [fold.identity(0, dtype), *[stage.init] * (fold.kinds[0] in (tirx.Min, tirx.Max))]
    if test is None or dtype == "bool" or not any(ir.same(other, each) for each in idle):
        return []
    start = Scatter(
        stage.spatial, ir.every([]), store.buffer, ir.shape_of(store.buffer), tuple(store.indices),
        None, stage.init, Var("held", dtype),
    )  # fmt: skip
    first, *later = ir.conjuncts(test) or [test]
    for axis in (x for x in stage.spatial if isinstance(first, tirx.EQ) and start.is_fill):
        for own, index in ((first.a, first.b), (first.b, first.a)):
            is_loaded = ir.loads(index) and axis.var not in ir.variables(index)
            if _uncast(own).same_as(axis.var) and is_loaded and axis.extent >= _FEWEST_BINS:
                inside = [index >= 0, ir.cast("int64", index) < ir.cast("int64", axis.extent)]
                rest, value, *at = ir.substitute(
                    [ir.every(later), taken, *store.indices], {axis.var: index}
                )
                axes = tuple(each for each in stage.axes if each is not axis)
                how = {"guard": ir.every([*inside, rest]), "kind": fold.kinds[0], "term": value}
                return [start, replace(start, axes=axes, indices=tuple(at), **how)]
    return []
