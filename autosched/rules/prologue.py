"""A sweep that each block of a product runs for itself, while its first weights load."""

from math import gcd

from autosched.analysis.prologues import Prologue
from autosched.analysis.streams import Walk
from autosched.intrinsics import Intrinsic
from autosched.rules.draft import Draft, StageContext
from autosched.rules.estimate import (
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    ResourceEstimate,
    streaming_cycles,
)
from autosched.rules.sweep_steps import sweep_arguments
from autosched.rules.sweep_usage import tally_sweep
from autosched.rules.tiles import Tiling
from autosched.steps.patches import Sharing
from autosched.tir import dtypes, ir

_MOST_PASSES = 8
_LEAST_EXPOSED = 0.25
"""The share of a prologue's time that shows even if the ring takes longer to fill."""


def can_follow(prologue: Prologue, intrinsic: Intrinsic) -> bool:
    """Whether it has producers to keep the loads going, and reads b as the sweep stores it."""
    dtype = ir.element_type(prologue.sweep.members[-1].stores[0].buffer)
    is_plain = intrinsic.b.dtype == dtype and False in intrinsic.b.orders
    return is_plain and intrinsic.roles is not None and not intrinsic.memory


def prologue_registers(context: StageContext) -> int:
    return _plan(context)[2].registers if context.prologue else 0


def join_prologue(draft: Draft, tiling: Tiling) -> None:
    """Once the block's resources are settled."""
    usage, hardware = draft.usage, draft.hardware
    walk, sharing, alone = _plan(draft.context)
    first, *followers = (draft.context.handles[x.stage.name] for x in walk.sweep.members)
    how = sweep_arguments(walk.sweep, walk.rows, walk.columns, sharing)
    draft.steps += ["sweep", first, followers, how], ["join_prologue", draft.block, first]
    draft.absorbed += first, *followers

    teams = tiling.specialisation.teams if tiling.specialisation else 1
    warps = teams * tiling.group_count * tiling.intrinsic.lanes // hardware.lanes
    # Its stores stay on the chip, so it does not wait for them.
    turns, each_turn = -(-alone.blocks // warps), (alone.waits - 1) * LATENCY_CYCLES
    cycles = turns * each_turn
    ring = min(usage.tile_bytes - tiling.whole_bytes, usage.loaded_bytes)
    filling = streaming_cycles(ring * min(usage.blocks, hardware.cores), hardware)
    # A persistent block runs it for its first tile alone.
    share = min(1, hardware.cores / usage.blocks) if tiling.is_persistent else 1
    usage.waits += share * max(cycles - filling, _LEAST_EXPOSED * cycles) / LATENCY_CYCLES
    # The ring is full after a warp's first row, so no weights load during its later ones.
    streaming = streaming_cycles(usage.blocks * usage.loaded_bytes, hardware)
    usage.slowdown *= 1 + (turns - 1) * each_turn / (LAUNCH_CYCLES + streaming)
    usage.math_cycles += share * alone.blocks * alone.math_cycles
    usage.loaded_bytes += share * sum(x.bytes for x in walk.streams if not x.stored)


def _plan(context: StageContext) -> tuple[Walk, Sharing, ResourceEstimate]:
    """A warp takes a row, so that none waits for another. Also what one such warp needs."""

    def make() -> tuple[Walk, Sharing, ResourceEstimate]:
        assert context.prologue is not None
        sweep, hardware = context.prologue.sweep, context.hardware
        walk = Walk(sweep, sweep.private(context.program))
        size = dtypes.size(ir.element_type(sweep.members[-1].stores[0].buffer))
        width = gcd(walk.length, hardware.vector_bytes // size)
        turns = -(-walk.length // (width * hardware.lanes))
        passes = -(-turns // -(-turns // _MOST_PASSES))
        sharing = Sharing([1] * len(walk.rows), [1], hardware.lanes, width=width, passes=passes)
        return walk, sharing, tally_sweep(walk, sharing, 0, hardware, is_quick=False)

    return context.remembered("prologue", make)
