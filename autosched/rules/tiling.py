"""The tiling driver. Whatever it knows of an instruction comes from the intrinsic's record."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from autosched.analysis import Contraction, Factor
from autosched.analysis.fusion import Fusion
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import Input
from autosched.layout import Layout
from autosched.rules.cluster_k import choose_cluster_k
from autosched.rules.draft import Draft, Infeasible
from autosched.rules.encodings import block_of, encoding_mismatch
from autosched.rules.estimate import ResourceEstimate
from autosched.rules.packing import choose_packing, choose_panels, constant_factors
from autosched.rules.prologue import can_follow, prologue_registers
from autosched.rules.protocol import Declined
from autosched.rules.tile_choices import (
    choose_groups,
    choose_late,
    choose_order,
    choose_parts,
    choose_repeats,
    choose_steps,
    narrowest,
    registers_needed,
)
from autosched.rules.tiles import OperandTile, Tiling, registers_for
from autosched.rules.windows import order_taps
from autosched.steps import marks
from autosched.steps.stage_contraction import operand_role

_THIN = 8
"""With fewer rows or columns than this, tiles may be mostly padding."""
_FEW_ROWS = 64
"""Instructions are more flexible in their columns, so few rows may be better put there."""
_SCALING_CYCLES = 1 / 256
"""For each sum in each K iteration. About half hides behind another group's instructions."""
_SYNCHRONOUS, _OPAQUE = 1.04, 1.3
"""Where memory sets the pace, the roofline cannot tell instructions apart. Synchronous ones hide
less latency, and opaque sums also pass through shared memory."""
UNTILED = "none"


@dataclass(frozen=True)
class MultiLevelTiling:
    """Tile a contraction over blocks, groups and registers, down to one intrinsic's tile."""

    def apply(self, draft: Draft) -> Declined | None:
        contraction = draft.contraction
        if contraction is None or draft.steps:
            return Declined("not an untouched contraction")
        if (fusion := draft.context.fusion) is None:
            return Declined("too few rows and columns to reuse anything")
        rows, columns, _ = contraction.shape
        # Some instructions take only their first operand from registers, where it can be computed.
        computes_b = contraction.a.plain and not contraction.b.plain
        layout = draft.context.result_layout
        is_turned = layout is not None and layout.along_rows and columns >= _FEW_ROWS // 2
        is_turned |= layout is not None and not contraction.b.compact
        is_few = rows < min(columns, _FEW_ROWS)
        may_flip = is_few or computes_b or is_turned
        may_flip = may_flip if draft.hardware.is_gpu else bool(layout and layout.along_rows)
        if fusion.group.segments:
            draft.choose("swap", [fusion.is_flipped])
        elif prologue := draft.context.prologue:
            fusion = fusion.flipped if draft.choose("swap", [prologue.is_flipped]) else fusion
        elif contraction.is_encoded:
            ways = _ways_round(draft, fusion, is_few)
            fusion = fusion.flipped if draft.choose("swap", ways) else fusion
        elif may_flip and draft.choose("swap", [False, True], [True] * is_few):
            fusion = fusion.flipped
        fitting = draft.context.remembered(
            ("intrinsics", fusion.is_flipped), partial(_fitting_intrinsics, draft, fusion)
        )
        if isinstance(fitting, Declined):
            return fitting
        is_plain = fusion.is_plain and not (contraction.is_encoded or draft.context.prologue)
        untiled = [UNTILED] if min(rows, columns) < _THIN and is_plain else []
        fastest = max(fitting, key=lambda each: fitting[each].rate)
        name = draft.choose("intrinsic", [*fitting, *untiled], [fastest, *untiled])
        if name == UNTILED:
            return Declined("the search chose no intrinsic")
        _tile(draft, fusion, chosen := fitting[name])
        if fitting[fastest].roles and not chosen.roles:
            draft.usage.slowdown *= (
                _SYNCHRONOUS if isinstance(chosen.c.fragment, Layout) else _OPAQUE
            )
        return None


def _ways_round(draft: Draft, fusion: Fusion, is_few: bool) -> list[bool]:
    """Whether an encoded product may be flipped. An instruction's sparse operand is its first."""

    def fits(way: Fusion) -> bool:
        return any(mismatch(way, x, draft.hardware) is None for x in draft.context.intrinsics)

    ways = draft.context.remembered(
        "ways", lambda: [x.is_flipped for x in (fusion, fusion.flipped) if fits(x)]
    )
    return ways if is_few else ways[:1]


def is_worth_tiling(contraction: Contraction) -> bool:
    narrow, wide = sorted(contraction.shape[:2])
    return wide >= _THIN and not (narrow == 1 and contraction.batch_innermost)


