"""Taking reductions down the rows into a sweep, so that their inputs are read once."""

from dataclasses import replace
from math import prod
from typing import Any

from autosched.analysis.costs import count_operations
from autosched.analysis.crossing import Crossing
from autosched.analysis.streams import Walk
from autosched.rules.draft import Draft
from autosched.rules.estimate import LAUNCH_CYCLES, streaming_cycles
from autosched.rules.sweep_steps import finishing, sweep_arguments
from autosched.steps.patches import Sharing
from autosched.tir import ir

_WAVES = 1, 2, 3, 4, 8
_TAIL = 0.15
"""The share of a block's time by which the last ones keep the others waiting."""
_FINISHING_ROWS, _FINISHING_THREADS = 16, 512


def choose_crossed(draft: Draft) -> Walk | None:
    """The longest walk as it is once they have joined it, if they do."""
    context = draft.context
    walk = context.walks[max(context.walks)]
    may_join = context.crossings and len(walk.rows) == 1
    if not (may_join and draft.choose("cross", [False, True], [True])):
        return None
    members = [each.member for each in context.crossings]
    return context.remembered(
        "crossed", lambda: Walk(walk.sweep, walk.sweep.private(context.program, members))
    )


def cross(draft: Draft, walk: Walk, sharing: Sharing) -> dict[str, Any]:
    """The sweep's further arguments. The steps that add up the partial results follow it."""
    crossings, usage, hardware = draft.context.crossings, draft.usage, draft.hardware
    handles = [[draft.context.handles[x.name] for x in each.stages] for each in crossings]
    draft.absorbed += (x for each in handles for x in each)
    held = sharing.passes * sharing.width
    terms = count_operations([each.member.stores[0].value for each in crossings])
    usage.registers += held * len(crossings)
    usage.math_cycles += terms * held * sharing.patch[0] * usage.threads / hardware.lanes / 4

    slots = hardware.cores * usage.resident(hardware)
    (rows,), counts = walk.extents, {-(-usage.blocks // (slots * n)) for n in _WAVES}
    # A lone part would leave its stage nothing to reduce.
    rounds = draft.choose("rounds", sorted(n for n in counts if n * sharing.patch[0] < rows))
    parts = -(-rows // (rounds * sharing.patch[0]))
    partial = parts * sum(ir.bytes_of(each.member.stores[0].buffer) for each in crossings)
    streamed = streaming_cycles(sum({each.bytes for each in walk.streams}), hardware)
    usage.side_cycles += LAUNCH_CYCLES * len(crossings) + streaming_cycles(2 * partial, hardware)
    usage.side_cycles += _TAIL * streamed * min(1, slots * rounds / usage.blocks) * (rounds > 1)
    for each, (first, *followers) in zip(crossings, handles, strict=True):
        draft.steps.append(["sweep", first, followers, _adding_up(draft, each, parts)])
    axes = [list(each.member.places) for each in crossings]
    return {"crossing": handles, "crossing_axes": axes, "rounds": rounds}


def _adding_up(draft: Draft, crossing: Crossing, parts: int) -> dict[str, Any]:
    own = crossing.own
    columns = prod(own.axes[n].extent for n in own.rows)
    sharing = finishing(draft, 1, min(columns, _FINISHING_ROWS), parts)
    if parts >= _FINISHING_THREADS // sharing.teams[0]:
        sharing = replace(sharing, across=_FINISHING_THREADS // sharing.teams[0])
    part = next(n for n, axis in enumerate(own.axes) if axis.reduction)
    return sweep_arguments(own, [sorted(own.rows)], [part], sharing)
