"""The rewrite that fuses maps and reductions over the same rows into one nest.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.analysis.crossing import can_gather, crossing_member
from autosched.analysis.folds import Commutative, Selection
from autosched.analysis.sweep import Member, Place, Split, Sweep, can_move_up
from autosched.analysis.sweep_growth import matched
from autosched.errors import ScheduleError
from autosched.steps.crossing import in_parts
from autosched.steps.editing import Edit
from autosched.steps.patches import HEADROOM, Formula, Patches, Sharing
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


def sweep(
    edit: Edit,
    name: str,
    followers: Sequence[str],
    *,
    axes: Sequence[Sequence[Place]],
    rows: Sequence[Sequence[int]],
    columns: Sequence[int],
    sharing: dict[str, Any],
    stretch: int = 0,
    finish: dict[str, Any] | None = None,
    split: Split = (),
    crossing: Sequence[Sequence[str]] = (),
    crossing_axes: Sequence[Sequence[Place]] = (),
    rounds: int = 1,
) -> dict[str, str]:
    """Replace a stage and its followers by one nest, and return the new blocks' names by role:

        for block, team:
            for each stage: for row in the team's patch: [for column:] the stage's block

    `axes` gives each follower's axes as the first stage's. `rows` lists groups of those, each of
    which is fused, and `columns` those that are reduced. `sharing` holds a `Sharing`.

    With a `stretch`, each so many columns are reduced apart, as an outermost group of rows. A
    second nest, shared out as `finish` says, combines them in order and runs what follows.

    `crossing` lists reductions down the rows, each with the stages that follow it. A team folds its
    `rounds` of patches into partial results, and they then come after the nest to add those up.
    """
    whole = _joined(edit, name, followers, axes, split)
    # A schedule that was made where a size is 1 leaves that axis out.
    given = {n for group in (*rows, columns) for n in group}
    missing = {n for n, x in enumerate(whole.axes) if is_symbolic(x.extent) and n not in given}
    columns = [*sorted(missing & whole.columns), *columns]
    if added := [[n] for n in sorted(missing - whole.columns)]:
        rows, sharing = [*added, *rows], _with_outer_rows(sharing, len(added))
        finish = finish and _with_outer_rows(finish, len(added))
    listed = sorted(n for group in rows for n in group), sorted(columns)
    any_order = all(isinstance(member.fold, Commutative) for member in whole.reductions)
    in_order = any_order or list(columns) == listed[1]
    in_order &= list(columns)[len(columns) - len(whole.inner) :] == sorted(whole.inner)
    if listed != (sorted(whole.rows), sorted(whole.columns)) or not in_order:
        raise ScheduleError(f"the given axes do not fit block {name}")
    groups = [[whole.axes[n] for n in group] for group in (*rows, columns)]
    *extents, length = (prod(axis.extent for axis in group) for group in groups)
    # One variable stands for each group, and the last for the column.
    parts = -(-length // stretch) if stretch else 1
    dtype = max(ir.index_type(count + HEADROOM) for count in (prod(extents) * parts, length))
    at = [Var("at", dtype) for _ in groups]
    values = {
        var: x for v, group in zip(at, groups, strict=True) for var, x in unfuse(v, group).items()
    }
    formulas = [_formula(whole, member).substituted(values) for member in whole.members]
    names = {"sweep": edit.new_name(f"{name}_sweep")}
    crossers = _crossers(edit, whole, crossing, crossing_axes)
    shared, internal = Sharing(**sharing), whole.private(edit.program, crossers)
    edit.allocated = [buffer for buffer in edit.allocated if buffer not in set(internal)]
    if crossers and (stretch or len(rows) != 1):
        raise ScheduleError(f"nothing can cross block {name} unless its rows are whole and fused")
    if not stretch:
        if shared.lanes > 1 and not all(member.fold for member in whole.reductions):
            raise ScheduleError(f"a reduction of block {name} must be taken in order")
        nests = []
        for member, stages in zip(crossers, crossing, strict=True):
            row = Axis(at[0], extents[0], False)
            formula, total = in_parts(edit, member, values, row, shared.patch[0] * rounds)
            formulas.append(formula)
            moved = [edit.program.stage(each) for each in stages]
            nests += [total, *(edit.program.nests[edit.program.position[x]] for x in moved[1:])]
            for stage in moved:
                edit.replace(stage, [])
        patches = Patches(at, extents, length, shared, rounds)
        nests.insert(0, patches.nest(names["sweep"], formulas, internal))
    else:
        if not whole.may_be_split or stretch % (shared.lanes * shared.width * shared.passes):
            raise ScheduleError(f"the columns of block {name} cannot be cut into {stretch}")
        names["finish"] = edit.new_name(f"{name}_finish")
        part = Var("part", dtype)
        before, after = _split(edit, whole, formulas, [part, *at[:-1]], [parts, *extents])
        position = part * stretch + at[-1]
        inside = ir.every([position < length] * (length % stretch != 0))
        before = [replace(x.substituted({at[-1]: position}), valid=inside) for x in before]
        first = Patches(
            [part, *at], [parts, *extents], stretch, replace(shared, patch=[1, *shared.patch])
        )
        second = Patches([*at[:-1], part], extents, parts, Sharing(**(finish or {})))
        nests = [
            first.nest(names["sweep"], before, internal),
            second.nest(names["finish"], after, internal),
        ]
    for member in whole.members:
        edit.replace(member.stage, nests if member is whole.members[0] else [])
    return names


def _crossers(
    edit: Edit, whole: Sweep, crossing: Sequence[Sequence[str]], axes: Sequence[Sequence[Place]]
) -> list[Member]:
    stages = [list(map(edit.program.stage, each)) for each in crossing]
    found = [crossing_member(whole, x[0], places) for x, places in zip(stages, axes, strict=True)]
    if None in found or not can_gather(edit.program, [x.stage for x in whole.members], stages):
        raise ScheduleError(f"blocks {list(crossing)} cannot cross the sweep")
    return list(filter(None, found))


def _with_outer_rows(sharing: dict[str, Any], count: int) -> dict[str, Any]:
    ones, teams = [1] * count, list(sharing["teams"])
    teams = teams if len(teams) == 1 else [*ones, *teams]
    return sharing | {"patch": [*ones, *sharing["patch"]], "teams": teams}


def _joined(
    edit: Edit, name: str, followers: Sequence[str], axes: Sequence[Sequence[Place]], split: Split
) -> Sweep:
    whole = Sweep.of(edit.program.stage(name), split)
    for follower, places in zip(followers, axes, strict=True):
        later = edit.program.stage(follower)
        pairs = zip(later.axes, places, strict=True)
        if whole and any(is_symbolic(axis.extent) and place is None for axis, place in pairs):
            places = matched(whole, later) or places
        whole = whole and whole.joined(later, places)
        if whole is None or not can_move_up(edit.program, whole):
            raise ScheduleError(f"block {follower} cannot be fused with {name}")
    if whole is None:
        raise ScheduleError(f"block {name} is not a map or a reduction over whole buffers")
    return whole


def _formula(whole: Sweep, member: Member) -> Formula:
    stage = member.stage
    wide, segment = whole.is_wide(member), whole.segment if whole.is_by_segment(member) else 1
    return Formula(
        stage.name, member.stores, member.inits, wide, stage.reduces, ir.every([]), segment
    )


def _split(
    edit: Edit, whole: Sweep, formulas: list[Formula], at: list[Var], extents: list[int]
) -> tuple[list[Formula], list[Formula]]:
    """Each reduction goes first to partial results, and then over those."""
    before: list[Formula] = []
    after: list[Formula] = []
    for member, formula in zip(whole.members, formulas, strict=True):
        if not formula.reduces:
            (before if formula.wide else after).append(formula)
            continue
        fold, stores = member.fold, formula.stores
        totals = [tirx.BufferLoad(store.buffer, store.indices) for store in stores]
        partial = {
            x.source: tirx.BufferLoad(
                ir.new_buffer(f"{x.source.name}_parts", extents, ir.dtype_of(x)), at
            )
            for x in totals
        }
        edit.allocated += [load.source for load in partial.values()]
        updates = _reading(stores, partial)
        parts = list(partial.values())
        if isinstance(fold, Commutative):
            starts = [fold.identity(n, ir.dtype_of(x)) for n, x in enumerate(totals)]
            combined = [
                fold.combine(n, *pair) for n, pair in enumerate(zip(totals, parts, strict=True))
            ]
        else:
            assert isinstance(fold, Selection)
            starts, keeps = list(formula.inits or totals), fold.keeps(totals, parts)
            combined = [tirx.Select(keeps, *pair) for pair in zip(totals, parts, strict=True)]
        name = edit.new_name(f"{formula.name}_parts")
        before.append(
            replace(formula, name=name, stores=_stores(parts, updates), inits=tuple(starts))
        )
        after.append(replace(formula, stores=_stores(totals, combined)))
    return before, after


def _reading(stores: Sequence[ir.Stmt], instead: dict[ir.Buffer, ir.Expr]) -> list[ir.Expr]:
    values = [store.value for store in stores]
    return list(ir.rewrite(values, TensorLoad, lambda load: instead.get(load.source, load)))


def _stores(places: list[TensorLoad], values: Sequence[ir.Expr]) -> tuple[ir.Stmt, ...]:
    pairs = zip(places, values, strict=True)
    return tuple(tirx.BufferStore(place.source, value, place.indices) for place, value in pairs)
