"""How a CPU's threads and vectors share a sweep, and what that costs."""

from dataclasses import replace
from math import prod

from autosched.analysis.folds import Commutative
from autosched.analysis.streams import Stream, Walk
from autosched.hardware import Hardware
from autosched.layout.panels import LONGEST_STRIDE, turned_side
from autosched.rules.draft import Draft
from autosched.rules.estimate import ResourceEstimate
from autosched.steps.patches import Sharing

_WORTH_THREADS = 1 << 14
"""Operations below which waking the other cores costs more than it saves."""
_MOST_WORK = 1200
"""Vector operations in a patch's unrolled code."""
MOST_PATCHES = 1 << 12
"""In one block, as a log allows."""
_BLOCKS_A_CORE = 8
_PATCH_CYCLES, _MERGE_CYCLES, _ADD_CYCLES, _MASK_CYCLES = 6, 5, 4, 0.25
_LINE_BYTES, _SHORT_ROW = 64, 256
_MOST_TAPS, _MOST_SINGLES = 16, 512
_FOLLOWED = 8
"""Places in memory that a core can fetch ahead of."""
_PAGE_BYTES, _PAGES, _PAGE_WALKS = 4096, 128, 1.15
"""A patch that walks down more pages than this leaves none in the TLB for the next one."""


