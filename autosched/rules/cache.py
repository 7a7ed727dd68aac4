"""Keeping operands and sums in fast memory."""

from dataclasses import dataclass

from autosched.analysis.group import REDUCTION
from autosched.layout.banks import LINE_BYTES
from autosched.rules.cluster_k import passed_bytes
from autosched.rules.draft import Draft
from autosched.rules.protocol import Declined
from autosched.rules.quickening import choose_quick_math
from autosched.rules.skipping import skip_empty_work
from autosched.rules.storing import store_tile
from autosched.rules.tiles import Tiling

_CACHED_OPERATIONS = 5000
"""About so many fit in a core's cache of instructions."""


@dataclass(frozen=True)
class CacheRead:
    """Load a tile of each operand in each K iteration, where the intrinsic wants it."""

    def apply(self, draft: Draft) -> Declined | None:
        tiling = draft.tiling
        if tiling is None:
            return Declined("not tiled")
        for tile in tiling.inputs:
            for block in tile.blocks:
                draft.record("compute_at", block, tiling.depth_loop.number)
                if tile.operand.scope != "global":
                    draft.record("set_scope", block, tile.operand.scope)
            size = len(tile.blocks) * tile.shape[0] * tile.shape[1] * tile.loaded_bytes_each
            draft.usage.loaded_bytes += 0 if tile.is_whole else size * tiling.iterations
        tiling.unplaced.discard("operands")
        return None


@dataclass(frozen=True)
class CacheWrite:
    """Keep sums close by until they are whole, and apply the epilogue on their way out."""

    def apply(self, draft: Draft) -> Declined | None:
        if draft.tiling is not None:
            group = draft.tiling.fusion.group
            is_quick = choose_quick_math(draft, group.members, draft.block)
            _tally_epilogue(draft, draft.tiling, is_quick)
            _reduce_tile(draft, draft.tiling)
            if group.stored_whole or not group.segments:
                store_tile(draft, draft.tiling, is_quick)
            draft.usage.tile_bytes = max(draft.usage.tile_bytes, passed_bytes(draft.tiling))
            draft.tiling.unplaced.discard("sums")
            if draft.tiling.specialisation is None:
                skip_empty_work(draft, draft.tiling)
            return None
        first = next((n for n, loop in enumerate(draft.loops) if loop.reduction), 0)
        inner = [loop.extent for loop in draft.loops[first:] if not loop.reduction]
        if not first or draft.stage.in_place or len(inner) > 1 or max(inner, default=1) > 64:
            return Declined("no small set of sums under a spatial loop")
        if draft.predicated:
            return Declined("a split left a remainder")
        handle = f"{draft.block}.write"
        draft.record("cache_write", draft.block, "local", handle)
        draft.record("reverse_compute_at", handle, draft.loops[first - 1].number)
        return None


def _reduce_tile(draft: Draft, tiling: Tiling) -> None:
    group = tiling.fusion.group
    roles = [f"reduce{n}" for n in range(len(group.having(REDUCTION)))]
    roles += (f"totals{n}" for n in range(len(group.stored_by_segment)))
    for role in roles:
        draft.record("reverse_compute_at", f"{draft.block}.{role}", tiling.block_loops[-1].number)


def _tally_epilogue(draft: Draft, tiling: Tiling, is_quick: bool) -> None:
    """Its arithmetic. Groups with roles may hide that behind each other's products."""
    if not draft.hardware.is_gpu:
        return
    usage, operations = draft.usage, draft.context.epilogue_operations(is_quick)
    cycles = tiling.shape[0] * tiling.shape[1] * operations / LINE_BYTES
    usage.notes |= {"epilogue": operations, "drain_cycles": cycles}
    usage.math_cycles += 0 if tiling.specialisation else cycles
    # Each reduction has the arithmetic unrolled for every sum, and no loop can take it over.
    if passes := len(tiling.fusion.group.having(REDUCTION)):
        sums = tiling.shape[0] * tiling.shape[1] / (tiling.group_count * tiling.intrinsic.lanes)
        usage.slowdown *= max(1, passes * operations * sums / _CACHED_OPERATIONS)