def mismatch(fusion: Fusion, intrinsic: Intrinsic, hardware: Hardware) -> str | None:
    """Why an intrinsic cannot run a group's products, if it cannot."""
    contraction, group = fusion.contraction, fusion.group
    if contraction.is_encoded and intrinsic.requires <= hardware.features:
        reason = encoding_mismatch(contraction, intrinsic)
    else:
        types = contraction.a.dtype, contraction.b.dtype, contraction.dtype
        reason = intrinsic.mismatch(*types, hardware)
    if reason:
        return reason
    if intrinsic.memory and contraction.scale_period:
        return "sums in tensor memory, where a scale that changes along K cannot be applied"
    if intrinsic.blocks > 1 and fusion.sparsity:
        return "runs on a pair of blocks, which cannot skip tiles apart"
    if intrinsic.blocks > 1 and contraction.shape[0] <= intrinsic.shape[0]:
        return "runs on a pair of blocks, and the rows fill only one"
    if (group.segments or contraction.sides) and not isinstance(intrinsic.c.fragment, Layout):
        return "has an opaque accumulator, which cannot be scaled or reduced in registers"
    if any(n % intrinsic.shape[1] for n in group.segments - {group.columns}):
        return "is wider than the segments that are reduced"
    if contraction.scale_period % intrinsic.shape[2]:
        return "is deeper than the stretch of K that shares a scale"
    return None


def _fitting_intrinsics(draft: Draft, fusion: Fusion) -> dict[str, Intrinsic] | Declined:
    reasons = {x.name: mismatch(fusion, x, draft.hardware) for x in draft.context.intrinsics}
    fitting = [each for each in draft.context.intrinsics if reasons[each.name] is None]
    if prologue := draft.context.prologue:
        fitting = [each for each in fitting if can_follow(prologue, each)]
    if not fitting:
        return Declined("; ".join(f"{name} {reason}" for name, reason in reasons.items()))
    # The best of the confirmed ones stay, in case the hardware refutes the others.
    best = {*_fastest(fitting), *_fastest([each for each in fitting if each.confirmed])}
    return {each.name: each for each in fitting if each.name in best}


def _fastest(intrinsics: list[Intrinsic]) -> list[str]:
    intrinsics = narrowest(intrinsics)
    fastest = max((each.rate for each in intrinsics), default=0)
    return [each.name for each in intrinsics if each.rate > 0.45 * fastest]


