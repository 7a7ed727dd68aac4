"""How a block's threads fill its tiles."""

from dataclasses import dataclass

from autosched import dtypes
from autosched.errors import ScheduleError
from autosched.intrinsics import Described
from autosched.intrinsics.reading import conflicts, place_tile, plan_reading
from autosched.layout import Spread
from autosched.layout.banks import LINE_BYTES
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.protocol import Declined
from autosched.rules.tiles import OperandTile, Tiling, registers_for
from autosched.steps import marks

_THROUGH_REGISTERS = "registers"
_MAX_STAGES = 6
_MAX_PASSES = 32
"""Copies are unrolled, and more of them than this take long to compile."""
_LATENCY_CYCLES = 600
_CONVERSION_CYCLES = 0.04


@dataclass(frozen=True)
class CooperativeFetch:
    """Share each copy among the block's threads, and start it some tiles before it is needed."""

    def apply(self, draft: Draft) -> Declined | None:
        tiling = draft.tiling
        if tiling is None:
            return Declined("not tiled")
        stage_bytes = _plan_copy(draft, tiling, tiling.a) + _plan_copy(draft, tiling, tiling.b)
        if tiling.crew is not None:
            tiling.crew.stage_bytes = stage_bytes
            return None
        stages = _plan_pipeline(draft, tiling, stage_bytes) if draft.hardware.is_gpu else 1
        draft.usage.tile_bytes += stages * stage_bytes
        return None


def _plan_copy(draft: Draft, tiling: Tiling, tile: OperandTile) -> int:
    """Returns the bytes of one tile."""
    hardware, usage, operand = draft.hardware, draft.usage, tile.operand
    size = dtypes.size(operand.dtype)
    unbroken = tile.strip if tile.transposed and not hardware.is_gpu else tile.shape[1]
    widest = min(hardware.vector_bytes // size, unbroken & -unbroken)
    as_stored = tile.transposed != tile.factor.depth_major
    run = min(tile.factor.run, widest) if as_stored else 1
    engines = [
        engine.name
        for engine in tiling.intrinsic.copies
        if engine.requires <= hardware.features
        and tile.factor.plain
        and tile.factor.dtype == operand.dtype
        and run * size in engine.sizes
    ]
    is_window = as_stored and tile.factor.dtype == operand.dtype
    bulk = tiling.bulk_for(tile.factor.box_dimensions if is_window else 0)
    options = [bulk.name] if bulk and bulk.piece_rows(tile.shape[0], 1) else []
    engine = draft.choose(f"copy_{tile.role}", options + engines or [_THROUGH_REGISTERS], options)
    bulk = bulk if engine in options else None
    crew = tiling.crew
    threads = crew.producers * tiling.intrinsic.lanes if crew else usage.threads
    widths = [run] if engines or bulk else sorted({run, widest}) if hardware.is_gpu else [widest]
    spreads = {width: Spread(*tile.shape, width, threads) for width in widths}
    short = [n for n in widths if bulk or not hardware.is_gpu or spreads[n].passes <= _MAX_PASSES]
    width = draft.choose(f"vector_{tile.role}", short)
    by_engine = engine != _THROUGH_REGISTERS
    draft.annotate(tile.block, {marks.VECTOR: width} | ({marks.COPY: engine} if by_engine else {}))

    spread = spreads[width]
    reading = plan_reading(operand, tile.transposed, tile.repeats, hardware.vector_bytes)
    try:
        memory = place_tile(operand, reading, spread, tile.strip if tile.transposed else None, bulk)
    except ScheduleError as error:
        raise Infeasible(str(error)) from error
    on_read, on_write = conflicts(operand, reading, spread, memory)
    usage.bank_conflicts = max(usage.bank_conflicts, on_read, on_write)

    fragments = tile.repeats * tiling.step_loop.extent * tiling.group_count
    loads = len(reading.runs) / reading.fragments if reading else 1
    gathers = spread.passes * max(1, width // run)
    if hardware.is_gpu:
        warps = tiling.intrinsic.lanes / hardware.lanes
        reads = fragments * max(loads, operand.bytes / 4) * on_read * warps
        if isinstance(operand.fragment, Described):
            # Each instruction reads its inputs anew; b's serve one row of fragments only.
            again = tiling.a.repeats if tile is tiling.b else 1
            elements = tile.strip // tile.repeats * tiling.intrinsic.shape[2]
            reads = fragments * again * elements * size / LINE_BYTES
        passes = spread.passes * on_write * width * size / 4
        writes = 0 if bulk else (gathers + passes) * threads / hardware.lanes
        held = (
            0
            if bulk
            else spread.passes // 2
            if by_engine
            else spread.passes * -(-width * size // 4)
        )
        tiling.loads_through_registers |= not by_engine
        if not tile.factor.plain:
            writes += tile.shape[0] * tile.shape[1] * _CONVERSION_CYCLES
        if crew is None:
            usage.registers += held
        else:
            crew.producer_registers += 0 if bulk else held + 8
            crew.bulk.update([tile.role] if bulk else [])
    else:
        reads, writes = fragments * loads / 2, gathers + spread.passes
        usage.math_cycles += writes * tiling.depth_loop.extent
    usage.move_cycles += (reads + writes) * tiling.depth_loop.extent
    return memory.bytes


def _plan_pipeline(draft: Draft, tiling: Tiling, stage_bytes: int) -> int:
    """Returns the number of stages."""
    hardware, usage = draft.hardware, draft.usage
    trips, steps = tiling.depth_loop.extent, tiling.step_loop.extent
    most = min(_MAX_STAGES, trips, hardware.tile_bytes // stage_bytes)
    stages = draft.choose("stages", range(1 if trips <= 4 or most == 1 else 2, most + 1))

    second_set = sum(
        registers_for(tile.operand, tile.repeats, hardware) for tile in (tiling.a, tiling.b)
    )
    has_room = usage.registers + second_set <= hardware.register_limit(usage.threads)
    overlaps = stages > 1 and steps % 2 == 0
    prefetch = draft.choose("prefetch", [False, True] if overlaps and has_room else [False])
    interleave = draft.choose("interleave", [False, True] if overlaps and steps > 2 else [False])
    draft.annotate(
        tiling.depth_loop,
        {marks.STAGES: stages, marks.PREFETCH: int(prefetch), marks.INTERLEAVE: int(interleave)},
    )
    usage.registers += second_set * prefetch
    ahead = min(stages - 1, 1) if tiling.loads_through_registers else stages - 1
    hidden = ahead * usage.math_cycles / trips / _LATENCY_CYCLES
    usage.waits += trips * (max(0, 1 - hidden) / max(1, ahead) + (0.05 if prefetch else 0.2))
    return stages
