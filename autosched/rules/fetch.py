"""How a block's threads fill its tiles."""

from dataclasses import dataclass
from math import ceil, gcd, prod
from typing import NamedTuple

from autosched.errors import ScheduleError
from autosched.intrinsics import Described
from autosched.intrinsics.reading import conflicts, place_tile, place_words, plan_reading
from autosched.intrinsics.roles import BulkCopy
from autosched.layout import Spread, TileMemory
from autosched.layout.banks import LINE_BYTES, SECTOR_BYTES
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.estimate import LATENCY_CYCLES
from autosched.rules.protocol import Declined
from autosched.rules.serial_usage import copy_width, tally_block
from autosched.rules.streaming import reads_weights_once, weights_of
from autosched.rules.tile_choices import crowds_banks, odd_run
from autosched.rules.tiles import OperandTile, Tiling, registers_for
from autosched.steps import marks
from autosched.tir import dtypes

_NARROW_PANELS = {16: 1.3, 32: 1.15, 64: 1.05}
"""Slowdowns, by the bytes in a panel's row. A bulk copy requests each row on its own."""
_THROUGH_REGISTERS = "registers"
_ADDRESSES = 8
"""Of rows, that a CPU's registers can hold."""
_MAX_STAGES = 6
_MAX_PASSES = 32
"""Copies are unrolled, and more of them than this take long to compile."""
_ISSUED_A_CYCLE = 4
_GATHER_REGISTERS = 3
_COPY_INSTRUCTIONS, _GATHER_INSTRUCTIONS = 3, 12
"""For each pass, as counted in compiled kernels."""
_BANK_STALLS = 0.08
"""The share of multiply-adds that wait for a bank of registers, where fragments crowd them."""
_CONVERSION_CYCLES = 0.04
_LATE_CYCLES = 0.025
_SINGLE_GATHER_CYCLES = 0.25
"""For an element of a window that has an address, a guard and a wait of its own."""


@dataclass(frozen=True)
class CooperativeFetch:
    """Share each copy among the block's threads, and start it some tiles before it is needed."""

    def apply(self, draft: Draft) -> Declined | None:
        tiling = draft.tiling
        if tiling is None:
            return Declined("not tiled")
        if not draft.hardware.is_gpu:
            _plan_turns(draft, tiling)
            return None
        stage_bytes = sum(_plan_copy(draft, tiling, tile) for tile in tiling.inputs)
        if tiling.specialisation is not None:
            tiling.specialisation.stage_bytes = stage_bytes
            return None
        stages = _plan_pipeline(draft, tiling, stage_bytes)
        draft.usage.tile_bytes += stages * stage_bytes
        return None


def _plan_turns(draft: Draft, tiling: Tiling) -> None:
    """On a CPU a block's one thread fills its tiles, in the widest vectors."""
    for tile in (tiling.a, tiling.b):
        if tile.panels is None:
            run = _run_in_place(draft, tiling, tile)
            way = draft.choose(
                f"copy_{tile.role}", [_THROUGH_REGISTERS] + [marks.UNPACKED] * bool(run)
            )
            width = draft.choose(f"vector_{tile.role}", [copy_width(tile, draft.hardware)])
            notes: dict[str, int | str] = {marks.VECTOR: width}
            if way == marks.UNPACKED:
                notes[marks.COPY], tiling.unpacked_run = way, run
        else:
            notes = {marks.INTERLEAVE: tile.panels.interleave}
        for block in () if tile.in_place else tile.blocks:
            draft.annotate(block, notes)
    prefetches = tiling.b.panels is not None and draft.choose("prefetch", [False, True], [True])
    if prefetches:
        draft.annotate(tiling.depth_loop, {marks.PREFETCH: 1})
    tally_block(draft, tiling, prefetches)


def _run_in_place(draft: Draft, tiling: Tiling, tile: OperandTile) -> int:
    """The length of a's runs, if their elements could be broadcast from where they lie."""
    factor, contraction = tile.factor, tiling.fusion.contraction
    is_single = tile.role == "a" and tile.operand.fragment.values == 1 and tile.strip <= _ADDRESSES
    is_as_stored = factor.plain and factor.dtype == tile.operand.dtype and factor.depth_major
    inner = draft.stage.axes[contraction.depth[-1]].extent if contraction.depth else 1
    run = odd_run(draft, tiling.fusion, tiling.intrinsic) or 16
    is_whole = inner % run == 0 and (run == 16 or tile.shape[1] % run == 0)
    return run if is_single and is_as_stored and not tile.transposed and is_whole else 0


class _Copy(NamedTuple):
    engine: str
    bulk: BulkCopy | None
    spread: Spread
    run: int
    """Consecutive, aligned elements of its source."""


