"""Loads and stores over whole tiles, with the edges of their axes as guards."""

from dataclasses import replace

from tvm import tirx

from autosched.analysis import Axis
from autosched.lowering.tile_ir.nodes import Kernel, Load, Store, TileOp
from autosched.tir import ir


def padded(kernel: Kernel) -> Kernel:
    """A load also gets its intrinsic's dtype, and gives zeros past the edges."""
    dtypes = {
        op.name: operand.dtype
        for dot in kernel.loop.dots
        for op, operand in zip(dot.operands, (dot.intrinsic.a, dot.intrinsic.b), strict=True)
    }

    def whole(op: TileOp) -> TileOp:
        if isinstance(op, Load):
            return _padded_load(op, dtypes.get(op.name, ir.element_type(op.body.buffer)))
        return _padded_store(op) if isinstance(op, Store) and op.segment == 1 else op

    return kernel.with_ops(whole)


def _padded_load(op: Load, dtype: str) -> Load:
    (axes, inside), value = _whole_axes(op), ir.cast(dtype, op.body.value)
    if not ir.is_constant(inside, 1):
        value = tirx.if_then_else(inside, value, tirx.const(0, dtype))
    tile = ir.new_buffer(op.body.buffer.name, [axis.extent for axis in axes], dtype)
    return replace(op, axes=axes, body=tirx.BufferStore(tile, value, op.body.indices))


def _padded_store(op: TileOp) -> TileOp:
    (axes, guard), body = _whole_axes(op), op.body
    if isinstance(body, tirx.IfThenElse):
        guard, body = ir.every([guard, body.condition]), body.then_case
    return replace(
        op, axes=axes, body=body if ir.is_constant(guard, 1) else tirx.IfThenElse(guard, body, None)
    )


def _whole_axes(op: TileOp) -> tuple[tuple[Axis, ...], ir.Expr]:
    """Also where they are within the true ones."""
    axes = [
        axis._replace(extent=-(-axis.extent // n) * n if n != 1 else axis.extent)
        for axis, n in zip(op.axes, (1, op.rows, op.columns), strict=True)
    ]
    pairs = zip(axes, op.axes, strict=True)
    return tuple(axes), ir.every(
        x.var < true.extent for x, true in pairs if x.extent != true.extent
    )
