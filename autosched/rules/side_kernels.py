"""The small kernels that run before and after a tiled one."""

from dataclasses import asdict, dataclass
from math import prod

from autosched.rules.cluster_k import tally_cluster_k
from autosched.rules.draft import Draft, Loop
from autosched.rules.estimate import LAUNCH_CYCLES, streaming_cycles
from autosched.rules.prologue import join_prologue
from autosched.rules.protocol import Declined
from autosched.rules.tiles import OperandTile
from autosched.steps.patches import Sharing
from autosched.steps.stage_contraction import packed_row
from autosched.tir import dtypes


@dataclass(frozen=True)
class SideKernels:
    """Bind the blocks that pack operands, or add up a split reduction, to threads; or else leave
    such work to the tiled kernel itself. Comes last."""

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
        if tiling.b.is_whole:
            join_prologue(draft, tiling)
        if tiling.cluster_parts > 1:
            tally_cluster_k(draft, tiling)
        if tiling.parts > 1:
            loops = draft.turn_to(f"{draft.block}.finish", [contraction.batches, rows, columns])
            _tally(draft, [loop.extent for loop in loops], bytes_each=4 * (tiling.parts + 1))
            block, thread = draft.split(draft.fuse(*loops), 256)
            _bind(draft, [block], [thread])
        return None


def _pack(draft: Draft, tile: OperandTile, load: str, extents: list[int]) -> None:
    assert tile.packed_from is not None
    block, size = load.replace(".", ".pack_"), dtypes.size(tile.operand.dtype)
    turns = tile.packed_from.depth_major != tile.factor.depth_major
    if not tile.constant:
        _tally(draft, extents, bytes_each=8 if turns else 2.5 * size)
    if turns:
        # A warp takes a patch, so that neither its reads nor its writes are all apart.
        batch, outer, inner = draft.turn_to(block, extents)
        down, *across_warps = draft.split(outer, 8, 4)
        along, turn, lane = draft.split(inner, 8, 8)
        draft.reorder(batch, down, along, *across_warps, lane, turn)
        _bind(draft, [batch, down, along], [*across_warps, lane])
        draft.unroll(turn)
        return
    # A sweep has all of a thread's loads in flight at once, and stores whole vectors.
    sizes = {
        n: x for n, x in enumerate((1, 2, draft.hardware.vector_bytes // size)) if extents[n] > 1
    }
    sharing = asdict(Sharing(list(sizes.values()), [256], columns_first=False))
    how = {"axes": [], "rows": [[n] for n in sizes], "columns": [], "sharing": sharing}
    draft.steps.append(["sweep", block, [], how])


def _bind(draft: Draft, blocks: list[Loop], threads: list[Loop]) -> None:
    block, thread = draft.fuse(*blocks), draft.fuse(*threads)
    draft.bind(block, "blockIdx.x")
    draft.bind(thread, "threadIdx.x")


def _tally(draft: Draft, extents: list[int], bytes_each: float) -> None:
    moved = prod(extents) * bytes_each
    draft.usage.side_cycles += LAUNCH_CYCLES + streaming_cycles(moved, draft.hardware)
