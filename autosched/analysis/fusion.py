"""Growing a group from a product, as far as one kernel can take it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from tvm.ir import Var

from autosched.analysis.contraction import Contraction, describe
from autosched.analysis.factors import Regrouped, distinct, find_regrouped_contraction, split_term
from autosched.analysis.group import PRODUCT, Group
from autosched.analysis.program import Program
from autosched.analysis.sparsity import Sparsity, find_sparsity, steering_axes
from autosched.analysis.stage import Stage
from autosched.tir import ir

_MOST_PRODUCTS = 4
_LEAST_SEGMENT = 8
"""No matrix instruction is narrower."""


class Reach(IntEnum):
    """What a group takes in. Each includes those before it."""

    MAPS = 0
    PRODUCTS = 1
    """Further products, and scales taken out of their sums."""
    REDUCTIONS = 2


@dataclass(frozen=True, eq=False)
class Fusion:
    group: Group
    contractions: dict[Stage, Contraction]
    """Of its products, with their rows and columns as the group has them."""
    is_flipped: bool = False
    """Whether its rows run along the output's memory."""

    @property
    def contraction(self) -> Contraction:
        return self.contractions[self.group.first]

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one product as written, and maps of its result."""
        return len(self.contractions) == 1 and not (self.contraction.sides or self.group.segments)

    @cached_property
    def operands(self) -> tuple[int, int]:
        """How many different tiles its products load on each side."""
        if self.contraction.is_encoded:
            return 1, 1
        a, b = (len(distinct([term[side] for term in self._terms])[0]) for side in range(2))
        return a, b

    @cached_property
    def flipped(self) -> "Fusion":
        """Not for one with reductions, which run along its columns."""
        contractions = {stage: each.flipped() for stage, each in self.contractions.items()}
        group = replace(self.group, roles=contractions[self.group.first].roles)
        return Fusion(group, contractions, not self.is_flipped)

    @cached_property
    def sparsity(self) -> Sparsity | None:
        if self.contraction.is_encoded:
            return None
        return find_sparsity(self.group, self.contraction, self._terms)

    def by_batches(self) -> "Fusion":
        """With the axes that pick a length as batch axes, so that no tile has two lengths."""
        if self.contraction.is_encoded:
            return self
        group, contractions = self.group, {}
        steering = steering_axes(group, self._terms)
        if steering <= {group.first.axes[n].var for n in self.contraction.batch}:
            return self
        for stage, old in self.contractions.items():
            own, term = group.members[stage].axes, split_term(stage, old.sides, False)
            assert term is not None
            batched = [n for n, axis in enumerate(stage.axes) if own[axis.var] in steering]
            new = describe(stage, term[:2], batched)
            kept = {name: getattr(old, name) for name in ("dtype", "sides", "scale_period")}
            contractions[stage] = replace(new, **kept)
        fusion = Fusion(replace(group, roles=contractions[group.first].roles), contractions)
        return fusion if fusion.sparsity and min(fusion.contraction.shape[:2]) > 1 else self

    def with_loose_boxes(self) -> "Fusion":
        """With the operands that are boxes once their batch's integers are known."""
        if self.sparsity is None:
            return self
        a, b = (
            replace(factor, box_dimensions=factor.box_dimensions or loose)
            for factor, loose in zip(
                (self.contraction.a, self.contraction.b), self.sparsity.boxes, strict=False
            )
        )
        return replace(
            self, contractions={x: replace(y, a=a, b=b) for x, y in self.contractions.items()}
        )

    @cached_property
    def _terms(self) -> list[Regrouped]:
        terms = {x: split_term(x, c.sides, c.swapped) for x, c in self.contractions.items()}
        return [term.renamed(self.group.members[x].axes) for x, term in terms.items() if term]


def contraction_for(program: Program, stage: Stage, reach: Reach) -> Contraction | None:
    regrouped = find_regrouped_contraction(stage) if reach >= Reach.PRODUCTS else None
    return regrouped or program.contraction(stage)


def grow_fusion(
    program: Program,
    first: Stage,
    contraction: Contraction,
    allowed: Collection[Stage],
    reach: Reach,
    widest: int,
) -> Fusion:
    """Among the allowed stages. A segment is at most `widest` columns."""
    alone = Fusion(Group.of(program, first, contraction.roles), {first: contraction})
    starts = [alone, alone.flipped] if reach == Reach.REDUCTIONS else [alone]
    grown = (_grow(start, set(allowed), reach, widest) for start in starts)
    return max(grown, key=lambda x: len(x.group.members)).by_batches().with_loose_boxes()


