"""The rule for contractions with work between them, whose middle never leaves the chip."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from autosched.analysis.chain import Chain
from autosched.analysis.sharing import heads_sharing_keys, keys_holding_values, with_heads_as_rows
from autosched.hardware import Hardware
from autosched.intrinsics import Described, Intrinsic, Operand
from autosched.layout import Layout
from autosched.layout.banks import SWIZZLE_PERIOD_BYTES
from autosched.rules import merging
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.estimate import LAUNCH_CYCLES, ResourceEstimate
from autosched.rules.protocol import Declined
from autosched.rules.roles import kept_registers
from autosched.rules.tiles import registers_for
from autosched.rules.vector_chains import choose_strips, fitting_vectors
from autosched.steps.chain_plan import ChainPlan
from autosched.tir import dtypes, ir

Answer = TypeVar("Answer")
_WIDEST = 256
"""A block holds the first product's whole depth, and a group so many of the second's columns."""
_DEEPEST = 576
"""Under a softmax or a mask, where fusing saves most. Two groups then share the columns."""
_FEW_ROWS = 64
_KEYS = (16, 32, 64, 80, 96, 128, 160, 192, 256)
_PRODUCER_REGISTERS = 40
_ROOMIER = 16
"""With the totals in tensor memory, consumers can spare producers so many more."""
_CYCLES_A_SCORE = 1 / 14
_ITERATION_CYCLES = 120
_BESIDE_SCORES = 24
"""The registers of weights on their way to tensor memory."""


@dataclass(frozen=True)
class Chaining:
    """Keep a tile of the first product in registers, as the operand of the second."""

    def apply(self, draft: Draft) -> Declined | None:
        chain = draft.context.chain
        if chain is None or draft.steps:
            return Declined("it starts no chain of two contractions")
        pairs = draft.context.remembered(
            "pairs", partial(fitting_pairs, chain, draft.hardware, draft.context.intrinsics)
        )
        fastest = max(pairs, key=lambda name: pairs[name][0].rate)
        first, second = pairs[draft.choose("intrinsic", list(pairs), [fastest])]
        if draft.hardware.is_gpu:
            heads, shared = draft.context.remembered("heads", partial(_sharing_keys, chain))
            heads = heads if heads and draft.unless_pinned("share_keys") else 0
            chain = shared if heads else chain
            plan = replace(_choose_tiles(draft, chain, first, second), heads=heads)
            draft.usage = usage = _tally(chain, plan, first, second, draft.hardware)
            if chain.partners:
                plan = _with_partners(draft, chain, plan, first)
            if first.roles:
                plan = _choose_roles(draft, chain, plan, first, second)
            else:
                plan = _choose_pipeline(draft, chain, plan, first)
            if chain.row.extent < _FEW_ROWS:
                usage.slowdown *= _decoding_slowdown(draft, chain, plan, first)
            usage.notes |= {"keys": plan.keys, "rows": plan.groups * plan.repeats * first.shape[0]}
        else:
            plan = choose_strips(draft, chain, first, second)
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
    if chain.partners and (is_wide(chain) or any(is_wide(x.alone) for x in chain.partners)):
        return pairs
    if is_wide(chain):
        is_worthwhile = hardware.is_gpu and bool(chain.online.shift or chain.masks)
        # The least that a block holds: 16 rows, and two stages of 16 keys.
        least = 16 * (3 * chain.depth + 2 * chain.column.extent) * dtypes.size(c)
        is_small = max(widths) <= _DEEPEST and chain.column.extent <= 2 * _WIDEST
        if not (is_worthwhile and is_small and least <= hardware.tile_bytes):
            return pairs
    # Unless 64 rows and two stages of 32 keys fit, a further product is better read from memory.
    elements = 64 * (2 * chain.depth + chain.column.extent)
    if len(widths) > 1 and elements * dtypes.size(c) > hardware.tile_bytes:
        return pairs
    if not hardware.is_gpu:
        return fitting_vectors(chain, hardware, intrinsics)

    def fits(intrinsic: Intrinsic, left: str, right: str) -> bool:
        plain = (
            not (intrinsic.short_sums or intrinsic.approximate) and intrinsic.c.dtype == "float32"
        )
        plain &= intrinsic.blocks == 1 and not (intrinsic.memory and is_wide(chain))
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
            has_room = not chain.partners or merging.suits(chain, first, second, hardware)
            if alike and whole and as_wide and in_place and has_room:
                pairs.setdefault(first.name, (first, second))
    return pairs


def is_wide(chain: Chain) -> bool:
    return max(chain.column.extent, *(x.depth.extent for x in chain.firsts)) > _WIDEST


def _sharing_keys(chain: Chain) -> tuple[int, Chain]:
    """The heads that can fill a tile's spare rows, or 0; and the chain in which they do."""
    heads = heads_sharing_keys(chain) if chain.row.extent < _FEW_ROWS and not chain.partners else 1
    shared = with_heads_as_rows(chain, heads) if heads > 1 else None
    return (heads, shared) if shared else (0, chain)


