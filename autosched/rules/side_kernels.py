"""The small kernels that run before and after a tiled one."""

from dataclasses import dataclass
from math import prod

from autosched.rules.draft import Draft, Loop
from autosched.rules.estimate import LAUNCH_CYCLES, streaming_cycles
from autosched.rules.protocol import Declined
from autosched.rules.tiles import OperandTile
from autosched.steps.stage_contraction import packed_row
from autosched.tir import dtypes


@dataclass(frozen=True)
class SideKernels:
    """Bind the blocks that pack operands, or add up a split reduction, to threads. Comes last."""

    def apply(self, draft: Draft) -> Declined | None:
        if (tiling := draft.tiling) is None:
            return Declined("not tiled")
        contraction = tiling.fusion.contraction
        rows, columns, depth = contraction.shape
        for tile, own in ((tiling.a, rows), (tiling.b, columns)):
            if tile.packed_from is not None:
                outer, inner = (depth, own) if tile.transposed else (own, depth)
                for load in tile.blocks:
                    _pack(draft, tile, load, [contraction.batches, outer, packed_row(inner)])
        if tiling.parts > 1:
            loops = draft.turn_to(f"{draft.block}.finish", [contraction.batches, rows, columns])
            _tally(draft, loops, bytes_each=4 * (tiling.parts + 1))
            block, thread = draft.split(draft.fuse(*loops), 256)
            _bind(draft, [block], [thread])
        return None


def _pack(draft: Draft, tile: OperandTile, load: str, extents: list[int]) -> None:
    assert tile.packed_from is not None
    batch, outer, inner = loops = draft.turn_to(load.replace(".", ".pack_"), extents)
    turns = tile.packed_from.depth_major != tile.factor.depth_major
    if not tile.constant:
        # It moves single elements, at about two thirds of a copy's speed.
        _tally(draft, loops, bytes_each=8 if turns else 3 * dtypes.size(tile.operand.dtype))
    if turns:
        # A warp takes a patch, so that neither its reads nor its writes are all apart.
        down, *across_warps = draft.split(outer, 8, 4)
        along, turn, lane = draft.split(inner, 8, 8)
        blocks, threads = [batch, down, along], [*across_warps, lane]
    else:
        block, turn, thread = draft.split(draft.fuse(*loops), 8, 256)
        blocks, threads = [block], [thread]
    draft.reorder(*blocks, *threads, turn)
    _bind(draft, blocks, threads)
    draft.unroll(turn)


def _bind(draft: Draft, blocks: list[Loop], threads: list[Loop]) -> None:
    block, thread = draft.fuse(*blocks), draft.fuse(*threads)
    draft.bind(block, "blockIdx.x")
    draft.bind(thread, "threadIdx.x")


def _tally(draft: Draft, loops: list[Loop], bytes_each: int) -> None:
    moved = prod(loop.extent for loop in loops) * bytes_each
    draft.usage.side_cycles += LAUNCH_CYCLES + streaming_cycles(moved, draft.hardware)
