"""Two blocks that run one instruction together."""

from dataclasses import replace

from autosched.intrinsics.roles import Roles
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.ring import Barriers
from autosched.lowering.tiles.storage import Arena
from autosched.tir import ir


class BlockPair:
    """Each loads its own rows of a and half of b's columns, and the first issues for both."""

    def __init__(
        self, emitter: Emitter, roles: Roles, arena: Arena, slots: int, block: ir.Expr
    ) -> None:
        self._emitter, self._roles, self._rank = emitter, roles, block % 2
        self._ready = Barriers(emitter, roles, arena, slots)
        self.leads = self._rank < 1

    def init(self, groups: int) -> ir.Stmt:
        return self._ready.init(groups)

    def own_half(self, dot: Dot) -> Dot:
        a, b, *further = dot.operands
        half, origin = dot.extent(1) // 2, list(b.origin)
        origin[1 + dot.transposed[1]] += self._rank * half
        rows, columns = (b.rows, half) if dot.transposed[1] else (half, b.columns)
        b = replace(b, origin=tuple(origin), rows=rows, columns=columns)
        return replace(dot, operands=(a, b, *further))

    def together(self, position: ir.Expr, lane: ir.Expr, issued: ir.Stmt) -> ir.Stmt:
        """For a warp of each block, once that one has its tiles and room for its sums."""
        told = self._roles.arrive_in_block(self._ready.at(position), ir.cast("int32", 0))
        awaited = ir.sequence([self._ready.wait(position), issued])
        return self._emitter.when(self.leads, awaited, self._emitter.when(lane < 1, told))
