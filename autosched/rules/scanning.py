"""The rule for a loop that carries a few scalars along each row."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import gcd, inf, prod
from typing import NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, Var

from autosched.analysis import Axis
from autosched.analysis.recurrence import Recurrence, When
from autosched.analysis.scan import find_folds, is_scan
from autosched.hardware import Hardware
from autosched.layout.banks import LINE_BYTES, SECTOR_BYTES
from autosched.rules.draft import Draft, powers_up_to
from autosched.rules.estimate import (
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    ResourceEstimate,
    streaming_cycles,
)
from autosched.rules.protocol import Declined
from autosched.steps.scan import ScanPlan, words_of
from autosched.tir import dtypes, ir, symbolic

CARRIED = "carried"
"""Among the notes of a recurrence's kernel: the words of state that a row or a block carries."""
_MOST_POINTS, _MOST_WORK = 64, 6000
"""Elements, and operations, unrolled in one thread."""
_FEW_REGISTERS = 72
_IDLE_SHARE, _LOOK_BACK_CYCLES = 0.15, 200
_ROUND_TRIP_CYCLES = 1600
"""To main memory, while it is busy."""


class _Stream(NamedTuple):
    """An access that moves with the steps."""

    size: int
    bytes: int
    stored: bool
    strides: tuple[float, ...]
    """Along each axis of the rows, and then along the steps."""


@dataclass(frozen=True)
class _Shape:
    order: list[int]
    rows: list[int]
    steps: int
    streams: list[_Stream]
    words: int
    """In a total; 0 if the steps must be taken in order."""
    operations: int

    @property
    def steps_first(self) -> bool:
        """Whether most of its bytes lie closer along the steps than along the rows."""
        leads = (x.bytes * (-1) ** (0 < x.strides[-2] < x.strides[-1]) for x in self.streams)
        return not self.rows or sum(leads) >= 0


@dataclass(frozen=True)
class Scanning:
    """Share a row's steps among threads, warps and blocks, where they compose."""

    def apply(self, draft: Draft) -> Declined | None:
        return Declined("no loop of its carries a state")

    def apply_irregular(self, draft: Draft) -> Declined | None:
        context, found = draft.context, draft.context.recurrence
        if draft.steps or found is None or not is_scan(found):
            return Declined("it is no untouched loop that carries scalars along its rows")
        shape = context.remembered("scan", lambda: _read_shape(found))
        if draft.hardware.is_gpu:
            plan = _choose_threads(draft, shape)
            draft.usage = _tally_threads(shape, plan, draft.hardware)
            plan = replace(plan, resident=_choose_resident(draft))
        else:
            plan = _choose_tasks(draft, shape)
            draft.usage = _tally_tasks(shape, plan, draft.hardware)
        draft.absorbed = [context.handles[stage.name] for stage in context.followers]
        draft.rewrite(
            ["scan", draft.block, draft.absorbed, {"order": shape.order, **asdict(plan)}], []
        )
        return None


def _read_shape(found: Recurrence) -> _Shape:
    stepped = [[x.update for x in found.states], [x[1:] for x in found.stored(When.EVERY)]]
    accesses = [(x.source, x.indices, False) for x in ir.loads(stepped)]
    accesses += [(x.store.buffer, x.store.indices, True) for x in found.stored(When.EVERY)]
    distinct = {tvm_ffi.StructuralKey([x, y, z]): (x, y, z) for x, y, z in accesses}.values()
    streams = [
        _Stream(dtypes.size(ir.element_type(buffer)), ir.bytes_of(buffer), stored, strides)
        for buffer, indices, stored in distinct
        if (strides := strides_of(buffer, indices, [*found.axes, found.step]))[-1]
    ]
    main = max(streams, key=lambda x: x.bytes, default=None)
    order = sorted(range(len(found.axes)), key=lambda n: -(main.strides[n] or inf) if main else n)
    streams = [x._replace(strides=(*(x.strides[n] for n in order), x.strides[-1])) for x in streams]
    folds = find_folds(found)
    slow = [x for x in ir.find(stepped, (Call, tirx.Div)) if not ir.is_choice(x)]
    return _Shape(
        order,
        [found.axes[n].extent for n in order],
        found.step.extent,
        streams,
        0 if isinstance(folds, str) else words_of(folds),
        len(ir.find(stepped, Expr)) // 8 + 12 * len(slow),
    )


