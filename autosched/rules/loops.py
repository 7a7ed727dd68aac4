"""Rules that change how one loop runs: in parallel, as a vector, or unrolled."""

from dataclasses import dataclass
from math import gcd, prod

from autosched.rules.draft import Draft, Loop
from autosched.rules.protocol import Declined
from autosched.rules.serial_usage import step_cycles, tally_loop
from autosched.steps import marks
from autosched.tir import dtypes, ir

_WORTH_THREADS = 4096
"""Iterations below which waking the other cores costs more than it saves."""
_UNROLLED_CYCLES = 100
"""A loop's own instructions do not count beside a longer body."""


def independent_loops(draft: Draft) -> list[Loop] | Declined:
    """The serial spatial loops, moved outermost."""
    if draft.stage.in_place:
        return Declined("it updates its buffer in place")
    loops = [loop for loop in draft.loops if not loop.reduction and loop.kind == "serial"]
    if not loops:
        return Declined("it has no spatial loop left")
    if any(loop.kind not in ("serial", "vectorized", "unrolled") for loop in draft.loops):
        return Declined("its loops are shared out already")
    draft.reorder(*loops, *(loop for loop in draft.loops if loop not in loops))
    return loops


@dataclass(frozen=True)
class Vectorize:
    """Compute neighbouring outputs as one vector, beneath any reduction."""

    def apply(self, draft: Draft) -> Declined | None:
        if draft.hardware.is_gpu or draft.tiling is not None:
            return Declined("its vectors come from the tiling, or from neighbouring threads")
        stage = draft.stage
        last = stage.position_of(stage.store.indices[-1]) if len(stage.store.indices) else None
        if last is None or stage.in_place or draft.steps:
            return Declined("no untouched loop runs along its output")
        loop = draft.loops[last]
        one = draft.hardware.vector_bytes // dtypes.size(ir.element_type(stage.store.buffer))
        dividing = [n for n in (1, 2, 4, 8, 16, 32, 64) if loop.extent % n == 0 and n <= 4 * one]
        lanes = draft.choose("lanes", dividing)
        if lanes == 1:
            return Declined("the search chose scalars")
        _, vector = draft.split(loop, lanes)
        draft.reorder(*(each for each in draft.loops if each is not vector), vector)
        draft.vectorize(vector)
        draft.usage.math_cycles /= min(lanes, one)
        draft.usage.move_cycles /= min(lanes, one)
        return None


@dataclass(frozen=True)
class Parallel:
    """Share tiles, or else the outer spatial loops, among a CPU's cores."""

    def apply(self, draft: Draft) -> Declined | None:
        if draft.hardware.is_gpu:
            return Declined("the target has blocks instead")
        if draft.tiling is not None:
            blocks = draft.fuse(*draft.tiling.block_loops)
            draft.tiling.block_loops = [blocks]
            if blocks.extent > 1:
                draft.parallel(blocks)
            return None
        if draft.stage.iterations < _WORTH_THREADS:
            return Declined("too little work")
        loops = independent_loops(draft)
        if isinstance(loops, Declined):
            return loops
        tasks = draft.fuse(*loops[: draft.choose("parallel_loops", range(1, len(loops) + 1))])
        draft.parallel(tasks)
        draft.distribute(min(tasks.extent, draft.hardware.cores))
        return None


@dataclass(frozen=True)
class Unroll:
    """Unroll the innermost serial loops."""

    def apply(self, draft: Draft) -> Declined | None:
        if draft.tiling is not None:
            if draft.hardware.is_gpu:
                return Declined("a tile's steps are always unrolled on a GPU")
            steps = draft.tiling.step_loop
            most = _UNROLLED_CYCLES / step_cycles(draft.tiling, draft.hardware)
            period = gcd(steps.extent, draft.tiling.unpacked_run)
            factors = [1, *(n for n in (2, 4, 8) if period % n == 0 and n <= most)]
            draft.annotate(steps, {marks.UNROLL: (factor := draft.choose("unroll", factors))})
            tally_loop(draft, draft.tiling, factor)
            return None
        serial = prod(loop.extent for loop in draft.loops if loop.kind == "serial")
        if serial == 1:
            return Declined("no serial loop")
        if limit := draft.choose("unroll", [0, *(n for n in (8, 32, 128) if n < 4 * serial)]):
            draft.annotate(draft.loops[0], {marks.TVM_UNROLL: limit})
        return None
