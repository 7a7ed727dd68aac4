"""A chain in a block whose threads all copy tiles ahead and multiply."""

from math import prod

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.middle import Middle
from autosched.lowering.chains.operands import connect_feeds, make_products
from autosched.lowering.chains.span import Span
from autosched.lowering.tiles.feeds import copy_now
from autosched.lowering.tiles.launch import launch_resident
from autosched.lowering.tiles.pipeline import Pipeline
from autosched.lowering.tiles.product import Turn
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.stores import store_direct
from autosched.tir import ir


def lower_cooperative_chain(frame: Frame, arena: Arena) -> ir.Stmt:
    if frame.crossings:
        raise ScheduleError("Only a block with roles can sum a chain's weights across blocks.")
    emitter, stages, lanes = frame.emitter, frame.loop.stages, frame.dots[0].intrinsic.lanes
    threads = prod(frame.dots[-1].groups) * lanes
    block, thread = emitter.variable("block", frame.tiles), emitter.variable("thread", threads)
    feeds = connect_feeds(frame, arena, (thread, threads), thread % lanes)
    firsts, seconds = make_products(frame, feeds, thread // lanes)
    middle, span = Middle(frame, firsts, seconds, thread % lanes), Span(frame, thread)
    queries, streamed = ([x.copy for x in each if x.copy] for each in (feeds.a, feeds.b + feeds.c))
    pipeline = Pipeline(emitter, streamed, stages, span.count, span.first, queries)

    def one_iteration(n: ir.Expr) -> ir.Stmt:
        turn = Turn(n % stages, frame.iteration)
        scoring = [x.clear() for x in firsts]
        scoring += (x.read_and_issue(turn, step) for x in firsts for step in range(x.dot.steps))
        mixing = ([x.read(turn, n, n), x.issue(n)] for x in seconds for n in range(x.dot.steps))
        steps = [middle.weigh(scoring), middle.rescale(), middle.hand_over()]
        steps += (each for step in mixing for each in step)
        return ir.sequence([tirx.Bind(frame.iteration, span.first + n), pipeline.run(n, steps)])

    work = [
        *span.find(),
        *(copy_now(each, 0, 0, ir.every([])) for each in queries),
        pipeline.start(),
        *(each.clear() for each in seconds),
        middle.start(),
        emitter.counted("n", span.count, frame.iterations, one_iteration),
        pipeline.finish(),
        middle.finish(),
        *(store_direct(*pair, thread % lanes) for pair in zip(seconds, frame.stores, strict=True)),
    ]
    held = [*(each.allocate() for each in (*firsts, *seconds)), middle.allocate()]
    held += (copy.allocate() for copy in queries + streamed)
    body = [
        arena.allocate(),
        *held,
        *frame.enter(block),
        emitter.when(frame.stores_in(0, frame.rows), ir.sequence(work)),
    ]
    return launch_resident(
        (block, frame.tiles), (thread, threads), ir.sequence(body), frame.work.resident
    )