def _tile(draft: Draft, fusion: Fusion, intrinsic: Intrinsic) -> None:
    contraction = fusion.contraction
    atoms = [
        -(-size // atom) for size, atom in zip(contraction.shape, intrinsic.shape, strict=True)
    ]
    repeats = choose_repeats(draft, fusion, intrinsic, atoms)
    groups = choose_groups(draft, fusion, intrinsic, atoms, repeats)
    steps = choose_steps(draft, fusion, intrinsic, atoms[2])
    levels = [(groups[n], repeats[n], intrinsic.shape[n]) for n in range(2)]
    tile = [count * repeat * atom for count, repeat, atom in levels] + [steps * intrinsic.shape[2]]
    tiles = [-(-size // extent) for size, extent in zip(contraction.shape, tile, strict=True)]
    tiles[0] += -tiles[0] % intrinsic.blocks
    split = choose_parts(draft, fusion, contraction.batches * tiles[0] * tiles[1], tiles[2])
    parts = 1 if choose_cluster_k(draft, fusion, intrinsic, split) else split
    tiles[2] = -(-tiles[2] // split) * split
    padded = [count * extent for count, extent in zip(tiles, tile, strict=True)]
    has_prologue = draft.context.prologue is not None
    if has_prologue and (tiles[1], parts, padded[2]) != (1, 1, contraction.shape[2]):
        raise Infeasible("a prologue needs one tile of columns, and whole tiles of K in a cluster")
    constants = (False, False) if contraction.is_encoded else constant_factors(draft, fusion)

    def operand_tile(given: Input, factor: Factor) -> OperandTile:
        n, role, operand = given.axis, given.role, given.stored_as(factor.dtype)
        blocks = tuple(f"{draft.block}.{operand_role(role, x)}" for x in range(fusion.operands[n]))
        strip = repeats[n] * intrinsic.shape[n]
        own = tile[n] // (intrinsic.blocks if role == "b" else 1)
        shape = own, steps * given.depth // given.in_word(factor.dtype)
        planned = OperandTile(
            given, blocks, operand, factor, False, shape, repeats[n], strip, constant=constants[n]
        )
        if has_prologue and role == "b":
            return replace(planned, is_whole=True)
        if in_panels := choose_panels(draft, intrinsic, planned, is_shared=tiles[1 - n] > 1):
            return in_panels
        planned = planned.in_order(choose_order(draft, intrinsic, planned))
        if contraction.is_encoded:
            return planned
        if packed := choose_packing(draft, role, operand, factor, planned.transposed):
            planned = replace(planned, factor=packed, packed_from=factor)
        return choose_late(draft, planned)

    a, b, *further = map(operand_tile, intrinsic.inputs, contraction.arrays)
    packs = [each.packed_from is not None for each in (a, b)]
    how = {
        "axes": [list(axes) for axes in contraction.roles],
        "padded": padded,
        "swapped": contraction.swapped,
        "transposed": [each.transposed for each in (a, b, *further)],
        "types": [intrinsic.a.dtype, intrinsic.b.dtype, intrinsic.c.dtype],
        **({"parts": parts} if parts > 1 else {}),
        **({"packed": packs} if any(packs) else {}),
        **({"encoded": {"block": block_of(intrinsic)}} if contraction.is_encoded else {}),
        **_fusing(fusion),
    }
    batches, part = contraction.batches * parts, padded[2] // split
    batch, rows, columns, depth = draft.rewrite(
        ["stage_contraction", draft.block, list(draft.context.epilogue), how],
        [(batches, False), (padded[0], False), (padded[1], False), (padded[2] // parts, True)],
    )
    for each in (a, b):
        if each.in_place and each.panels:
            layout = {
                "transposed": each.transposed,
                "tile": list(each.shape),
                **asdict(each.panels),
            }
            draft.steps += (["pack_panels", block, layout] for block in each.blocks)

    # Blocks that run together cover a band of rows, so that they share tiles of both operands.
    together = tiles[1] > 1 and not (a.panels or b.panels)
    bands = [size for size in range(1, 17) if tiles[0] % size == 0] if together else [1]
    if intrinsic.blocks > 1:
        bands = [size for size in bands if size % intrinsic.blocks == 0] or [intrinsic.blocks]
    band, in_band, *row_loops = draft.split(rows, draft.choose("band", bands), *levels[0])
    column, *column_loops = draft.split(columns, *levels[1])
    depth_loop, step_loop, depth_atom = draft.split(depth, steps, intrinsic.shape[2])
    block_loops, group_loops = [batch, band, column, in_band], [column_loops[0], row_loops[0]]
    if interleaved := intrinsic.blocks == 1 and _interleaves_batches(draft, contraction):
        block_loops = [*block_loops[1:], batch]
    draft.reorder(
        *block_loops, depth_loop, *group_loops, step_loop,
        row_loops[1], column_loops[1], row_loops[2], column_loops[2], depth_atom,
    )  # fmt: skip
    draft.annotate(draft.block, {marks.INTRINSIC: intrinsic.name})

    draft.absorbed = list(draft.context.epilogue)
    draft.tiling = Tiling(
        intrinsic,
        a,
        b,
        fusion,
        groups,
        block_loops,
        depth_loop,
        group_loops,
        step_loop,
        tiles=(tiles[0], tiles[1]),
        band=in_band.extent,
        parts=parts,
        cluster_parts=split // parts,
        interleaved=interleaved,
        further=further,
    )
    draft.tiling.unplaced.update(["ring"] if intrinsic.roles else [])
    draft.usage = ResourceEstimate(
        blocks=contraction.batches * split * tiles[0] * tiles[1],
        threads=groups[0] * groups[1] * intrinsic.lanes if draft.hardware.is_gpu else 1,
        registers=registers_needed(fusion, intrinsic, repeats, draft.hardware),
        math_cycles=len(fusion.contractions) * tile[0] * tile[1] * part / intrinsic.rate,
        approximate=intrinsic.approximate,
        notes={"tile_rows": tile[0], "tile_columns": tile[1], "tile_depth": tile[2]},
    )
    order_taps(draft, draft.tiling)
    draft.usage.registers = max(draft.usage.registers, prologue_registers(draft.context))
    # Each sum must wait for its last update, so too few of them leave the units idle.
    draft.usage.math_cycles *= 1 if intrinsic.roles else max(1, 4 / repeats[0] / repeats[1])
    if period := contraction.scale_period:
        sums, is_overlapped = len(fusion.contractions) * tile[0] * tile[1], tile[2] > period
        draft.usage.math_cycles += (
            sums * part / min(tile[2], period) * _SCALING_CYCLES / (1 + is_overlapped)
        )
        second_set = len(fusion.contractions) * repeats[0] * repeats[1] * is_overlapped
        draft.usage.registers += registers_for(intrinsic.c, second_set, draft.hardware)


def _interleaves_batches(draft: Draft, contraction: Contraction) -> bool:
    """Groups and phases share their lines of the cache, so they should run at the same time."""
    own = (*contraction.rows, *contraction.columns)
    is_inner = bool(contraction.batch and own) and min(own) < min(contraction.batch)
    if not (is_inner and draft.hardware.is_gpu and len(contraction.depth) > 1):
        return False
    return draft.context.program.is_fixed(draft.stage, range(len(draft.stage.axes)))


def _fusing(fusion: Fusion) -> dict[str, Any]:
    """The arguments of `stage_contraction` that a plain product leaves out."""
    positions = {stage: n - 1 for n, stage in enumerate(fusion.group.members)}
    first, *others = (
        {
            "at": positions[stage],
            "axes": list(map(list, each.roles)),
            "swapped": each.swapped,
            "sides": list(map(list, each.sides)),
        }
        for stage, each in fusion.contractions.items()
    )
    given = {"sides": first["sides"], "period": fusion.contraction.scale_period, "products": others}
    return {name: value for name, value in given.items() if value}
