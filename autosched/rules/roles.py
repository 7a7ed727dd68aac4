"""Rules for intrinsics that run in the background, fed by groups that only copy."""

from dataclasses import dataclass
from math import gcd

from autosched.layout.banks import SWIZZLE_PERIOD_BYTES
from autosched.rules.cluster_k import usable_cores
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.estimate import LATENCY_CYCLES
from autosched.rules.protocol import Declined
from autosched.rules.skipping import skip_empty_work
from autosched.rules.tiles import Specialisation, Tiling, registers_for, sum_registers
from autosched.steps import marks
from autosched.tir import dtypes

_STAGES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
_RING_LATENCY_CYCLES = 1200
_ITERATION_CYCLES = 30
_MOST_CORES = 0.95
_PICKING = 1.1
"""Positions that are not read ahead lengthen the pause between iterations."""
_BRIEF_CYCLES, _CLUSTER_WAITS = 384, 1.1
"""Iterations of fewer cycles wait for the cluster's other block. In one wave, six such schedules
were 3% to 22% slower with a cluster than without."""
_EDGE_REGISTERS = 32
"""For producers that copy some tiles themselves, and leave the others to the bulk engine."""


@dataclass(frozen=True)
class WarpSpecialisation:
    """Add groups that only copy, and perhaps a second team that takes every other tile."""

    def apply(self, draft: Draft) -> Declined | None:
        tiling = draft.tiling
        if tiling is None or tiling.intrinsic.roles is None:
            return Declined("the intrinsic has no roles")
        intrinsic, usage = tiling.intrinsic, draft.usage
        may_alternate = tiling.group_count <= 2 and usage.blocks > draft.hardware.cores
        if not tiling.blocks_in_memory(teams=1):
            raise Infeasible("its tiles do not fit in tensor memory")
        may_alternate &= tiling.blocks_in_memory(teams=2) > 0 and tiling.cluster_parts == 1
        teams = 1 + draft.choose("ping_pong", [False, True] if may_alternate else [False])
        bulk = draft.choose(tiling.intrinsic.roles.bulk.name, [True, False], [True])
        all_windows = bulk and tiling.a.factor.box_dimensions and tiling.b.factor.box_dimensions
        producers = draft.choose("producers", [1] if all_windows else [1, 2, 3, 4])
        tiling.specialisation = Specialisation(tiling.intrinsic.roles, teams, producers, bulk)
        usage.threads = (teams * tiling.group_count + producers) * intrinsic.lanes
        # The fragments of a whole tile are read before any is multiplied.
        for tile in (each for each in tiling.inputs if each is not tiling.b):
            more = len(tile.blocks) * tile.repeats * (tiling.step_loop.extent - 1)
            usage.registers += registers_for(tile.input.operand, more, draft.hardware)
        return None


