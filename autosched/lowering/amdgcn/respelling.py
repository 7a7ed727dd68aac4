"""A kernel in the terms that TVM's code generator for AMD knows."""

from typing import Any

from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched.lowering.amdgcn.floats import with_plain_floats
from autosched.lowering.arithmetic import booleans, with_short_circuits
from autosched.tir import dtypes, effects, ir


def respell(body: ir.Stmt) -> ir.Stmt:
    body = _with_static_tiles(_without_views(booleans.on_integers(with_short_circuits(body))))
    return with_plain_floats(ir.rewrite(body, Call, _among_lanes))


def _without_views(body: ir.Stmt) -> ir.Stmt:
    """TVM takes every view to be of global memory, so tiles and registers are reached directly."""
    pools = {each.buffer: each.buffer for each in ir.find(body, tirx.AllocBuffer)}
    views = {}
    for declared in ir.find(body, tirx.DeclBuffer):
        data, view = declared.data, declared.buffer
        is_data = isinstance(data, Call) and effects.call_name(data) == "buffer_data"
        pool = pools.get(data.args[0]) if is_data else None
        if pool is not None and ir.element_type(pool) in ("uint8", ir.element_type(view)):
            views[view] = pools[view] = pool

    def direct(node: Any) -> Any:
        view = node.source if isinstance(node, TensorLoad) else node.buffer
        if view not in views:
            return node
        if isinstance(node, tirx.DeclBuffer):
            return ir.sequence([])
        pool, (index,) = views[view], node.indices
        size = dtypes.size(ir.element_type(view)) // dtypes.size(ir.element_type(pool))
        start, lanes = (
            (index.base, int(index.lanes)) if isinstance(index, tirx.Ramp) else (index, 1)
        )
        count = size * lanes
        at = [
            tirx.Ramp(start * size, ir.cast(ir.dtype_of(start), 1), count) if count > 1 else start
        ]
        if isinstance(node, TensorLoad):
            return _from_bits(ir.dtype_of(node), tirx.BufferLoad(pool, at))
        stored = ir.element_type(pool) + f"x{count}" * (count > 1)
        return tirx.BufferStore(pool, _from_bits(stored, node.value), at)

    return ir.rewrite(body, (TensorLoad, tirx.BufferStore, tirx.DeclBuffer), direct)


def _with_static_tiles(body: ir.Stmt) -> ir.Stmt:
    """So that the kernel's metadata counts them."""
    static = {
        each: ir.new_buffer(each.name, each.shape, ir.element_type(each), "shared")
        for each in (allocation.buffer for allocation in ir.find(body, tirx.AllocBuffer))
        if each.scope() == "shared.dyn"
    }
    return ir.substitute(body, static)


def _from_bits(dtype: str, value: ir.Expr) -> ir.Expr:
    """A truth value has one bit in a register, and eight in memory."""
    if "bool" in dtype + ir.dtype_of(value) or dtype == ir.dtype_of(value):
        return ir.cast(dtype, value)
    return tirx.reinterpret(dtype, value)


def _among_lanes(call: Call) -> ir.Expr:
    """The functions are those of waves.ll."""
    name = effects.call_name(call)
    if name == "tvm_storage_sync":
        return tirx.call_extern("int32", f"autosched_sync_{call.args[0].value.partition('.')[0]}")
    if name != "tvm_warp_shuffle_xor":
        return call
    value, distance, dtype = call.args[1], call.args[2], ir.dtype_of(call)
    width = 8 * dtypes.size(dtype)
    bits = _from_bits(f"uint{width}", value)

    def across(shift: int) -> ir.Expr:
        places = tirx.const(shift, f"uint{width}")
        word = ir.cast("uint32", bits >> places)
        theirs = tirx.call_extern("uint32", "autosched_across", word, distance)
        return ir.cast(f"uint{width}", theirs) << places

    return _from_bits(dtype, across(0) | across(32) if width > 32 else across(0))
