"""The decisions that shape a contraction's tiles, each among options that fit."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from autosched.analysis import Contraction
from autosched.analysis.fusion import Fusion
from autosched.hardware import Hardware
from autosched.intrinsics import Described, Intrinsic, Operand
from autosched.intrinsics.reading import as_stored, plan_reading
from autosched.layout import Layout
from autosched.layout.panels import LONGEST_RUN, LONGEST_TURNED, SHORTEST_RUN
from autosched.rules.draft import Draft
from autosched.rules.tiles import OperandTile, blocks_in_memory, registers_for, sum_registers
from autosched.tir import dtypes

_REPEATS = (1, 2, 3, 4, 5, 6, 8, 12, 14, 16)
_ROUND = (4, 8, 16, 32)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHARES = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_MOST_SCALES = 4
_MAX_THREADS = 512
_LONGEST_SIDE = 2048
"""Of a block on a CPU."""


def narrowest(intrinsics: Sequence[Intrinsic]) -> list[Intrinsic]:
    """Those of the narrowest dtypes. A wider one may be as fast, but moves more bytes."""

    def widths(each: Intrinsic) -> list[int]:
        return [dtypes.size(operand.dtype) for operand in (each.c, each.a, each.b)]

    least = min(map(widths, intrinsics), default=None)
    return [each for each in intrinsics if widths(each) == least]


def widest_strip(
    contraction: Contraction, intrinsics: Sequence[Intrinsic], hardware: Hardware
) -> int:
    """The most columns that one group's accumulator can have, with the fastest instruction."""
    types = contraction.a.dtype, contraction.b.dtype, contraction.dtype
    fitting = narrowest([each for each in intrinsics if each.mismatch(*types, hardware) is None])
    known = [each for each in fitting if isinstance(each.c.fragment, Layout)]
    if (fastest := max(known, key=lambda each: each.rate, default=None)) is None:
        return 0
    room = hardware.registers * 2 // 3 // registers_for(fastest.c, 1, hardware)
    room = fastest.memory.columns if fastest.memory else room
    return min(max(fastest.widths or _REPEATS), room) * fastest.shape[1]


def registers_needed(
    fusion: Fusion, intrinsic: Intrinsic, repeats: tuple[int, int], hardware: Hardware
) -> int:
    """a's fragments are read as they are needed, unless the instructions run in the background.
    Lanes in a group also hold addresses. On a CPU, products take turns in the registers."""
    products, a, b = (len(fusion.contractions), *fusion.operands) if hardware.is_gpu else (1, 1, 1)
    held = repeats[0] if intrinsic.roles else min(repeats[0], 3 if hardware.is_gpu else 1)
    is_partial = intrinsic.short_sums or fusion.contraction.scale_period > 0
    accumulators = products * (1 + is_partial)
    return (
        sum_registers(intrinsic, repeats[0] * repeats[1], hardware) * accumulators
        + registers_for(intrinsic.a, held, hardware) * a
        + registers_for(intrinsic.b, repeats[1], hardware) * b
        + sum(
            registers_for(x.operand, (held, repeats[1])[x.axis], hardware)
            for x in intrinsic.inputs[2:]
        )
        + (32 if hardware.is_gpu else 0)
        + intrinsic.spare_registers
    )


def choose_repeats(
    draft: Draft, fusion: Fusion, intrinsic: Intrinsic, atoms: list[int]
) -> tuple[int, int]:
    """The register tile, in intrinsic tiles."""

    def fits(rows: int, columns: int) -> bool:
        held = zip(
            (intrinsic.a, intrinsic.b, intrinsic.c), (rows, columns, rows * columns), strict=True
        )
        has_room = blocks_in_memory(fusion, intrinsic, (rows, columns), 1, 1) > 0
        return (
            has_room
            and all(count <= (operand.dedicated or count) for operand, count in held)
            and (
                registers_needed(fusion, intrinsic, (rows, columns), draft.hardware)
                <= draft.hardware.registers
            )
        )

    def choose(name: str, options: list[int], likely: Sequence[int]) -> int:
        # Dedicated registers that are left empty are of use to nothing else.
        return draft.choose(name, options[-1:] if intrinsic.c.dedicated else options, likely)

    def holds_segments(strip: int) -> bool:
        group = fusion.group
        return all(strip >= n if n == group.columns else strip % n == 0 for n in group.segments)

    # A tile that straddles the blocks of a scale would load one for every fragment.
    is_scaled = fusion.contraction.scale_period > 0
    widths = (n for n in intrinsic.widths or _REPEATS if n.bit_count() == 1 or not is_scaled)
    widths = (n for n in widths if holds_segments(n * intrinsic.shape[1]))
    options = draft.context.remembered(
        ("repeat_columns", intrinsic.name, fusion.is_flipped),
        lambda: [n for n in _up_to(list(widths), atoms[1]) if fits(1, n)],
    )
    columns = choose("repeat_columns", options, _ROUND)
    # A lane with two whole rows would keep all of a bias in registers from one to the next.
    most_rows = 1 if intrinsic.memory else atoms[0]
    options = draft.context.remembered(
        ("repeat_rows", intrinsic.name, fusion.is_flipped, columns),
        lambda: [n for n in _up_to(_REPEATS, most_rows) if fits(n, columns)],
    )
    likely = _few_if_asynchronous(intrinsic) if draft.hardware.is_gpu else options[-2:]
    return choose("repeat_rows", options, likely), columns