def _plan_copy(draft: Draft, tiling: Tiling, tile: OperandTile) -> int:
    """Returns the bytes of its tiles for one K iteration."""
    fragments, usage = tile.repeats * tiling.step_loop.extent * tiling.group_count, draft.usage
    if tile.is_whole:
        usage.move_cycles += fragments * _read_cycles(draft, tiling, tile, 1) * tiling.iterations
        return 0
    copy = _choose_copy(draft, tiling, tile)
    notes: dict[str, int | str] = {marks.VECTOR: copy.spread.width}
    if copy.engine != _THROUGH_REGISTERS:
        notes[marks.COPY] = copy.engine
    if _may_be_cached(draft, tiling, tile, copy) and draft.choose(
        f"cache_{tile.role}", [False, True]
    ):
        notes[marks.CACHED] = 1
    has_hint = copy.bulk and copy.bulk.load_evict_first
    is_streamed = has_hint and tile is weights_of(tiling) and reads_weights_once(draft, tiling)
    if is_streamed and draft.unless_pinned("evict_first"):
        notes[marks.EVICT_FIRST] = 1
    if copy.spread.stacked > 1:
        notes[marks.STACKED] = copy.spread.stacked
    for block in tile.blocks:
        draft.annotate(block, notes | ({marks.LATE: 1} if tile.late else {}))

    key = tiling.intrinsic.name, tiling.flipped, tile.role, tile.transposed, tile.late, tile.repeats
    memory, loads, on_read, on_write = draft.context.remembered(
        (*key, copy.spread, copy.engine), lambda: _place(draft, tiling, tile, copy)
    )
    usage.bank_conflicts = max(usage.bank_conflicts, on_read, on_write)
    if copy.bulk and tile.transposed and memory.panel < memory.columns:
        usage.slowdown *= _NARROW_PANELS.get(memory.panel * memory.element_bytes, 1)

    _reserve_registers(draft, tiling, tile, copy)
    if copy.bulk is None:
        _note_addresses(draft, tile, copy)
    reads = fragments * _read_cycles(draft, tiling, tile, loads) * on_read
    writes = _write_cycles(draft, tile, copy, on_write)
    tiles = tiling.iterations * len(tile.blocks)
    usage.move_cycles += (reads + writes) * tiles
    if not tiling.intrinsic.pools_inputs:
        usage.math_cycles += _lost_cycles(draft, tiling, tile, copy, fragments * loads) * tiles
    return memory.bytes * len(tile.blocks)


def _place(
    draft: Draft, tiling: Tiling, tile: OperandTile, copy: _Copy
) -> tuple[TileMemory, float, int, int]:
    """Its layout, the loads of one fragment, and the bank conflicts of reading and of writing."""
    operand = tile.operand
    if tile.input.is_picked:
        return place_words(copy.spread, operand.dtype), 2, 1, 1
    reading = plan_reading(operand, tile.transposed, tile.repeats, draft.hardware.vector_bytes)
    own = tile.strip // (tiling.intrinsic.blocks if tile is tiling.b else 1)
    strip = own if tile.transposed and not tile.late else None
    try:
        memory = place_tile(operand, reading, copy.spread, strip, copy.bulk)
    except ScheduleError as error:
        raise Infeasible(str(error)) from error
    if memory.panel % copy.spread.width:
        raise Infeasible("its runs straddle the tile's panels")
    loads = len(reading.runs) / reading.fragments if reading else 1
    return memory, loads, *conflicts(operand, reading, copy.spread, memory)


