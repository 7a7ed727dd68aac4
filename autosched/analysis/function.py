"""Accepting or refusing what a user hands in as a function."""

from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx

from autosched import dtypes, ir
from autosched.errors import WorkloadError

FunctionLike: TypeAlias = tirx.PrimFunc | tvm.IRModule

_HOW = "Write it with @T.prim_func(s_tir=True) or make it with te.create_prim_func."


def accept(func: FunctionLike) -> tirx.PrimFunc:
    """The PrimFunc in `func`, checked, with a name of its own for every block."""
    if isinstance(func, tvm.IRModule):
        held = [each for each in func.functions.values() if isinstance(each, tirx.PrimFunc)]
        if len(held) != 1:
            raise WorkloadError(
                f"The module holds {len(held)} PrimFuncs, but one is needed. "
                'Pass the function itself, as in module["main"].'
            )
        func = held[0]
    if not isinstance(func, tirx.PrimFunc):
        raise WorkloadError(f"Expected a TensorIR PrimFunc, not a {type(func).__name__}. {_HOW}")
    if not isinstance(func.body, s_tir.SBlockRealize):
        raise WorkloadError(f"The function has no blocks (T.sblock) to schedule. {_HOW}")
    for param in func.params:
        if not tirx.is_buffer_var(param):
            raise WorkloadError(
                f"Argument {param.name} is not a buffer. Pass a scalar as a buffer of shape ()."
            )
    for buffer in (*func.params, *func.body.block.alloc_buffers):
        _check_buffer(buffer)
    if not {store.buffer for store in ir.find(func.body, tirx.BufferStore)} & set(func.params):
        raise WorkloadError("The function stores to none of its arguments, so it has no result.")
    return _with_distinct_block_names(func)


def _check_buffer(buffer: ir.Buffer) -> None:
    for extent in buffer.shape:
        if not isinstance(extent, tirx.IntImm):
            raise WorkloadError(
                f"Buffer {buffer.name} has the symbolic size {extent}. Give it a number."
            )
    if len(buffer.strides) or not ir.is_constant(buffer.elem_offset, 0):
        raise WorkloadError(
            f"Buffer {buffer.name} declares strides or an offset; only dense buffers are supported."
        )
    dtype = ir.element_type(buffer)
    try:
        whole_bytes = dtypes.size(dtype) * 8 == tvm.DataType(dtype).bits or dtype == "bool"
    except TypeError:
        whole_bytes = False
    if not whole_bytes:
        raise WorkloadError(f"Buffer {buffer.name} has dtype {dtype}, which is not supported.")


def _with_distinct_block_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    taken = {func.body.block.name_hint}

    def rename(block: Any) -> Any:
        name = unused_name(block.name_hint, taken)
        return block if name == block.name_hint else ir.with_fields(block, name_hint=name)

    return ir.with_root(func, body=ir.rewrite(func.body.block.body, s_tir.SBlock, rename))


def unused_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, lengthened until it is not in `taken`, which then gains it."""
    name, suffix = wanted, 0
    while name in taken:
        suffix += 1
        name = f"{wanted}_{suffix}"
    taken.add(name)
    return name
