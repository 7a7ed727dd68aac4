"""Split-K in a cluster: each block runs a part of the K loop, and the first adds up their sums."""

from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.errors import ScheduleError
from autosched.intrinsics.roles import Roles
from autosched.layout import Layout, TileMemory
from autosched.lowering.tile_ir import Dot, GridLoop, Kernel
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.storage import Arena
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic

_LARGEST_CLUSTER = 8
_MOST_UNROLLED = 128
"""Loads from other blocks, in one thread."""


def in_parts(kernel: Kernel) -> Kernel:
    """With a cluster for each tile, in which a block runs the iterations of its own part."""
    work, loop, intrinsic = kernel.work, kernel.loop, kernel.intrinsic
    tile, parts = work.bound_loop(), work.parts
    has_own_tile = work.blocks in (0, tile.extent) and work.cluster == work.consumer_sets == 1
    is_even = not is_symbolic(loop.extent) and loop.extent % parts == 0
    if not (has_own_tile and is_even and parts <= _LARGEST_CLUSTER) or work.hoists or loop.between:
        raise ScheduleError(f"The K loop of {kernel.name} cannot be shared by {parts} blocks.")
    is_held = isinstance(intrinsic.c.fragment, Layout) and not intrinsic.memory
    if not is_held or dtypes.size(intrinsic.c.dtype) < 4:
        raise ScheduleError(f"Blocks cannot pass each other the sums of {intrinsic.name}.")
    block, part, count = Var("block", "int32"), Var("part", "int32"), loop.extent // parts
    shifted = {loop.var: part * count + loop.var}

    def moved(op: Any) -> Any:
        origin, body = ir.substitute([list(op.origin), op.body], shifted)
        return replace(op, origin=tuple(origin), body=body)

    def moved_dot(dot: Dot) -> Dot:
        return replace(dot, last_steps=dot.steps, scales=tuple(map(moved, dot.scales)))

    places = (
        (Axis(tile.var, tile.extent, False), block // parts),
        (Axis(part, parts, False), block % parts),
    )
    work = replace(
        work,
        loops=(GridLoop(block, tile.extent * parts, tile.kind),),
        blocks=0,
        cluster=parts,
        entering=(*places, *work.entering),
    )
    kernel = kernel.with_ops(moved, moved_dot)
    return replace(kernel, work=work, loop=replace(kernel.loop, extent=count))


class ClusterSums:
    """The other blocks put their accumulators in their own shared memory, each thread's in a column
    of its own. The same thread of the first block adds those to its own, in the blocks' order.

    Every thread of the cluster must pass one cluster barrier for `emit`, and another before it
    ends, so that no block leaves while its sums are still being read.
    """

    def __init__(
        self, product: Product, roles: Roles, arena: Arena, thread: tuple[ir.Expr, int]
    ) -> None:
        """`thread` is this one's number among those that multiply, and how many there are."""
        self._product, self._roles, (self._thread, threads) = product, roles, thread
        (rows, columns), self._values = product.dot.repeats, product.dot.intrinsic.c.fragment.values
        self._count = rows * columns * self._values
        types = (ir.element_type(each.dot.sums) for each in product.accumulators)
        self._tables = [
            arena.reserve(x, TileMemory(self._count, threads, dtypes.size(x), threads))
            for x in types
        ]

    def emit(self, block: ir.Expr, parts: int, epilogue: ir.Stmt) -> ir.Stmt:
        """Only the first block runs the `epilogue`."""
        emitter, rank = self._product.emitter, block % parts
        is_short = (parts - 1) * self._count * len(self._tables) <= _MOST_UNROLLED
        each_other = emitter.unrolled if is_short else emitter.rolled
        added = each_other("other", parts - 1, lambda n: self._each_sum(source=n + 1))
        return ir.sequence(
            [
                emitter.when(rank > 0, self._each_sum(source=None)),
                self._roles.cluster_barrier(),
                emitter.when(rank < 1, ir.sequence([added, epilogue])),
            ]
        )

    def _each_sum(self, source: ir.Expr | None) -> ir.Stmt:
        """Add those of the block of that rank; with none, put our own out."""
        product, emitter = self._product, self._product.emitter

        def one_fragment(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            body = []
            for accumulator, table in zip(product.accumulators, self._tables, strict=True):
                own, first = (
                    accumulator.total(i, j),
                    (i * product.dot.repeats[1] + j) * self._values,
                )
                for n in range(self._values):
                    at = emitter.simplify(table.offset(0, first + n, self._thread))
                    if source is None:
                        body.append(tirx.BufferStore(table.buffer, own[n], [at]))
                    else:
                        theirs = self._roles.read_in_block(table.buffer[at], source)
                        body.append(own.store(own[n] + theirs, n))
            return ir.sequence(body)

        return product.each_sum(one_fragment)
