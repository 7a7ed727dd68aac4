"""The tiling driver. Whatever it knows of an instruction comes from the intrinsic's record."""

from dataclasses import dataclass

from autosched import dtypes
from autosched.analysis import Contraction, Factor
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic, Operand
from autosched.intrinsics.reading import plan_reading
from autosched.rules.draft import Draft
from autosched.rules.protocol import Declined
from autosched.rules.tiles import OperandTile, Tiling, registers_for
from autosched.rules.usage import Usage
from autosched.steps import marks

_THIN = 8
"""With fewer rows or columns than this, tiles may be mostly padding."""
_FEW_ROWS = 64
"""Instructions are more flexible in their columns, so few rows may be better put there."""
_UNTILED = "none"
_REPEATS = (1, 2, 3, 4, 5, 6, 8, 12, 14, 16)
_ROUND = (4, 8, 16, 32)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MAX_THREADS = 512


@dataclass(frozen=True)
class MultiLevelTiling:
    """Tile a contraction over blocks, groups and registers, down to one intrinsic's tile."""

    def apply(self, draft: Draft) -> Declined | None:
        contraction = draft.contraction
        if contraction is None or draft.steps:
            return Declined("not an untouched contraction")
        narrow, wide = sorted(contraction.shape[:2])
        if wide < _THIN or (narrow == 1 and contraction.batch_innermost):
            return Declined("too few rows and columns to reuse anything")
        rows, columns, _ = contraction.shape
        may_flip = draft.hardware.is_gpu and rows < min(columns, _FEW_ROWS)
        if may_flip and draft.choose("swap", [False, True]):
            contraction = contraction.flipped()
        fitting = _fitting_intrinsics(draft, contraction)
        if isinstance(fitting, Declined):
            return fitting
        names = [*fitting, *([_UNTILED] if narrow < _THIN else [])]
        name = draft.choose("intrinsic", names, [max(fitting, key=lambda each: fitting[each].rate)])
        if name == _UNTILED:
            return Declined("the search chose no intrinsic")
        _tile(draft, contraction, fitting[name])
        return None


def _fitting_intrinsics(draft: Draft, contraction: Contraction) -> dict[str, Intrinsic] | Declined:
    types = contraction.a.dtype, contraction.b.dtype, contraction.dtype
    reasons = {each.name: each.mismatch(*types, draft.hardware) for each in draft.site.intrinsics}
    fitting = [each for each in draft.site.intrinsics if reasons[each.name] is None]
    if not fitting:
        return Declined("; ".join(f"{name} {reason}" for name, reason in reasons.items()))

    def widths(each: Intrinsic) -> list[int]:
        return [dtypes.size(operand.dtype) for operand in (each.c, each.a, each.b)]

    narrowest = min(map(widths, fitting))
    fitting = [each for each in fitting if widths(each) == narrowest]
    fastest = max(each.rate for each in fitting)
    return {each.name: each for each in fitting if each.rate > 0.45 * fastest}


