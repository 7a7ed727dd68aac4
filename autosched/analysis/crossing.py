"""Reductions down the rows of a sweep, such as the gradient of a norm's weights.

A row group takes several patches in turn, and keeps a partial result for each of its columns.
"""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from autosched.analysis.contraction import stride_along
from autosched.analysis.folds import Commutative
from autosched.analysis.program import Program
from autosched.analysis.stage import Stage
from autosched.analysis.sweep import Member, Place, Sweep
from autosched.analysis.sweep_growth import grow, matched
from autosched.tir import dtypes, ir

_LONGEST_ROW, _FEWEST_ROWS = 16384, 64
"""A block holds a row in registers, and fewer rows are not worth partial results."""
_BEHIND = 8


class Crossing(NamedTuple):
    member: Member
    """In the axes of the sweep that it crosses."""
    own: Sweep
    """The reduction, and the maps of its result."""

    @property
    def stages(self) -> list[Stage]:
        return [each.stage for each in self.own.members]


def find_crossings(program: Program, sweep: Sweep, allowed: Collection[Stage]) -> list[Crossing]:
    if not _has_dense_rows(program, sweep):
        return []
    members, found = [each.stage for each in sweep.members], list[Crossing]()
    for stage in _near(program, members[0]):
        taken = [*members, *(x for each in found for x in each.stages)]
        is_open = stage in allowed and stage not in taken
        if is_open and stage.reduces and _may_gather(program, members, stage):
            member = crossing_member(sweep, stage, matched(sweep, stage) or ())
            free = [each for each in allowed if each not in taken]
            grown = grow(program, stage, free, segments=False) if member else []
            for own in (x for x in reversed(grown) if not any(map(x.is_wide, x.members[1:]))):
                assert member is not None
                if not own.split and can_gather(program, members, [Crossing(member, own).stages]):
                    found.append(Crossing(member, own))
                    break
    return found if can_gather(program, members, [each.stages for each in found]) else []


def may_cross(program: Program, stage: Stage) -> bool:
    """A quick test, which spares most stages the analysis: whether two reductions nearby that are
    as large take some buffer along different dimensions."""
    alike = (x for x in (stage, *_near(program, stage)) if x.stores and x.reduces)
    ways = (_reduces_last(x) for x in alike if x.iterations == stage.iterations)
    return bool(stage.stores) and len(set[bool]().union(*ways)) > 1


def shares_matrix(program: Program, stage: Stage) -> bool:
    """Whether a nearby stage that is as large reads or writes what it reads for each term."""
    large = {x for x in stage.reads if prod(ir.shape_of(x)) >= stage.iterations}
    alike = (x for x in _near(program, stage) if x.stores and x.iterations == stage.iterations)
    return any(large & (each.reads | each.writes) for each in alike)


def _reduces_last(stage: Stage) -> set[bool]:
    """For each of its largest loads, whether it reduces along the last dimension."""
    reduced = {axis.var for axis in stage.axes if axis.reduction}
    large = (x for x in ir.loads(stage.stores) if prod(ir.shape_of(x.source)) >= stage.iterations)
    return {bool(reduced & ir.variables(load.indices[-1])) for load in large if load.indices}


def crossing_member(sweep: Sweep, stage: Stage, places: Sequence[Place]) -> Member | None:
    """If it folds all the rows of each column, and a part of them can be held exactly enough."""
    member = sweep.down_the_rows(stage, places) if len(places) == len(stage.axes) else None
    if member is None or not isinstance(member.fold, Commutative) or len(member.stores) > 1:
        return None
    is_wide_enough = dtypes.size(ir.element_type(stage.store.buffer)) >= 4
    return member if is_wide_enough and not stage.in_place else None


def can_gather(program: Program, members: Sequence[Stage], others: Sequence[list[Stage]]) -> bool:
    """Whether the others can run right after the members, where the first of those stands."""
    moved, home = [x for each in others for x in each], program.position[members[0]]
    for stages in others:
        rest = [each for each in (*members, *moved) if each not in stages]
        for n, stage in enumerate(stages):
            low, high = sorted((home, program.position[stage]))
            passed = [x for x in program.stages[low:high] if x not in (*members, *moved)]
            is_fed = not n and program.position[stage] > home
            fed_by = [x for x in members if is_fed and program.position[x] < high]
            if not all(stage.commutes_with(x) for x in (*passed, *rest) if x not in fed_by):
                return False
            if any(stage.writes & (each.reads | each.writes) for each in fed_by):
                return False
    return True


def _may_gather(program: Program, members: Sequence[Stage], stage: Stage) -> bool:
    """The part of `can_gather` that holds whichever maps follow it, as those are slow to find."""
    if program.position[stage] > program.position[members[0]]:
        return can_gather(program, members, [[stage]])
    return all(map(stage.commutes_with, members))


def _has_dense_rows(program: Program, sweep: Sweep) -> bool:
    first, loads = sweep.members[0].stage, ir.loads([each.stores for each in sweep.members])
    if not sweep.reductions or sweep.inner or sweep.split or not sweep.rows:
        return False
    length = prod(sweep.axes[n].extent for n in sweep.columns)
    largest = max(loads, key=lambda load: ir.bytes_of(load.source))
    return (
        program.is_fixed(first, range(len(first.axes)))
        and 1 < length <= _LONGEST_ROW
        and first.iterations >= _FEWEST_ROWS * length
        and all(each.fold for each in sweep.reductions)
        and any(stride_along(sweep.basis, largest, n) == 1 for n in sweep.columns)
    )


def _near(program: Program, stage: Stage) -> list[Stage]:
    at = program.position[stage]
    return [*program.stages[max(0, at - _BEHIND) : at], *program.following(stage)]
