"""A block on one thread: its groups take turns, so their sums rest in memory between trips."""

from tvm import tirx

from autosched import ir
from autosched.errors import ScheduleError
from autosched.intrinsics.reading import place_tile, plan_reading
from autosched.layout import Spread
from autosched.lowering.tiles.builder import Builder, zero
from autosched.lowering.tiles.drain import drain_alone
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.operands import connect_operand
from autosched.lowering.tiles.product import Product, Turn
from autosched.lowering.tiles.program import TileProgram
from autosched.lowering.tiles.source import TileSource, fill_alone
from autosched.lowering.tiles.storage import Arena


def lower_serial(builder: Builder, program: TileProgram, arena: Arena) -> ir.Stmt:
    multiply, depth, drain = program.multiply, program.depth_loop, program.drain
    intrinsic = multiply.intrinsic
    ports, fills = [], []
    for axis in range(2):
        port, move, *_ = connect_operand(builder, multiply, axis, arena, 1, 1, 0)
        ports.append(port)
        fills.append(fill_alone(TileSource(builder, move, port.tile, depth.loop_var)))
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
                "step",
                multiply.unroll,
                lambda s: product.read_and_issue(Turn(0, depth.loop_var), first + s),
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
    body = ir.sequence([arena.allocate(), *program.enter(), clear, trips, drained])
    for loop in reversed(program.block_loops):
        body = tirx.For(loop.loop_var, 0, loop.extent, loop.kind, body)
    return body
