"""Accepting or refusing what a user hands in as a function."""

from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, Var

from autosched.analysis.limits import check_size
from autosched.analysis.sizes import check_sizes
from autosched.errors import WorkloadError
from autosched.tir import dtypes, effects, ir
from autosched.tir.sorts import read_sort

FunctionLike: TypeAlias = tirx.PrimFunc | tvm.IRModule

_HOW = "Write it with @T.prim_func(s_tir=True) or make it with te.create_prim_func."
_FROM_PYTORCH = " For a PyTorch function or module, use autosched.torch.tune(function, *arguments)."
_FROM_RELAX = " For a model, pass its whole module to autosched.relax.tune."


def accept(func: FunctionLike, scheduled: bool = False, symbolic: bool = False) -> tirx.PrimFunc:
    """The PrimFunc in `func`, checked, with a name of its own for every block.

    Scheduling adds blocks, so the limits on size are for unscheduled functions alone.
    """
    if isinstance(func, tvm.IRModule):
        if any(isinstance(each, tvm.relax.Function) for each in func.functions.values()):
            raise WorkloadError(
                "The module holds Relax functions. Tune a model with autosched.relax.tune, and "
                'build it with autosched.relax.ApplyLog; or pass one PrimFunc, as module["name"].'
            )
        held = [each for each in func.functions.values() if isinstance(each, tirx.PrimFunc)]
        if len(held) != 1:
            raise WorkloadError(
                f"The module holds {len(held)} PrimFuncs, but one is needed. "
                'Pass the function itself, as in module["main"].'
            )
        func = held[0]
    if not isinstance(func, tirx.PrimFunc):
        given = "Python callable" if callable(func) else type(func).__name__
        if isinstance(func, tvm.runtime.Module | tvm.runtime.Executable):
            given = "compiled module"
        elif isinstance(func, tvm.relax.Function):
            given = "Relax function"
        how = {"Python callable": _FROM_PYTORCH, "Relax function": _FROM_RELAX}.get(given, "")
        raise WorkloadError(f"Expected a TensorIR PrimFunc, not a {given}. {_HOW}{how}")
    if not isinstance(func.body, s_tir.SBlockRealize):
        raise WorkloadError(
            "The function has no blocks (T.sblock) to schedule. If it has been lowered, pass it "
            f"as it was before. {_HOW}"
        )
    if not scheduled:
        check_size(func)
    func = _without_offsets(_with_plain_root(func))
    for buffer in filter(tirx.is_buffer_var, (*func.params, *func.body.block.alloc_buffers)):
        _check_buffer(buffer, symbolic)
    check_sizes(func)
    for param in func.params:
        if not tirx.is_buffer_var(param) and not _is_supported(ir.dtype_of(param)):
            raise WorkloadError(
                f"Argument {param.name} is neither a buffer nor a number. "
                "Declare its shape and dtype with T.Buffer."
            )
    if not (effects.stored(func.body) | effects.exposed(func.body)) & set(func.params):
        raise WorkloadError("The function stores to none of its arguments, so it has no result.")
    return _with_distinct_block_names(_with_declared_effects(_with_unaligned_views(func)))


def _check_buffer(buffer: ir.Buffer, symbolic: bool) -> None:
    for extent in buffer.shape:
        if not symbolic and not isinstance(extent, tirx.IntImm):
            name = next((var.name for var in ir.find(extent, Var)), extent)
            raise WorkloadError(
                f"Buffer {buffer.name} has the symbolic size {name}. Give it a number, or pass "
                f'its range to tune and build, as in shapes={{"{name}": (1, 4096)}}.'
            )
    if len(buffer.strides) or not ir.is_constant(buffer.elem_offset, 0):
        raise WorkloadError(
            f"Buffer {buffer.name} declares strides or an offset; only dense buffers are supported."
        )
    if not _is_supported(dtype := ir.element_type(buffer)):
        raise WorkloadError(f"Buffer {buffer.name} has dtype {dtype}, which is not supported.")


def _is_supported(dtype: str) -> bool:
    try:
        return bool(dtype == "bool" or dtypes.size(dtype) * 8 == tvm.DataType(dtype).bits)
    except (TypeError, ValueError, SyntaxError):
        return False


def _with_plain_root(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM gives a function that is one opaque block no root around it."""
    top = func.body.block
    holds_only_blocks = not (top.iter_vars or top.match_buffers or top.init is not None)
    if holds_only_blocks and ir.find(top.body, s_tir.SBlock):
        return func
    root = s_tir.SBlock([], [], [], "root", func.body)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _without_offsets(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """te.extern leaves each buffer's offset open. In a dense tensor it is zero."""
    values = {}
    for buffer in filter(tirx.is_buffer_var, (*func.params, *func.body.block.alloc_buffers)):
        if isinstance(buffer.elem_offset, Var) and not len(buffer.strides):
            dtype = ir.element_type(buffer)
            values[buffer] = ir.new_buffer(buffer.name, buffer.shape, dtype, buffer.scope())
            values[buffer.elem_offset] = 0
    # For an intermediate, TVM keeps the offset in the call and drops it from the buffer.
    matched = ir.find(func.body, s_tir.MatchBufferRegion)
    bound = {*func.params, *ir.variables([match.buffer.elem_offset for match in matched])}
    bound.update(each.var for each in ir.find(func.body, (tirx.Bind, tirx.IterVar)))
    bound.update(loop.loop_var for loop in ir.find(func.body, tirx.For))
    for call in ir.find(func.body, Call):
        offset = call.args[-1] if effects.call_name(call) == "tvm_stack_make_array" else None
        if isinstance(offset, Var) and offset not in bound:
            values[offset] = 0
    if not values:
        return func
    params = [values.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, ir.substitute(func.body, values), attrs=func.attrs)


def _with_unaligned_views(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """By default a matched region asks for more alignment than arguments have."""
    views = {
        view: tirx.decl_buffer(
            view.shape,
            view.dtype,
            view.name,
            strides=view.strides,
            elem_offset=view.elem_offset,
            scope=view.scope(),
            data_alignment=1,
            offset_factor=view.offset_factor,
            layout=None,
        )
        for view in (match.buffer for match in ir.find(func.body, s_tir.MatchBufferRegion))
    }
    return func.with_body(ir.substitute(func.body, views)) if views else func


def _with_declared_effects(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """te.extern declares no regions. A buffer that it hands to a call may be read and written."""
    outside = set(filter(tirx.is_buffer_var, (*func.params, *func.body.block.alloc_buffers)))

    def declare(block: Any) -> Any:
        declared = {region.source for region in (*block.reads, *block.writes)}
        exposed = effects.exposed(block)
        hidden = (exposed | {match.source.source for match in block.match_buffers}) - declared
        hidden |= {sort.source, *sort.results} - declared if (sort := read_sort(block)) else set()
        if not (hidden := hidden & outside):
            return block
        whole = [
            tirx.BufferRegion(buffer, [tvm.ir.Range(extent) for extent in buffer.shape])
            for buffer in dict.fromkeys(ir.find(block, Var))
            if buffer in hidden
        ]
        changed = exposed | effects.stored(block)
        writes = [*block.writes, *(region for region in whole if region.source in changed)]
        return ir.with_fields(block, reads=[*block.reads, *whole], writes=writes)

    return ir.with_root(func, body=ir.rewrite(func.body.block.body, s_tir.SBlock, declare))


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
