"""Finding the stages that can join a sweep, and which of its axes each of theirs is."""

from collections.abc import Collection
from math import prod
from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.program import Program, pair_axes
from autosched.analysis.stage import Stage, take_digits, with_tidy_loads
from autosched.analysis.sweep import Place, Split, Sweep, can_move_up, positions
from autosched.tir import ir

_MOST_MEMBERS = 24


def grow(program: Program, first: Stage, allowed: Collection[Stage], segments: bool) -> list[Sweep]:
    """The sweeps that start at a stage, each with one more of the allowed ones than the last. They
    may reduce `segments` of a row, or only whole ones."""
    sweep = Sweep.of(first)
    if sweep is None:
        return []
    wanted = (
        _wanted_split(sweep, x) for x in program.following(first) if x in allowed and x.reduces
    )
    split = next(filter(None, wanted), ())
    is_split = split and program.is_fixed(first, split[:1])
    starts = filter(None, [sweep, Sweep.of(first, split) if is_split else None])
    grown = (_grown(program, start, allowed) for start in starts)
    return max(([x for x in each if segments or not x.inner] for each in grown), key=len)


def _grown(program: Program, start: Sweep, allowed: Collection[Stage]) -> list[Sweep]:
    sweeps, first = [start], start.members[0].stage
    for later in program.following(first):
        shares = any(later.reads & (m.stage.reads | m.stage.writes) for m in sweeps[-1].members)
        meets = not shares and _meets(program, sweeps[-1], later)
        if later in allowed and later.stores and (shares or meets) and len(sweeps) < _MOST_MEMBERS:
            places = list(start.members[0].places) if meets else matched(sweeps[-1], later)
            fused = (n for n, place in enumerate(places or ()) if len(positions(place)) > 1)
            is_open = places is not None and program.is_fixed(later, fused)
            longer = sweeps[-1].joined(later, places or ()) if is_open else None
            if longer is not None and can_move_up(program, longer):
                sweeps.append(longer)
    return sweeps


def _meets(program: Program, sweep: Sweep, later: Stage) -> bool:
    """Whether it reduces other rows alike, and some stage as wide then needs the results of both,
    as one does that compares two softmaxes."""
    first = sweep.members[0].stage
    kind = slice(1, None if sweep.reductions else 2)  # Maps alone have no columns yet.
    if not later.reduces or [x[kind] for x in later.axes] != [x[kind] for x in first.axes]:
        return False
    ours, theirs = {x for member in sweep.members for x in member.stage.writes}, set(later.writes)
    for stage in program.following(later):
        if stage.reads & ours and stage.reads & theirs:
            return stage.iterations == first.iterations
        for reached in (ours, theirs):
            reached |= stage.writes if stage.reads & reached else set()
    return False


def matched(sweep: Sweep, later: Stage) -> list[Place] | None:
    """The likeliest pairing of a stage's axes with a sweep's: by what both touch, then in order."""
    extent = {axis.var: axis.extent for axis in (*later.axes, *sweep.axes)}
    loads, stored = ir.loads([*later.stores, *later.inits]), sweep.stored_at()
    loads = with_tidy_loads(loads, later.axes) if sweep.split else loads
    read = {load.source: load.indices for load in ir.loads([m.stores for m in sweep.members])}
    paired: dict[Var, Any] = {}
    for known in (stored, read):
        for load in (each for each in loads if each.source in known):
            theirs, attempt = list(known[load.source]), dict(paired)
            plain = all(x in extent for x in (*load.indices, *theirs) if isinstance(x, Var))
            plain = plain and all(isinstance(x, Var) or not ir.variables(x) for x in theirs)
            if plain and pair_axes(list(load.indices), theirs, extent, attempt):
                paired = attempt
    for load, theirs in _also_touched(sweep, later):
        if any(isinstance(index, tirx.Add) for index in theirs):
            paired = _paired_digits(sweep, later, load, theirs) | paired
    if not paired and not later.reads & stored.keys():
        return None
    places = [_place_of(sweep, paired.get(axis.var)) for axis in later.axes]
    for n, axis in enumerate(later.axes):
        if places[n] is None and axis.extent != 1:
            free = [
                p
                for p, x in enumerate(sweep.axes)
                if x.extent == axis.extent and not any(p in positions(y) for y in places)
            ]
            places[n] = min(
                free, key=lambda p: (p in sweep.columns) != axis.reduction, default=None
            )
    return places


def _wanted_split(sweep: Sweep, later: Stage) -> Split:
    """The one that a stage needs, which takes an axis of the first as two."""
    first = sweep.members[0].stage
    for load, theirs in _also_touched(sweep, later):
        for mine, ours in zip(load.indices, theirs, strict=True):
            digits = take_digits(mine, {axis.var: axis.extent for axis in later.axes}) or []
            n = first.position_of(ours)
            if len(digits) == 2 and n is not None:
                return n, digits[1].extent
    return ()


def _also_touched(sweep: Sweep, later: Stage) -> list[tuple[TensorLoad, list[ir.Expr]]]:
    """Each load of a stage, with the indices of each of the sweep's accesses to the same buffer."""
    stores = [store for member in sweep.members for store in member.stores]
    ours = [(x.buffer, x.indices) for x in stores] + [
        (x.source, x.indices) for x in ir.loads(stores)
    ]
    loads = ir.loads(with_tidy_loads(list(later.stores), later.axes))
    return [(x, list(at)) for x in loads for buffer, at in ours if buffer.same_as(x.source)]


def _paired_digits(
    sweep: Sweep, later: Stage, load: TensorLoad, theirs: list[ir.Expr]
) -> dict[Var, Any]:
    """Where one of the sweep's indices is the position of several axes, a stage's may be so too."""
    paired: dict[Var, Any] = {}
    unplaced = [{axis.var: axis.extent for axis in each} for each in (later.axes, sweep.axes)]
    for pair in zip(load.indices, theirs, strict=True):
        mine, ours = (
            [x for x in take_digits(*each) or [] if x.extent != 1]
            for each in zip(pair, unplaced, strict=True)
        )
        if [axis.extent for axis in mine] == [axis.extent for axis in ours]:
            paired |= {a.var: b.var for a, b in zip(mine, ours, strict=True)}
        elif len(mine) == 1 and mine[0].extent == prod(axis.extent for axis in ours):
            paired[mine[0].var] = [axis.var for axis in ours]
    return paired


def _place_of(sweep: Sweep, paired: Any) -> Place:
    if isinstance(paired, list):
        return [n for n in map(sweep.basis.position_of, paired) if n is not None]
    return sweep.basis.position_of(paired)
