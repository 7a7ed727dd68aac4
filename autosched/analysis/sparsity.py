"""How much of a product its conditions leave to do, as in a jagged or a triangular one."""

from collections.abc import Collection, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis.access import Guarded, peel_zero_guards
from autosched.analysis.boxes import find_loose_box
from autosched.analysis.contraction import Contraction, unfuse
from autosched.analysis.factors import Regrouped
from autosched.analysis.group import MAP, PRODUCT, Group
from autosched.analysis.jagged import slack
from autosched.analysis.masks import find_needs, linear_in
from autosched.analysis.scalars import Scalars
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_SHORTEST = 32
"""Rows are not worth tiling batch by batch if each batch has fewer."""
_WORTHWHILE = 0.9
_POINTS = 4, 4, 5, 3
"""How many places a condition is tried at, along the batch, the rows, the columns and K."""


class Conditions(NamedTuple):
    """Each is a list of conjuncts."""

    stored: list[ir.Expr]
    """Without which nothing is stored."""
    wanted: list[ir.Expr]
    """Without which a sum is not read. They include those."""
    nonzero: list[ir.Expr]
    """Without which every product's term is zero."""

    @classmethod
    def of(
        cls, guard: ir.Expr, values: Any, sums: Collection[ir.Buffer], terms: Sequence[Any]
    ) -> "Conditions":
        """The stored `values` read the `sums`, whose `terms` are pairs of factors."""
        guards = [[x for y in term for x in _tests(peel_zero_guards(y)[0])] for term in terms]
        common = [x for x in guards[0] if all(_is_among(x, each) for each in guards[1:])]
        needs = _tests(ir.every(find_needs(values, sums)))
        return cls(_tests(guard), _tests(guard) + needs, common)

    def binding(self, guard: ir.Expr) -> ir.Expr:
        """What matters of an operand's guard. Where the rest fails, rubbish will do for zeros."""
        return ir.every(x for x in _tests(guard) if not _is_among(x, self.wanted))

    @property
    def summed(self) -> list[ir.Expr]:
        """Without which a stored tile may leave a term out."""
        return [x for x in self.wanted + self.nonzero if not _is_among(x, self.stored)]


class Sparsity(NamedTuple):
    """A share is a rough part of the work that is left; None if nothing can be skipped."""

    stored: float | None
    """Of the result."""
    summed: float | None
    """Of the terms of those elements."""
    jagged: tuple[bool, bool]
    """Whether the result's rows, and its columns, end at a place that is loaded."""
    boxes: tuple[int, int, int]
    """The dimensions of a, b and the first result as boxes whose corners may be loaded; or 0."""
    has_edges: bool
    """Whether threads must copy some tiles of those operands, to put zeros into them."""

    @property
    def share(self) -> float:
        return (self.stored or 1) * (self.summed or 1)


def steering_axes(group: Group, terms: Sequence[Regrouped]) -> set[Var]:
    """The spatial axes that say where another axis ends, as `b` does in `i < lengths[b]`."""
    if (found := _read(group, terms)) is None:
        return set()
    axes, steering = {axis.var: axis for axis in group.first.axes}, set[Var]()
    for each in (*found[0].wanted, *found[0].nonzero):
        bounded = (axes[x] for x in ir.unloaded_variables(each) if x in axes)
        if any(sampled(axis.extent) >= _SHORTEST for axis in bounded):
            steering |= ir.variables(ir.loads(each)) - ir.unloaded_variables(each)
    return steering & {axis.var for axis in group.first.spatial}


def find_sparsity(
    group: Group, contraction: Contraction, terms: Sequence[Regrouped]
) -> Sparsity | None:
    """None for a plain dense product. The `terms` are in the first product's axes."""
    if (found := _read(group, terms)) is None:
        return None
    fused, stores = _Fused(group, found[0]), found[1]
    (_, row, column, depth), conditions = fused.axes, fused.conditions
    boxes, has_edges, is_looked_up, terms_left = [], False, False, 1.0
    for n, (factor, own) in enumerate(((contraction.a, row), (contraction.b, column))):
        order = (own, depth) if factor.depth_major else (depth, own)
        accesses = [peel_zero_guards(fused.placed(term[n])) for term in terms]
        boxes.append(min(fused.box_dimensions(each, *order) for each in accesses))
        is_cut = any(ir.conjuncts(conditions.binding(x.condition)) for x in accesses)
        has_edges |= is_cut and boxes[-1] > 0
        if fused.is_loaded(accesses[0].value):
            is_looked_up |= boxes[-1] > 0
            # Jagged terms all lie in one array, whose size bounds their number.
            terms_left = min(terms_left, factor.bytes_each / dtypes.size(factor.dtype))
    # So do jagged results.
    room = sampled(prod(ir.shape_of(stores[0].buffer))) / sampled(group.elements)
    stored = fused.share(conditions.stored, min(1, room))
    summed = fused.share(conditions.summed, 1 if stored else terms_left)
    if not (group.guarded or summed or is_looked_up):
        return None
    places = (fused.placed(tirx.BufferLoad(each.buffer, each.indices)) for each in stores)
    result = min(fused.box_dimensions(peel_zero_guards(x), row, column) for x in places)
    cut = ir.variables(list(filter(fused.is_loaded, conditions.stored)))
    jagged = row.var in cut, column.var in cut
    return Sparsity(stored, summed, jagged, (boxes[0], boxes[1], result), has_edges)


