"""A chain's operands: their tiles, and the quickest copies that can fill them."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.boxes import find_any_box, find_paged_box
from autosched.intrinsics.reading import plan_reading
from autosched.lowering.chains.frame import Frame
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.bulk import BulkPort
from autosched.lowering.tiles.feeds import Feed, with_widest_copy
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.operands import InRegisters, Port, connect_operand
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.source import TileSource
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.tensor_memory import Allotment, MemoryProduct
from autosched.lowering.tiles.thread_copies import thread_copy
from autosched.steps import marks
from autosched.tir import ir


class Feeds(NamedTuple):
    a: list[Feed]
    b: list[Feed]
    """One for each first product."""
    c: list[Feed]
    """One for each second product whose values do not lie in a tile of keys."""


def connect_feeds(frame: Frame, arena: Arena, copier: tuple[Var, int], lane: ir.Expr) -> Feeds:
    return Feeds(
        *([_connect(frame, x, n, arena, copier, lane) for x in dots] for dots, n in _sides(frame))
    )


def _sides(frame: Frame) -> list[tuple[list[Dot], int]]:
    """For each kind of feed, the dots that have one, and which of their operands it is."""
    keys = {dot.operands[1].name for dot in frame.firsts}
    loading = [dot for dot in frame.seconds if dot.operands[1].name not in keys]
    return [(frame.firsts, 0), (frame.firsts, 1), (loading, 1)]


def _connect(
    frame: Frame, dot: Dot, axis: int, arena: Arena, copier: tuple[Var, int], lane: ir.Expr
) -> Feed:
    """What lies past a length that is known only at run time, perhaps a NaN, is never read."""
    emitter = frame.emitter
    move = with_widest_copy(emitter, frame.dots[0].intrinsic, dot.operands[axis])
    may_be_bulk = dot.operands[axis].marks[marks.BULK]
    may_be_paged, later = marks.PAGED in dot.operands[axis].marks, frame.seconds + frame.crossings
    strip = gcd(*(x.strip(1) for x in later if x.operands[1].name == move.name)) or None
    dot, slots = replace(dot, operands=(move, move)), frame.loop.stages if axis else 1
    port, _, spread, _ = connect_operand(emitter, dot, axis, arena, copier[1], slots, lane, strip)
    feed, roles, (guard, load) = Feed(port), dot.intrinsic.roles, peel_zero_guards(move.body.value)
    if roles and may_be_bulk and isinstance(load, TensorLoad):
        box, guard = find_any_box(load, guard, move.axes)
        if box is None and may_be_paged:
            box, guard = find_paged_box(load, guard, move.axes, move.rows)
        engine = roles.bulk
        if box and len(box.dimensions) <= engine.max_dimensions and engine.piece_rows(move.rows, 1):
            whole = emitter.throughout(guard, move.box(0, move.rows))
            feed = Feed(port, BulkPort(emitter, engine, move, box, port.tile), whole=whole)
    if feed.bulk and ir.is_constant(feed.whole, 1):
        return feed
    source = TileSource(emitter, move, port.tile, frame.iteration)
    return feed._replace(copy=thread_copy(source, spread, copier[0], dot.intrinsic))


def make_products(
    frame: Frame, feeds: Feeds, group: ir.Expr
) -> tuple[list[Product], list[Product]]:
    """The first ones, and the second ones."""
    emitter, (down, across), left = frame.emitter, frame.seconds[0].groups, tirx.const(0, "int32")
    place = (group % down, group // down) if across > 1 else (group, left)

    def second(dot: Dot) -> Product:
        ports = InRegisters(dot.intrinsic.a), values_port(frame, feeds, dot)
        return Product(emitter, [dot], ports, place, banks=dot.steps)

    return (
        [
            Product(emitter, [dot], (a.port, b.port), (place[0], left), banks=dot.steps)
            for dot, a, b in zip(frame.firsts, feeds.a, feeds.b, strict=True)
        ],
        list(map(second, frame.seconds)),
    )


def make_memory_products(
    frame: Frame, feeds: Feeds, allotment: Allotment
) -> tuple[list[Product], list[Product]]:
    """Unless the next scores are summed meanwhile, the weights take the place of their own."""
    *firsts, second = frame.dots
    emitter, place = frame.emitter, (allotment.group, tirx.const(0, "int32"))
    scores = [
        MemoryProduct(emitter, [dot], (a.port, b.port), place, allotment, zeroed=False)
        for dot, a, b in zip(firsts, feeds.a, feeds.b, strict=True)
    ]
    ports = InRegisters(second.intrinsic.a), values_port(frame, feeds, second)
    weights = None if frame.loop.overlap else scores[0].addresses[0]
    return [*scores], [MemoryProduct(emitter, [second], ports, place, allotment, True, weights)]


def values_port(frame: Frame, feeds: Feeds, dot: Dot) -> Port:
    """Of a later product, which may read a first one's tile in its own way."""
    owner, port = next(
        (each, feed.port)
        for (dots, n), own in zip(_sides(frame), feeds, strict=True)
        for each, feed in zip(dots, own, strict=True)
        if each.operands[n].name == dot.operands[1].name
    )
    if owner is dot:
        return port
    assert isinstance(port, FragmentPort)
    operand, vector_bytes = dot.intrinsic.b, frame.emitter.hardware.vector_bytes
    reading = plan_reading(operand, dot.transposed[1], dot.repeats[1], vector_bytes)
    return replace(port, operand=operand, reading=reading)
