"""An operand that a block computes whole, into shared memory, before its K loop."""

from math import prod

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.prologues import is_row_major
from autosched.errors import ScheduleError
from autosched.intrinsics.roles import Roles
from autosched.lowering.sweeps.kernel import sweep_in_warps
from autosched.lowering.tile_ir import Kernel
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.ring import Barriers
from autosched.lowering.tiles.storage import Arena, Tile
from autosched.steps import marks
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class Prologue:
    """The warps that multiply run a sweep while the producers fill the ring with the other operand.
    Its stores go to a tile for each of the block's K iterations. Rows past the last stay as they
    were, since they reach only sums that are never stored."""

    def __init__(
        self, emitter: Emitter, kernel: Kernel, whole: ir.Stmt, roles: Roles, arena: Arena
    ) -> None:
        """`whole` is the block that holds the sweep and the kernel."""
        self._emitter, self._kernel, self._roles = emitter, kernel, roles
        self._sweep, self._result = tirx.stmt_list(whole.body)[0], whole.alloc_buffers[0]
        self._done = Barriers(emitter, roles, arena, 1)
        if not self._is_operand():
            raise ScheduleError(f"{self._result.name} is not just one tile's b, from end to end.")

    def init(self, threads: int) -> ir.Stmt:
        return self._done.init(threads)

    def emit(self, tile: Tile, thread: tuple[ir.Expr, int], block: ir.Expr) -> ir.Stmt:
        """`thread` is this one's number among those that multiply, and how many there are."""
        emitter, parts = self._emitter, self._kernel.work.parts
        depth, iterations = self._kernel.loop.dots[0].depth, self._kernel.loop.extent
        body = sweep_in_warps(emitter, self._sweep, thread[0], thread[1] // emitter.hardware.lanes)
        view = emitter.views.pop(self._result)

        def to_tile(store: ir.Stmt) -> ir.Stmt:
            if not store.buffer.same_as(view):
                return store
            (index,), length = store.indices, store.value.ty.dtype.lanes
            offset = ir.cast("int32", index.base if isinstance(index, tirx.Ramp) else index)
            row, column = offset // (parts * iterations * depth), offset % depth
            slot, part = offset // depth % iterations, offset // (iterations * depth) % parts
            at = emitter.span(tile.offset(*map(emitter.simplify, (slot, row, column))), length)
            is_own = parts == 1 or tirx.EQ(emitter.simplify(part), block % parts)
            return emitter.when(is_own, tirx.BufferStore(tile.buffer, store.value, at))

        body, first = ir.rewrite(body, tirx.BufferStore, to_tile), ir.cast("int32", 0)
        if view in ir.variables(body):
            raise ScheduleError(f"A prologue cannot read its own result, {self._result.name}.")
        done = self._roles.publish(), self._roles.arrive(self._done.at(first))
        return ir.sequence([body, *done, self._done.wait(first)])

    def _is_operand(self) -> bool:
        kernel, size = self._kernel, prod(ir.shape_of(self._result))
        loop, dot = kernel.loop, kernel.loop.dots[0]
        fill = dot.operands[1]
        load, (batch, row, column) = peel_zero_guards(fill.body.value).value, fill.axes
        others = [x for each in loop.dots for x in (*each.operands, *each.scales) if x is not fill]
        if (
            is_symbolic(size, batch.extent, row.extent, column.extent)
            or not isinstance(load, TensorLoad)
            or self._result in ir.variables([x.body for x in (*others, *kernel.epilogue)])
            or any(each.operands[1] is not fill for each in loop.dots)
        ):
            return False
        order = row._replace(extent=size // column.extent), column
        return (
            load.source.same_as(self._result)
            and (batch.extent, row.extent) == (1, fill.rows)
            and column.extent == kernel.work.parts * loop.extent * dot.depth
            and order[0].extent <= fill.rows
            and not (dot.transposed[1] or kernel.work.hoists or kernel.intrinsic.memory)
            and marks.LATE not in fill.marks
            and is_row_major(load, order, [batch, *order])
        )
