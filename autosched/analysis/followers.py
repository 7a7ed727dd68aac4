"""The elementwise stages that can be computed as a recurrence stores its results."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from tvm.ir import TensorLoad, Var

from autosched.analysis.assignments import with_tidy_indices
from autosched.analysis.masks import linear_in
from autosched.analysis.program import Program
from autosched.analysis.recurrence import Output, Recurrence, When
from autosched.analysis.stage import Stage
from autosched.tir import ir


def find_followers(program: Program, first: Stage, allowed: Collection[Stage]) -> list[Stage]:
    followers: list[Stage] = []
    for later in program.following(first) if program.recurrence(first) else ():
        if later in allowed and with_followers(program, first, [*followers, later]):
            followers.append(later)
    return followers


def with_followers(program: Program, first: Stage, followers: Sequence[Stage]) -> Recurrence | None:
    """It stores only what other stages or the caller see. None if fusing them would be wrong."""
    found, members = program.recurrence(first), [first]
    for later in followers:
        passed = program.stages[program.position[first] : program.position[later]]
        is_free = all(
            not later.writes & (x.reads | x.writes) if x in members else later.commutes_with(x)
            for x in passed
        )
        if found is None or not is_free or members[-1] not in passed:
            return None
        found = _followed(found, later)
        members.append(later)
    if found is None:
        return None
    seen = (x for x in found.outputs if program.is_seen_outside(x.store.buffer, members))
    return replace(found, outputs=tuple(seen))


def _followed(found: Recurrence, later: Stage) -> Recurrence | None:
    if later.irregular or later.reduces or later.in_place:
        return None
    later_store = with_tidy_indices(later.store, later.axes)
    written = {output.store.buffer for output in found.outputs}
    loads = [load for load in ir.loads(later_store) if load.source in written]
    whole = {x.store.buffer: x.store for x in found.stored(When.EVERY) if _is_whole(found, x)}
    if not loads or any(load.source not in whole for load in loads):
        return None
    values: dict[Var, ir.Expr] = {axis.var: 0 for axis in later.axes if axis.extent == 1}
    stored = whole[loads[0].source]
    for mine, theirs in zip(loads[0].indices, stored.indices, strict=True):
        for var in ir.variables(mine) - values.keys():
            line = linear_in(mine, var)
            if line is None or abs(line[0]) != 1 or ir.variables(line[1]):
                return None
            values[var] = (theirs - line[1]) * line[0]
    if len(values) != len(later.axes) or later.iterations != prod(ir.shape_of(stored.buffer)):
        return None
    axes = [*found.axes, found.step]
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in axes})

    def forwarded(load: TensorLoad) -> ir.Expr:
        if (store := whole.get(load.source)) is None:
            return load
        gaps = (analyzer.simplify(x - y) for x, y in zip(load.indices, store.indices, strict=True))
        if all(ir.is_constant(gap, 0) for gap in gaps):
            return store.value
        elsewhere.append(load)
        return load

    elsewhere: list[TensorLoad] = []
    store = with_tidy_indices(ir.substitute(later_store, values), axes)
    output = Output(When.EVERY, ir.every([]), ir.rewrite(store, TensorLoad, forwarded))
    return None if elsewhere else replace(found, outputs=(*found.outputs, output))


def _is_whole(found: Recurrence, output: Output) -> bool:
    """Whether the steps store every element of its buffer."""
    used = ir.variables(list(output.store.indices))
    count = prod(axis.extent for axis in (*found.axes, found.step) if axis.var in used)
    return ir.is_constant(output.guard, 1) and count == prod(ir.shape_of(output.store.buffer))