def _grow(start: Fusion, allowed: set[Stage], reach: Reach, widest: int) -> Fusion:
    fusion, program = start, start.group.program
    for later in (x for x in program.following(start.group.first) if x in allowed):
        if not later.reduces or reach == Reach.REDUCTIONS:
            group = fusion.group.with_consumer(later)
            if group and all(_fits(n, group.columns, widest) for n in group.segments):
                fusion = replace(fusion, group=group)
                continue
        if later.reduces and reach >= Reach.PRODUCTS:
            fusion = _with_product(fusion, later) or fusion
    strangers = _strangers(fusion.group, reach)
    return _grow(start, allowed - strangers, reach, widest) if strangers else fusion


def _fits(segment: int, columns: int, widest: int) -> bool:
    return segment <= widest and (segment == columns or segment % _LEAST_SEGMENT == 0)


def _with_product(fusion: Fusion, later: Stage) -> Fusion | None:
    """Products share their decisions, so their factors must be alike."""
    mine, theirs = fusion.contraction, contraction_for(fusion.group.program, later, Reach.PRODUCTS)
    if theirs is None or len(fusion.contractions) == _MOST_PRODUCTS:
        return None
    theirs = theirs.flipped() if fusion.is_flipped else theirs
    alike = all(getattr(mine, x) == getattr(theirs, x) for x in ("a", "b", "dtype", "scale_period"))
    group = fusion.group.with_product(later, theirs.roles) if alike else None
    contractions = fusion.contractions | {later: theirs}
    return replace(fusion, group=group, contractions=contractions) if group else None


def _strangers(group: Group, reach: Reach) -> set[Stage]:
    """The products whose results never meet the first one's, not even through a third."""
    origins: dict[ir.Buffer, set[Stage]] = {}
    for stage, member in group.members.items():
        own = {stage} if member.role == PRODUCT else set()
        own = own.union(*(origins.get(buffer, ()) for buffer in stage.reads))
        origins |= dict.fromkeys(stage.writes, own)
    met, meetings = {group.first}, list(origins.values())
    # A long reduction will be in the group once it is split.
    for stage in group.program.following(group.first) if reach == Reach.REDUCTIONS else ():
        if stage.reduces and stage.iterations == group.elements:
            meetings.append(set().union(*(origins.get(buffer, ()) for buffer in stage.reads)))
    for _ in group.having(PRODUCT):
        met = met.union(*(each for each in meetings if each & met))
    return set(group.having(PRODUCT)) - met


class LongReductions(NamedTuple):
    """The only readers of a group's whole tiles, too long to fit in one."""

    between: list[Stage]
    """The maps through which they read each other's results, or the group's."""
    reductions: list[Stage]


def find_long_reductions(group: Group) -> LongReductions | None:
    program = group.program
    whole = {x for stage, each in group.members.items() if each.segment == 1 for x in stage.writes}
    after: list[Stage] = []
    reductions, results = [], set[ir.Buffer]()
    for stage in program.stages[program.position[group.first] :]:
        if stage in group.members or not stage.reads & (whole | results):
            continue
        if stage.reads & whole:
            is_plain = bool(stage.stores) if stage.reduces else program.can_inline(stage)
            if stage.iterations != group.elements or not is_plain:
                return None
            reductions += [stage] * stage.reduces
        (whole if stage.reads & whole and not stage.reduces else results).update(stage.writes)
        after.append(stage)
    between: list[Stage] = []
    needed = {buffer for stage in reductions for buffer in stage.reads}
    for stage in reversed(after):
        if stage not in reductions and stage.writes & needed:
            between.insert(0, stage)
            needed |= stage.reads
    if not reductions or any(stage.reduces or not stage.stores for stage in between):
        return None
    return LongReductions(list(filter(program.can_inline, between)), reductions)


def axes_along_columns(group: Group, reduction: Stage) -> list[int]:
    """Its reduced axes that run along the group's last column axes, in their order."""
    along: dict[Var, int | None] = {}
    for load in ir.loads(ir.with_plain_indices([store.value for store in reduction.stores])):
        for index, (theirs, _) in zip(load.indices, group.stored_at(load.source), strict=False):
            along.setdefault(theirs, reduction.position_of(index))
    positions: list[int] = []
    for column in reversed(group.roles[2]):
        position = along.get(group.first.axes[column].var)
        if position is None or not reduction.axes[position].reduction:
            break
        positions.insert(0, position)
    return positions
