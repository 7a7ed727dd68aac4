"""Putting the parts of a tile program together, for many threads or for one."""

from collections.abc import Mapping

import tvm
from tvm import tirx
from tvm.ir import Var

from autosched import ir
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.reading import place_tile, plan_reading
from autosched.layout import Spread
from autosched.lowering.tiles.builder import Builder, zero
from autosched.lowering.tiles.drain import drain_alone, drain_registers, drain_staged
from autosched.lowering.tiles.fill import AsyncFill, Fill, RegisterFill, TileSource, fill_alone
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.pipeline import Pipeline
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.program import Multiply, TileProgram, read_tile_program
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks


def lower_tiles(nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]) -> ir.Stmt:
    """A tile program as plain statements over flat buffers."""
    program = read_tile_program(nest, intrinsics)
    intrinsic = program.multiply.intrinsic
    if missing := intrinsic.requires - hardware.features:
        raise ScheduleError(f"{intrinsic.name} needs {sorted(missing)}; {hardware.name} lacks it.")
    builder = Builder(hardware)
    for loop in (*program.block_loops, program.depth_loop):
        builder.know(loop.loop_var, int(loop.extent))
    arena = Arena(intrinsic.a.scope)
    body = (_side_by_side if hardware.is_gpu else _one_after_another)(builder, program, arena)
    if arena.bytes > hardware.tile_bytes and hardware.is_gpu:
        raise ScheduleError(
            f"The tiles take {arena.bytes} bytes, but {hardware.name} allows {hardware.tile_bytes}."
        )
    views = (tirx.DeclBuffer(view, data=buffer.data) for buffer, view in builder.views.items())
    return ir.sequence([*views, body])


def launch(axis: str, var: Var, extent: int, body: ir.Stmt) -> ir.Stmt:
    threads = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, axis)
    return tirx.AttrStmt(threads, "thread_extent", tirx.const(extent, "int32"), body)


def _operand_port(
    builder: Builder,
    multiply: Multiply,
    axis: int,
    arena: Arena,
    spread: Spread,
    slots: int,
    lane: ir.Expr,
) -> FragmentPort:
    operand, transposed = (
        (multiply.intrinsic.a, multiply.intrinsic.b)[axis],
        multiply.transposed[axis],
    )
    reading = plan_reading(
        operand, transposed, multiply.repeats[axis], builder.hardware.vector_bytes
    )
    memory = place_tile(operand, reading, spread, multiply.strip(axis) if transposed else None)
    return FragmentPort(
        builder, operand, reading, arena.reserve(operand.dtype, memory, slots), lane
    )


def _side_by_side(builder: Builder, program: TileProgram, arena: Arena) -> ir.Stmt:
    """Each group has lanes of its own, so its sums never leave their registers."""
    multiply, depth, blocks = program.multiply, program.depth_loop, program.block_loops[0]
    if len(program.block_loops) != 1 or blocks.kind != tirx.ForKind.THREAD_BINDING:
        raise ScheduleError("On a GPU, the loops over tiles must be fused and bound to blocks.")
    intrinsic, (group_rows, group_columns) = multiply.intrinsic, multiply.groups
    threads = group_rows * group_columns * intrinsic.lanes
    thread = builder.variable("thread", threads)
    group, lane = thread // intrinsic.lanes, thread % intrinsic.lanes
    stages = int(depth.annotations.get(marks.STAGES, 1))
    engines = {engine.name: engine for engine in intrinsic.copies}

    ports: list[FragmentPort] = []
    fills: list[Fill] = []
    for axis, move in enumerate(multiply.fills):
        spread = Spread(move.rows, move.columns, move.width, threads)
        ports.append(_operand_port(builder, multiply, axis, arena, spread, stages, lane))
        source = TileSource(builder, move, ports[-1].tile, depth.loop_var)
        if marks.COPY in move.marks:
            fills.append(AsyncFill(source, spread, thread, engines[str(move.marks[marks.COPY])]))
        else:
            fills.append(RegisterFill(source, spread, thread))

    banks = 2 if depth.annotations.get(marks.PREFETCH, 0) else 1
    product = Product(builder, multiply, ports, (group % group_rows, group // group_rows), banks)
    reduction = Pipeline(builder, depth, fills, product).emit()
    if program.drain.marks.get(marks.STAGED, 0):
        drain = drain_staged(product, program.drain, arena, group, lane)
    else:
        drain = drain_registers(product, program.drain, lane)
    body = ir.sequence([arena.allocate(), product.allocate(), product.clear(), reduction, drain])
    resident = tirx.const(int(blocks.annotations.get(marks.RESIDENT, 1)), "int32")
    body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", resident, body)
    body = launch("threadIdx.x", thread, threads, body)
    return launch("blockIdx.x", blocks.loop_var, int(blocks.extent), body)


def _one_after_another(builder: Builder, program: TileProgram, arena: Arena) -> ir.Stmt:
    """The groups take turns on one thread, so their sums rest in memory between trips."""
    multiply, depth, drain = program.multiply, program.depth_loop, program.drain
    intrinsic = multiply.intrinsic
    ports, fills = [], []
    for axis, move in enumerate(multiply.fills):
        spread = Spread(move.rows, move.columns, move.width, 1)
        ports.append(_operand_port(builder, multiply, axis, arena, spread, 1, 0))
        fills.append(fill_alone(TileSource(builder, move, ports[-1].tile, depth.loop_var)))
    reading = plan_reading(intrinsic.c, False, 1, builder.hardware.vector_bytes)
    memory = place_tile(intrinsic.c, reading, Spread(drain.rows, drain.columns, drain.width, 1))
    resting = FragmentPort(
        builder, intrinsic.c, reading, arena.reserve(intrinsic.c.dtype, memory), 0
    )
    if multiply.steps % multiply.unroll:
        raise ScheduleError(f"{multiply.steps} steps cannot be unrolled by {multiply.unroll}.")

    def one_group(row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        product = Product(builder, multiply, ports, (row, column))

        def place(i: ir.Expr, j: ir.Expr) -> tuple[ir.Expr, ...]:
            top, left = product.corner
            return (
                product.sums(i, j),
                0,
                top + i * intrinsic.shape[0],
                left + j * intrinsic.shape[1],
            )

        def some_steps(n: ir.Expr) -> ir.Stmt:
            first = n * multiply.unroll
            return builder.unrolled(
                "step", multiply.unroll, lambda s: product.read_and_issue(0, first + s)
            )

        resume = product.each_sum(lambda i, j: resting.load(*place(i, j)))
        steps = builder.loop("steps", multiply.steps // multiply.unroll, some_steps)
        rest = product.each_sum(lambda i, j: resting.store(*place(i, j)))
        return ir.sequence([product.allocate(), resume, steps, rest])

    rows, columns = multiply.groups
    groups = builder.loop(
        "column", columns, lambda j: builder.loop("row", rows, lambda i: one_group(i, j))
    )
    tile = resting.tile
    clear = builder.loop("i", memory.elements, lambda i: zero(tile.buffer, tile.start + i))
    trips = tirx.For(
        depth.loop_var, 0, depth.extent, tirx.ForKind.SERIAL, ir.sequence([*fills, groups])
    )
    drained = drain_alone(builder, drain, multiply.sums, tile)
    body = ir.sequence([arena.allocate(), clear, trips, drained])
    for loop in reversed(program.block_loops):
        body = tirx.For(loop.loop_var, 0, loop.extent, loop.kind, body)
    return body
