"""The rule for contractions with work between them, whose middle never leaves the chip."""

from dataclasses import dataclass, replace
from typing import Any

from autosched.analysis.chain import Chain
from autosched.hardware import Hardware
from autosched.intrinsics import Described, Intrinsic, Operand
from autosched.layout import Layout
from autosched.layout.banks import SWIZZLE_PERIOD_BYTES
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.estimate import LAUNCH_CYCLES, ResourceEstimate
from autosched.rules.protocol import Declined
from autosched.rules.roles import kept_registers
from autosched.rules.tiles import registers_for
from autosched.rules.vector_chains import choose_strips, fitting_vectors
from autosched.steps.chain import ChainPlan
from autosched.tir import dtypes, ir

_WIDEST = 256
"""A block holds the whole depth of the first product, and every column of the second."""
_KEYS = (16, 32, 64, 80, 96, 128, 160, 192, 256)
_PRODUCER_REGISTERS = 40
_CYCLES_A_SCORE = 1 / 14
_ITERATION_CYCLES = 120


@dataclass(frozen=True)
class Chaining:
    """Keep a tile of the first product in registers, as the operand of the second."""

    def apply(self, draft: Draft) -> Declined | None:
        chain = draft.context.chain
        if chain is None or draft.steps:
            return Declined("it starts no chain of two contractions")
        pairs = draft.context.remembered(
            "pairs", lambda: fitting_pairs(chain, draft.hardware, draft.context.intrinsics)
        )
        fastest = max(pairs, key=lambda name: pairs[name][0].rate)
        first, second = pairs[draft.choose("intrinsic", list(pairs), [fastest])]
        if draft.hardware.is_gpu:
            plan = _choose_tiles(draft, chain, first, second)
            draft.usage = usage = _tally(chain, plan, first, second, draft.hardware)
            plan = (_choose_roles if first.roles else _choose_pipeline)(draft, chain, plan, first)
            usage.notes |= {"keys": plan.keys, "rows": plan.groups * plan.repeats * first.shape[0]}
        else:
            plan = choose_strips(draft, chain, first)
        handles = [draft.context.handles[stage.name] for stage in chain.stages]
        last = draft.context.handles[chain.second.name]
        draft.absorbed = handles[1:]
        draft.rewrite(["fuse_chain", last, [x for x in handles if x != last], plan.as_logged()], [])
        return None


def fitting_pairs(
    chain: Chain, hardware: Hardware, intrinsics: tuple[Intrinsic, ...]
) -> dict[str, tuple[Intrinsic, Intrinsic]]:
    """By the first one's name: those whose second takes the first's sums in the same lanes."""
    types = [(ir.dtype_of(x.a.value), ir.dtype_of(x.b.value)) for x in chain.firsts]
    c, widths = ir.dtype_of(chain.c.value), [x.depth.extent for x in chain.firsts]
    pairs: dict[str, tuple[Intrinsic, Intrinsic]] = {}
    if max(*widths, chain.column.extent) > _WIDEST:
        return pairs
    # Unless 64 rows and two stages of 32 keys fit, a further product is better read from memory.
    elements = 64 * (2 * chain.depth + chain.column.extent)
    if len(widths) > 1 and elements * dtypes.size(c) > hardware.tile_bytes:
        return pairs
    if not hardware.is_gpu:
        return {each.name: (each, each) for each in fitting_vectors(chain, hardware, intrinsics)}

    def fits(intrinsic: Intrinsic, left: str, right: str) -> bool:
        plain = (
            not (intrinsic.short_sums or intrinsic.approximate) and intrinsic.c.dtype == "float32"
        )
        turns = len(intrinsic.a.orders) == len(intrinsic.b.orders) == 2
        return plain and turns and intrinsic.mismatch(left, right, "float32", hardware) is None

    def lanes(operand: Operand) -> Any:
        return operand.fragment.lane_bits if isinstance(operand.fragment, Layout) else None

    for first in (
        each for each in intrinsics if all(fits(each, *x) for x in types) and lanes(each.c)
    ):
        for second in (each for each in intrinsics if fits(each, chain.weight_type, c)):
            alike = (
                lanes(second.a) == lanes(second.c) == lanes(first.c) and first.roles is second.roles
            )
            whole = second.shape[2] % first.shape[1] == 0
            as_wide = dtypes.size(first.b.dtype) == dtypes.size(second.b.dtype)
            in_place = not first.roles or isinstance(first.a.fragment, Described)
            if alike and whole and as_wide and in_place:
                pairs.setdefault(first.name, (first, second))
    return pairs


