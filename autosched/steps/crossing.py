"""A reduction down a sweep's rows, as partial results within the sweep and their total after it."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.folds import Commutative
from autosched.analysis.sweep import Member
from autosched.steps.editing import Edit, fresh_nest
from autosched.steps.patches import Formula
from autosched.tir import ir


def in_parts(
    edit: Edit, member: Member, values: dict[Var, ir.Expr], row: Axis, length: int
) -> tuple[Formula, ir.Stmt]:
    """The formula that folds each so many rows, and the stage as a reduction over those parts.
    `values` give the sweep's axes in terms of the row and the column."""
    stage, fold = member.stage, member.fold
    assert isinstance(fold, Commutative)
    (store,), dtype = member.stores, ir.element_type(stage.store.buffer)
    count, buffer = -(-row.extent // length), store.buffer
    parts = ir.new_buffer(f"{buffer.name}_parts", [count, *ir.shape_of(buffer)], dtype)
    edit.allocated.append(parts)

    at: Sequence[ir.Expr] = [row.var // length, *ir.substitute(list(store.indices), values)]
    so_far = tirx.Select(row.var % length == 0, fold.identity(0, dtype), tirx.BufferLoad(parts, at))
    term = ir.cast(dtype, ir.substitute(fold.terms[0], values))
    update = tirx.BufferStore(parts, fold.combine(0, so_far, term), at)
    name = edit.new_name(f"{stage.name}_parts")
    formula = Formula(name, (update,), (), True, False, ir.every([]), crosses=True)

    # Its axes keep their positions, by which the stages that follow it name them.
    part = next(axis.var for axis in stage.axes if axis.reduction)
    axes = [
        axis._replace(extent=count if axis.var.same_as(part) else 1) if axis.reduction else axis
        for axis in stage.axes
    ]
    own = list(stage.store.indices)
    total = fold.combine(0, tirx.BufferLoad(buffer, own), tirx.BufferLoad(parts, [part, *own]))
    stores = [tirx.BufferStore(buffer, total, own)]
    return formula, fresh_nest(stage.name, axes, stores, [stage.init])
