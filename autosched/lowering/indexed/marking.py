"""Shielding a function's own integer arithmetic, before it is mixed with a kernel's."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.lowering.arithmetic import mark_wrapping
from autosched.steps.editing import loop
from autosched.tir import ir


def with_wrapping_marked(
    axes: Sequence[Axis], values: Sequence[ir.Expr], indices: Sequence[ir.Expr] = ()
) -> list[ir.Expr]:
    """The values and then the indices, as `mark_wrapping` has them in loops over these axes."""
    named = [tirx.Bind(Var("value", ir.dtype_of(each)), each) for each in values]
    indexed = [tirx.BufferStore(ir.new_buffer("any", [1], "int32"), 0, [x]) for x in indices]
    nest = ir.sequence([*named, *indexed])
    for axis in reversed(axes):
        nest = loop(axis.var, axis.extent, nest)
    marked = ir.find(mark_wrapping(nest), (tirx.Bind, tirx.BufferStore))
    return [each.value if isinstance(each, tirx.Bind) else each.indices[0] for each in marked]