def _choose_tiles(draft: Draft, chain: Chain, first: Intrinsic, second: Intrinsic) -> ChainPlan:
    atoms, unit = -(-chain.row.extent // first.shape[0]), second.shape[2]
    repeats = draft.choose("repeat_rows", [1, 2] if atoms > 1 else [1], [1])
    counts = [n for n in ((1, 2, 3) if first.roles else (1, 2, 4, 8)) if (n - 1) * repeats < atoms]
    groups = draft.choose("group_rows", counts, [2 if first.roles else 4])
    sizes = [
        n
        for n in _KEYS
        if n % unit == 0 and n // first.shape[1] in (first.widths or [n // first.shape[1]])
    ]
    sizes = [n for n in sizes if n == sizes[0] or n < 2 * chain.key.extent]
    keys = draft.choose("keys", sizes, [64, 128])
    widths = (n * second.shape[1] for n in second.widths or range(1, _WIDEST + 1))
    columns = next(n for n in widths if n >= chain.column.extent and n % unit == 0)
    blocks = chain.batch.extent * -(-atoms // (groups * repeats))
    most = min(8 * draft.hardware.cores // blocks, chain.key.extent // keys // 2)
    is_idle = blocks < 2 * draft.hardware.cores
    parts = draft.choose(
        "split_k",
        [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if n == 1 or (is_idle and n <= most)],
    )
    bands = [n for n in (1, 2, 4, 8, 16, 32, 64) if chain.batch.extent * parts % n == 0]
    depth, *further = (-(-x.depth.extent // first.shape[2]) * first.shape[2] for x in chain.firsts)
    return ChainPlan(
        first.name,
        second.name,
        groups,
        repeats,
        keys,
        depth=depth,
        further_depths=further,
        columns=columns,
        stages=2,
        quick=draft.choose("quick_math", [True, False] if first.quick else [False], [True]),
        store="direct",
        parts=parts,
        band=draft.choose(
            "band", bands if chain.masks and blocks > chain.batch.extent else [1], [8, 16]
        ),
    )


def _tally(
    chain: Chain, plan: ChainPlan, first: Intrinsic, second: Intrinsic, hardware: Hardware
) -> ResourceEstimate:
    rows, size = plan.groups * plan.repeats * first.shape[0], dtypes.size(first.a.dtype)
    keys = -(-chain.key.extent // (plan.keys * plan.parts)) * plan.keys
    sums = plan.repeats * (len(plan.depths) * plan.keys + plan.columns) // first.shape[1]
    depth = sum(plan.depths)
    reads = keys * (depth + plan.columns) * size
    return ResourceEstimate(
        blocks=chain.batch.extent * plan.parts * -(-chain.row.extent // rows),
        threads=plan.groups * first.lanes,
        registers=registers_for(first.c, sums, hardware) + 40,
        tile_bytes=rows * depth * size,
        math_cycles=rows * keys * (depth + plan.columns) / first.rate,
        move_cycles=reads * plan.groups * (plan.repeats if first.roles else 1) / 128,
        loaded_bytes=reads + rows * depth * size,
        stored_bytes=rows * plan.columns * size,
        side_cycles=LAUNCH_CYCLES * (plan.parts > 1),
        notes={
            "between": rows * keys * _CYCLES_A_SCORE * (1 if plan.quick else 2),
            "trips": keys / plan.keys,
        },
    )


def _choose_pipeline(draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic) -> ChainPlan:
    usage, stage_bytes = draft.usage, _stage_bytes(plan, first)
    most = (draft.hardware.tile_bytes - usage.tile_bytes) // stage_bytes
    stages = draft.choose("stages", [n for n in (2, 3, 4) if n <= most])
    usage.tile_bytes += stages * stage_bytes
    usage.math_cycles += usage.notes["between"]
    usage.waits += usage.notes["trips"] * 0.3
    resident = min(usage.resident(draft.hardware), -(-usage.blocks // draft.hardware.cores))
    return replace(plan, stages=stages, resident=draft.choose("resident", sorted({1, resident})))


def _choose_roles(draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic) -> ChainPlan:
    assert first.roles is not None
    usage, hardware, stage_bytes = draft.usage, draft.hardware, _stage_bytes(plan, first)
    bulk = draft.choose(first.roles.bulk.name, [True, False], [True])
    # Exact division is a subroutine, across which no instruction stays in the background.
    overlap = draft.choose(
        "overlap", [False, True] if plan.quick or not chain.divides else [False], [True]
    )
    ping_pong = draft.choose("ping_pong", [False, True] if overlap and plan.groups > 1 else [False])
    usage.threads += first.lanes
    # The last tile's weights stay while the next one's scores are masked.
    usage.registers += (
        overlap * plan.repeats * (plan.keys // 4 + plan.keys // 16 * bool(chain.masks))
    )
    resident = draft.choose(
        "resident", [1, 2] if plan.groups == 1 and usage.blocks > hardware.cores else [1]
    )
    alike = hardware.register_limit(usage.threads, resident)
    gained = hardware.registers_after_sharing(
        usage.threads, resident, first.lanes, _PRODUCER_REGISTERS
    )
    widest = max(plan.keys, plan.columns) // 2
    if kept_registers(draft, resident, widest, first.lanes, _PRODUCER_REGISTERS) is None:
        raise Infeasible("its sums need too many registers")
    slots = hardware.cores * resident
    persistent = draft.choose(
        "persistent", [False, True] if usage.blocks > slots else [False], [True]
    )
    is_uneven = persistent and bool(chain.masks)
    on_demand = draft.choose("on_demand", [False, True] if is_uneven else [False], [True])
    usage.math_cycles *= 1.15 if is_uneven and not on_demand else 1
    ways = ["direct"] if plan.parts > 1 else ["direct", "staged"]
    is_box = (
        bulk and plan.parts == 1 and 0 < chain.box_dimensions <= first.roles.bulk.max_dimensions
    )
    ways += [first.roles.bulk.name] * is_box
    store = draft.choose("store", ways, ways[-1:])
    store_bytes = (
        {"direct": 0, "staged": 4 * plan.columns}.get(store, 2 * 128) * first.shape[0] * plan.groups
    )
    usage.tile_bytes += store_bytes + 4 * SWIZZLE_PERIOD_BYTES
    room = hardware.tile_bytes_each(resident)
    stages = draft.choose(
        "stages", [n for n in (2, 3, 4, 6) if usage.tile_bytes + n * stage_bytes <= room]
    )
    usage.tile_bytes += stages * stage_bytes
    hidden = 1 - 0.5 ** (plan.groups * resident - 1 + overlap + ping_pong / 2)
    each_iteration = _ITERATION_CYCLES * (plan.groups * plan.repeats + 2 * (not bulk))
    usage.math_cycles += (
        usage.notes["between"] * (1 - hidden) + usage.notes["trips"] * each_iteration
    )
    # Blocks that run together should share keys, yet end on short tiles.
    usage.math_cycles *= 1 + 0.01 * abs(plan.band.bit_length() - 5) * bool(chain.masks)
    usage.waits, usage.registers = (0.5 if persistent else 4) + 4 * (store == "direct"), alike
    return replace(
        plan,
        stages=stages,
        store=store,
        bulk=bulk,
        overlap=overlap,
        ping_pong=ping_pong,
        grid=slots if persistent else 0,
        on_demand=on_demand,
        resident=resident,
        producer_registers=_PRODUCER_REGISTERS if alike < gained else 0,
    )


def _stage_bytes(plan: ChainPlan, first: Intrinsic) -> int:
    return plan.keys * (sum(plan.depths) + plan.columns) * dtypes.size(first.b.dtype)
