"""Giving an operand its tiles, laid out to suit both their copy and their reading."""

from typing import NamedTuple

from autosched.intrinsics import Operand
from autosched.intrinsics.reading import as_stored, place_tile, plan_reading
from autosched.layout import Spread
from autosched.lowering.tile_ir import Dot, TileOp
from autosched.lowering.tiles.decoding import DecodingPort, Encoding
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.tir import ir

Port = FragmentPort | DecodingPort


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
    axis: int,
    arena: Arena,
    copiers: int,
    slots: int,
    lane: ir.Expr,
    strip: int | None = None,
) -> Connected:
    """For a (axis 0) or b, which so many threads copy. Another dot may walk down the same tile, in
    a `strip` of so many columns."""
    intrinsic, load, transposed = (
        dot.intrinsic,
        dot.operands[axis],
        dot.transposed[axis],
    )
    move: TileOp = load
    held = operand = (intrinsic.a, intrinsic.b)[axis]
    strip, encoding = dot.strip(axis) if transposed else strip, None
    if move.marks.get(marks.LATE, 0):
        encoding = Encoding(move)
        move, strip = encoding.as_stored(emitter), None
        held = as_stored(ir.dtype_of(encoding.load), transposed, operand.scope)
    bulk = intrinsic.roles and intrinsic.roles.bulk
    bulk = bulk if bulk and move.marks.get(marks.COPY) == bulk.name else None
    stacked = int(move.marks.get(marks.STACKED, 1))
    spread = Spread(move.rows, move.columns, move.width, copiers, stacked)
    reading = plan_reading(held, transposed, dot.repeats[axis], emitter.hardware.vector_bytes)
    tile = arena.reserve(held.dtype, place_tile(held, reading, spread, strip, bulk), slots)
    port: Port = (
        FragmentPort(emitter, operand, reading, tile, lane)
        if encoding is None
        else DecodingPort(emitter, intrinsic, operand, encoding, tile, lane)
    )
    return Connected(port, move, spread, bulk is not None)
