"""The order of a block's operations: its loops, its barriers, and its copies running ahead."""

from collections.abc import Mapping
from math import prod

from tvm import tirx

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import block_barrier
from autosched.layout import Layout
from autosched.lowering.chunks.operations import Operations
from autosched.lowering.tile_ir.blocks import peel_loops
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.launch import launch_resident
from autosched.steps.chunks import Warps
from autosched.steps.plans import read_plan
from autosched.steps.tile_program import COPY, Operation, in_phases, read_operation
from autosched.tir import ir


def lower_chunks(nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]) -> ir.Stmt:
    plan, emitter = read_plan(Warps, nest.block), Emitter(hardware)
    if (
        intrinsic := intrinsics.get(plan.intrinsic)
    ) is None or intrinsic.requires - hardware.features:
        raise ScheduleError(f"{hardware.name} has no intrinsic {plan.intrinsic}.")
    operands = intrinsic.a, intrinsic.b, intrinsic.c
    if (
        intrinsic.roles
        or intrinsic.is_encoded
        or not all(isinstance(x.fragment, Layout) for x in operands)
    ):
        raise ScheduleError(f"{intrinsic.name} does not keep its operands in known registers.")
    loops, tile = peel_loops(nest.block.body)
    grid = [Axis(each.loop_var, ir.extent_of(each.extent), False) for each in loops]
    for axis in grid:
        emitter.know(axis.var, axis.extent)
    runs = [_read_run(each) for each in tirx.stmt_list(tile.block.body)]
    every = [each for _, operations in runs for each in operations]
    emit = Operations(emitter, intrinsic, plan, list(tile.block.alloc_buffers), every)
    body = [_loop(emitter, emit, x, y, plan.stages) if x else emit(y[0]) for x, y in runs]
    block = emitter.variable("block", blocks := prod(axis.extent for axis in grid))
    places = (
        tirx.Bind(x, ir.cast(ir.dtype_of(x), emitter.simplify(y)))
        for x, y in unfuse(block, grid).items()
    )
    body = ir.sequence([*emit.allocations(), *places, *body])
    launch = launch_resident((block, blocks), (emit.thread, emit.threads), body, plan.resident)
    return ir.sequence([*emitter.declarations(), launch])


def _read_run(nest: ir.Stmt) -> tuple[ir.Stmt, list[Operation]]:
    """The loop, if there is one, and its operations."""
    is_loop = isinstance(nest, tirx.For) and nest.loop_var.name != "i"
    operations = list(map(read_operation, tirx.stmt_list(nest.body) if is_loop else [nest]))
    if None in operations:
        raise ScheduleError("A block is marked as a chunked recurrence, but is none.")
    return nest if is_loop else None, list(filter(None, operations))


def _loop(
    emitter: Emitter, emit: Operations, loop: ir.Stmt, operations: list[Operation], stages: int
) -> ir.Stmt:
    """An iteration's first barrier frees the tiles and the slot of the one before."""
    counter, copies = loop.loop_var, [each for each in operations if each.kind == COPY]
    count = ir.as_extent(loop.extent)
    emitter.know(counter, count or int(emitter.analyzer.const_int_bound(loop.extent).max_value))

    def fetched(chunk: ir.Expr) -> list[ir.Stmt]:
        moved = (x._replace(body=ir.substitute(x.body, {counter: chunk})) for x in copies)
        issue = ir.sequence(emit.copy(each, chunk % stages) for each in moved)
        return [emitter.when(emitter.simplify(chunk < loop.extent), issue), *emit.commit()]

    ahead = (
        [x for n in range(stages - 1) for x in fetched(tirx.const(n, "int32"))] if copies else []
    )
    body = []
    for number, phase in enumerate(in_phases(x for x in operations if x.kind != COPY)):
        is_first = number == 0 and bool(copies)
        body += [*(emit.wait(stages - 2) if is_first else []), block_barrier()]
        body += fetched(counter + (stages - 1)) if is_first else []
        body += (emit(each, counter % stages) for each in phase)
    notes = {"disable_unroll": True}
    steps = tirx.For(counter, 0, loop.extent, tirx.ForKind.SERIAL, ir.sequence(body), None, notes)
    return ir.sequence([*ahead, steps])