def _few_if_asynchronous(intrinsic: Intrinsic) -> list[int]:
    """The likely counts along a tile's rows, of which one such instruction has many already."""
    return [1, 2] if intrinsic.roles else []


def choose_parts(draft: Draft, fusion: Fusion, blocks: int, iterations: int) -> int:
    """Cutting the reduction up gives work to cores that the output's tiles would leave idle."""
    if not draft.hardware.is_gpu:
        return 1
    room = 0 if fusion.group.segments else 2 * draft.hardware.cores // blocks
    parts = [n for n in _PARTS if n == 1 or n <= min(room, iterations // 2)]
    return draft.choose("split_k", parts, [n for n in parts if n <= room / 2][-1:])


def choose_groups(
    draft: Draft, fusion: Fusion, intrinsic: Intrinsic, atoms: list[int], repeats: tuple[int, int]
) -> tuple[int, int]:
    """Register tiles in a block: side by side on a GPU, one after another on a CPU."""
    needed = [-(-atoms[n] // repeats[n]) for n in range(2)]
    if not draft.hardware.is_gpu:
        most = [_LONGEST_SIDE // (repeats[n] * intrinsic.shape[n]) for n in range(2)]
        shares = (_even_shares(needed[n], most[n], draft.hardware.cores) for n in range(2))
        down, across = shares
        if draft.context.is_stored_turned(fusion.is_flipped):
            unit = LONGEST_TURNED // gcd(LONGEST_TURNED, repeats[0] * intrinsic.shape[0])
            down = sorted({-(-n // unit) * unit for n in down})
        return draft.choose("group_rows", down), draft.choose("group_columns", across)

    def most_groups() -> int:
        registers = registers_needed(fusion, intrinsic, repeats, draft.hardware)
        sizes = range(intrinsic.lanes, _MAX_THREADS + 1, intrinsic.lanes)
        return sum(
            registers <= draft.hardware.register_limit(threads)
            and blocks_in_memory(fusion, intrinsic, repeats, 1, groups) > 0
            for groups, threads in enumerate(sizes, 1)
        )

    key, counts = ("groups", intrinsic.name, fusion.is_flipped, repeats), (1, 2, 3, 4, 8)
    fit = draft.context.remembered(key, most_groups)
    enough = 1 if intrinsic.blocks > 1 else needed[1]
    columns = draft.choose("group_columns", [n for n in _up_to(counts, enough) if n <= fit])
    fitting = [n for n in _up_to(counts, needed[0]) if n * columns <= fit]
    return draft.choose("group_rows", fitting, _few_if_asynchronous(intrinsic)), columns


def choose_steps(draft: Draft, fusion: Fusion, intrinsic: Intrinsic, atoms: int) -> int:
    """Intrinsic depths in one tile of the reduction."""
    step_bytes = intrinsic.shape[2] * dtypes.bits(intrinsic.a.dtype) // 8
    if draft.hardware.is_gpu:
        counts = [size // step_bytes for size in (32, 64, 128, 256, 512) if size >= step_bytes]
        counts = [
            n for n in counts or [1] if _suits_scales(fusion, intrinsic, n * intrinsic.shape[2])
        ]
        # A row of positions or scales is at least one word, which can be copied as a whole.
        bits = [x.depth * dtypes.bits(x.operand.dtype) for x in intrinsic.inputs[2:]]
        counts = [n for n in counts if all(n * each >= 32 for each in bits)]
        likely = [size // step_bytes for size in ((64, 128) if intrinsic.positions else (128,))]
        return draft.choose("steps", _up_to(counts, atoms), likely)
    # Whole vectors along the depth keep the copies wide.
    periods = (operand.interleave // intrinsic.shape[2] for operand in (intrinsic.a, intrinsic.b))
    unit = max(1, draft.hardware.vector_bytes // step_bytes, *periods)
    shares = _even_shares(-(-atoms // unit), max(1, 4096 // step_bytes // unit))
    long_enough = [share for share in shares if share * unit * step_bytes >= 256]
    counts = [share * unit for share in long_enough or shares[-1:]]
    if run := odd_run(draft, fusion, intrinsic):
        runs = _even_shares(atoms // run, max(1, 4096 // step_bytes // run))
        counts = sorted({*counts, *(n * run for n in runs if n * run >= min(atoms, 64))})
    return draft.choose("steps", counts)


def odd_run(draft: Draft, fusion: Fusion, intrinsic: Intrinsic) -> int:
    """The innermost axis of a window that a CPU could read in place, if it is no whole vectors."""
    contraction = fusion.contraction
    if len(contraction.depth) < 2 or contraction.a.compact or intrinsic.shape[2] > 1:
        return 0
    run = draft.stage.axes[contraction.depth[-1]].extent
    return run if SHORTEST_RUN <= run <= LONGEST_RUN and run % 16 else 0


def _suits_scales(fusion: Fusion, intrinsic: Intrinsic, depth: int) -> bool:
    """An asynchronous instruction may have a few scales in one K iteration. Sums of integers are
    exact only if all that share a scale are in one."""
    if (period := fusion.contraction.scale_period) and depth > period:
        return intrinsic.asynchrony is not None and depth <= _MOST_SCALES * period
    return not period or depth == period or dtypes.is_float(intrinsic.c.dtype)


def choose_order(draft: Draft, intrinsic: Intrinsic, tile: OperandTile) -> bool:
    """Whether a tile is transposed: as in global memory, or turned if fragments read faster so."""
    if tile.input.is_coded:
        return not tile.factor.depth_major and True in tile.input.orders
    if intrinsic.memory and not _can_turn(tile):
        return draft.choose(f"transposed_{tile.role}", [False])
    key = "orders", intrinsic.name, tile.role, tile.factor.depth_major, tile.repeats
    orders = draft.context.remembered(key, lambda: _orders(tile, draft.hardware))
    return draft.choose(f"transposed_{tile.role}", orders)


def _can_turn(tile: OperandTile) -> bool:
    """With K outermost, a narrow strip may fill no panel."""
    fragment, (own, depth) = tile.operand.fragment, tile.shape
    strip, size = min(own, tile.strip), dtypes.size(tile.operand.dtype)
    return not isinstance(fragment, Described) or bool(fragment.arrange(depth, own, size, strip))


def _orders(tile: OperandTile, hardware: Hardware) -> Sequence[bool]:
    operand, factor = tile.operand, tile.factor

    def instructions(transposed: bool) -> float:
        reading = plan_reading(operand, transposed, tile.repeats, hardware.vector_bytes)
        return len(reading.runs) / reading.fragments if reading else 1

    stored = not factor.depth_major
    saved = instructions(stored) - instructions(not stored)
    turned = [not stored] if saved > 0 or (saved == 0 and crowds_banks(operand, stored)) else []
    orders = [order for order in (stored, *turned) if order in operand.orders]
    return orders or operand.orders


def crowds_banks(operand: Operand, transposed: bool) -> bool:
    """Whether neighbouring lanes each read several rows along K, for multiply-adds of their own.

    Only a deep tile then has a swizzle without conflicts, and the values of one step of K all land
    in the same bank of registers.
    """
    layout = operand.fragment
    if transposed or not isinstance(layout, Layout) or (0, 0) not in layout.lane_bits:
        return False
    return layout.lane_bits[0][0] > 1


def choose_late(draft: Draft, tile: OperandTile) -> OperandTile:
    """A computed operand may stay as it is stored until its fragments are read, so that it is
    copied in the background and takes less room."""
    operand, source = tile.operand, tile.factor.source
    unchanged = tile.factor.plain and tile.factor.dtype == operand.dtype
    if source is None or unchanged or not draft.hardware.is_gpu:
        return tile
    if not isinstance(operand.fragment, Layout):
        return tile
    if source.has_side_loads and (0, 0) in operand.fragment.lane_bits:
        return tile  # Every lane that holds an element would load its scale again.
    stored, shares = source.factor, source.shares[:: -1 if tile.transposed else 1]
    rows, columns = (extent // share for extent, share in zip(tile.shape, shares, strict=True))
    size = dtypes.size(stored.dtype)
    whole = (rows * shares[0], columns * shares[1]) == tile.shape and not columns * size % 32
    copyable = whole and stored.run * size >= 4 and tile.transposed != stored.depth_major
    if not (copyable and draft.choose(f"late_{tile.role}", [False, True], [True])):
        return tile
    held = as_stored(stored.dtype, tile.transposed, operand.scope)
    return replace(tile, operand=held, factor=stored, shape=(rows, columns), late=True)


def _up_to(options: tuple[int, ...] | list[int], enough: int) -> list[int]:
    """The options as far as the first that reaches `enough`."""
    short = [option for option in options if option < enough]
    return list(options[: len(short) + 1])


def _even_shares(total: int, most: int, cores: int = 1) -> list[int]:
    """Sizes, at most `most`, that cut `total` into nearly equal parts, which cores can share."""
    fewest = -(-total // max(most, 1))
    counts = {fewest * n for n in _SHARES} | {n for n in (*_SHARES, cores, 2 * cores) if n > fewest}
    return sorted({-(-total // count) for count in counts})
