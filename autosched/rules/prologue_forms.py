"""The two ways in which a sweep of few rows, such as a norm, joins the products that read it."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from autosched.analysis.prologues import MOST_ROWS, Prologue, find_prologue, find_readers
from autosched.analysis.sweep import Sweep
from autosched.analysis.sweep_growth import grow
from autosched.rules.draft import StageContext
from autosched.rules.prologue import can_follow
from autosched.rules.tiling import mismatch
from autosched.steps import Step
from autosched.tir import dtypes, ir

PROLOGUE, REPEATED = "prologue", "repeated"
_MOST_REPEATED_ROWS = 4
"""With more, a sweep's multiply-adds cannot keep up with the memory."""
_MOST_ROOM = 0.6
"""Of a block's fast memory. The ring needs the rest."""

Kernels = list[list[StageContext]]


def with_prologues(kernels: Kernels) -> Kernels:
    """Where a tiled product can hold a sweep's whole result, the sweep's stages follow its own."""
    joined = dict(enumerate(kernels))
    for n, sweep in _sweeps(kernels):
        for m, (first, *others) in enumerate(kernels):
            if not first.fusion or first.chain or joined[m] is not kernels[m]:
                continue
            if (found := find_prologue(sweep, first.fusion)) and _fits(found, first):
                joined[m] = [replace(first, prologue=found), *others, *joined.pop(n)]
                break
    return list(joined.values())


def find_repetitions(kernels: Kernels) -> Iterator[Step]:
    """After each, a sweep runs again for every row of its readers' weights."""
    chained = {x.stage for each in kernels if each[0].chain for x in each}
    for n, sweep in _sweeps(kernels):
        program, handles = kernels[n][0].program, kernels[n][0].handles
        readers, results, axes = find_readers(program, sweep), sweep.stored_at(), []
        for stage in readers:
            own = ir.variables([x for x in ir.loads(stage.store.value) if x.source in results])
            rest = (m for m, x in enumerate(stage.axes) if not (x.reduction or x.var in own))
            axes.append([m for m in rest if stage.axes[m].extent != 1])
        rows = prod(sweep.axes[m].extent for m in sweep.rows)
        if readers and all(axes) and rows <= _MOST_REPEATED_ROWS and chained.isdisjoint(readers):
            blocks = [handles[member.stage.name] for member in sweep.members]
            yield ["repeat_stages", blocks, [handles[x.name] for x in readers], {"axes": axes}]


def as_one_sweep(kernels: Kernels, step: Step) -> Kernels | None:
    """Of the kernels after a repetition, if it has become one sweep with its readers. That is never
    cut, since what is repeated would then go through memory."""
    wanted = {*step[1], *step[2]}
    own = [each for each in kernels if any(x.handle in wanted for x in each)]
    contexts = {x.stage: replace(x, fusion=None) for each in own for x in each}
    first = next(x for x in contexts.values() if x.handle == step[1][0])
    sweeps = grow(first.program, first.stage, contexts, segments=True)[-1:]
    stages = [member.stage for sweep in sweeps for member in sweep.members]
    if set(stages) != contexts.keys() or any(x.chain or x.crossings for x in contexts.values()):
        return None
    whole = replace(first, sweeps=tuple(sweeps), is_repeated=True)
    others = [each for each in kernels if all(each is not x for x in own)]
    return [*others, [whole, *(contexts[stage] for stage in stages[1:])]]


def _sweeps(kernels: Kernels) -> Iterator[tuple[int, Sweep]]:
    """The kernels that are one sweep with a reduction, by position."""
    for n, (first, *others) in enumerate(kernels):
        is_other = first.fusion or first.chain or first.indexed or first.crossings
        for sweep in () if is_other else first.sweeps[-1:]:
            if sweep.reductions and len(sweep.members) == 1 + len(others):
                yield n, sweep


def _fits(prologue: Prologue, context: StageContext) -> bool:
    assert context.fusion is not None
    fusion = context.fusion.flipped if prologue.is_flipped else context.fusion
    (_, rows, depth), hardware = fusion.contraction.shape, context.hardware
    return rows <= MOST_ROWS and any(
        can_follow(prologue, x)
        and mismatch(fusion, x, hardware) is None
        and depth % x.shape[2] == 0
        and (rows + -rows % x.shape[1]) * depth * dtypes.size(x.b.dtype)
        <= _MOST_ROOM * hardware.tile_bytes
        for x in context.intrinsics
    )
