"""The rule for a recurrence on a matrix, which runs as products within chunks of its steps."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import lcm, prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, Expr

from autosched.analysis.matrices import MatrixRecurrence, find_matrices
from autosched.analysis.recurrence import Recurrence, When
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.layout import Layout
from autosched.layout.banks import LINE_BYTES
from autosched.rules.draft import Draft, StageContext
from autosched.rules.estimate import (
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    ResourceEstimate,
    streaming_cycles,
)
from autosched.rules.protocol import Declined
from autosched.rules.scanning import CARRIED
from autosched.steps.chunk_tiles import Tiles
from autosched.steps.chunks import Warps, block_programs
from autosched.steps.tile_program import (
    COPY,
    DOT,
    SHARED,
    Operation,
    in_phases,
    pitch_of,
    warp_grid,
)
from autosched.tir import dtypes, ir

_SIDES, _MOST_CHANNELS = (16, 32, 64, 128), 256
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_FEWEST_STEPS = 8
"""With fewer, a chunk would be mostly padding."""
_PHASE_CYCLES, _STEP_CYCLES = 150, 6
"""From one barrier to the next with little between them, and of a step of a running product."""


class Chunkable(NamedTuple):
    recurrence: MatrixRecurrence
    intrinsics: list[Intrinsic]


class _Cost(NamedTuple):
    """Of one operation."""

    kind: str
    shape: tuple[int, ...]
    steps: int
    operations: int
    shared_bytes: int
    """These two are for each element."""


class _Skeleton(NamedTuple):
    """One chunk's work."""

    phases: list[list[_Cost]]
    held_bytes: int
    copied_bytes: int
    stored_bytes: int
    state: int
    """Its elements."""


