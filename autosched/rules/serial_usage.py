"""What a tiled block asks of a CPU core, whose groups take turns."""

from autosched.hardware import Hardware
from autosched.rules.draft import Draft
from autosched.rules.estimate import LAUNCH_CYCLES
from autosched.rules.tiles import OperandTile, Tiling
from autosched.tir import dtypes

_FIRST_LEVEL_BYTES = 32 << 10
_SECOND_LEVEL_BYTES_PER_CYCLE = 48
_RESTING_BYTES_PER_CYCLE = 20
"""Sums are stored and loaded while the arithmetic stands still."""
_USABLE = 0.6
"""Of the second-level cache, for what must stay there while other things go past."""
_SUM_LATENCY = 5
_TURN_CYCLES = 40
_COPY_CYCLES, _ADDRESS_CYCLES = 3, 1 / 24
_TURNING_CYCLES = 6
"""For each vector of a window that is transposed as it is packed."""
_LOOP_CYCLES = 0.5


def tally_block(draft: Draft, tiling: Tiling, prefetches: bool) -> None:
    """A core waits for all but its prefetches, so nearly everything adds to `math_cycles`."""
    hardware, usage, intrinsic = draft.hardware, draft.usage, tiling.intrinsic
    a, b, iterations = tiling.a, tiling.b, tiling.depth_loop.extent
    sums = a.strip * b.strip * dtypes.size(intrinsic.c.dtype)
    turn = tiling.step_loop.extent * step_cycles(tiling, hardware) + _TURN_CYCLES
    turn += 2 * sums / _RESTING_BYTES_PER_CYCLE
    products = len(tiling.fusion.contractions)
    turns = products * (tiling.group_count + intrinsic.biased * tiling.groups[0] / b.repeats)
    loads = sum(len(x.blocks) * _load_cycles(draft, tiling, x, prefetches) for x in (a, b))
    if tiling.unpacked_run:  # Each column of groups finds the addresses again.
        turn += a.strip * a.shape[1] * _ADDRESS_CYCLES
    cycles = turns * turn + loads

    resting = products * sums * (tiling.group_count if iterations > 1 else 1)
    held = len(b.blocks) * (2 * _bytes(b) // tiling.groups[1] if b.in_place else _bytes(b))
    held += len(a.blocks) * _bytes(a) + resting
    spilt = min(1, max(0, held / (_USABLE * hardware.tile_bytes_per_core) - 1))
    cycles += spilt * (_bytes(a) * (tiling.groups[1] - 1) + resting) / hardware.bytes_per_cycle / 2
    usage.math_cycles = iterations * cycles
    usage.tile_bytes += held
    usage.notes["spilt"] = spilt
    for tile, tiles in zip((a, b), tiling.tiles, strict=True):
        if tile.in_place and not tile.constant:
            batches = usage.blocks / tiling.tiles[0] / tiling.tiles[1]
            copies = len(tile.blocks) * batches * tiles * iterations
            moved = copies * (_bytes(tile) + _source_bytes(tile))
            usage.side_cycles += LAUNCH_CYCLES + moved / hardware.cores / hardware.bytes_per_cycle


def tally_loop(draft: Draft, tiling: Tiling, unroll: int) -> None:
    steps = tiling.group_count * tiling.depth_loop.extent * tiling.step_loop.extent
    draft.usage.math_cycles += _LOOP_CYCLES * steps / unroll


def step_cycles(tiling: Tiling, hardware: Hardware) -> float:
    """For one of the intrinsic's depths in a group."""
    a, b, intrinsic = tiling.a, tiling.b, tiling.intrinsic
    # Each sum must wait for its last update, so too few of them leave the units idle.
    math = max(a.strip * b.strip * intrinsic.shape[2] / intrinsic.rate, _SUM_LATENCY)
    loads = sum(x.repeats * -(-x.operand.bytes // hardware.vector_bytes) for x in (a, b)) / 2
    passing = (a,) if _bytes(b) <= _FIRST_LEVEL_BYTES * tiling.groups[1] else (a, b)
    streamed = sum(x.strip * intrinsic.shape[2] * dtypes.size(x.operand.dtype) for x in passing)
    units = math, loads, streamed / _SECOND_LEVEL_BYTES_PER_CYCLE
    return 0.8 * max(units) + 0.2 * sum(units)


def copy_width(tile: OperandTile, hardware: Hardware) -> int:
    """For a tile that is not in panels."""
    unbroken = tile.strip if tile.transposed else tile.shape[1]
    return min(hardware.vector_bytes // dtypes.size(tile.operand.dtype), unbroken & -unbroken)


def _load_cycles(draft: Draft, tiling: Tiling, tile: OperandTile, prefetches: bool) -> float:
    hardware, depth = draft.hardware, tiling.fusion.contraction.depth
    if tile is tiling.a and tiling.unpacked_run:
        return _source_bytes(tile) / hardware.bytes_per_cycle
    if tile.in_place:
        hidden = 0.4 if prefetches and tile.role == "b" else 0.25
        return (1 - hidden) * _bytes(tile) / hardware.bytes_per_cycle
    elements = tile.shape[0] * tile.shape[1]
    in_vectors = tile.panels is not None or tile.transposed != tile.factor.depth_major
    vectors = _bytes(tile) / hardware.vector_bytes
    if tile.panels is None:
        vectors = elements / (width := copy_width(tile, hardware))
        is_window = len(depth) > 1 and not (tile.factor.compact or tile.transposed)
        in_vectors &= not (is_window and draft.stage.axes[depth[-1]].extent % width)
    work = _COPY_CYCLES * vectors if in_vectors and tile.factor.plain else elements
    is_turned = tile.panels is not None and tile.panels.atom > 1 and tile.factor.depth_major
    work += _TURNING_CYCLES * vectors * (is_turned and not tile.factor.compact)
    return _source_bytes(tile) / hardware.bytes_per_cycle + work


def _bytes(tile: OperandTile) -> int:
    return tile.shape[0] * tile.shape[1] * dtypes.size(tile.operand.dtype)


def _source_bytes(tile: OperandTile) -> float:
    return tile.shape[0] * tile.shape[1] * tile.loaded_bytes_each