def _has_lengths(chain: Chain) -> bool:
    """Whether what a batch loads decides how many keys it sees."""
    loads = ir.loads([condition for condition, _ in chain.masks])
    return any(chain.key.var not in ir.variables(load) for load in loads)


def _is_paged(chain: Chain) -> bool:
    """Whether a table says where each run of keys lies."""
    streamed = ir.loads([chain.c.value, *(first.b.value for first in chain.firsts)])
    return chain.key.var in ir.variables([ir.loads(list(load.indices)) for load in streamed])


def _choose_tiles(draft: Draft, chain: Chain, first: Intrinsic, second: Intrinsic) -> ChainPlan:
    atoms, unit = -(-chain.row.extent // first.shape[0]), second.shape[2]
    halves = chain.column.extent > _WIDEST
    repeats = draft.choose("repeat_rows", [1, 2] if atoms > 1 and not halves else [1], [1])
    counts = [n for n in ((1, 2, 3) if first.roles else (1, 2, 4, 8)) if (n - 1) * repeats < atoms]
    counts = counts[:1] if halves and first.roles else counts
    groups = draft.choose("group_rows", counts, [2 if first.roles else 4])
    sizes = [
        n
        for n in _KEYS
        if n % unit == 0 and n // first.shape[1] in (first.widths or [n // first.shape[1]])
    ]
    sizes = [n for n in sizes if merging.can_share(chain, first, groups, n)]
    sizes = [n for n in sizes if n == sizes[0] or n < 2 * chain.key.extent]
    keys = draft.choose("keys", sizes, [64, 128])

    def covering(extent: int) -> int:
        widths = (n * second.shape[1] for n in second.widths or range(1, _WIDEST + 1))
        return next(n << halves for n in widths if n % unit == 0 and n << halves >= extent)

    columns = covering(chain.column.extent)
    blocks = chain.batch.extent * -(-atoms // (groups * repeats))
    # With one tile a batch, the longest would keep its core busy long after the others.
    is_uneven = blocks == chain.batch.extent and _known(draft, _has_lengths, chain)
    most = min((8 << is_uneven) * draft.hardware.cores // blocks, chain.key.extent // keys // 2)
    is_idle = (is_uneven or blocks < 2 * draft.hardware.cores) and not chain.partners
    parts = draft.choose(
        "split_k",
        [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if n == 1 or (is_idle and n <= most)],
    )
    bands = [n for n in (1, 2, 4, 8, 16, 32, 64) if chain.batch.extent * parts % n == 0]
    depth, *further = (-(-x.depth.extent // first.shape[2]) * first.shape[2] for x in chain.firsts)
    holder = _known(draft, keys_holding_values, chain)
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
        halves=halves,
        height=first.shape[0] if first.memory or chain.partners else 0,
        further_columns=[
            merging.crossing_columns(chain, first) if x.crosses else covering(x.column.extent)
            for x in chain.partners
        ],
        values_in_keys=holder is not None and columns <= [depth, *further][holder],
        band=draft.choose(
            "band", bands if chain.masks and blocks > chain.batch.extent else [1], [8, 16]
        ),
    )


def _tally(
    chain: Chain, plan: ChainPlan, first: Intrinsic, second: Intrinsic, hardware: Hardware
) -> ResourceEstimate:
    rows, size = plan.groups * plan.repeats * first.shape[0], dtypes.size(first.a.dtype)
    keys = -(-chain.key.extent // (plan.keys * plan.parts)) * plan.keys
    totals = 2 * first.shape[1] if first.memory else plan.repeats * _strip(plan)
    sums = (plan.repeats * len(plan.depths) * plan.keys + totals) // first.shape[1]
    depth = sum(plan.depths)
    # Without roles, both groups of a tile of rows compute its scores.
    width = (depth << (plan.halves and not first.roles)) + plan.columns
    reads = keys * width * size
    return ResourceEstimate(
        blocks=chain.batch.extent * plan.parts * -(-chain.row.extent // rows),
        threads=(plan.groups << plan.halves) * first.lanes,
        registers=registers_for(first.c, sums, hardware) + 40,
        tile_bytes=rows * depth * size,
        math_cycles=rows * keys * width / first.rate,
        move_cycles=reads * plan.groups * (plan.repeats if first.roles else 1) / 128,
        loaded_bytes=keys // plan.keys * _stage_bytes(chain, plan, first) + rows * depth * size,
        stored_bytes=rows * plan.columns * size,
        side_cycles=LAUNCH_CYCLES * (plan.parts > 1),
        notes={
            "between": rows * keys * _CYCLES_A_SCORE * (1 if plan.quick else 2),
            "trips": keys / plan.keys,
        },
    )


def _with_partners(draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic) -> ChainPlan:
    """In a causal gradient the rows are the keys, and the first of those take longest."""
    merging.tally(draft.usage, chain, plan, first, draft.hardware)
    is_uneven = bool(chain.masks) and draft.usage.blocks > chain.batch.extent
    ascending = draft.choose("ascending", [False, True] if is_uneven else [False], [True])
    draft.usage.slowdown *= 1.1 if is_uneven and not ascending else 1
    partners = [draft.context.handles[x.alone.second.name] for x in chain.partners]
    return replace(plan, partners=partners, ascending=ascending)


def _choose_pipeline(draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic) -> ChainPlan:
    usage, stage_bytes = draft.usage, _stage_bytes(chain, plan, first)
    most = (draft.hardware.tile_bytes - usage.tile_bytes) // stage_bytes
    stages = draft.choose("stages", [n for n in (2, 3, 4) if n <= most])
    usage.tile_bytes += stages * stage_bytes
    usage.math_cycles += usage.notes["between"]
    usage.waits += usage.notes["trips"] * 0.3
    resident = min(usage.resident(draft.hardware), -(-usage.blocks // draft.hardware.cores))
    return replace(plan, stages=stages, resident=draft.choose("resident", sorted({1, resident})))


def _choose_roles(
    draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic, second: Intrinsic
) -> ChainPlan:
    assert first.roles is not None
    usage, hardware, stage_bytes = draft.usage, draft.hardware, _stage_bytes(chain, plan, first)
    bulk = draft.choose(first.roles.bulk.name, [True, False], [True])
    # Exact division is a subroutine, across which no instruction stays in the background.
    may_overlap = (plan.quick or not chain.divides) and not chain.partners
    overlap = draft.choose("overlap", [False, True] if may_overlap else [False], [True])
    may_alternate = (overlap or bool(chain.partners)) and plan.groups > 1
    ping_pong = draft.choose("ping_pong", [False, True] if may_alternate else [False])
    usage.threads += first.lanes
    # The last tile's weights stay while the next one's scores are masked.
    usage.registers += (overlap and not first.memory) * (
        plan.repeats * (plan.keys // 4 + plan.keys // 16 * bool(chain.masks))
    )
    # A gradient's work on several products' scores needs more temporaries than a softmax.
    further = (len(plan.depths) - 1) * (overlap and not first.memory)
    usage.registers += further * plan.repeats * plan.keys // 8
    counts = [1, 2] if usage.threads == 2 * first.lanes and usage.blocks > hardware.cores else [1]
    if first.memory:
        # A mask keeps indices beside the scores, and an exact function its partial results.
        eighths = bool(chain.masks) + 4 * (not plan.quick and bool(first.quick))
        usage.registers += _BESIDE_SCORES + plan.repeats * plan.keys // 8 * eighths
        most = first.memory.blocks_on_core(_memory_columns(plan, first, second, overlap))
        counts = counts[:most]
    resident = draft.choose("resident", counts)
    kept = _PRODUCER_REGISTERS + _ROOMIER * bool(first.memory)
    alike = hardware.register_limit(usage.threads, resident)
    gained = hardware.registers_after_sharing(usage.threads, resident, first.lanes, kept)
    widest = 0 if first.memory else max(plan.keys, _strip(plan)) // 2
    if kept_registers(draft, resident, widest, first.lanes, kept) is None:
        raise Infeasible("its sums need too many registers")
    slots = hardware.cores * resident
    persistent = draft.choose(
        "persistent", [False, True] if usage.blocks > slots else [False], [True]
    )
    is_uneven = persistent and bool(chain.masks)
    on_demand = draft.choose("on_demand", [False, True] if is_uneven else [False], [True])
    usage.math_cycles *= 1.15 if is_uneven and not on_demand else 1
    ways = ["direct"] if plan.parts > 1 or chain.partners else ["direct", "staged"]
    stored = chain, *(x.alone for x in chain.partners if not x.crosses)
    is_box = bulk and plan.parts == 1
    is_box = is_box and all(0 < x.box_dimensions <= first.roles.bulk.max_dimensions for x in stored)
    ways += [first.roles.bulk.name] * is_box
    store = draft.choose("store", ways, ways[-1:])
    if chain.partners:
        counts = [2, 3, 4] if chain.crossing else [2] * (store != "direct")
        plan = replace(plan, slots=draft.choose("store_slots", counts) if counts else 0)
        inputs = _known(draft, merging.inputs_by_key, chain)
        usage.tile_bytes += merging.staging_bytes(plan, first, inputs)
    else:
        row_bytes = {"direct": 0, "staged": 4 * _strip(plan)}.get(store, 2 * 128)
        usage.tile_bytes += row_bytes * first.shape[0] * (plan.groups << plan.halves)
    # The barriers come first, and each kind of tile starts on a new period of the swizzle.
    is_tight = (plan.halves or chain.row.extent < _FEW_ROWS) and store != "staged"
    usage.tile_bytes += (1 if is_tight and plan.keys % 32 == 0 else 4) * SWIZZLE_PERIOD_BYTES
    if plan.halves:
        relayed = first.shape[0] * plan.keys * dtypes.size(first.a.dtype)
        usage.tile_bytes += relayed + 2 * 4 * first.lanes * len(chain.online.sums)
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
    if overlap and plan.values_in_keys and stages == 2:
        usage.slowdown *= 1.3  # Both stages are in use, so no load runs ahead.
    if plan.halves and plan.keys < 64:
        usage.slowdown *= 1.25  # Each instruction reads the deep queries again, for few keys.
    # Blocks that run together should share keys, yet end on short tiles.
    usage.math_cycles *= 1 + 0.01 * abs(plan.band.bit_length() - 5) * bool(chain.masks)
    usage.waits, usage.registers = (0.5 if persistent else 4) + 4 * (store == "direct"), alike
    return replace(
        plan,
        stages=stages,
        store=store,
        bulk=bulk,
        paged=bulk and _known(draft, _is_paged, chain),
        overlap=overlap,
        ping_pong=ping_pong,
        grid=slots if persistent else 0,
        on_demand=on_demand,
        resident=resident,
        producer_registers=kept if alike < gained else 0,
    )


def _memory_columns(plan: ChainPlan, first: Intrinsic, second: Intrinsic, overlap: bool) -> int:
    """Of a block. Unless the next scores are already being summed, weights take their place."""
    scores, _ = first.memory_columns((plan.repeats, plan.keys // first.shape[1]), 0)
    repeats, steps = (plan.repeats, plan.columns // second.shape[1]), plan.keys // second.shape[2]
    totals, weights = second.memory_columns(repeats, steps)
    return plan.groups * (len(plan.depths) * scores + totals + weights * overlap)


def _decoding_slowdown(draft: Draft, chain: Chain, plan: ChainPlan, first: Intrinsic) -> float:
    """With few rows, latencies count: of an iteration, of a lone block, and of adding many parts.
    So do uneven lengths, if they are dealt out in turns."""
    is_dealt = plan.grid and not plan.on_demand and _known(draft, _has_lengths, chain)
    is_shallow = not first.roles or (plan.keys < 64 <= chain.key.extent and not plan.halves)
    idle = max(0, 1 - 2 * draft.usage.blocks / draft.hardware.cores)
    alone = idle * min(1, chain.key.extent / plan.parts / 1024)
    return (
        (1 + 0.12 * is_shallow) * (1 + alone) * (1 + plan.parts / 200) * (1.15 if is_dealt else 1)
    )


def _stage_bytes(chain: Chain, plan: ChainPlan, first: Intrinsic) -> int:
    values = (0 if plan.values_in_keys else plan.columns) + merging.streamed_columns(chain, plan)
    return plan.keys * (sum(plan.depths) + values) * dtypes.size(first.b.dtype)


def _strip(plan: ChainPlan) -> int:
    """One group's columns."""
    return plan.columns >> plan.halves


def _known(draft: Draft, question: Callable[[Chain], Answer], chain: Chain) -> Answer:
    return draft.context.remembered(question, partial(question, chain))