def _tile(draft: Draft, contraction: Contraction, intrinsic: Intrinsic) -> None:
    atoms = [
        -(-size // atom) for size, atom in zip(contraction.shape, intrinsic.shape, strict=True)
    ]
    repeats = _choose_repeats(draft, intrinsic, atoms)
    groups = _choose_groups(draft, intrinsic, atoms, repeats)
    steps = _choose_steps(draft, intrinsic, atoms[2])
    levels = [(groups[n], repeats[n], intrinsic.shape[n]) for n in range(2)]
    tile = [count * repeat * atom for count, repeat, atom in levels] + [steps * intrinsic.shape[2]]
    tiles = [-(-size // extent) for size, extent in zip(contraction.shape, tile, strict=True)]
    parts = _choose_parts(draft, contraction.batches * tiles[0] * tiles[1], tiles[2])
    tiles[2] = -(-tiles[2] // parts) * parts
    padded = [count * extent for count, extent in zip(tiles, tile, strict=True)]

    def operand_tile(n: int, role: str, operand: Operand, factor: Factor) -> OperandTile:
        transposed = _choose_order(draft, role, operand, factor, repeats[n])
        packed = _choose_packing(draft, role, operand, factor, transposed)
        shape = (tile[2], tile[n]) if transposed else (tile[n], tile[2])
        strip = repeats[n] * intrinsic.shape[n]
        block = f"{draft.block}.{role}"
        return OperandTile(
            role,
            block,
            operand,
            packed or factor,
            transposed,
            shape,
            repeats[n],
            strip,
            packed and factor,
        )

    a = operand_tile(0, "a", intrinsic.a, contraction.a)
    b = operand_tile(1, "b", intrinsic.b, contraction.b)
    roles = contraction.batch, contraction.rows, contraction.columns, contraction.depth
    packs = [each.packed_from is not None for each in (a, b)]
    how = {
        "axes": [list(axes) for axes in roles],
        "padded": padded,
        "swapped": contraction.swapped,
        "transposed": [a.transposed, b.transposed],
        "types": [intrinsic.a.dtype, intrinsic.b.dtype, intrinsic.c.dtype],
        **({"parts": parts} if parts > 1 else {}),
        **({"packed": packs} if any(packs) else {}),
    }
    batches, part = contraction.batches * parts, padded[2] // parts
    batch, rows, columns, depth = draft.rewrite(
        ["stage_contraction", draft.block, list(draft.site.epilogue), how],
        [(batches, False), (padded[0], False), (padded[1], False), (part, True)],
    )

    # Blocks that run together cover a band of rows, so that they share tiles of both operands.
    bands = [size for size in range(1, 17) if tiles[0] % size == 0] if tiles[1] > 1 else [1]
    band, in_band, *row_loops = draft.split(rows, draft.choose("band", bands), *levels[0])
    column, *column_loops = draft.split(columns, *levels[1])
    depth_loop, step_loop, depth_atom = draft.split(depth, steps, intrinsic.shape[2])
    block_loops, group_loops = [batch, band, column, in_band], [column_loops[0], row_loops[0]]
    draft.reorder(
        *block_loops, depth_loop, *group_loops, step_loop,
        row_loops[1], column_loops[1], row_loops[2], column_loops[2], depth_atom,
    )  # fmt: skip
    draft.annotate(draft.block, {marks.INTRINSIC: intrinsic.name})

    out = f"{draft.block}.out"
    draft.tiling = Tiling(
        intrinsic,
        a,
        b,
        out,
        groups,
        block_loops,
        depth_loop,
        group_loops,
        step_loop,
        tiles=(tiles[0], tiles[1]),
        band=in_band.extent,
        parts=parts,
        flipped=contraction is not draft.contraction,
    )
    draft.tiling.unplaced.update(["ring"] if intrinsic.roles else [])
    draft.usage = Usage(
        blocks=batches * tiles[0] * tiles[1],
        threads=groups[0] * groups[1] * intrinsic.lanes if draft.hardware.is_gpu else 1,
        registers=_registers(intrinsic, repeats, draft.hardware),
        math_cycles=tile[0] * tile[1] * part / intrinsic.rate,
        approximate=intrinsic.approximate,
        notes={"tile_rows": tile[0], "tile_columns": tile[1], "tile_depth": tile[2]},
    )
    # Each sum must wait for its last update, so too few of them leave the units idle.
    draft.usage.math_cycles *= (
        1
        if intrinsic.asynchrony
        else max(1, (4 if draft.hardware.is_gpu else 10) / repeats[0] / repeats[1])
    )


def _registers(intrinsic: Intrinsic, repeats: tuple[int, int], hardware: Hardware) -> int:
    """A lone lane reads a's fragments one by one; lanes in a group hold them all, and addresses."""
    return (
        registers_for(intrinsic.c, repeats[0] * repeats[1], hardware) * (1 + intrinsic.short_sums)
        + registers_for(intrinsic.a, repeats[0] if hardware.is_gpu else 1, hardware)
        + registers_for(intrinsic.b, repeats[1], hardware)
        + (32 if hardware.is_gpu else 0)
    )


def _choose_repeats(draft: Draft, intrinsic: Intrinsic, atoms: list[int]) -> tuple[int, int]:
    """The register tile, in intrinsic tiles."""

    def fits(rows: int, columns: int) -> bool:
        return _registers(intrinsic, (rows, columns), draft.hardware) <= draft.hardware.registers

    columns = draft.choose(
        "repeat_columns",
        [n for n in _up_to(intrinsic.widths or _REPEATS, atoms[1]) if fits(1, n)],
        _ROUND,
    )
    rows = draft.choose("repeat_rows", [n for n in _up_to(_REPEATS, atoms[0]) if fits(n, columns)])
    return rows, columns


def _choose_parts(draft: Draft, blocks: int, trips: int) -> int:
    """Cutting the reduction up gives work to cores that the output's tiles would leave idle."""
    if not draft.hardware.is_gpu:
        return 1
    room = 2 * draft.hardware.cores // blocks
    return draft.choose("split_k", [n for n in _PARTS if n == 1 or n <= min(room, trips // 2)])


def _choose_groups(
    draft: Draft, intrinsic: Intrinsic, atoms: list[int], repeats: tuple[int, int]
) -> tuple[int, int]:
    """Register tiles in a block: side by side on a GPU, one after another on a CPU."""
    needed = [-(-atoms[n] // repeats[n]) for n in range(2)]
    if not draft.hardware.is_gpu:
        rows, columns = (
            draft.choose(name, _even_shares(needed[n], 1024 // (repeats[n] * intrinsic.shape[n])))
            for n, name in enumerate(("group_rows", "group_columns"))
        )
        return rows, columns
    registers = _registers(intrinsic, repeats, draft.hardware)

    def fits(count: int) -> bool:
        threads = count * intrinsic.lanes
        return threads <= _MAX_THREADS and registers <= draft.hardware.register_limit(threads)

    counts = (1, 2, 3, 4, 8)
    columns = draft.choose("group_columns", [n for n in _up_to(counts, needed[1]) if fits(n)])
    rows = draft.choose("group_rows", [n for n in _up_to(counts, needed[0]) if fits(n * columns)])
    return rows, columns


def _choose_steps(draft: Draft, intrinsic: Intrinsic, atoms: int) -> int:
    """Intrinsic depths in one tile of the reduction."""
    step_bytes = intrinsic.shape[2] * dtypes.size(intrinsic.a.dtype)
    if draft.hardware.is_gpu:
        counts = [size // step_bytes for size in (32, 64, 128, 256, 512) if size >= step_bytes]
        return draft.choose("steps", _up_to(counts or [1], atoms), [128 // step_bytes])
    # Whole vectors along the depth keep the copies wide.
    unit = max(1, draft.hardware.vector_bytes // step_bytes)
    shares = _even_shares(-(-atoms // unit), max(1, 4096 // step_bytes // unit))
    return draft.choose("steps", [share * unit for share in shares])


def _choose_order(draft: Draft, role: str, operand: Operand, factor: Factor, repeats: int) -> bool:
    """Whether a tile is transposed: as in global memory, or turned if fragments read faster so."""

    def instructions(transposed: bool) -> float:
        reading = plan_reading(operand, transposed, repeats, draft.hardware.vector_bytes)
        return len(reading.runs) / reading.fragments if reading else 1

    as_stored = not factor.depth_major
    turned = [not as_stored] if instructions(not as_stored) < instructions(as_stored) else []
    orders = [order for order in (as_stored, *turned) if order in operand.orders]
    return draft.choose(f"transposed_{role}", orders or operand.orders)


def _choose_packing(
    draft: Draft, role: str, operand: Operand, factor: Factor, transposed: bool
) -> Factor | None:
    """An operand that is misaligned or lies the wrong way may be copied first, in one pass,
    instead of slowly by every block that needs it. Returns the factor that the copy is."""
    run = draft.hardware.vector_bytes // dtypes.size(operand.dtype)
    is_awkward = factor.run < run or transposed == factor.depth_major
    if not (draft.hardware.is_gpu and factor.compact and is_awkward):
        return None
    if not draft.choose(f"pack_{role}", [False, True]):
        return None
    return Factor(
        operand.dtype,
        True,
        not transposed,
        run,
        box_dimensions=3,
        bytes_each=dtypes.size(operand.dtype),
    )


def _up_to(options: tuple[int, ...] | list[int], enough: int) -> list[int]:
    """The options as far as the first that reaches `enough`."""
    short = [option for option in options if option < enough]
    return list(options[: len(short) + 1])


def _even_shares(total: int, most: int) -> list[int]:
    """Sizes, at most `most`, that cut `total` into nearly equal parts."""
    fewest = -(-total // max(most, 1))
    counts = (fewest + extra * max(1, fewest // 2) for extra in (0, 1, 2, 3, 5, 7, 11, 15, 23, 31))
    return sorted({-(-total // count) for count in counts})
