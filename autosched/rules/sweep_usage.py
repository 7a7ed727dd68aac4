"""What a sweep asks of the hardware, estimated from its strides."""

from math import ceil, gcd, inf, prod

from autosched.analysis.streams import Stream, Walk
from autosched.hardware import Hardware
from autosched.layout.banks import LINE_BYTES, SECTOR_BYTES
from autosched.rules.estimate import (
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    ResourceEstimate,
    streaming_cycles,
)
from autosched.steps.patches import Sharing

_ALONE_CYCLES = 3
_BLOCK_CYCLES = 1.6
"""Between one block's start and the next, on the whole device."""
_PARTIAL_SECTORS, _PARTIAL_SECTORS_TRANSPOSED = 1.08, 1.25
"""The slowdown if a thread stores several vectors in a row: each store half fills its sectors."""
_CUT_LOADS, _CUT_STORES = 0.4, 1
"""What a byte costs, beside a useful one, that shares a sector with a block's own."""
_LONG_RUN_BYTES = 256
"""Longer runs gain nothing."""
_SETUP_OPERATIONS = 40
"""A thread's addresses and guards."""


def work_in_thread(walk: Walk, sharing: Sharing, each: int | None = None, period: int = 1) -> int:
    """The operations of one iteration, perhaps with a closer count for `each` element, and with
    all columns skipped but one in a `period`."""
    in_row, in_column = walk.operations
    if each is not None:
        in_row, in_column = (in_row, each) if in_column else (each, 0)
    columns = -(-sharing.width * sharing.passes // period)
    loads = sum(not stream.stored for stream in walk.streams)
    return prod(sharing.patch) * (in_row + (in_column + loads) * columns)


def tally_sweep(
    walk: Walk, sharing: Sharing, stretch: int, hardware: Hardware, is_quick: bool
) -> ResourceEstimate:
    length, teams = stretch or walk.length, prod(sharing.teams)
    iterations = -(-length // (sharing.lanes * sharing.width * sharing.passes))
    counts = [-(-n // size) for n, size in zip(walk.extents, sharing.patch, strict=True)]
    in_block = [*_spread(counts, sharing), sharing.across]
    if len(sharing.teams) > 1:
        blocks = prod(-(-count // n) for count, n in zip(counts, sharing.teams, strict=True))
    else:
        blocks = -(-prod(counts) * -(-walk.length // length) // teams) * sharing.cluster
    threads = teams * sharing.across
    warps, rows = -(-threads // hardware.lanes), prod(sharing.patch)
    meetings = len(walk.sweep.reductions) * rows * 2 * _meetings(sharing, hardware.lanes)
    each = walk.element_operations(is_quick, is_held=iterations == 1)
    # The compiler drops the taps between strides only where it can tell them apart.
    periods = (n for size, n in zip(sharing.patch, walk.periods, strict=True) if size % n == 0)
    work = work_in_thread(walk, sharing, each, prod(periods) if sharing.width == walk.length else 1)
    operations = _SETUP_OPERATIONS + work * iterations + meetings
    rereads = walk.passes if iterations > 1 else 1
    usage = ResourceEstimate(
        blocks=blocks,
        threads=threads,
        registers=24 + rows * len(walk.sweep.reductions),
        math_cycles=operations * warps / 4,
        waits=1 + iterations * rereads + walk.passes * (sharing.cluster > 1) + sharing.staged / 2,
        side_cycles=LAUNCH_CYCLES * (1 + bool(stretch)),
        notes={"trips": iterations, "rows": rows, "operations": each},
    )
    streaming = streaming_cycles(sum({x.bytes for x in walk.streams}), hardware)
    usage.side_cycles += max(streaming, blocks * _BLOCK_CYCLES)
    covered = blocks * threads * rows * iterations * sharing.passes * sharing.width
    usage.notes["filled"] = prod(walk.extents) * walk.length / covered
    # A warp alone cannot issue in every cycle, and the last block runs with no others to overlap.
    usage.waits += _ALONE_CYCLES * operations / LATENCY_CYCLES
    usage.side_cycles += usage.waits * LATENCY_CYCLES
    for stream in walk.streams:
        repeats = iterations * (1 if stream.stored else rereads) if stream.strides[-1] else 1
        _tally_stream(usage, walk, stream, sharing, in_block, repeats, hardware)
    usage.slowdown *= _PARTIAL_SECTORS if _has_long_runs(walk, sharing, hardware) else 1
    if walk.transposed:
        usage.slowdown *= 1 + sum(_cut_sectors(walk, x, sharing, in_block) for x in walk.streams)
    return usage


def _cut_sectors(walk: Walk, stream: Stream, sharing: Sharing, in_block: list[int]) -> float:
    """The share of time that is lost where a block's runs start or end inside a sector."""
    n = stream.closest_rows
    if n is None or (rows := sharing.patch[n] * in_block[n]) >= walk.extents[n]:
        return 0
    run = rows * stream.strides[n] * stream.size
    pitches = (x * stream.size for x in stream.strides[:-1] if stream.strides[n] < x < inf)
    alignment = gcd(SECTOR_BYTES, *map(ceil, (run, *pitches)))
    wasted = (SECTOR_BYTES - alignment) * max(0, 1 / run - 1 / _LONG_RUN_BYTES)
    share = stream.bytes / sum(x.bytes for x in walk.streams)
    return wasted * share * (_CUT_STORES if stream.stored else _CUT_LOADS)


def _has_long_runs(walk: Walk, sharing: Sharing, hardware: Hardware) -> bool:
    """Whether all tensors run the same way, and a thread takes over one vector of each."""
    last = len(walk.rows) - 1
    is_alike = all(x.closest in (None, last) for x in walk.streams)
    if not (is_alike and any(x.stored and x.closest == last for x in walk.streams)):
        return False
    return sharing.patch[-1] * min(x.size for x in walk.streams) > hardware.vector_bytes


def _meetings(sharing: Sharing, lanes: int) -> int:
    """The totals of others that a thread takes in, by shuffles or through memory."""
    in_warp, readers = sharing.in_warp(lanes), sharing.readers(lanes)
    tables = (n + 2 for n in (sharing.across // in_warp // readers, sharing.cluster) if n > 1)
    return (in_warp * readers).bit_length() - 1 + sum(tables)


def _spread(counts: list[int], sharing: Sharing) -> list[int]:
    """A block's teams along each group of rows."""
    if len(sharing.teams) > 1:
        return list(sharing.teams)
    return _filled(counts[::-1], sharing.teams[0])[::-1]


def _filled(room: list[int], count: int) -> list[int]:
    """So many threads over dimensions of the given sizes, the first of which is the fastest."""
    taken = []
    for size in room:
        taken.append(min(size, count))
        count = -(-count // taken[-1])
    return taken


def _tally_stream(
    usage: ResourceEstimate,
    walk: Walk,
    stream: Stream,
    sharing: Sharing,
    in_block: list[int],
    repeats: int,
    hardware: Hardware,
) -> None:
    directions, last = range(len(in_block)), len(in_block) - 1
    order = (
        [last, *reversed(directions[:-1])]
        if sharing.columns_first
        else [*reversed(directions[:-1]), last]
    )
    in_warp = dict(zip(order, _filled([in_block[n] for n in order], hardware.lanes), strict=True))
    used, each = [n for n in directions if stream.strides[n]], [*sharing.patch, sharing.width]
    elements: float = prod(each[n] for n in used) * (sharing.passes if last in used else 1)
    in_tile = elements * prod(in_block[n] for n in used)
    if sharing.width == walk.length:
        for size, teams, slide in zip(sharing.patch, in_block, stream.slides, strict=False):
            elements *= slide.share(size)
            in_tile *= slide._replace(period=1).share(size * teams)
    lanes, vector, waste = prod(in_warp[n] for n in used), 1, 1.0
    lines: float = lanes
    if (n := stream.closest) is not None:
        extent = [*walk.extents, walk.length][n]
        is_flat = sum(size > 1 for size in (*walk.extents, walk.length)) == 1
        count, longest = each[n], hardware.vector_bytes // stream.size
        if count == extent and extent % longest and extent in stream.strides[:-1]:
            # A thread's run goes on in the next direction.
            n = stream.strides.index(extent)
            count, extent = count * each[n], extent * walk.extents[n]
        elif count == extent and n == last and stream in walk.transposed:
            # So does each line of a window, in the windows of the next rows.
            n = stream.closest_rows
            assert n is not None
            count, extent = (ceil(x * stream.strides[n]) for x in (each[n], walk.extents[n]))
        vector, run = gcd(longest, count, 0 if is_flat else extent), count * stream.size
        lines = max(1, lanes * run / min(LINE_BYTES, run * in_warp[n]))
        waste = (
            max(1, 2 * SECTOR_BYTES / (run * in_block[n])) if count * in_block[n] < extent else 1
        )
        if stream.stored and walk.transposed and count > vector:
            usage.slowdown *= _PARTIAL_SECTORS_TRANSPOSED
        if sharing.staged and not stream.stored and n != last - 1:
            usage.tile_bytes += int(in_tile * (stream.size + 2)) + LINE_BYTES
            lines = 2 * vector
    # What serves several passes tends to be kept widened.
    held_size = max(stream.size, 3) if walk.passes > 1 and repeats == 1 else stream.size
    usage.registers += 0 if stream.stored else int(elements * held_size / 4)
    accesses = repeats * elements / vector * usage.threads / hardware.lanes
    usage.move_cycles += accesses * (lines + 2)
    usage.math_cycles += accesses * (1 + stream.choices / 4)  # Its guard and its address.
    side = "stored" if stream.stored else "loaded"
    if stream.bytes == max(x.bytes for x in walk.streams if x.stored == stream.stored):
        usage.notes |= {
            f"{side}_lines": lines,
            f"{side}_vector": vector * stream.size,
            f"{side}_density": lanes * vector * stream.size / lines,
            f"{side}_waste": waste,
        }
    moved = repeats * in_tile * stream.size * waste
    usage.stored_bytes += moved * stream.stored
    usage.loaded_bytes += moved * (not stream.stored)