@dataclass(frozen=True)
class Chunking:
    """Derive the chunked form, and keep the state in accumulators from one chunk to the next."""

    def apply(self, draft: Draft) -> Declined | None:
        return Declined("no loop of its carries a state")

    def apply_irregular(self, draft: Draft) -> Declined | None:
        context, hardware = draft.context, draft.hardware
        read = partial(chunkable, context.recurrence, hardware, context.intrinsics)
        if isinstance(ways := context.remembered("chunks", read), str) or draft.steps:
            return Declined(ways if isinstance(ways, str) else "it is scheduled already")
        found, intrinsic = ways.recurrence, _choose_intrinsic(draft, ways.intrinsics)
        chunks, widths = _sides(found, intrinsic)
        chunk, width = (
            draft.choose("chunk", chunks, [32, 64]),
            draft.choose("width", widths, [32, 64]),
        )
        tiles = _tiles(found, intrinsic, chunk, width)
        blocks = prod(axis.extent for axis in found.batch) * -(-found.column.extent // width)
        iterations = -(-found.step.extent // chunk)
        most = 1 if found.is_in_place else min(4 * hardware.cores // blocks, iterations // 2)
        parts = draft.choose("split_k", [n for n in _PARTS if n == 1 or n <= most], [1])
        counts = [n for n in (64, 128, 256, 512) if intrinsic.lanes <= n <= hardware.max_threads]
        threads = draft.choose("threads", counts, [256])
        plan = Warps(intrinsic.name, threads // intrinsic.lanes, draft.choose("stages", [2, 3, 4]))
        skeleton = context.remembered(tiles, lambda: _skeleton(found, tiles))
        draft.usage = usage = _tally(skeleton, plan, intrinsic, -(-iterations // parts))
        usage.blocks = blocks * parts
        _tally_rest(usage, context, tiles, parts)
        most = min(usage.resident(hardware), -(-usage.blocks // hardware.cores))
        plan = replace(plan, resident=most if hardware.caps_registers else 1)
        draft.absorbed = [context.handles[stage.name] for stage in context.followers]
        how = {"tiles": asdict(tiles), "warps": asdict(plan), "parts": parts}
        draft.rewrite(["chunk_recurrence", draft.block, draft.absorbed, how], [])
        return None


def chunkable(
    recurrence: Recurrence | None, hardware: Hardware, intrinsics: Sequence[Intrinsic]
) -> Chunkable | str:
    """Or why it is not."""
    if recurrence is None or not recurrence.sums:
        return "it is no recurrence whose state a sum reads"
    if isinstance(found := find_matrices(recurrence), str):
        return found
    if not hardware.is_gpu:
        return "chunks are derived only for a GPU"
    if found.step.extent < _FEWEST_STEPS or found.channel.extent > _MOST_CHANNELS:
        return f"it has under {_FEWEST_STEPS} steps, or a state of over {_MOST_CHANNELS} channels"

    def has_room(intrinsic: Intrinsic) -> bool:
        tiles = _tiles(found, intrinsic, *map(min, _sides(found, intrinsic)))
        plan = Warps(intrinsic.name, 256 // intrinsic.lanes, stages=2)
        return _tally(_skeleton(found, tiles), plan, intrinsic, 1).excess(hardware) is None

    fitting = [x for x in intrinsics if x.requires <= hardware.features and _fits(found, x)]
    if roomy := list(filter(has_room, fitting)):
        return Chunkable(found, roomy)
    return "no chunk fits in shared memory" if fitting else "no intrinsic multiplies its dtypes"


def _fits(found: MatrixRecurrence, intrinsic: Intrinsic) -> bool:
    """It may round the state only as the function rounds its results."""
    operands, dtype = (intrinsic.a, intrinsic.b, intrinsic.c), intrinsic.a.dtype
    if (
        intrinsic.roles
        or intrinsic.is_encoded
        or not all(isinstance(x.fragment, Layout) for x in operands)
    ):
        return False
    if (intrinsic.b.dtype, intrinsic.c.dtype) != (dtype, found.dtype):
        return False
    results = {ir.element_type(x.store.buffer) for x in found.outputs if x.when is When.EVERY}
    factors = [[x.key, x.value] for x in found.matrices] + [x.query for x in found.queries]
    sides = {found.channel.var, found.column.var}
    given = (x for x in ir.loads(factors) if found.step.var in (y := ir.variables(x)) and y & sides)
    is_held = all(dtypes.holds(dtype, x) for x in map(ir.dtype_of, given) if dtypes.is_float(x))
    return dtype == found.dtype or (results == {dtype} and dtypes.size(dtype) == 2 and is_held)


def _choose_intrinsic(draft: Draft, intrinsics: list[Intrinsic]) -> Intrinsic:
    rounds = {each.name: each.a.dtype != each.c.dtype for each in intrinsics}
    is_quick = draft.choose("quick_math", sorted(set(rounds.values())), [True])
    usable = [each for each in intrinsics if rounds[each.name] == is_quick]
    fastest = max(each.rate for each in usable)
    by_name = {each.name: each for each in usable if 2 * each.rate >= fastest}
    return by_name[draft.choose("intrinsic", list(by_name))]


def _sides(found: MatrixRecurrence, intrinsic: Intrinsic) -> tuple[list[int], list[int]]:
    """The steps that a chunk may have, and the columns that a block may."""

    def sizes(unit: int, extent: int) -> list[int]:
        whole = [n for n in _SIDES if n % unit == 0]
        return [n for n in whole if n == whole[0] or n < 2 * extent]

    chunks = sizes(lcm(*intrinsic.shape), found.step.extent)
    return chunks, sizes(intrinsic.shape[1], found.column.extent)


def _tiles(found: MatrixRecurrence, intrinsic: Intrinsic, chunk: int, width: int) -> Tiles:
    unit = lcm(intrinsic.shape[0], intrinsic.shape[2])
    channels = -(-found.channel.extent // unit) * unit
    return Tiles(chunk, channels, width, intrinsic.a.dtype, intrinsic.c.dtype)


def _skeleton(found: MatrixRecurrence, tiles: Tiles) -> _Skeleton:
    (program,), _ = block_programs(found, tiles, 1)
    (operations,) = (run.operations for run in program.runs if run.counter is not None)
    factors = {tile for each in operations if each.kind == DOT for tile in each.reads}
    copied = {tile for each in operations if each.kind == COPY for tile in each.writes}
    sizes = {
        tile: ir.shape_of(tile)[0]
        * pitch_of(tile, tile in factors)
        * dtypes.size(ir.element_type(tile))
        for tile in program.tiles
        if tile.scope() == SHARED
    }

    def cost(each: Operation) -> _Cost:
        kind, loops, body = each
        touched = [x.source for x in ir.loads(body)] + [
            x.buffer for x in ir.find(body, tirx.BufferStore)
        ]
        slow = [x for x in ir.find(body, (Call, tirx.Div)) if not ir.is_choice(x)]
        return _Cost(
            kind,
            tuple(loops.values()),
            max((int(x.extent) for x in ir.find(body, tirx.For)), default=1),
            len(ir.find(body, Expr)) // 16 + 10 * len(slow),
            sum(dtypes.size(ir.element_type(x)) for x in touched if x in sizes),
        )

    stored = (x.store.buffer for x in found.outputs if x.when is When.EVERY)
    return _Skeleton(
        [list(map(cost, phase)) for phase in in_phases(operations)],
        sum(size + LINE_BYTES for size in sizes.values()) - sum(sizes[x] for x in copied),
        sum(sizes[tile] for tile in copied),
        sum(dtypes.size(ir.element_type(x)) for x in stored) * tiles.chunk * tiles.columns,
        len(found.matrices) * tiles.channels * tiles.columns,
    )


def _tally(skeleton: _Skeleton, plan: Warps, intrinsic: Intrinsic, chunks: int) -> ResourceEstimate:
    threads, size = plan.warps * intrinsic.lanes, dtypes.size(intrinsic.a.dtype)
    math = moves = 0.0
    latency, largest = _PHASE_CYCLES * len(skeleton.phases), 0
    for cost in (each for phase in skeleton.phases for each in phase):
        rows, columns, *depth = cost.shape
        if cost.kind == DOT:
            down, across = warp_grid(cost.shape, intrinsic.shape, plan.warps)
            math += prod(cost.shape) / intrinsic.rate / min(1, down * across / 4)
            moves += (rows * across + columns * down) * depth[0] * size / LINE_BYTES
            largest = max(largest, rows * columns // (down * across * intrinsic.lanes))
            continue
        elements = rows * columns * cost.steps
        math += elements * cost.operations / LINE_BYTES / (8 if cost.kind == COPY else 1)
        moves += elements * cost.shared_bytes / LINE_BYTES * (2 if cost.steps > 1 else 1)
        latency += _STEP_CYCLES * cost.steps * -(-rows * columns // threads) * (cost.steps > 1)
    return ResourceEstimate(
        threads=threads,
        registers=64 + 2 * largest + skeleton.state // threads,
        tile_bytes=skeleton.held_bytes + plan.stages * skeleton.copied_bytes,
        math_cycles=chunks * math,
        move_cycles=chunks * moves,
        loaded_bytes=chunks * skeleton.copied_bytes,
        stored_bytes=chunks * skeleton.stored_bytes,
        waits=2 + chunks * (latency + 100 * (plan.stages == 2)) / LATENCY_CYCLES,
        approximate=intrinsic.approximate,
        notes={CARRIED: skeleton.state, "trips": chunks, "phases": len(skeleton.phases)},
    )


def _tally_rest(usage: ResourceEstimate, context: StageContext, tiles: Tiles, parts: int) -> None:
    """The kernel that sums up the parts does about half of the work again."""
    hardware = context.hardware
    usage.side_cycles = LAUNCH_CYCLES + streaming_cycles(sum(context.traffic), hardware) / 4
    if parts > 1:
        for name in ("math_cycles", "move_cycles", "loaded_bytes", "waits"):
            setattr(usage, name, getattr(usage, name) * 1.6)
        usage.waits += parts
        usage.side_cycles += LAUNCH_CYCLES + streaming_cycles(
            usage.blocks * tiles.channels * tiles.columns * 16, hardware
        )
