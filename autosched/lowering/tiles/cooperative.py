"""A block in which every thread both copies and multiplies."""

from autosched.errors import ScheduleError
from autosched.intrinsics.records import block_barrier
from autosched.intrinsics.roles import Roles
from autosched.lowering.tile_ir import Kernel
from autosched.lowering.tiles.cluster_sums import ClusterSums
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.launch import launch_resident
from autosched.lowering.tiles.operands import connect_operand
from autosched.lowering.tiles.pipeline import Pipeline
from autosched.lowering.tiles.product import Product, operands_of
from autosched.lowering.tiles.reductions import Reductions
from autosched.lowering.tiles.results import Results
from autosched.lowering.tiles.source import TileSource
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.stored_tiles import StoredTiles
from autosched.lowering.tiles.stores import store_direct, store_staged
from autosched.lowering.tiles.thread_copies import thread_copy
from autosched.steps import marks
from autosched.tir import ir


def lower_cooperative(
    emitter: Emitter, kernel: Kernel, arena: Arena, roles: Roles | None
) -> ir.Stmt:
    """`roles` are the hardware's, if it has clusters."""
    loop, work, intrinsic = kernel.loop, kernel.work, kernel.intrinsic
    blocks, (group_rows, group_columns) = work.bound_loop(), loop.dots[0].groups
    groups = group_rows * group_columns
    threads = groups * intrinsic.lanes
    thread = emitter.variable("thread", threads)
    group, lane = thread // intrinsic.lanes, thread % intrinsic.lanes

    ports, copies = [], []
    for dot, axis in operands_of(loop.dots):
        port, load, spread, _ = connect_operand(
            emitter, dot, axis, arena, threads, loop.stages, lane
        )
        ports.append(port)
        source = TileSource(emitter, load, port.tile, loop.var)
        copies.append(thread_copy(source, spread, thread, intrinsic))

    place = group % group_rows, group // group_rows
    product = Product(emitter, loop.dots, ports, place, lane, banks=1 + loop.prefetch)
    pipeline = Pipeline(emitter, copies, loop.stages, loop.iterations)
    body = [product.allocate(), product.clear(), pipeline.emit(loop, product)]
    reductions, store = Reductions(product, kernel.epilogue, lane), kernel.store
    is_staged = store is not None and store.marks.get(marks.STAGED, 0)
    if work.parts > 1:
        if roles is None:
            raise ScheduleError(f"{emitter.hardware.name} has no clusters.")
        arena.release(ports[0].tile)
        sums = ClusterSums(product, roles, arena, (thread, threads))
    finish = [reductions.emit()]
    if is_staged:
        # The staging tiles lie over the operands', which other groups may still be reading.
        arena.release(ports[0].tile)
        finish += [block_barrier()] * (work.parts == 1)
    if store is not None and work.hoists:
        finish.append(Results(product, store, arena, (group, groups), lane).by_lanes())
    elif store is not None and is_staged:
        finish.append(store_staged(product, store, arena, (group, groups), lane))
    elif store is not None:
        finish.append(store_direct(product, store, lane, reductions))
    if roles is not None and work.parts > 1:
        gathered = sums.emit(blocks.var, work.parts, ir.sequence(finish))
        finish = [block_barrier(), gathered, roles.cluster_barrier()]
    body += finish
    grid = blocks.var, blocks.extent
    if work.skips:
        count = work.blocks or blocks.extent
        grid, one_tile = (emitter.variable("block", count), count), [*body, block_barrier()]
        tiles = StoredTiles(emitter, kernel, thread)
        body = [tiles.each_turn(grid, 0, 1, lambda _: ir.sequence(one_tile))]
    body = [arena.allocate(), *([] if work.skips else work.enter()), *body]
    return launch_resident(grid, (thread, threads), ir.sequence(body), work.resident, work.parts)
