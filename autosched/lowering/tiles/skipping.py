"""A product's kernel in terms of one batch, with the K iterations that each tile needs."""

from dataclasses import replace
from typing import Any

from tvm import tirx

from autosched.analysis import Axis
from autosched.analysis.masks import reach
from autosched.analysis.scalars import Scalars
from autosched.analysis.sparsity import Conditions
from autosched.lowering.tile_ir import Dot, Kernel, TileOp
from autosched.lowering.tile_ir.verifying import expect
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.epilogue import guard_and_stores
from autosched.tir import ir


def in_one_batch(emitter: Emitter, kernel: Kernel) -> Kernel:
    """Its operations share their axes, so that their conditions can be compared."""
    store, dot = kernel.store, kernel.loop.dots[0]
    assert store is not None
    batch, (_, row, column), depth = kernel.work.entering[0][0], store.axes, _depth(dot)
    axes: dict[str, tuple[Axis, ...]] = {store.name: (batch, row, column)}
    for each in kernel.loop.dots:
        for load, own, turned in zip(each.operands, (row, column), each.transposed, strict=True):
            axes[load.name] = batch, *(own, depth)[:: -1 if turned else 1]
    scalars = Scalars(batch.var, emitter.analyzer)

    def shared(op: TileOp) -> TileOp:
        renamed = {x.var: y.var for x, y in zip(op.axes, axes[op.name], strict=True)}
        body = scalars.hoisted(ir.substitute(op.body, renamed))
        return replace(op, axes=axes[op.name], origin=(batch.var, *op.origin[1:]), body=body)

    kernel = kernel.with_ops(shared)
    known = tuple((var, emitter.flattened(load)) for var, load in scalars.loads.items())
    kernel = replace(kernel, work=replace(kernel.work, known=known))
    return _with_span(emitter, kernel) if kernel.loop.skips else kernel


def conditions_of(kernel: Kernel) -> Conditions:
    """Of a kernel that is in one batch."""
    assert kernel.store is not None
    (guard, stores), dots = guard_and_stores(kernel.store.body), kernel.loop.dots
    terms = [[load.body.value for load in dot.operands] for dot in dots]
    return Conditions.of(guard, [x.value for x in stores], [dot.sums for dot in dots], terms)


def _depth(dot: Dot) -> Axis:
    return dot.operands[0].axes[1 if dot.transposed[0] else 2]


def _with_span(emitter: Emitter, kernel: Kernel) -> Kernel:
    """The loop still counts from zero, and its loads start further on."""
    work, loop, store, dot = kernel.work, kernel.loop, kernel.store, kernel.loop.dots[0]
    assert store is not None
    expect(work.cluster == 1, kernel.name, "blocks apart, as K loops of different lengths need")
    tile = store.box(0, store.rows)
    low, end = reach(conditions_of(kernel).summed, _depth(dot), tile, dot.depth)
    first = emitter.variable("first", loop.extent)
    count = emitter.variable("count", loop.extent + 1)
    start = emitter.simplify(tirx.min(low, ir.cast("int32", loop.extent - 1)))
    ends = [start, emitter.simplify(tirx.max(end - low, 0))]
    moved = {} if ir.is_constant(start, 0) else {loop.var: first + loop.var}

    def later(op: Any) -> Any:
        origin = tuple(ir.substitute(list(op.origin), moved))
        return replace(op, origin=origin, body=ir.substitute(op.body, moved))

    kernel = kernel.with_ops(
        later, lambda x: replace(x, last_steps=x.steps, scales=tuple(map(later, x.scales)))
    )
    work = replace(work, known=(*work.known, *zip((first, count), ends, strict=True)))
    return replace(kernel, work=work, loop=replace(kernel.loop, count=count))
