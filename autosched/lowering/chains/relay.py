"""Passing registers from the group that computes a tile's weights to one that only uses them."""

from collections.abc import Sequence
from math import gcd

from autosched.intrinsics.roles import Roles
from autosched.layout import TileMemory
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.ring import Barriers
from autosched.lowering.tiles.storage import Arena, Tile
from autosched.tir import ir


class Relay:
    """One slot, in which each lane leaves its registers for the same lane of the other group."""

    def __init__(
        self, emitter: Emitter, roles: Roles, arena: Arena, lane: ir.Expr, lanes: int
    ) -> None:
        self._emitter, self._roles, self._arena = emitter, roles, arena
        self._lane, self._lanes = lane, lanes
        self._full, self._empty = (Barriers(emitter, roles, arena, 1) for _ in range(2))
        self._tiles: dict[str, Tile] = {}

    def make_room(self, *messages: Sequence[ir.Buffer]) -> None:
        """For any one of these."""
        for dtype in dict.fromkeys(ir.element_type(x) for message in messages for x in message):
            own = [[x for x in each if ir.element_type(x) == dtype] for each in messages]
            size = max(sum(map(ir.bytes_of, each)) for each in own)
            each = next(ir.bytes_of(x) // ir.shape_of(x)[0] for held in own for x in held)
            memory = TileMemory(size // each, self._lanes, each, self._lanes)
            self._tiles[dtype] = self._arena.reserve(dtype, memory)

    def init(self) -> ir.Stmt:
        return ir.sequence([self._full.init(self._lanes), self._empty.init(self._lanes)])

    def post(self, position: ir.Expr, message: Sequence[ir.Buffer]) -> ir.Stmt:
        moves = (self._emitter.move(*there, *own, n) for there, own, n in self._places(message))
        free = self._empty.wait(position, laps_before=1)
        return ir.sequence([free, *moves, self._roles.arrive(self._full.at(position))])

    def take(self, position: ir.Expr, message: Sequence[ir.Buffer]) -> ir.Stmt:
        moves = (self._emitter.move(*own, *there, n) for there, own, n in self._places(message))
        posted = self._full.wait(position)
        return ir.sequence([posted, *moves, self._roles.arrive(self._empty.at(position))])

    def _places(
        self, message: Sequence[ir.Buffer]
    ) -> list[tuple[tuple[ir.Buffer, ir.Expr], tuple[ir.Buffer, int], int]]:
        """Of each vector: in the slot, in registers, and its length. Lanes lie side by side."""
        places, used = [], dict.fromkeys(self._tiles, 0)
        for held in message:
            dtype, (count,) = ir.element_type(held), ir.shape_of(held)
            tile, width = self._tiles[dtype], gcd(count, self._emitter.longest_vector(dtype))
            for n in range(0, count, width):
                there = tile.start + (used[dtype] + n) * self._lanes + self._lane * width
                places.append(((tile.buffer, there), (held, n), width))
            used[dtype] += count
        return places
