"""The stages that can run on one tile of a product's result, and the role of each.

A stage's role is read from its indices. Another product over the same tile is a second
accumulator. A map keeps every element. A reduction folds segments of neighbouring columns, and a
map of its result has one element a segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.boxes import is_whole_vectors
from autosched.analysis.contraction import box_dimensions, summed_term, unfuse
from autosched.analysis.folds import find_fold
from autosched.analysis.phases import joined_axes
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage, take_digits, with_tidy_loads
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

Roles = Sequence[Sequence[int]]
"""The positions of a product's batch, row, column and K axes."""
PRODUCT, MAP, REDUCTION = "product", "map", "reduction"


class Member(NamedTuple):
    role: str
    axes: dict[Var, ir.Expr]
    """Each of its axes, in terms of the first product's."""
    segment: int = 1
    """The columns that one element of its result stands for."""
    merged: "Merged | None" = None
    edges: tuple[ir.Expr, ...] = ()
    """Where it has an element, if the product overhangs it."""


class Merged(NamedTuple):
    """Several column axes, which a reduction takes as one and cuts into segments."""

    segment: Var
    within: Var
    columns: dict[Var, ir.Expr]
    """Each of them, in terms of those two."""


@dataclass(frozen=True, eq=False)
class Group:
    program: Program
    roles: Roles
    members: dict[Stage, Member]
    """In program order. The kernel runs in the place of the first, which is a product."""

    @classmethod
    def of(cls, program: Program, first: Stage, roles: Roles) -> "Group":
        own = {axis.var: 0 if axis.extent == 1 else axis.var for axis in first.axes}
        return cls(program, roles, {first: Member(PRODUCT, own)})

    @property
    def first(self) -> Stage:
        return next(iter(self.members))

    def having(self, role: str) -> list[Stage]:
        return [stage for stage, member in self.members.items() if member.role == role]

    @property
    def columns(self) -> int:
        return prod(axis.extent for axis in self._column_axes)

    @property
    def elements(self) -> int:
        """Of each product's result."""
        return prod(axis.extent for axis in self.first.spatial)

    @property
    def may_reduce(self) -> bool:
        """Segments are laid out for one number of columns."""
        return not is_symbolic(self.columns) and self.program.is_fixed(self.first, self.roles[2])

    @cached_property
    def edges(self) -> list[ir.Expr]:
        return [edge for member in self.members.values() for edge in member.edges]

    @cached_property
    def segments(self) -> set[int]:
        return {self.members[stage].segment for stage in self.having(REDUCTION)}

    @cached_property
    def stored(self) -> list[Stage]:
        """The members whose results are seen outside."""
        is_seen = partial(self.program.is_seen_outside, stages=self.members)
        return [x for x in self.members if x.in_place or any(map(is_seen, x.writes))]

    @property
    def guarded(self) -> Stage | None:
        """The member that stores under a condition. If there is one, no other stores."""
        last = next(reversed(self.members))
        return last if last.guarded else None

    @property
    def guard(self) -> ir.Expr:
        """That condition, in the first product's axes."""
        last, member = next(reversed(self.members.items()))
        return ir.substitute(last.guarded.condition, member.axes) if last.guarded else ir.every([])

    @cached_property
    def stored_whole(self) -> list[Stage]:
        """Those of them with an element for each of the product's."""
        return [stage for stage in self.stored if self.members[stage].segment == 1]

    @cached_property
    def stored_by_segment(self) -> list[list[Stage]]:
        """The others, with those that have segments of one length together."""
        lengths = sorted(self.segments)
        found = ([x for x in self.stored if self.members[x].segment == n] for n in lengths)
        return list(filter(None, found))

    @cached_property
    def stores_need_totals(self) -> bool:
        """Whether those depend on a reduction."""
        return any(stage.writes & self._after_reductions for stage in self.stored_whole)

    @cached_property
    def _after_reductions(self) -> set[ir.Buffer]:
        after: set[ir.Buffer] = set()
        for stage, member in self.members.items():
            if member.role == REDUCTION or stage.reads & after:
                after |= stage.writes
        return after

    @cached_property
    def box_dimensions(self) -> int:
        """The highest rank of the results' boxes, or 0 unless TMA can store them all. It stores
        them one after another, so of several results none may overwrite what the group reads."""
        stored, position = self.stored_whole, self.program.position
        is_reread = len(stored) > 1 and any(
            x.store.buffer in y.reads
            for x in stored
            for y in self.members
            if position[y] < position[x] or (y is x and x.in_place)
        )
        if self.edges or self.guarded or is_reread:
            return 0
        each = list(map(self._box_dimensions_of, stored))
        return max(each, default=0) if all(each) else 0

    def _box_dimensions_of(self, stage: Stage) -> int:
        store = ir.substitute(stage.store, self.members[stage].axes)
        if not is_whole_vectors(self.columns, store.buffer):
            return 0
        place = tirx.BufferLoad(store.buffer, store.indices)
        return box_dimensions(self.first, place, self.roles[:3])

    def with_product(self, later: Stage, roles: Roles) -> "Group | None":
        """With a second accumulator, whose axes have these roles; None if that would be wrong."""
        mine, theirs = (
            [[stage.axes[n] for n in role] for role in each]
            for stage, each in ((self.first, self.roles), (later, roles))
        )
        pairs = [
            pair for each in zip(mine, theirs, strict=True) for pair in zip(*each, strict=False)
        ]
        spanned = [sum(axis.extent != 1 for axis in x.axes) for x in (self.first, later)]
        fits = (
            spanned == [len(pairs)] * 2
            and all(a.extent == b.extent and a.reduction == b.reduction for a, b in pairs)
            and len({b.var for _, b in pairs}) == len(pairs)
            and summed_term(later) is not None
            and not self.edges
            and not later.reads & self._producers.keys()
            and self._can_move_up(later)
        )
        axes = {axis.var: 0 for axis in later.axes} | {b.var: a.var for a, b in pairs}
        return self._with(later, Member(PRODUCT, axes)) if fits else None

    def with_consumer(self, later: Stage) -> "Group | None":
        """With a map or a reduction of its results; None if that would be wrong."""
        plain = later.guarded.stage if later.guarded and self._may_guard(later) else later
        is_plain = find_fold(plain.stores) if plain.reduces else not plain.irregular
        if not (plain.stores and is_plain and self._can_move_up(later)):
            return None
        values = [*(store.value for store in plain.stores), *plain.inits]
        loads = [
            x for x in ir.loads(with_tidy_loads(values, plain.axes)) if x.source in self._producers
        ]
        for load in sorted(loads, key=lambda x: self.members[self._producers[x.source]].segment):
            if member := self._member(plain, load) or self._merging(plain, load):
                reads_own = all(self._is_own_element(each, member) for each in loads)
                is_cropped = later.guarded and (member.edges or self.edges)
                return self._with(later, member) if reads_own and not is_cropped else None
        return None

    def _may_guard(self, later: Stage) -> bool:
        """Where its condition fails, nothing of the group may be needed."""
        assert later.guarded is not None
        steering = ir.variables([later.guarded.condition, later.store.indices])
        return (
            not self.segments
            and steering.isdisjoint(self._producers)
            and self._with(later, Member(MAP, {})).stored == [later]
        )

    def _with(self, stage: Stage, member: Member) -> "Group":
        return replace(self, members=self.members | {stage: member})

    @cached_property
    def _producers(self) -> dict[ir.Buffer, Stage]:
        return {buffer: stage for stage in self.members for buffer in stage.writes}

    def _can_move_up(self, later: Stage) -> bool:
        position = self.program.position
        passed = self.program.stages[position[self.first] : position[later]]
        return (
            not self.guarded
            and all(position[each] < position[later] for each in self.members)
            and not any(later.writes & (each.reads | each.writes) for each in self.members)
            and all(later.commutes_with(each) for each in passed if each not in self.members)
        )

    def stored_at(self, buffer: ir.Buffer) -> list[tuple[ir.Expr, int]]:
        """The index of each dimension in the first product's axes, and how far it runs."""
        if (stage := self._producers.get(buffer)) is None or stage.guarded:
            return []
        store = next(each for each in stage.stores if each.buffer.same_as(buffer))
        extents, axes = {axis.var: axis.extent for axis in stage.axes}, self.members[stage].axes
        return [(axes.get(index, index), extents.get(index, 1)) for index in store.indices]

    def _member(
        self, later: Stage, load: TensorLoad, merged: Merged | None = None
    ) -> Member | None:
        """Its role, if the load takes each of the buffer's elements in just one iteration."""
        unplaced = {axis.var: axis.extent for axis in later.axes if axis.extent != 1}
        units = {axis.var: 0 for axis in later.axes if axis.extent == 1}
        axes: dict[Var, ir.Expr] = dict(units)
        if merged:
            position, length = tirx.const(0, "int32"), unplaced.pop(merged.within)
            for axis in self._column_axes[-len(merged.columns) :]:
                position = position * axis.extent + ir.cast("int32", axis.var)
            axes |= {merged.segment: position // length, merged.within: position % length}
            del unplaced[merged.segment]
        joined = joined_axes(load.indices, self.stored_at(load.source), unplaced)
        axes |= {var: each.value for var, each in joined.items()}
        edges = tuple(edge for each in joined.values() for edge in each.edges)
        if edges and not self._may_overhang(later):
            return None
        for index, (theirs, extent) in zip(load.indices, self.stored_at(load.source), strict=True):
            if (merged and theirs in merged.columns) or ir.variables(index) & joined.keys():
                continue
            digits = take_digits(
                index if index in unplaced else ir.substitute(index, units), unplaced
            )
            if digits is None or not self._covers(later, digits, theirs, extent):
                return None
            axes |= {digits[0].var: theirs} if len(digits) == 1 else unfuse(theirs, digits)
        source = self.members[self._producers[load.source]].segment
        if unplaced or (later.in_place and (later.reduces or source != 1)):
            return None
        if not later.reduces:
            return None if joined and source != 1 else Member(MAP, axes, source, None, edges)
        if joined or self.edges:
            return None
        member = Member(REDUCTION, axes, prod(x.extent for x in later.axes if x.reduction), merged)
        # TVM cannot place a block whose segment reads several of another's results.
        is_coarser = min(self.segments, default=member.segment) < member.segment < self.columns
        if is_coarser and later.reads & self._after_reductions:
            return None
        folds = merged is not None or self._folds_segments(later, member)
        return member if source == 1 and folds else None

    def _may_overhang(self, later: Stage) -> bool:
        """Its edges guard all stores, so nothing else may need the product's whole result."""
        result = self.first.store.buffer
        is_private = not self.program.is_seen_outside(result, (self.first, later))
        return is_private and len(self.members) == 1

    def _merging(self, later: Stage, load: TensorLoad) -> Member | None:
        """Its role, if it reduces segments that run on from one column axis into the next."""
        reduced = [axis for axis in later.axes if axis.reduction and axis.extent != 1]
        stored = (theirs for theirs, _ in self.stored_at(load.source))
        indices = dict(zip(stored, load.indices, strict=True))
        for first in (
            range(len(self._column_axes) - 1) if len(reduced) == 1 and self.may_reduce else ()
        ):
            columns, (within, length, _) = self._column_axes[first:], reduced[0]
            used = ir.variables([indices.get(axis.var, 0) for axis in columns]) - {within}
            segments = [x for x in later.spatial if x.var in used and x.extent != 1]
            extent = prod(axis.extent for axis in columns)
            is_whole = (
                all(axis.var in indices for axis in columns) and len(used) == len(segments) == 1
            )
            if (
                is_whole
                and segments[0].extent == -(-extent // length)
                and not (first and extent % length)
            ):
                position = ir.cast("int32", segments[0].var) * length + ir.cast("int32", within)
                merged = Merged(segments[0].var, within, unfuse(position, columns))
                if member := self._member(later, load, merged):
                    return member
        return None

    @cached_property
    def _column_axes(self) -> list[Axis]:
        return [self.first.axes[n] for n in self.roles[2]]

    def _covers(self, later: Stage, digits: list[Axis], theirs: ir.Expr, extent: int) -> bool:
        """A reduction's last segment may overhang the columns, under a guard of its own."""
        if prod(axis.extent for axis in digits) == extent:
            return True
        columns = [axis.var for axis in self._column_axes]
        if not (later.reduces and len(digits) == 2 and ir.same([theirs], columns)):
            return False
        return bool(digits[0].extent == -(-extent // digits[1].extent))

    def _folds_segments(self, later: Stage, member: Member) -> bool:
        """Whether it reduces over runs of neighbouring columns, in their order."""
        length, columns = member.segment, self._column_axes
        if not self.may_reduce or length == 1 or length > self.columns:
            return False
        segment, within = Var("segment", "int32"), Var("within", "int32")
        count = -(-self.columns // length)
        analyzer = ir.analyzer_over(self._extents | {segment: count, within: length})
        values = unfuse(segment * length + within, columns)
        position = tirx.const(0, "int32")
        for axis in later.axes:
            value = ir.cast("int32", ir.substitute(ir.cast("int32", member.axes[axis.var]), values))
            if axis.reduction:
                position = position * axis.extent + value
            elif within in ir.variables(analyzer.simplify(value)):
                return False
        return bool(analyzer.can_prove_equal(position, within))

    def _is_own_element(self, load: TensorLoad, member: Member) -> bool:
        def is_same(mine: ir.Expr, theirs: ir.Expr) -> bool:
            if isinstance(mine, Var) and member.axes.get(mine) is theirs:
                return True
            if member.merged and theirs in member.merged.columns:
                segment, within, columns = member.merged
                extents = {segment: -(-self.columns // member.segment), within: member.segment}
                pair = (ir.cast("int32", x) for x in (mine, columns[theirs]))
                return bool(ir.analyzer_over(extents).can_prove_equal(*pair))
            pair = (ir.cast("int64", x) for x in (ir.substitute(mine, member.axes), theirs))
            return bool(ir.analyzer_over(self._extents).can_prove_equal(*pair))

        stored = (index for index, _ in self.stored_at(load.source))
        return all(map(is_same, load.indices, stored))

    @cached_property
    def _extents(self) -> dict[Var, int]:
        return {axis.var: axis.extent for axis in self.first.axes if not is_symbolic(axis.extent)}
