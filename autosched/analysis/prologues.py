"""Sweeps whose results only some products need, as a norm's before a linear layer."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from tvm.ir import TensorLoad

from autosched.analysis.factors import split_term
from autosched.analysis.fusion import Fusion
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage
from autosched.analysis.sweep import Sweep
from autosched.tir import ir

MOST_ROWS = 64
"""With more, every block of a product would take too long to compute them all."""


class Prologue(NamedTuple):
    """A sweep that makes all of a kernel's operand b, with K innermost, and nothing else."""

    sweep: Sweep
    is_flipped: bool
    """Whether the products must be flipped for that to be their b."""


def find_readers(program: Program, sweep: Sweep) -> list[Stage]:
    """The products that read its results, if nothing else does, and if it can be run again at any
    later time."""
    stages = [member.stage for member in sweep.members]
    results = {buffer for stage in stages for buffer in stage.writes}
    readers = {x for buffer in results for x in program.readers[buffer]}.difference(stages)
    inputs = {buffer for stage in stages for buffer in stage.reads} - results
    is_plain = bool(sweep.reductions) and not (sweep.inner or sweep.split)
    can_repeat = (
        all(member.fold for member in sweep.reductions)
        and not any(stage.in_place for stage in stages)
        and all(len(program.writers[x]) == 1 and not program.is_argument(x) for x in results)
        and all(program.settled_before(x, stages[0]) for x in inputs)
        and all(program.is_fixed(x, range(len(x.axes))) for x in (*stages, *readers))
    )
    are_products = all(x.irregular is None and program.contraction(x) for x in readers)
    is_found = is_plain and can_repeat and are_products
    return sorted(readers, key=program.position.__getitem__) if is_found else []


def find_prologue(sweep: Sweep, fusion: Fusion) -> Prologue | None:
    program, contraction = fusion.group.program, fusion.contraction
    if set(find_readers(program, sweep)) != fusion.contractions.keys():
        return None
    results, last = sweep.stored_at().keys() - sweep.private(program), sweep.members[-1].stage
    is_along_depth = sweep.length == contraction.shape[2] and sweep.is_wide(sweep.members[-1])
    is_plain = contraction.batches == 1 and not (fusion.sparsity or fusion.group.segments)
    if not (is_along_depth and is_plain) or last.reduces or results != {last.store.buffer}:
        return None
    for each in (fusion, fusion.flipped):
        if all(_is_whole_b(stage, each, results) for stage in each.contractions):
            return Prologue(sweep, each.is_flipped)
    return None


def _is_whole_b(stage: Stage, fusion: Fusion, results: Collection[ir.Buffer]) -> bool:
    contraction = fusion.contractions[stage]
    term = split_term(stage, contraction.sides, contraction.swapped)
    reads = [load for load in ir.loads(stage.store.value) if load.source in results]
    if term is None or not isinstance(term.b, TensorLoad) or not ir.same(reads, [term.b]):
        return False
    axes = [stage.axes[n] for n in (*contraction.columns, *contraction.depth)]
    return is_row_major(term.b, axes, stage.axes)


def is_row_major(load: TensorLoad, order: Sequence[Axis], axes: Sequence[Axis]) -> bool:
    """Whether it reads its buffer from end to end, as some of these `axes` run in that `order`."""
    position = ir.cast("int64", 0)
    for axis in order:
        position = position * axis.extent + ir.cast("int64", axis.var)
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in axes})
    offset = ir.cast("int64", ir.flat_offset(load.source, load.indices))
    is_whole = prod(ir.shape_of(load.source)) == prod(axis.extent for axis in order)
    return is_whole and bool(analyzer.can_prove_equal(offset, position))
