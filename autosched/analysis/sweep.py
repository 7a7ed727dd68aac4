"""Stages that can run as one pass over rows: maps, reductions along a row, and what follows them.

An element belongs to a row and, if some stage reduces, to a column. Rows are independent.
A reduction over only the inner columns has a result for each segment of a row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.folds import Fold, find_fold
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage, with_tidy_loads
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

Place = int | Sequence[int] | None
"""Which of a sweep's axes a stage's axis is, or which several, fused; None for one of extent 1."""
Split = Sequence[int]
"""The position of an axis of the first stage, and the extent of its inner part, which becomes an
axis of its own after all others."""
_LONGEST_SEGMENT = 128
"""A warp must hold one."""


@dataclass(frozen=True, eq=False)
class Member:
    stage: Stage
    places: tuple[Place, ...]
    stores: tuple[ir.Stmt, ...]
    """These and `inits` are written in the sweep's axes."""
    inits: tuple[ir.Expr, ...]

    @cached_property
    def fold(self) -> Fold | None:
        return find_fold(self.stores) if self.stage.reduces else None


@dataclass(frozen=True)
class Sweep:
    members: tuple[Member, ...]
    columns: frozenset[int]
    """Axes are named by their position in `axes`."""
    axes: tuple[Axis, ...]
    """Those of the first member, with one in two if there is a `split`."""
    split: Split = ()
    inner: frozenset[int] = frozenset()
    """The columns that make a segment, if some member reduces no others."""

    @classmethod
    def of(cls, stage: Stage, split: Split = ()) -> "Sweep | None":
        if not _covers_its_buffers(stage):
            return None
        axes = list(stage.axes)
        places: list[Place] = [n if axis.extent != 1 else None for n, axis in enumerate(axes)]
        if split:
            (var, extent, reduction), (n, length) = axes[split[0]], split
            if length < 2 or extent % length != 0:
                return None
            outer, inner = (Var(var.name, ir.dtype_of(var)) for _ in range(2))
            axes[n], places[n] = Axis(outer, extent // length, reduction), (n, len(axes))
            axes.append(Axis(inner, length, reduction))
        member = _member(stage, tuple(axes), places, bool(split))
        return cls((member,), _reduced(member), tuple(axes), split)

    @cached_property
    def basis(self) -> Stage:
        """A stage that has nothing but the sweep's axes."""
        return Stage("", frozenset(), frozenset(), axes=self.axes)

    @property
    def length(self) -> int:
        """Of a row."""
        return prod(self.axes[n].extent for n in self.columns)

    @property
    def segment(self) -> int:
        return prod(self.axes[n].extent for n in self.inner)

    def is_by_segment(self, member: Member) -> bool:
        """Whether it has a result for each segment."""
        kept = (_spanned(member) - _reduced(member)) & self.columns
        return bool(self.inner) and kept == self.columns - self.inner

    @property
    def rows(self) -> frozenset[int]:
        return _spanned(self.members[0]) - self.columns

    @cached_property
    def reductions(self) -> list[Member]:
        """Those over whole rows."""
        return [x for x in self.members if x.stage.reduces and not self.is_by_segment(x)]

    def is_wide(self, member: Member) -> bool:
        """Whether it runs over the columns too."""
        return member.stage.reduces or bool(_spanned(member) & self.columns)

    @property
    def may_be_split(self) -> bool:
        """Whether stretches of a row can be reduced apart: no pass over it needs a result."""
        waiting: set[ir.Buffer] = set()
        for member in self.members:
            if self.is_wide(member) and member.stage.reads & waiting:
                return False
            if member.stage.reduces or not self.is_wide(member):
                waiting |= member.stage.writes
        return (
            bool(self.columns) and not self.inner and all(member.fold for member in self.reductions)
        )

    def private(self, program: Program, crossing: Iterable[Member] = ()) -> list[ir.Buffer]:
        """The results that nothing else sees, but for reductions that cross it."""
        stages = {member.stage for member in (*self.members, *crossing)}
        return [x for x in self.stored_at() if not program.is_seen_outside(x, stages)]

    def joined(self, later: Stage, places: Iterable[Place]) -> "Sweep | None":
        """With one more stage, whose axes have these places; None if that would be wrong."""
        places, stages = list(places), [member.stage for member in self.members]
        if (member := self._placed(later, places)) is None:
            return None
        sweep = replace(self, members=(*self.members, member))
        if later.reduces and not self.reductions:
            sweep = replace(sweep, columns=_reduced(member))
        elif later.reduces and not self.inner and _reduced(member) < self.columns:
            sweep = replace(sweep, inner=_reduced(member))
        by_segment = sweep.is_by_segment(member)
        wide = sweep.is_wide(member)
        columns = sweep.columns if wide else frozenset()
        columns -= sweep.inner if by_segment and not later.reduces else frozenset()
        fits = (
            _spanned(member) == sweep.rows | columns
            and (
                not later.reduces
                or _reduced(member) == (sweep.inner if by_segment else sweep.columns)
            )
            and (not by_segment or sweep._suits_segments(member))
            and not any(later.writes & (stage.reads | stage.writes) for stage in stages)
            # Every thread of a row would read the old value that one of them replaces.
            and not (wide and any(sweep._updates_a_row(each) for each in self.members))
        )
        return sweep if fits else None

    def down_the_rows(self, stage: Stage, places: Iterable[Place]) -> Member | None:
        """A stage that reduces the rows and keeps the columns, if its axes have these places."""
        member = self._placed(stage, list(places))
        if member is None or _spanned(member) != self.rows | self.columns:
            return None
        return member if _reduced(member) == self.rows else None

    def _placed(self, stage: Stage, places: list[Place]) -> Member | None:
        """If each axis has a place of its own, and it reads our results where we store them."""
        extents = [prod(self.axes[n].extent for n in positions(place)) for place in places]
        if not _covers_its_buffers(stage) or extents != [axis.extent for axis in stage.axes]:
            return None
        member, stored = _member(stage, self.axes, places, bool(self.split)), self.stored_at()
        fits = len(_spanned(member)) == sum(len(positions(place)) for place in places) and all(
            self._is_same_place(load.indices, stored[load.source])
            for load in ir.loads([*member.stores, *member.inits])
            if load.source in stored
        )
        return member if fits else None

    def _suits_segments(self, member: Member) -> bool:
        """The lanes that hold a segment combine their parts by shuffles."""
        length, stage = self.segment, member.stage
        is_short = (
            not is_symbolic(length) and length <= _LONGEST_SEGMENT and length.bit_count() == 1
        )
        is_last = min(self.inner) > max(self.columns - self.inner)
        folds = all(x.fold for x in (*self.reductions, *[member] * stage.reduces))
        return is_short and is_last and folds and not stage.in_place

    def _is_same_place(self, mine: Sequence[ir.Expr], theirs: Sequence[ir.Expr]) -> bool:
        if ir.same(mine, theirs) or not self.split:
            return ir.same(mine, theirs)
        # Stages may count in different widths, so an axis stands for itself under any cast.
        own = {axis.var: Var("axis", "int64") for axis in self.axes}

        def widened(node: ir.Expr) -> ir.Expr:
            if isinstance(node, tirx.Cast | Var):
                return widened(node.value) if isinstance(node, tirx.Cast) else own.get(node, node)
            if isinstance(node, tirx.Add | tirx.Mul):
                return type(node)(*(ir.cast("int64", widened(x)) for x in (node.a, node.b)))
            return node

        pairs = (
            (ir.cast("int64", widened(x)) for x in pair) for pair in zip(mine, theirs, strict=True)
        )
        return all(ir.same(*pair) for pair in pairs)

    def stored_at(self) -> dict[ir.Buffer, list[ir.Expr]]:
        return {store.buffer: store.indices for member in self.members for store in member.stores}

    def _updates_a_row(self, member: Member) -> bool:
        return member.stage.in_place and (member.stage.reduces or not self.is_wide(member))


def can_move_up(program: Program, sweep: Sweep) -> bool:
    """Whether the last member is independent of the other stages that it passes."""
    *earlier, last = (member.stage for member in sweep.members)
    passed = program.stages[program.position[earlier[0]] : program.position[last]]
    return program.position[earlier[-1]] < program.position[last] and all(
        last.commutes_with(each) for each in passed if each not in earlier
    )


def _member(stage: Stage, axes: tuple[Axis, ...], places: list[Place], is_split: bool) -> Member:
    def value(place: Place) -> ir.Expr:
        first, *inner = [axes[n] for n in positions(place)] or [Axis(0, 1, False)]
        return reduce(lambda at, axis: at * axis.extent + axis.var, inner, first.var)

    values = {axis.var: value(place) for axis, place in zip(stage.axes, places, strict=True)}
    is_recut = is_split or any(len(positions(place)) > 1 for place in places)

    def renamed(store: ir.Stmt) -> ir.Stmt:
        store = ir.substitute(store, values)
        # A stage may count in another width than the first, which must not hide an axis.
        return with_tidy_loads(store, axes) if is_recut else ir.with_plain_indices(store)

    inits = tuple(map(renamed, stage.inits))
    return Member(stage, tuple(places), tuple(map(renamed, stage.stores)), inits)


def positions(place: Place) -> Sequence[int]:
    return [place] if isinstance(place, int) else place or []


def _spanned(member: Member) -> frozenset[int]:
    return frozenset(n for place in member.places for n in positions(place))


def _reduced(member: Member) -> frozenset[int]:
    pairs = zip(member.stage.axes, member.places, strict=True)
    return frozenset(n for axis, place in pairs if axis.reduction for n in positions(place))


def _covers_its_buffers(stage: Stage) -> bool:
    """Whether each axis spans the dimension that it stores along, so that edges coincide."""
    extents = {axis.var: axis.extent for axis in stage.axes}
    return bool(stage.stores) and all(
        extents.get(index) in (1, size)
        for store in stage.stores
        for index, size in zip(store.indices, ir.shape_of(store.buffer), strict=True)
        if isinstance(index, Var)
    )
