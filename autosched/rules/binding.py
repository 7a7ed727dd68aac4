"""Mapping loops onto a GPU's blocks and threads."""

from dataclasses import dataclass

from autosched.rules.cluster_k import usable_cores
from autosched.rules.draft import Draft
from autosched.rules.loops import independent_loops
from autosched.rules.protocol import Declined
from autosched.rules.tiles import Tiling
from autosched.steps import marks

_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class ThreadBinding:
    """Give each tile to a block and each group its lanes; or else each output to a thread."""

    def apply(self, draft: Draft) -> Declined | None:
        if not draft.hardware.is_gpu:
            return Declined("the target has no threads to bind")
        if draft.tiling is not None:
            _bind_tiles(draft, draft.tiling)
            return None
        loops = independent_loops(draft)
        if isinstance(loops, Declined):
            return loops
        outputs = draft.fuse(*loops)
        least, most = draft.hardware.lanes, draft.hardware.max_threads
        sizes = [n for n in (32, 64, 128, 256, 512) if least <= n <= most]
        threads = draft.choose("threads", [n for n in sizes if n < 2 * outputs.extent] or sizes[:1])
        counts = [n for n in (1, 2, 4, 8) if n == 1 or n * threads <= outputs.extent]
        each = draft.choose("outputs", [n for n in counts if outputs.extent < _MAX_BLOCKS * n * 32])
        block, turn, thread = draft.split(outputs, each, threads)
        draft.reorder(thread, turn)
        draft.bind(block, "blockIdx.x")
        draft.bind(thread, "threadIdx.x")
        draft.distribute(block.extent, threads)
        draft.usage.registers = 32
        return None


def _bind_tiles(draft: Draft, tiling: Tiling) -> None:
    blocks = draft.fuse(*tiling.block_loops)
    tiling.block_loops = [blocks]
    draft.bind(blocks, "blockIdx.x")
    if tiling.cluster_parts > 1:
        draft.annotate(blocks, {marks.PARTS: tiling.cluster_parts})
    for loop, axis in zip(tiling.group_loops, ("threadIdx.y", "threadIdx.z"), strict=True):
        draft.bind(loop, axis)
    if tiling.specialisation is not None or not draft.hardware.caps_registers:
        return
    # Left alone, the compiler spends registers that a second block on the core could have had.
    wanted = -(-draft.usage.blocks // usable_cores(tiling, draft.hardware))
    most = min(draft.usage.resident(draft.hardware), wanted)
    draft.annotate(blocks, {marks.RESIDENT: draft.choose("resident", sorted({1, most}))})
