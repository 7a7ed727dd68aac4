"""A block on one thread, which runs its iterations one after another."""

from tvm import tirx

from autosched.analysis.masks import may_hold
from autosched.errors import ScheduleError
from autosched.lowering.tile_ir import Dot, Kernel
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.epilogue import Epilogue
from autosched.lowering.tiles.microkernel import Microkernel, permitted, set_up
from autosched.lowering.tiles.operands import Port, connect_operand
from autosched.lowering.tiles.panels import PanelPort, connect_panels
from autosched.lowering.tiles.product import operands_of
from autosched.lowering.tiles.skipping import conditions_of
from autosched.lowering.tiles.source import TileSource, fill_alone
from autosched.lowering.tiles.storage import Arena
from autosched.tir import ir


def lower_serial(emitter: Emitter, kernel: Kernel, arena: Arena) -> ir.Stmt:
    if kernel.loop.skips:
        raise ScheduleError("On a CPU, every tile runs all of its K iterations.")
    loop, iteration = kernel.loop, _one_iteration(emitter, kernel, arena)
    iterations = tirx.For(loop.var, 0, loop.extent, tirx.ForKind.SERIAL, iteration)
    body = set_up(kernel, iterations)
    if kernel.work.skips and (store := kernel.store):
        tests = (x for x in conditions_of(kernel).stored if not ir.loads(x))
        stores = may_hold(ir.every(tests), store.box(0, store.rows))
        body = emitter.when(emitter.condition(stores), body)
    body = ir.sequence([arena.allocate(), *kernel.work.enter(), body])
    for each in reversed(kernel.work.loops):
        body = tirx.For(each.var, 0, each.extent, each.kind, body)
    return permitted(kernel, body)


def _one_iteration(emitter: Emitter, kernel: Kernel, arena: Arena) -> ir.Stmt:
    """b's panel stays close by while a's go past it. Each product has all the registers in turn."""
    dots, store = kernel.loop.dots, kernel.store
    if store is None or len(kernel.epilogue) > 1 or any(dot.scales for dot in dots):
        raise ScheduleError("On a CPU, a kernel holds products and an elementwise epilogue.")
    ports, copies = {}, []
    for dot, axis in operands_of(dots):
        ports[dot.operands[axis].name], copy = _connect(emitter, dot, axis, arena)
        copies.append(copy)
    products = [
        Microkernel(emitter, kernel, dot, [ports[x.name] for x in dot.operands], arena)
        for dot in dots
    ]
    resting = {dot.sums: each.tile for dot, each in zip(dots, products, strict=True)}
    epilogue = Epilogue(emitter, store, store.width, list(resting))
    (rows, columns), height, width = dots[0].groups, dots[0].strip(0), dots[0].strip(1)

    def one_group(row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        slot, corner = column * rows + row, (row * height, column * width)

        def store_row(n: ir.Expr) -> ir.Stmt:
            return emitter.loop(
                "run",
                width // store.width,
                lambda run: epilogue.run_from(resting, slot, (n, run * store.width), corner),
            )

        stored = emitter.when(products[0].is_last, emitter.rolled("row", height, store_row))
        return ir.sequence([*(each.multiply(row, column, slot) for each in products), stored])

    groups = emitter.loop(
        "column", columns, lambda j: emitter.loop("row", rows, lambda i: one_group(i, j))
    )
    return ir.sequence([*copies, *(each.find_biases() for each in products), groups])


def _connect(
    emitter: Emitter, dot: Dot, axis: int, arena: Arena
) -> tuple[Port | PanelPort, ir.Stmt]:
    if (connected := connect_panels(emitter, dot, axis, arena)) is not None:
        return connected
    port, move, *_ = connect_operand(emitter, dot, axis, arena, 1, 1, 0)
    return port, fill_alone(TileSource(emitter, move, port.tile, dot.iteration))
