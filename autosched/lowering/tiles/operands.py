"""Giving an operand its tiles, laid out to suit both their copy and their reading."""

from dataclasses import replace
from typing import NamedTuple

from autosched.intrinsics import Described, Operand
from autosched.intrinsics.reading import as_stored, place_tile, place_words, plan_reading
from autosched.layout import Spread
from autosched.lowering.tile_ir import Dot, TileOp
from autosched.lowering.tiles.decoding import DecodingPort, Encoding
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.picking import PickingPort
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.tir import ir

Port = FragmentPort | DecodingPort | PickingPort


class InRegisters(NamedTuple):
    """An operand that has no tile, since its lanes compute it where it is needed."""

    operand: Operand
    reading: None = None


class Connected(NamedTuple):
    port: Port
    move: TileOp
    """What fills the port's tile."""
    spread: Spread
    is_bulk: bool


def connect_operand(
    emitter: Emitter,
    dot: Dot,
    number: int,
    arena: Arena,
    copiers: int,
    slots: int,
    lane: ir.Expr,
    strip: int | None = None,
) -> Connected:
    """For one of the dot's operands, which so many threads copy. Another dot may walk down the same
    tile, in a `strip` of so many columns."""
    intrinsic, transposed = dot.intrinsic, dot.transposed[number]
    move: TileOp = dot.operands[number]
    given = intrinsic.inputs[number]
    held = operand = given.stored_as(ir.element_type(move.body.buffer))
    axis, share = given.axis, intrinsic.blocks if given.role == "b" else 1
    strip, encoding = dot.strip(axis) // share if transposed else strip, None
    if move.marks.get(marks.LATE, 0):
        encoding = Encoding(move)
        move, strip = encoding.as_stored(emitter), None
        held = as_stored(ir.dtype_of(encoding.load), transposed, operand.scope)
    bulk = intrinsic.roles and intrinsic.roles.bulk
    bulk = bulk if bulk and move.marks.get(marks.COPY) == bulk.name else None
    stacked = int(move.marks.get(marks.STACKED, 1))
    spread = Spread(move.rows, move.columns, move.width, copiers, stacked)
    if given.is_picked:
        tile = arena.reserve(held.dtype, place_words(spread, held.dtype), slots)
        picking = PickingPort(emitter, given, tile, arena, lane, transposed, dot.recoding)
        return Connected(picking, move, spread, bulk is not None)
    reading = plan_reading(held, transposed, dot.repeats[axis], emitter.hardware.vector_bytes)
    tile = arena.reserve(held.dtype, place_tile(held, reading, spread, strip, bulk), slots)
    if encoding is None and (bulk or isinstance(operand.fragment, Described)):
        tile, operand = replace(tile, rounded=operand.rounded), replace(operand, rounded=None)
    port: Port = (
        FragmentPort(emitter, operand, reading, tile, lane)
        if encoding is None
        else DecodingPort(emitter, intrinsic, operand, encoding, tile, lane)
    )
    return Connected(port, move, spread, bulk is not None)
