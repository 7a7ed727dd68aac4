"""A block on one thread, which runs its iterations one after another."""

from tvm import tirx

from autosched.analysis.masks import may_hold
from autosched.errors import ScheduleError
from autosched.lowering.tile_ir import Kernel
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.microkernel import Microkernels, permitted, set_up
from autosched.lowering.tiles.skipping import conditions_of
from autosched.lowering.tiles.storage import Arena
from autosched.tir import ir


def lower_serial(emitter: Emitter, kernel: Kernel, arena: Arena) -> ir.Stmt:
    if kernel.loop.skips:
        raise ScheduleError("On a CPU, every tile runs all of its K iterations.")
    loop, iteration = kernel.loop, Microkernels(emitter, kernel, arena).one_iteration()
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
