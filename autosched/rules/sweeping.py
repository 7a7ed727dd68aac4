"""The rule for what memory bounds: maps, stencils, reductions, and chains of them over a row."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from math import prod

from autosched.analysis.streams import Stream, Walk
from autosched.intrinsics.roles import roles_on
from autosched.rules.crossing import choose_crossed, cross
from autosched.rules.draft import Draft, powers_up_to
from autosched.rules.protocol import Declined
from autosched.rules.quickening import choose_quick_math
from autosched.rules.sweep_steps import finishing, sweep_arguments
from autosched.rules.sweep_usage import tally_sweep, work_in_thread
from autosched.rules.vector_sweeps import choose_vectors, in_order_of_reuse, tally_vectors
from autosched.steps import marks
from autosched.steps.patches import Sharing

_WINDOW = 64
"""So few columns may be unrolled whole, so that neighbouring rows share what they load."""
_MOST_WORK = 8000
"""Operations unrolled in one thread. More take long to compile, and overflow its code cache."""
_CLUSTERED_RUN, _MANY_THREADS = 32, 256
_PARTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Sweeping:
    """Fuse the stages that share rows into one kernel, in which a team takes a patch of rows."""

    def apply(self, draft: Draft) -> Declined | None:
        if draft.steps or not (walks := draft.context.walks):
            return Declined("not an untouched map or reduction over whole buffers")
        crossed = choose_crossed(draft)
        lengths = [max(walks)] if crossed else list(walks)
        walk = walks[draft.choose("fused", lengths, [max(walks)])]
        is_gpu = draft.hardware.is_gpu
        if not is_gpu and walk.swapped and draft.choose_once("swap"):
            walk = walk.swapped
        walk = crossed or walk
        if is_gpu:
            sharing, stretch = _choose_sharing(draft, walk, is_held=bool(crossed))
        else:
            sharing, stretch = choose_vectors(draft, walk)
        columns = walk.columns if is_gpu else in_order_of_reuse(walk, sharing)
        how = sweep_arguments(walk.sweep, walk.rows, columns, sharing)
        if stretch:
            parts = -(-walk.length // stretch)
            finish = finishing(draft, len(walk.rows), prod(walk.extents), parts)
            how |= {"stretch": stretch, "finish": asdict(finish)}
        draft.absorbed = [draft.context.handles[x.stage.name] for x in walk.sweep.members[1:]]
        draft.rewrite(["sweep", draft.block, list(draft.absorbed), how], [])
        if is_gpu:
            stages = (member.stage for member in walk.sweep.members)
            is_quick = choose_quick_math(draft, stages, f"{draft.block}.sweep")
            draft.usage = tally_sweep(walk, sharing, stretch, draft.hardware, is_quick)
            if draft.context.is_repeated:  # Or no weights would be under way during the first pass.
                draft.annotate(f"{draft.block}.sweep", {marks.PREFETCH: 1})
            if crossed:
                how |= cross(draft, walk, sharing)
        else:
            draft.usage = tally_vectors(walk, sharing, stretch, draft.hardware)
        return None

    apply_irregular = apply


def _choose_sharing(draft: Draft, walk: Walk, is_held: bool) -> tuple[Sharing, int]:
    """Also the stretch of columns that is reduced apart, or 0. Rows may have to be held whole in
    one block's registers."""
    main = max(walk.streams, key=lambda stream: (not stream.stored, stream.bytes))
    columns_first = walk.length > 1 and main.closest in (
        len(walk.rows),
        None if not walk.rows else -1,
    )
    columns_first |= walk.sweep.segment > 1
    swaps = _has_crossing_result(walk, main) and draft.choose_once("swap")
    sharing = Sharing([1] * len(walk.rows), [1], columns_first=columns_first != swaps)
    sharing = replace(sharing, width=_choose_width(draft, walk, columns_first or swaps))
    sharing = _choose_patch(draft, walk, sharing)
    patches = prod(-(-n // size) for n, size in zip(walk.extents, sharing.patch, strict=True))
    stretch = 0
    if walk.length > sharing.width:
        sharing, stretch = _choose_lanes(draft, walk, sharing, patches, is_held)
    patches *= -(-walk.length // stretch) if stretch else 1
    warp, most = draft.hardware.lanes, draft.hardware.max_threads
    counts = [n for n in powers_up_to(most) if n >= max(warp, sharing.across)]
    counts = [n for n in counts if n == counts[0] or n < 2 * patches * sharing.across]
    teams = draft.choose("threads", counts, [128, 256]) // sharing.across
    if not walk.rows and not stretch:
        return sharing, 0
    return _choose_tile(draft, walk, replace(sharing, teams=[teams])), stretch


def _has_crossing_result(walk: Walk, main: Stream) -> bool:
    """Then neighbouring lanes may follow the result, and leave the input's lines to the cache."""
    columns = len(walk.rows)
    return (
        bool(walk.sweep.reductions)
        and walk.sweep.segment == 1
        and any(
            x.stored and x.strides[-1] and (x.closest == columns) != (main.closest == columns)
            for x in walk.streams
        )
    )


def _choose_width(draft: Draft, walk: Walk, columns_first: bool) -> int:
    if walk.length == 1:
        return 1
    along = [stream for stream in walk.streams if stream.closest == len(walk.rows)]
    longest = max((draft.hardware.vector_bytes // stream.size for stream in along), default=1)
    widths = [
        n
        for n in powers_up_to(longest)
        if walk.length % n == 0 or (not walk.rows and n <= walk.length)
    ]
    if (segment := walk.sweep.segment) > 1:
        widths = [
            n
            for n in powers_up_to(segment)
            if segment <= n * draft.hardware.lanes and n <= max(longest, 4)
        ]
        return draft.choose("width", widths, widths[-1:])
    is_small = walk.length <= _WINDOW and walk.length * walk.operations[1] <= _MOST_WORK
    whole = [walk.length] if is_small else []
    is_turned = walk.transposed and walk.length < draft.hardware.lanes
    if whole and is_turned and not draft.is_pinned("width"):
        widths = whole  # Only whole windows can be tiled.
    return draft.choose("width", sorted({*widths, *whole}), widths[-1:] if columns_first else whole)


def _choose_patch(draft: Draft, walk: Walk, sharing: Sharing) -> Sharing:
    """Along the innermost groups of rows, and any in which an input is dense."""
    patch = list(sharing.patch)
    for depth, n in enumerate(reversed(range(len(patch)))):
        key = "patch", len(walk.sweep.members), sharing.width, n, *patch
        find = partial(_patch_sizes, draft, walk, sharing, patch, n)
        if options := draft.context.remembered(key, find):
            patch[n] = draft.choose(f"patch_{depth}", *options)
    return replace(sharing, patch=patch)


def _patch_sizes(
    draft: Draft, walk: Walk, sharing: Sharing, patch: list[int], n: int
) -> tuple[list[int], list[int]] | None:
    """Those that fit along one group of rows, and the likely ones."""
    extent, dense = walk.extents[n], [x.size for x in walk.streams if x.closest == n]
    vector = draft.hardware.vector_bytes // min(dense, default=draft.hardware.vector_bytes)
    slides = any(stream.taps[n] > 1 for stream in walk.streams)
    if n < len(patch) - 2 and not (dense or slides):
        return None
    sizes = {
        *powers_up_to(max(8, 2 * vector)),
        *(size for size in (3, 5, 7) if slides or size == extent),
    }
    is_turned = any(x.closest == n and x.taps[n] > 1 for x in walk.transposed)
    if is_turned and not draft.is_pinned(f"patch_{len(patch) - 1 - n}"):
        sizes = {1, 2, 3, 4}  # With more, each lane's loads would touch a sector of their own.
    fitting = [
        size
        for size in sorted(sizes)
        if (extent % size == 0 or 4 * size <= extent)
        and work_in_thread(walk, replace(sharing, patch=[*patch[:n], size, *patch[n + 1 :]]))
        <= _MOST_WORK
    ]
    likely = [1] if sharing.columns_first else [vector] if dense else [2, 4] if slides else [1]
    return fitting or [1], likely


def _choose_lanes(
    draft: Draft, walk: Walk, sharing: Sharing, patches: int, is_held: bool
) -> tuple[Sharing, int]:
    hardware, runs = draft.hardware, -(-walk.length // sharing.width)
    across, cluster, parts = 1, 1, 1
    if all(member.fold for member in walk.sweep.reductions):
        counts = [n for n in powers_up_to(hardware.max_threads) if n < 2 * runs]
        counts = [n for n in counts if n * sharing.width >= walk.sweep.segment]
        # A lone row cannot fill a warp with several teams.
        counts = [n for n in counts if walk.rows or n == 1 or n >= hardware.lanes]
        likely = [n for n in counts if runs <= 8 * n <= 4 * runs or n == counts[-1] < runs]
        across = draft.choose("across", counts, likely if sharing.columns_first else counts[:6])
        room = 2 * hardware.cores * hardware.threads_per_core // (patches * across)
        if walk.sweep.may_be_split and not is_held and (most := min(room, runs // across // 2)) > 1:
            parts = draft.choose("split_k", [n for n in _PARTS if n <= most])
        helps = not is_held and (room > 1 or (walk.passes > 1 and runs > 8 * across))
        # Blocks that took turns within a line of the cache would each move all of it.
        helps &= not sharing.columns_first or across * sharing.width >= _CLUSTERED_RUN
        if parts == 1 and across > 1 and helps and roles_on(hardware, draft.context.intrinsics):
            cluster = draft.choose(
                "cluster", [n for n in (1, 2, 4, 8) if n == 1 or n * across <= runs], [1]
            )
    sharing = replace(sharing, across=across, cluster=cluster)
    turns = -(-runs // (sharing.lanes * parts))
    # More turns at once are of use only to hold a row that is too long for more threads.
    longest = 64 if walk.passes > 1 and across >= _MANY_THREADS else 32
    counts = [n for n in (1, 2, 4, 8, 16) if n < turns and not is_held]
    counts += [turns] * (turns <= longest)
    counts = [
        n
        for n in counts
        if n == 1 or work_in_thread(walk, replace(sharing, passes=n)) <= _MOST_WORK
    ]
    passes = draft.choose("passes", counts, [turns] if walk.passes > 1 else [2, 4])
    stretch = -(-turns // passes) * passes * sharing.lanes * sharing.width
    return replace(sharing, passes=passes), stretch if parts > 1 and stretch < walk.length else 0


def _choose_tile(draft: Draft, walk: Walk, sharing: Sharing) -> Sharing:
    """Where an input lies across the output's order, a block takes a tile that is long in both."""
    last, (teams,) = len(walk.rows) - 1, sharing.teams
    if walk.length > sharing.width or not walk.transposed:
        return sharing
    other = max(walk.transposed, key=lambda stream: stream.bytes).closest_rows
    assert other is not None
    counts = [
        n
        for n in powers_up_to(teams // 2)
        if n > 1 and n * sharing.patch[other] < 2 * walk.extents[other]
    ]
    tile = [1] * len(walk.rows)
    tile[other] = draft.choose("teams_down", counts or [2], [8, 16, 32])
    tile[last] = teams // tile[other]
    # A window's short runs would make the copy into fast memory slower than it saves.
    staged = walk.length == 1 and draft.choose("turn_in_shared", [False, True])
    return replace(sharing, teams=tile, staged=staged)