def choose_vectors(draft: Draft, walk: Walk) -> tuple[Sharing, int]:
    """Also the stretch of columns that is reduced apart, or 0."""
    hardware, one = draft.hardware, _lanes(walk, draft.hardware)
    folds = all(member.fold for member in walk.sweep.reductions)
    widths = (
        [n for n in (1, 2, 4, 8, 16, 32, 64) if n <= min(walk.length, 4 * one)] if folds else [1]
    )
    width = draft.choose("width", widths, [1, *widths[-2:]])
    sharing = Sharing([1] * len(walk.rows), [1], width=width, columns_first=width > 1)
    for depth, n in enumerate(range(len(walk.rows))[:-4:-1]):
        extent, patch = walk.extents[n], list(sharing.patch)
        is_vector = depth == 0 and width == 1
        sizes = {1, 2, 4, 8, *(one * k for k in (1, 2, 3, 4, 8) if is_vector)}
        sizes |= {one} if any(x.closest == n and x.strides[-2] > 1 for x in walk.streams) else set()
        sizes |= {extent} if extent <= (8 * one if is_vector else 8) else set()
        fitting = [
            size
            for size in sorted(sizes)
            if size <= extent
            and (
                size == 1
                or _fits(walk, replace(sharing, patch=[*patch[:n], size, *patch[n + 1 :]]), one)
            )
        ]
        patch[n] = draft.choose(f"patch_{depth}", fitting, fitting[-3:] if is_vector else [1])
        sharing = replace(sharing, patch=patch)
    counts = [-(-n // size) for n, size in zip(walk.extents, sharing.patch, strict=True)]
    if (
        prod(walk.extents) * (walk.operations[0] + walk.length * walk.operations[1])
        < _WORTH_THREADS
    ):
        return replace(sharing, teams=_teams(counts, 1)), 0
    wanted, splits = _BLOCKS_A_CORE * hardware.cores, []
    if prod(counts) < wanted:
        most = min(2 * wanted // prod(counts), walk.length // (16 * width))
        splits = [1 << n for n in range(max(1, most.bit_length()))]
    elif walk.length >= 8 * _PAGES and width == 1 and any(map(_crosses_pages, walk.streams)):
        splits = [1, walk.length // _PAGES]
    if walk.sweep.may_be_split and splits and (parts := draft.choose("split_k", splits)) > 1:
        return sharing, -(-walk.length // (parts * width)) * width
    return replace(sharing, teams=_teams(counts, wanted)), 0


def in_order_of_reuse(walk: Walk, sharing: Sharing) -> list[int]:
    """The columns. Only the last of a large window's sides is unrolled. If that runs down, the rows
    of a patch share their loads."""
    *others, last = walk.columns or [0]
    is_free = all(isinstance(each.fold, Commutative) for each in walk.sweep.reductions)
    is_large = walk.length > _MOST_TAPS and len(others) > 0 and sharing.width == 1
    slides = len(walk.rows) > 1 and any(min(x.taps[-2:]) > 1 for x in walk.streams)
    return [*others[:-1], last, others[-1]] if is_free and is_large and slides else walk.columns


def _teams(counts: list[int], blocks: int) -> list[int]:
    """A block's patches are plain loops, so it takes as many as leave enough blocks."""
    teams, room = [], min(max(1, prod(counts) // blocks), MOST_PATCHES)
    for count in reversed(counts):
        teams.append(-(-count // -(-count // room)))
        room = max(1, room // count)
    return teams[::-1] or [1]


def _lanes(walk: Walk, hardware: Hardware) -> int:
    """Narrow floats are widened, and so are most narrow integers."""
    return hardware.vector_bytes // max(4, min(stream.size for stream in walk.streams))


def _vectors(sharing: Sharing, one: int) -> int:
    """That hold one value for each point of a patch."""
    *others, along = (1, *sharing.patch, *[sharing.width] * (sharing.width > 1))
    return prod(others) * -(-along // one)


def _unrolled(walk: Walk, sharing: Sharing) -> int:
    """The columns in one turn of the innermost loop."""
    last = walk.sweep.axes[in_order_of_reuse(walk, sharing)[-1]].extent if walk.columns else 1
    return next((n for n in (walk.length, last) if sharing.width == 1 and n <= _MOST_TAPS), 1)


def _fits(walk: Walk, sharing: Sharing, one: int) -> bool:
    """Whether its unrolled code is short enough to compile quickly."""
    unrolled = _unrolled(walk, sharing)
    work = _vectors(sharing, one) * (walk.operations[0] + unrolled * walk.operations[1])
    moves = sum(
        _accesses(x, sharing, one) * (unrolled if x.strides[-1] else 1) for x in walk.streams
    )
    return work <= _MOST_WORK and moves <= _MOST_SINGLES


def tally_vectors(
    walk: Walk, sharing: Sharing, stretch: int, hardware: Hardware
) -> ResourceEstimate:
    one, length = _lanes(walk, hardware), stretch or walk.length
    counts = [-(-n // size) for n, size in zip(walk.extents, sharing.patch, strict=True)]
    teams = [1] * len(counts) if stretch else sharing.teams
    blocks = prod(-(-n // size) for n, size in zip(counts, teams, strict=False))
    blocks *= -(-walk.length // length)
    turns, vectors = -(-length // sharing.width), _vectors(sharing, one)
    rows = prod(sharing.patch) if sharing.width > 1 else vectors
    totals = len(walk.sweep.reductions)
    # Totals wait for their last addition, and go through memory if registers are short.
    in_turn = max(vectors * walk.operations[1] / 2 + walk.passes, _ADD_CYCLES * totals)
    held = vectors * totals + sum(_kept(x, walk, sharing) for x in walk.streams)
    held += vectors * any(_unshared(x, sharing) < 1 for x in walk.streams)  # For the next tap.
    in_turn += max(0, held - hardware.registers + 4)
    # Each place of a window along the rows has masks of its own for the padding.
    sliding = [
        size if any(x.taps[n] > 1 for x in walk.streams) else 1
        for n, size in enumerate(sharing.patch)
    ]
    masks = _vectors(replace(sharing, patch=sliding), one) * (prod(sliding) > 1)
    in_turn += _MASK_CYCLES * masks * min(_unshared(x, sharing) for x in walk.streams)
    # Long rows that are walked again push each other out of the first-level cache.
    if sharing.width > 1 and walk.passes > 1 and length > _SHORT_ROW:
        in_turn *= 1 + 0.1 * (rows - 1)
    merging = totals * _MERGE_CYCLES * (sharing.width.bit_length() - 1)
    math = _PATCH_CYCLES + rows * (walk.operations[0] / 2 + merging) + turns * in_turn
    moves = sum(_accesses(x, sharing, one) * (turns if x.strides[-1] else 1) for x in walk.streams)
    usage = ResourceEstimate(
        blocks=blocks,
        math_cycles=prod(teams) * math,
        move_cycles=prod(teams) * moves,
        waits=0,
        notes={"trips": turns, "rows": prod(sharing.patch)},
    )
    for stream in walk.streams:
        moved = stream.bytes / blocks * _waste(stream, sharing, length)
        moved *= _scattering(stream, sharing) if stream.bytes > hardware.tile_bytes else 1
        moved *= _PAGE_WALKS if length > 2 * _PAGES and _crosses_pages(stream) else 1
        usage.stored_bytes += moved * stream.stored
        usage.loaded_bytes += moved * (not stream.stored)
    return usage


def _accesses(stream: Stream, sharing: Sharing, one: int) -> float:
    """Cycles in one turn. Lanes that are not neighbours in memory move one by one."""
    sizes = [*sharing.patch, sharing.width]
    along = len(sizes) - 1 - (sharing.width == 1 and len(sizes) > 1)
    stride, lanes = stream.strides[along], sizes[along]
    others = prod(size for n, size in enumerate(sizes) if n != along and stream.strides[n])
    vectors, closest = lanes // one + (lanes % one).bit_count(), stream.closest
    each: float = 1 if stride == 0 else vectors if stride <= 1 else 2 * lanes
    if 1 < stride <= LONGEST_STRIDE and not stream.stored:
        each = 2 * stride * vectors
    elif stride > 1 and closest is not None and sharing.width == 1 and not stream.stored:
        side = 0 if stream.strides[-1] else turned_side(sizes[closest], lanes)
        each = lanes / side * side.bit_length() if side else each
    return others * each * _unshared(stream, sharing) * (1 if stream.stored else 0.5)


def _unshared(stream: Stream, sharing: Sharing) -> float:
    """The share of a window's loads that no other row of the patch makes."""
    if len(sharing.patch) < 2 or sharing.width > 1 or stream.taps[-2] == 1:
        return 1
    rows, taps = sharing.patch[-2], stream.taps[-2]
    step = 1 if stream.taps[-1] == 1 else min(max(1, stream.strides[-2]), taps)
    return min(1, ((rows - 1) * step + taps) / (rows * taps))


def _kept(stream: Stream, walk: Walk, sharing: Sharing) -> int:
    """Registers for a window's weights, which all the rows of a patch use."""
    if (
        sharing.width > 1
        or not stream.strides[-1]
        or not any(max(x.taps, default=1) > 1 for x in walk.streams)
    ):
        return 0
    own = (n for n, stride in zip(sharing.patch, stream.strides, strict=False) if stride)
    return 0 if stream.strides[-2] else prod(own) * _unrolled(walk, sharing)


def _scattering(stream: Stream, sharing: Sharing) -> float:
    """How much slower memory is for a patch that reads in many places at once."""
    sizes = enumerate(zip(sharing.patch, stream.strides, strict=False))
    places = prod(
        size for n, (size, x) in sizes if n != stream.closest and x * stream.size > _LINE_BYTES
    )
    return min(4, max(1, places * min(2, max(stream.taps, default=1)) / _FOLLOWED))


def _crosses_pages(stream: Stream) -> bool:
    return stream.strides[-1] * stream.size >= _PAGE_BYTES and stream.closest is not None


def _waste(stream: Stream, sharing: Sharing, length: int) -> float:
    """A patch that walks down long columns takes only some of each line, and none is prefetched."""
    closest, count = stream.closest, len(sharing.patch)
    is_across = (
        length == 1
        and (closest or 0) < count - 1
        and stream.strides[-2] * stream.size > _LINE_BYTES
    )
    if closest in (None, count) or not (is_across or (stream.strides[-1] and length > 64)):
        return 1
    assert stream.closest is not None
    return 1 + 2 * _LINE_BYTES / (sharing.patch[stream.closest] * stream.size)
