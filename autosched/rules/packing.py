"""Whether an operand is written out first, once, instead of by every block that needs it."""

from dataclasses import replace
from functools import lru_cache

from autosched.analysis import Factor, Program, Stage
from autosched.analysis.constants import find_preparation
from autosched.analysis.contraction import find_factors
from autosched.analysis.fusion import Fusion
from autosched.intrinsics import Intrinsic, Operand
from autosched.layout.panels import Panels
from autosched.rules.draft import Draft
from autosched.rules.tiles import OperandTile
from autosched.tir import dtypes, ir


def constant_factors(draft: Draft, fusion: Fusion) -> tuple[bool, ...]:
    """For a and for b, whether it is the same in every call."""
    if draft.hardware.is_gpu and not fusion.is_plain:
        return False, False
    sides = (
        _constant_factors(draft.context.program, stage)[:: -1 if each.swapped else 1]
        for stage, each in fusion.contractions.items()
    )
    return tuple(map(all, zip(*sides, strict=True)))


@lru_cache(maxsize=256)
def _constant_factors(program: Program, stage: Stage) -> tuple[bool, ...]:
    if not (constants := _constants(program)):
        return False, False
    known = constants | {axis.var for axis in stage.axes}
    return tuple(ir.variables(factor) <= known for factor in find_factors(stage) or ())


@lru_cache(maxsize=4)
def _constants(program: Program) -> set[ir.Buffer]:
    return find_preparation(program.func).buffers


def choose_packing(
    draft: Draft, role: str, operand: Operand, factor: Factor, transposed: bool
) -> Factor | None:
    """On a GPU, that helps an operand that is misaligned or lies the wrong way. Returns the factor
    that the copy is."""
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


def choose_panels(
    draft: Draft, intrinsic: Intrinsic, tile: OperandTile, is_shared: bool
) -> OperandTile | None:
    """The tile as panels, if a CPU reads it so. It `is_shared` if several blocks need it."""
    operand, factor = tile.operand, tile.factor
    atom, depth = tile.strip // tile.repeats, intrinsic.shape[2]
    if draft.hardware.is_gpu or (atom * depth).bit_count() != 1:
        return None
    worthwhile = tile.constant or (factor.compact and is_shared)
    whole = worthwhile and draft.choose(f"pack_{tile.role}", [False, True], [True] * tile.constant)
    must_turn = atom > 1 and factor.depth_major
    if not (whole or must_turn or operand.interleave):
        return None
    # Single rows are kept in whole vectors, which are quick to pack.
    run = draft.hardware.vector_bytes // dtypes.size(operand.dtype) if atom == 1 else 1
    panels = Panels(tile.strip, atom, depth, operand.interleave or max(depth, run))
    return replace(tile.in_order(not factor.depth_major), panels=panels, in_place=whole)
