"""Leaving out the tiles and the K iterations that a product's conditions empty."""

from math import ceil

from autosched.rules.draft import Draft
from autosched.rules.tiles import Tiling
from autosched.steps import marks


def skip_empty_work(draft: Draft, tiling: Tiling) -> None:
    """Comes once the block's resources are settled. From then on, only real work is tallied."""
    if (sparsity := tiling.fusion.sparsity) is None:
        return
    usage, hardware = draft.usage, draft.hardware
    notes: dict[str, int | str] = {marks.HOIST: 1}
    if sparsity.stored is not None:
        notes[marks.SKIP] = 1
        if hardware.is_gpu and tiling.specialisation is None:
            notes[marks.GRID] = min(usage.blocks, hardware.cores * usage.resident(hardware))
        # The tiles on an edge are half empty, on average.
        edges = [n for n, x in zip(tiling.tiles, sparsity.jagged, strict=True) if x] or [
            max(tiling.tiles)
        ]
        usage.blocks = ceil(usage.blocks * min(1, sparsity.stored + sum(0.5 / n for n in edges)))
    draft.annotate(tiling.block_loops[-1], notes)
    if sparsity.summed is not None and hardware.is_gpu:
        draft.annotate(tiling.depth_loop, {marks.SKIP: 1})
        share = min(1, sparsity.summed + 0.5 / tiling.depth_loop.extent)
        usage.math_cycles *= share
        usage.move_cycles *= share
        usage.loaded_bytes *= share
        usage.waits *= share