@dataclass(frozen=True)
class RingPipeline:
    """Size the ring of tiles from the memory that is left, and share the tiles among blocks."""

    def apply(self, draft: Draft) -> Declined | None:
        tiling = draft.tiling
        if tiling is None or tiling.specialisation is None or not tiling.specialisation.stage_bytes:
            return Declined("no producers fill its tiles")
        split, usage, hardware = tiling.specialisation, draft.usage, draft.hardware
        tiling.unplaced.discard("ring")
        sparsity = tiling.fusion.sparsity
        if sparsity and sparsity.has_edges and split.bulk:
            split.producer_registers += _EDGE_REGISTERS
        wanted = -(-usage.blocks // usable_cores(tiling, hardware))
        wanted = min(wanted, tiling.blocks_in_memory(split.teams))
        fitting = [n for n in (1, 2, 3) if n <= wanted and _kept(draft, tiling, n) is not None]
        resident = draft.choose("resident", fitting)
        slots = hardware.cores * resident
        turns = [False, True] if usage.blocks > slots and tiling.cluster_parts == 1 else [False]
        must_stay = split.teams > 1 or (sparsity and sparsity.stored)
        persistent = draft.choose("persistent", [True] if must_stay else turns, [True])
        cluster = _choose_cluster(draft, tiling, split)
        grid = min(slots // cluster * cluster, usage.blocks) if persistent else usage.blocks
        if tiling.fusion.contraction.scale_period and sparsity is None:
            # Scaled products ran faster with a few blocks fewer that all take as many turns.
            even = -(-usage.blocks // (-(-usage.blocks // grid) * cluster)) * cluster
            grid = even if even >= _MOST_CORES * grid else grid
        if tiling.interleaved and sparsity and sparsity.summed and grid < usage.blocks:
            # So that each block meets the long and the short batches in turn.
            batches = tiling.fusion.contraction.batches
            grid = next(n for n in range(grid, 0, -1) if gcd(n, batches) == 1)

        tiling.is_persistent = grid < usage.blocks

        # The barriers come first, and each kind of tile starts on a new period of the swizzle.
        store_bytes, usage.tile_bytes = usage.tile_bytes, 2 * SWIZZLE_PERIOD_BYTES
        usage.tile_bytes += len(tiling.further) * SWIZZLE_PERIOD_BYTES + tiling.whole_bytes
        usage.tile_bytes += store_bytes if grid < usage.blocks else 0
        room = hardware.tile_bytes_each(resident)
        iterations = tiling.iterations
        most = min(
            (room - usage.tile_bytes) // split.stage_bytes,
            iterations * -(-usage.blocks // grid) + 1,
        )
        depths = [n for n in _STAGES if n <= most]
        stages = draft.choose("stages", depths, depths[-1:])
        # A block with a single tile stores it through the ring's own memory.
        usage.tile_bytes += max(
            stages * split.stage_bytes, store_bytes if grid == usage.blocks else 0
        )

        kept = _kept(draft, tiling, resident)
        assert kept is not None
        is_picked = any(tile.input.is_picked for tile in tiling.further)
        ahead = is_picked and draft.choose("prefetch", [False, True][: 1 + (stages > 2)], [True])
        draft.annotate(
            tiling.depth_loop, {marks.STAGES: stages, **({marks.PREFETCH: 1} if ahead else {})}
        )
        notes: dict[str, int | str] = {
            marks.RESIDENT: resident,
            marks.GRID: grid // tiling.cluster_parts,
            marks.CLUSTER: cluster,
            marks.TEAMS: split.teams,
            marks.PRODUCERS: split.producers,
            marks.PRODUCER_REGISTERS: kept,
        }
        draft.annotate(tiling.block_loops[-1], notes)
        usage.registers = hardware.register_limit(usage.threads, resident)
        usage.notes["producer_registers"] = kept or usage.registers

        _tally_stalls(draft, tiling, stages, resident, persistent, cluster)
        usage.math_cycles *= _PICKING if is_picked and not ahead else 1
        skip_empty_work(draft, tiling)
        return None


def _tally_stalls(
    draft: Draft, tiling: Tiling, stages: int, resident: int, persistent: bool, cluster: int
) -> None:
    """What keeps the matrix cores waiting, roughly."""
    assert tiling.specialisation is not None
    usage, iterations, intrinsic = draft.usage, tiling.iterations, tiling.intrinsic
    by_threads = len(tiling.inputs) - len(tiling.specialisation.bulk) - tiling.b.is_whole
    usage.math_cycles += iterations * _ITERATION_CYCLES * (1 + by_threads)
    in_registers = any(each.operand.bytes for each in intrinsic.inputs)
    if intrinsic.short_sums or in_registers or tiling.fusion.contraction.scale_period:
        # It pauses between iterations, and only another group can fill the gap.
        usage.math_cycles *= 1.5 if tiling.group_count * resident == 1 else 1.1
    is_brief = usage.math_cycles < iterations * _BRIEF_CYCLES
    if cluster > intrinsic.blocks and is_brief and usage.blocks <= draft.hardware.cores:
        usage.slowdown *= _CLUSTER_WAITS
    stages = 2 if tiling.loads_through_registers else stages
    ahead = (stages - 1.5) * usage.math_cycles / iterations / _RING_LATENCY_CYCLES
    usage.waits = (0.2 if persistent else 2 + cluster) + iterations * max(0, 1 - ahead) / (
        stages - 1
    )
    epilogue_cycles = usage.notes.get("drain_cycles", 0)
    exposed = (
        epilogue_cycles
        if tiling.specialisation.teams == 1
        else max(0, 2 * epilogue_cycles - usage.math_cycles)
    )
    usage.waits += exposed / LATENCY_CYCLES


def _kept(draft: Draft, tiling: Tiling, resident: int) -> int | None:
    """The registers that producers keep; 0 if all can have alike, None if they are too few."""
    assert tiling.specialisation is not None
    widest = sum_registers(tiling.intrinsic, tiling.b.repeats, draft.hardware)
    givers, kept = (
        tiling.specialisation.producers * tiling.intrinsic.lanes,
        tiling.specialisation.producer_registers,
    )
    return kept_registers(draft, resident, widest, givers, kept)


def kept_registers(draft: Draft, resident: int, widest: int, givers: int, kept: int) -> int | None:
    """What so many producer threads keep, who need `kept`: 0 if all threads can have alike, None if
    the registers are too few. `widest` is the largest accumulator of one instruction."""
    hardware, usage, kept = draft.hardware, draft.usage, -(-kept // 8) * 8
    alike = hardware.register_limit(usage.threads, resident)
    # The assembler wants room for the widest instruction before any registers change hands.
    if usage.threads * resident > hardware.threads_per_core or widest + 32 > alike:
        return None
    if max(usage.registers, kept) <= alike:
        return 0
    gained = hardware.registers_after_sharing(usage.threads, resident, givers, kept)
    return kept if kept < alike < gained and usage.registers <= gained else None


def _choose_cluster(draft: Draft, tiling: Tiling, split: Specialisation) -> int:
    """Neighbouring blocks lie in one column and share b, or else in one row and share a."""
    if tiling.intrinsic.blocks > 1:
        return draft.choose("cluster", [tiling.intrinsic.blocks])
    shared, neighbours = (tiling.b, tiling.band) if tiling.band > 1 else (tiling.a, tiling.tiles[1])
    if tiling.band == tiling.tiles[1] == 1:
        shared, neighbours = tiling.b, tiling.tiles[0]
    shares = (
        not tiling.interleaved
        and tiling.cluster_parts == 1
        and shared.role in split.bulk
        and split.roles.bulk.piece_rows(shared.shape[0], 2)
    )
    if sparsity := tiling.fusion.sparsity:
        # Both blocks would run the longer K loop, or round a jagged length up to two tiles.
        shares = shares and not (sparsity.summed or sparsity.jagged[shared is tiling.a])
    # Clusters of four cannot use every core, and were slower wherever they were tried.
    cluster = draft.choose("cluster", [1, 2] if shares and neighbours % 2 == 0 else [1])
    size = (
        len(shared.blocks) * shared.shape[0] * shared.shape[1] * dtypes.size(shared.operand.dtype)
    )
    # One wave of blocks asks for each tile at one time, and L2 then serves them as a multicast.
    is_in_step = shares and neighbours > 1 and draft.usage.blocks <= draft.hardware.cores
    if cluster == 2 or is_in_step:
        draft.usage.loaded_bytes -= size * tiling.iterations / 2
    return cluster
