"""How a tile's results get from its accumulators to memory."""

from autosched.analysis.results import ResultLayout
from autosched.intrinsics import Opaque
from autosched.intrinsics.reading import conflicts, place_tile, plan_reading
from autosched.layout import Spread
from autosched.layout.banks import LINE_BYTES
from autosched.layout.panels import turned_side
from autosched.layout.results import ResultPanel
from autosched.rules.draft import Draft
from autosched.rules.tiles import Tiling
from autosched.steps import marks
from autosched.tir import dtypes, ir

_SECTOR_ELEMENTS = 2
"""That a scattered store writes in a cycle."""
_PARTIAL_SECTOR_CYCLES = 0.8
"""For an element whose sector other blocks fill."""
_SINGLE_STORE_CYCLES = 3
"""On a CPU, for an element of a vector whose lanes go to different lines."""
_FEW = 64
"""So few rows that have become columns are not worth a panel."""
_LONG = 24
"""In an epilogue's operations."""


def store_tile(draft: Draft, tiling: Tiling, is_quick: bool) -> None:
    hardware, usage, sums = draft.hardware, draft.usage, tiling.intrinsic.c
    group, out, products = (
        tiling.fusion.group,
        f"{draft.block}.out",
        len(tiling.fusion.contractions),
    )
    draft.record("reverse_compute_at", out, tiling.block_loops[-1].number)
    types = [ir.element_type(x.store.buffer) for x in group.stored_whole or [draft.stage]]
    sizes = list(map(dtypes.size, [sums.dtype] if tiling.parts > 1 else types))
    size, elements = sizes[-1], tiling.shape[0] * tiling.shape[1]
    usage.stored_bytes = elements * sum(sizes)
    widest = min(hardware.vector_bytes // size, tiling.b.strip & -tiling.b.strip)
    if not hardware.is_gpu:
        _store_in_vectors(draft, tiling, out, widest)
        return

    rows, lanes = tiling.intrinsic.shape[0], tiling.intrinsic.lanes
    groups = tiling.group_count * (tiling.specialisation.teams if tiling.specialisation else 1)
    bulk = tiling.bulk_for(_result_dimensions(draft, tiling))
    panels = [bulk.panel(rows, tiling.b.strip, each) for each in sizes] if bulk else []
    # Before scattered stores, the assembler tends to serialise asynchronous instructions.
    must_stage = isinstance(sums.fragment, Opaque) or (
        tiling.flipped and tiling.specialisation is not None
    )
    ways = ["staged"] if must_stage else ["direct", "staged"]
    ways = [way for way in ways if way != "staged" or not group.stores_need_totals]
    ways += [bulk.name] if bulk and all(panels) else []
    layout = _through_panels(draft, tiling)
    ways += ["panels"] * bool(layout)
    way = draft.choose("store", ways, ways[-1:])
    notes: dict[str, int | str] = {marks.STAGED: int(way == "staged"), marks.VECTOR: widest}
    reading = plan_reading(sums, False, 1, hardware.vector_bytes)
    if way == "direct":
        assert reading is not None
        # Each row that a store touches is a request of its own.
        cycles = elements / reading.access.shape[1] * sum(max(1, 4 // each) for each in sizes)
    elif way == "staged":
        spread = Spread(rows, tiling.b.strip, widest, lanes)
        memory = place_tile(sums, reading, spread)
        # Without roles, the operands' tiles are free by then.
        usage.tile_bytes = max(usage.tile_bytes, products * groups * memory.bytes)
        passes = products * sum(conflicts(sums, reading, spread, memory))
        cycles = elements * (passes * dtypes.size(sums.dtype) + sum(sizes)) / LINE_BYTES
    elif way == "panels":
        assert layout is not None
        notes, cycles = _plan_panels(draft, tiling, layout, size, groups)
    else:
        slots = draft.choose("store_slots", [2, 3, 4])
        notes |= {marks.COPY: way, marks.SLOTS: slots}
        alone = panels[0] if len(panels) == 1 else None
        usage.tile_bytes += groups * slots * (alone.bytes if alone else rows * LINE_BYTES)
        cycles = 2 * elements * sum(sizes) / LINE_BYTES
    cycles += elements * _scattering_cycles(draft, tiling, way, widest)
    if layout:
        usage.notes |= {"result_run": layout.run * size, "result_turned": layout.along_rows}
    if _is_long(draft, tiling) and not notes.get(marks.LATE):
        each = elements / (tiling.group_count * lanes)
        usage.notes["epilogue_code"] = draft.context.epilogue_operations(is_quick) * each
    usage.move_cycles += cycles
    usage.notes["drain_cycles"] += cycles
    draft.annotate(out, notes)


def _store_in_vectors(draft: Draft, tiling: Tiling, out: str, widest: int) -> None:
    """On a CPU, sums whose rows are not the result's are transposed first."""
    layout, elements = draft.context.result_layout, tiling.shape[0] * tiling.shape[1]
    is_turned = draft.context.is_stored_turned(tiling.flipped)
    side = turned_side(tiling.shape[0], tiling.b.strip) if is_turned else 0
    draft.annotate(out, {marks.VECTOR: widest} | ({marks.ALONG: marks.ROWS} if side else {}))
    cycles = (side.bit_length() + 1 + draft.context.epilogue_operations()) / (side or widest)
    is_single = not side and layout and (is_turned or layout.interleave > 1)
    draft.usage.math_cycles += elements * (cycles + _SINGLE_STORE_CYCLES * bool(is_single))


def _scattering_cycles(draft: Draft, tiling: Tiling, way: str, widest: int) -> float:
    """For each element, where stores fill only parts of their sectors."""
    if (layout := draft.context.result_layout) is None:
        return 0
    cycles = _PARTIAL_SECTOR_CYCLES * layout.is_strided
    if layout.is_strided:
        draft.usage.notes["result_strided"] = 1
    if way == "panels" or tiling.parts > 1:
        return cycles
    is_turned, is_short = layout.along_rows != tiling.flipped, layout.run < widest
    return cycles + (1 if is_turned else is_short / 2 / layout.run) / _SECTOR_ELEMENTS


def _through_panels(draft: Draft, tiling: Tiling) -> ResultLayout | None:
    """The result's layout as it is tiled, if it is no box or the epilogue is long."""
    layout = draft.context.result_layout
    if layout is None or tiling.parts > 1 or isinstance(tiling.intrinsic.c.fragment, Opaque):
        return None
    is_few = tiling.flipped and tiling.fusion.contraction.shape[1] < _FEW
    if is_few and draft.context.result_box_dimensions:
        return None
    is_plain = _result_dimensions(draft, tiling) and not _is_long(draft, tiling)
    return None if is_plain else layout._replace(along_rows=layout.along_rows != tiling.flipped)


def _is_long(draft: Draft, tiling: Tiling) -> bool:
    """Unrolled for every sum, such an epilogue overflows the instruction cache."""
    return draft.context.epilogue_operations() > _LONG and len(tiling.fusion.contractions) == 1


def _plan_panels(
    draft: Draft, tiling: Tiling, layout: ResultLayout, size: int, groups: int
) -> tuple[dict[str, int | str], float]:
    """Its marks, and its cycles."""
    repeats, lanes = (tiling.a.repeats, tiling.b.repeats), draft.hardware.lanes
    panel = ResultPanel.of(
        repeats, tiling.intrinsic.shape[:2], layout.along_rows, layout.interleave
    )
    is_long = _is_long(draft, tiling)
    late = draft.choose("late_store", [False, True] if is_long else [False], [is_long])
    size = dtypes.size(tiling.fusion.contraction.dtype) if late else size
    memory = panel.memory(size)
    run = min(layout.run, memory.columns & -memory.columns)
    run = run if panel.interleave == layout.interleave else 1
    draft.usage.tile_bytes = max(draft.usage.tile_bytes, groups * memory.bytes)
    along = marks.ROWS if panel.turned else marks.COLUMNS
    passes = 1 / (1 if panel.turned else min(run, 2)) + 2 / min(run, 4 / size)
    # Few lanes side by side store short pieces, and each needs many addresses.
    spread = Spread(memory.rows, memory.columns, run, tiling.intrinsic.lanes)
    passes += max(0, lanes / spread.across / run - 1) / run
    draft.usage.notes["result_piece"] = spread.across * run * size
    notes: dict[str, int | str] = {marks.STAGED: 1, marks.ALONG: along, marks.VECTOR: run}
    notes |= {marks.INTERLEAVE: panel.interleave} if panel.interleave > 1 else {}
    return notes | {marks.LATE: int(late)}, tiling.shape[0] * tiling.shape[1] * passes / lanes


def _result_dimensions(draft: Draft, tiling: Tiling) -> int:
    if tiling.parts > 1:
        is_one_array = len(tiling.fusion.contractions) == 1
        return 3 if is_one_array and tiling.fusion.contraction.shape[1] % 4 == 0 else 0
    return 0 if tiling.flipped else draft.context.result_box_dimensions
