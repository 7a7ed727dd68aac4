"""A block on one thread, which runs its iterations one after another."""

from functools import partial

from tvm import tirx

from autosched.analysis.masks import may_hold
from autosched.errors import ScheduleError
from autosched.lowering.tile_ir import Dot, Kernel
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.epilogue import Epilogue
from autosched.lowering.tiles.microkernel import Microkernel, is_turned, permitted, set_up
from autosched.lowering.tiles.operands import Port, connect_operand
from autosched.lowering.tiles.panels import PanelPort, connect_panels
from autosched.lowering.tiles.product import operands_of
from autosched.lowering.tiles.skipping import conditions_of
from autosched.lowering.tiles.source import TileSource, fill_alone
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.turned_stores import store_turned
from autosched.lowering.tiles.unpacked import UnpackedPort, connect_unpacked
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
    (rows, columns), height, width = dots[0].groups, dots[0].strip(0), dots[0].strip(1)

    def store_group(slot: ir.Expr, corner: tuple[ir.Expr, ir.Expr]) -> ir.Stmt:
        def store_run(n: ir.Expr, run: ir.Expr) -> ir.Stmt:
            return epilogue.run_from(resting, slot, (n, run * store.width), corner)

        epilogue, runs = Epilogue(emitter, store, store.width, list(resting)), width // store.width
        return emitter.rolled(
            "row", height, lambda n: emitter.loop("run", runs, partial(store_run, n))
        )

    def one_column(column: ir.Expr) -> ir.Stmt:
        first, is_last = 0 if kernel.loop.extent == 1 else column * rows, products[0].is_last

        def one_group(row: ir.Expr) -> ir.Stmt:
            body = [each.multiply(row, column, first + row) for each in products]
            if not is_turned(kernel):
                body.append(
                    emitter.when(is_last, store_group(first + row, (row * height, column * width)))
                )
            return ir.sequence(body)

        body = [emitter.loop("row", rows, one_group)]
        if is_turned(kernel):
            stored = store_turned(emitter, store, dots[0], resting, first, column * width)
            body.append(emitter.when(is_last, stored))
        return ir.sequence(body)

    groups = emitter.loop("column", columns, one_column)
    return ir.sequence([*copies, *(each.find_biases() for each in products), groups])


def _connect(
    emitter: Emitter, dot: Dot, axis: int, arena: Arena
) -> tuple[Port | PanelPort | UnpackedPort, ir.Stmt]:
    if axis == 0 and (unpacked := connect_unpacked(emitter, dot, arena)):
        return unpacked
    if (connected := connect_panels(emitter, dot, axis, arena)) is not None:
        return connected
    port, move, *_ = connect_operand(emitter, dot, axis, arena, 1, 1, 0)
    return port, fill_alone(TileSource(emitter, move, port.tile, dot.iteration))