class _Fused:
    """A group in terms of batch, row, column and K, with its batch's integers as variables."""

    def __init__(self, group: Group, conditions: Conditions) -> None:
        self.axes: list[Axis] = []
        self._values: dict[Var, ir.Expr] = {axis.var: 0 for axis in group.first.axes}
        for role in ([group.first.axes[n] for n in each] for each in group.roles):
            self.axes.append(Axis(Var("fused", "int32"), prod(x.extent for x in role), False))
            self._values |= unfuse(self.axes[-1].var, role)
        self._analyzer = ir.analyzer_over({axis.var: axis.extent for axis in self.axes})
        self._scalars = Scalars(self.axes[0].var, self._analyzer)
        self.conditions = Conditions(*(_tests(self.placed(ir.every(x))) for x in conditions))

    def placed(self, expr: ir.Expr) -> ir.Expr:
        expr = ir.narrow_indices(ir.substitute(expr, self._values), self._analyzer)
        return self._scalars.hoisted(expr)

    def is_loaded(self, expr: ir.Expr) -> bool:
        return not ir.variables(expr).isdisjoint(self._scalars.loads)

    def box_dimensions(self, access: Guarded, row: Axis, column: Axis) -> int:
        if not isinstance(access.value, TensorLoad):
            return 0
        box, _ = find_loose_box(access.value, access.condition, [self.axes[0], row, column])
        return len(box.dimensions) if box else 0

    def share(self, tests: list[ir.Expr], if_loaded: float) -> float | None:
        """Of the places that pass, if whole tiles can be seen to fail."""
        usable = [x for x in tests if self._is_linear(x) and not ir.loads(x)]
        left = self._passing(ir.every(x for x in usable if not self.is_loaded(x)))
        if any(map(self.is_loaded, usable)):
            return left * if_loaded
        return left if left < _WORTHWHILE else None

    def _is_linear(self, test: ir.Expr) -> bool:
        used, gap = ir.variables(test) & {axis.var for axis in self.axes[1:]}, slack(test)
        return all(gap is not None and linear_in(gap, var) is not None for var in used)

    def _passing(self, condition: ir.Expr) -> float:
        used = {
            x: n
            for x, n in zip(self.axes, _POINTS, strict=True)
            if x.var in ir.variables(condition)
        }
        points = (
            [(2 * i + 1) * sampled(x.extent) // (2 * n) for i in range(n)] for x, n in used.items()
        )
        places = [{x.var: n for x, n in zip(used, at, strict=True)} for at in product(*points)]
        truths = (self._analyzer.simplify(ir.substitute(condition, each)) for each in places)
        return max(1, sum(not ir.is_constant(each, 0) for each in truths)) / len(places)


def _read(group: Group, terms: Sequence[Regrouped]) -> tuple[Conditions, list[ir.Stmt]] | None:
    """The conditions and the stores, in the first product's axes; None if there is no hope."""
    stores = [stage.store for stage in group.members]
    has_choices = any(map(ir.choice_parts, ir.find(stores, (Call, tirx.Select))))
    is_steered = any(ir.loads(load.indices) for load in ir.loads(stores))
    if group.segments or not group.stored or not (group.guarded or has_choices or is_steered):
        return None
    values: dict[ir.Buffer, ir.Expr] = {}
    stores = []
    for stage, member in group.members.items():
        store = ir.substitute(stage.store, member.axes)
        value = ir.rewrite(store.value, TensorLoad, lambda x: values.get(x.source, x))
        if member.role == MAP:
            values[store.buffer] = value
        stores += [tirx.BufferStore(store.buffer, value, store.indices)] * (stage in group.stored)
    sums = [stage.store.buffer for stage in group.having(PRODUCT)]
    factors = [term[:2] for term in terms]
    return Conditions.of(group.guard, [x.value for x in stores], sums, factors), stores


def _tests(condition: ir.Expr) -> list[ir.Expr]:
    """Its conjuncts, with no negation around a comparison."""
    simplify = ir.analyzer_over({}).simplify
    plain = (simplify(x) if isinstance(x, tirx.Not) else x for x in ir.conjuncts(condition))
    return [_undivided(x) for each in plain for x in ir.conjuncts(each)]


def _undivided(test: ir.Expr) -> ir.Expr:
    """A bound on the outermost of several fused axes, as one on them all."""
    quotient = test.a if isinstance(test, tirx.LT) else None
    if not (isinstance(quotient, tirx.FloorDiv) and isinstance(quotient.a, Var)):
        return test
    is_positive = isinstance(quotient.b, tirx.IntImm) and quotient.b.value > 0
    return quotient.a < test.b * quotient.b if is_positive and not ir.loads(test.b) else test


def _is_among(test: ir.Expr, tests: Sequence[ir.Expr]) -> bool:
    return any(ir.same(test, each) for each in tests)