def strides_of(
    buffer: ir.Buffer, indices: Sequence[ir.Expr], axes: Sequence[Axis]
) -> tuple[float, ...]:
    """In elements, at the second step of each axis. A gather's are infinite."""
    analyzer, offset = ir.analyzer_over({}), ir.flat_offset(buffer, indices)

    def stride(var: Var) -> float:
        ones = {axis.var: 1 for axis in axes}
        gap = analyzer.simplify(
            ir.substitute(offset, ones) - ir.substitute(offset, ones | {var: 0})
        )
        return inf if (step := ir.as_extent(gap)) is None else abs(symbolic.sampled(step))

    return tuple(stride(axis.var) for axis in axes)


def _choose_threads(draft: Draft, shape: _Shape) -> ScanPlan:
    hardware, steps, steps_first = draft.hardware, shape.steps, shape.steps_first
    vector = hardware.vector_bytes // min((x.size for x in shape.streams), default=4)
    most = max(1, min(_MOST_POINTS, _MOST_WORK // (shape.operations + 4)))
    last = 1 if steps_first else shape.rows[-1]
    patches = [n for n in powers_up_to(min(vector, most)) if last % n == 0]
    patch = draft.choose("patch_0", patches, patches[-1:])
    widths = [
        n
        for n in powers_up_to(min(2 * vector if steps_first else 32, most // patch))
        if n < 2 * steps
    ]
    width = draft.choose("width", widths, [vector] if steps_first else [4, 8])
    rows, runs = prod(shape.rows) // patch, -(-steps // width)
    counts = [n for n in powers_up_to(hardware.max_threads // 2) if n < 2 * runs]
    across = draft.choose("across", counts if shape.words else [1])
    sizes = [n for n in powers_up_to(hardware.max_threads // 2) if n >= max(across, hardware.lanes)]
    sizes = [n for n in sizes if n == sizes[0] or n < 2 * rows * across]
    teams = draft.choose("threads", sizes, [128, 256]) // across
    counts = [n for n in powers_up_to(most // (patch * width)) if n == 1 or n * across < 2 * runs]
    passes = draft.choose("passes", counts if steps_first else [1])
    plan = ScanPlan(patch, teams, across, width, passes, steps_first)
    may_wait = hardware.kind == "cuda" and across >= 8 and steps > plan.tile
    is_idle = rows * across < hardware.cores * hardware.threads_per_core
    return replace(
        plan, look_back=draft.choose("look_back", [False, True][: 1 + (may_wait and is_idle)])
    )


def _choose_resident(draft: Draft) -> int:
    """Left alone, the compiler spends registers that a further block on the core could have had."""
    usage, hardware = draft.usage, draft.hardware
    most = min(usage.resident(hardware), -(-usage.blocks // hardware.cores))
    resident = draft.choose("resident", sorted({1, most if hardware.caps_registers else 1}))
    if resident == 1 and usage.registers > _FEW_REGISTERS:
        usage.registers = min(
            usage.registers * 4 // 3, max(usage.registers, hardware.register_limit(usage.threads))
        )
    return resident


def _tally_threads(shape: _Shape, plan: ScanPlan, hardware: Hardware) -> ResourceEstimate:
    tiles, threads = -(-shape.steps // plan.tile), plan.teams * plan.across
    iterations, points = 1 if plan.look_back else tiles, plan.patch * plan.passes * plan.width
    levels = len(plan.levels(shape.steps)) if plan.look_back else 0
    in_warp = max(1, min(plan.across, hardware.lanes // (1 if plan.steps_first else plan.teams)))
    rounds, warps, words = in_warp.bit_length() - 1, plan.across // in_warp, max(1, shape.words)
    meetings = (plan.passes + levels) * rounds * 5 + (1 + levels) * (warps - 1) * 3
    operations = 40 + points * (shape.operations + 2 * words) + meetings * plan.patch * words
    held = sum(x.size for x in shape.streams if not x.stored) / 4
    usage = ResourceEstimate(
        blocks=-(-prod(plan.patches(shape.rows)) // plan.teams) * (tiles // iterations),
        threads=threads,
        registers=int(
            24
            + points * max(held, words * (plan.across > 1))
            + plan.patch * words * (plan.passes + 3 + 2 * levels)
        ),
        math_cycles=iterations * operations * threads / hardware.lanes / 4,
        notes={CARRIED: words, "trips": iterations, "points": points},
    )
    wasted = 0.0
    for stream in shape.streams:
        own, lanes = (plan.width, in_warp) if plan.steps_first else (plan.patch, plan.teams)
        extent = shape.steps if plan.steps_first else shape.rows[-1]
        is_dense = stream.strides[-1 if plan.steps_first else -2] <= 1
        vector = gcd(hardware.vector_bytes // stream.size, own, extent) if is_dense else 1
        run = min(own * lanes, extent) * stream.size if is_dense else stream.size
        run = LINE_BYTES if is_dense and own * lanes >= extent else run
        lines = (
            hardware.lanes * (own * stream.size if is_dense else LINE_BYTES) / min(run, LINE_BYTES)
        )
        accesses = iterations * points / vector * threads / hardware.lanes
        usage.move_cycles += accesses * (min(lines, hardware.lanes) + 2)
        moved: float = iterations * points * threads * stream.size
        # A store that fills only part of each sector costs the cache all of it.
        is_partial = stream.stored and vector < own
        moved *= max(1, SECTOR_BYTES / run, min(own / vector, 4) if is_partial else 1)
        usage.stored_bytes += moved * stream.stored
        usage.loaded_bytes += moved * (not stream.stored)
        wasted += stream.bytes * (1 + 0.1 * (max(1, 2 * LINE_BYTES / run) - 1) * (run < LINE_BYTES))
    latency = _ROUND_TRIP_CYCLES + levels * LATENCY_CYCLES + 3 * operations
    usage.waits = iterations * latency / LATENCY_CYCLES
    usage.side_cycles = LAUNCH_CYCLES * (1 + plan.look_back) + streaming_cycles(wasted, hardware)
    # On an H100, memory idles while blocks look back: for each level, and more for small tiles.
    usage.side_cycles += levels * streaming_cycles(wasted, hardware) * _IDLE_SHARE
    usage.side_cycles += levels * usage.blocks / hardware.cores * _LOOK_BACK_CYCLES
    return usage


def _choose_tasks(draft: Draft, shape: _Shape) -> ScanPlan:
    patches = powers_up_to(
        min(4 if shape.steps_first else 1024, shape.rows[-1] if shape.rows else 1)
    )
    return ScanPlan(draft.choose("patch_0", patches))


def _tally_tasks(shape: _Shape, plan: ScanPlan, hardware: Hardware) -> ResourceEstimate:
    """A step waits for the one before it, and a cache line that is left early comes again."""
    lanes = 1 if shape.steps_first else min(plan.patch, hardware.vector_bytes // 4)
    moved = [0.0, 0.0]
    for stream in shape.streams:
        run = plan.patch * stream.size
        moved[stream.stored] += shape.steps * (run + 4 * LINE_BYTES * (not shape.steps_first))
    return ResourceEstimate(
        blocks=prod(plan.patches(shape.rows)),
        math_cycles=shape.steps * (4 + plan.patch * (1 + shape.operations) / lanes),
        loaded_bytes=moved[False],
        stored_bytes=moved[True],
        waits=0,
        notes={CARRIED: max(1, shape.words)},
    )