def _choose_copy(draft: Draft, tiling: Tiling, tile: OperandTile) -> _Copy:
    hardware, factor, size = draft.hardware, tile.factor, dtypes.size(tile.operand.dtype)
    unbroken = _unbroken(tile)
    widest = min(hardware.vector_bytes // size, unbroken & -unbroken)
    as_stored = tile.transposed != factor.depth_major
    run = min(factor.run, widest) if as_stored else 1
    unchanged = factor.plain and factor.dtype == tile.operand.dtype
    # What never passes through registers must be rounded on its way, as only a bulk copy can.
    is_rounded_early = tile.operand.rounded and isinstance(tile.operand.fragment, Described)
    engines = [
        engine.name
        for engine in (() if is_rounded_early else tiling.intrinsic.copies)
        if engine.requires <= hardware.features and unchanged and run * size in engine.sizes
    ]
    bulk = tiling.bulk_for(factor.box_dimensions if as_stored and unchanged else 0)
    whole = [bulk.name] if bulk and _fills_whole(bulk, tile) and _in_one_piece(tiling, tile) else []
    engine = draft.choose(f"copy_{tile.role}", whole + engines or [_THROUGH_REGISTERS], whole)

    threads = (
        tiling.specialisation.producers * tiling.intrinsic.lanes
        if tiling.specialisation
        else draft.usage.threads
    )
    if engine != _THROUGH_REGISTERS:
        widths = [run]
    else:
        # Packed values need a longer run to fill one load.
        longer = (
            n for n in (2 * run, 4 * run) if n * tile.loaded_bytes_each <= 1.25 * widest * size
        )
        widths = sorted({run, widest, *(n for n in longer if n > widest and unbroken % n == 0)})
    # Lanes follow the source for a sector, so that a tile is turned with no byte fetched in vain.
    sector = 1 if as_stored else max(1, SECTOR_BYTES // dtypes.size(factor.dtype))
    stacked = gcd(sector, tile.shape[0], threads)
    spreads = {width: Spread(*tile.shape, width, threads, stacked) for width in widths}
    if engine not in whole:
        widths = [width for width in widths if spreads[width].passes <= _MAX_PASSES]
    width = draft.choose(f"vector_{tile.role}", widths, [] if factor.plain else widths[-1:])
    return _Copy(engine, bulk if engine in whole else None, spreads[width], run)


def _unbroken(tile: OperandTile) -> int:
    """The elements of a row that lie side by side."""
    fragment = tile.operand.fragment
    if not (tile.input.is_further and isinstance(fragment, Described)):
        return tile.shape[1]
    memory = fragment.arrange(*tile.shape, dtypes.size(tile.operand.dtype), tile.shape[1])
    return memory.panel if memory else tile.shape[1]


def _fills_whole(bulk: BulkCopy, tile: OperandTile) -> bool:
    if not tile.input.is_further:
        return bool(bulk.piece_rows(tile.shape[0], 1))
    plain = place_words(Spread(*tile.shape, 1, 1), tile.operand.dtype)
    return tile.input.is_picked and bulk.fills_plain(plain)


def _in_one_piece(tiling: Tiling, tile: OperandTile) -> bool:
    """Whether each tile lies in one piece of a concatenation, so that one bulk copy loads it."""
    joints = tile.factor.joints
    is_plain = tiling.parts == tiling.intrinsic.blocks == 1 and not tiling.fusion.sparsity
    are_between = all(joint % n == 0 for joint, n in zip(joints, tile.shape, strict=True))
    return not any(joints) or (is_plain and are_between)


def _may_be_cached(draft: Draft, tiling: Tiling, tile: OperandTile, copy: _Copy) -> bool:
    """Overlapping windows read each element again within a few iterations."""
    if tile.input.is_further or 2 * tile.factor.bytes_each > dtypes.size(tile.factor.dtype):
        return False
    is_widest = copy.spread.width * dtypes.size(tile.operand.dtype) == draft.hardware.vector_bytes
    return is_widest and any(
        x.name == copy.engine and x.emit_cached for x in tiling.intrinsic.copies
    )


def _reserve_registers(draft: Draft, tiling: Tiling, tile: OperandTile, copy: _Copy) -> None:
    if copy.bulk is not None:
        assert tiling.specialisation is not None
        tiling.specialisation.bulk.add(tile.role)
        return
    held = _address_registers(tiling, tile, copy.spread)
    if copy.engine == _THROUGH_REGISTERS:
        tiling.loads_through_registers = True
        words = ceil(copy.spread.width * tile.loaded_bytes_each / 4)
        # A computed operand has two iterations of its inputs in registers.
        held = copy.spread.passes * words * (1 if tile.factor.plain else 2)
    held *= len(tile.blocks)
    if tiling.specialisation is None:
        draft.usage.registers += held
    else:
        tiling.specialisation.producer_registers += held + 8


def _note_addresses(draft: Draft, tile: OperandTile, copy: _Copy) -> None:
    """What one thread works out in each K iteration."""
    notes, loads = draft.usage.notes, copy.spread.passes * max(1, copy.spread.width // copy.run)
    gathers = loads * _is_gathered(tile)
    for name, count in (
        ("copies", loads),
        ("gathers", gathers),
        ("tests", loads * tile.factor.tests),
    ):
        notes[name] = notes.get(name, 0) + count * len(tile.blocks)


def _address_registers(tiling: Tiling, tile: OperandTile, spread: Spread) -> int:
    """With predicates. The passes down one column of a turned tile share theirs."""
    if tiling.specialisation is not None and not tiling.intrinsic.memory:
        return spread.passes // 2
    rows = spread.passes_across if tile.transposed else spread.passes
    gathering = _GATHER_REGISTERS * rows * _is_gathered(tile)
    return max(gathering, spread.passes // (4 if spread.stacked > 1 else 2))


def _is_gathered(tile: OperandTile) -> bool:
    """Whether each row has an address and bounds of its own, as a convolution's windows have."""
    return not (tile.factor.compact or tile.factor.box_dimensions)


def _lost_cycles(
    draft: Draft, tiling: Tiling, tile: OperandTile, copy: _Copy, loads: float
) -> float:
    """For one tile. Plain multiply-adds need every issue slot, and lose one to each other
    instruction."""
    each_pass = _GATHER_INSTRUCTIONS if _is_gathered(tile) else _COPY_INSTRUCTIONS
    copies = copy.spread.passes * copy.spread.threads / draft.hardware.lanes
    math = prod(tiling.shape) * tiling.step_loop.extent * tiling.intrinsic.shape[2]
    stalls = crowds_banks(tile.operand, tile.transposed) * _BANK_STALLS
    return (loads + copies * each_pass) / _ISSUED_A_CYCLE + stalls * math / tiling.intrinsic.rate


def _read_cycles(draft: Draft, tiling: Tiling, tile: OperandTile, loads: float) -> float:
    """For one fragment."""
    intrinsic, operand = tiling.intrinsic, tile.operand
    if tile.late:
        return tile.strip // tile.repeats * intrinsic.shape[2] * _LATE_CYCLES
    if tile.input.is_picked:
        return loads * intrinsic.lanes / draft.hardware.lanes
    if not isinstance(operand.fragment, Described):
        return max(loads, operand.bytes / 4) * intrinsic.lanes / draft.hardware.lanes
    # Each instruction reads its inputs anew, so b's serve one row of fragments only.
    again = tiling.a.repeats / intrinsic.blocks if tile is tiling.b else 1
    elements = tile.strip // tile.repeats * tile.input.depth
    return again * elements * dtypes.bits(tile.input.operand.dtype) / 8 / LINE_BYTES


def _write_cycles(draft: Draft, tile: OperandTile, copy: _Copy, conflicts: int) -> float:
    """For one tile."""
    if copy.bulk is not None:
        return 0
    elements, run = tile.shape[0] * tile.shape[1], copy.run
    loads = elements / draft.hardware.lanes / (copy.spread.width if run > 1 else 1)
    stores = elements * dtypes.size(tile.operand.dtype) * conflicts / LINE_BYTES
    if copy.engine == _THROUGH_REGISTERS and run == 1 and not tile.factor.compact:
        stores += elements * _SINGLE_GATHER_CYCLES
    if tile.factor.plain:
        # Each stack of lanes reads a line of its own.
        together = copy.spread.stacked if copy.spread.stacked > 1 else draft.hardware.lanes
        return elements / together / min(run, copy.spread.width) + stores
    return 4 * loads + stores + elements * _CONVERSION_CYCLES


def _plan_pipeline(draft: Draft, tiling: Tiling, stage_bytes: int) -> int:
    """Returns the number of stages."""
    hardware, usage = draft.hardware, draft.usage
    iterations, steps = tiling.iterations, tiling.step_loop.extent
    most = min(_MAX_STAGES, iterations, hardware.tile_bytes // stage_bytes)
    stages = draft.choose("stages", range(1 if iterations <= 4 or most == 1 else 2, most + 1))

    second_set = sum(
        registers_for(tile.input.operand, tile.repeats, hardware) * len(tile.blocks)
        for tile in tiling.inputs
    )
    has_room = usage.registers + second_set <= hardware.register_limit(usage.threads)
    overlaps = stages > 1 and steps % 2 == 0
    # With no barrier between one iteration's last float64 matrix instruction and the next one's
    # first, ptxas 13.0 was seen to let the second read its sums too early.
    is_safe = not (tiling.intrinsic.pools_inputs and tiling.intrinsic.c.dtype == "float64")
    may_prefetch = overlaps and has_room and is_safe
    prefetch = draft.choose("prefetch", [False, True] if may_prefetch else [False])
    interleave = draft.choose("interleave", [False, True] if overlaps and steps > 2 else [False])
    draft.annotate(
        tiling.depth_loop,
        {marks.STAGES: stages, marks.PREFETCH: int(prefetch), marks.INTERLEAVE: int(interleave)},
    )
    usage.registers += second_set * prefetch
    ahead = min(stages - 1, 1) if tiling.loads_through_registers else stages - 1
    hidden = ahead * usage.math_cycles / iterations / LATENCY_CYCLES
    usage.waits += iterations * (max(0, 1 - hidden) / max(1, ahead) + (0.05 if prefetch else 0.2))
    return stages
