"""The threads that share a patch of rows, and how they combine their totals."""

from collections.abc import Callable, Sequence
from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.errors import ScheduleError
from autosched.intrinsics.records import block_barrier
from autosched.intrinsics.roles import Roles
from autosched.layout import TileMemory
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.storage import Arena, Tile
from autosched.lowering.tiles.totals import Totals
from autosched.steps.patches import Sharing
from autosched.tir import dtypes, ir

EachRow = Callable[[ir.Stmt], ir.Stmt]


class RowGroup:
    """Totals meet within a warp, then a block, then a cluster, always in one order."""

    def __init__(
        self, emitter: Emitter, sharing: Sharing, blocks: int, arena: Arena, roles: Roles | None
    ) -> None:
        self.emitter, self._sharing, self._arena, self._roles = emitter, sharing, arena, roles
        self._teams, across, warp = prod(sharing.teams), sharing.across, emitter.hardware.lanes
        self.threads, self.blocks = self._teams * across, blocks * sharing.cluster
        if sharing.lanes > 1 and (self.threads.bit_count() != 1 or self.threads < warp):
            raise ScheduleError("Threads that share a row must fill a power of two of warps.")
        if self.threads > emitter.hardware.max_threads or (sharing.cluster > 1 and roles is None):
            raise ScheduleError(f"{emitter.hardware.name} has no such blocks or clusters.")
        self.thread = emitter.variable("thread", self.threads)
        self.block = emitter.variable("block", self.blocks)
        self._stride = 1 if sharing.columns_first else self._teams
        self._in_warp = sharing.in_warp(warp)
        self._in_block = emitter.simplify(self.thread // self._stride % across)
        self.number = emitter.simplify(
            self.thread // (across if sharing.columns_first else 1) % self._teams
        )
        self._rank = emitter.simplify(self.block % sharing.cluster)
        self.lane = self._rank * across + self._in_block

    def combine(
        self, totals: Sequence[Totals], each_row: EachRow, row: ir.Expr, for_all: bool
    ) -> list[ir.Stmt]:
        """Afterwards the first lane has the whole team's totals; with `for_all`, every lane."""
        sharing, in_warp = self._sharing, self._in_warp

        def shuffled(lanes: int) -> list[ir.Stmt]:
            return [
                each_row(each.shuffled(self._stride << bit, self.emitter.hardware.lanes))
                for bit in range(lanes.bit_length() - 1)
                for each in totals
            ]

        def where_needed(lanes: int, statements: list[ir.Stmt]) -> ir.Stmt:
            return self.emitter.when(for_all or self._in_block < lanes, ir.sequence(statements))

        body = shuffled(in_warp)
        if (warps := sharing.across // in_warp) > 1:
            tables, readers = (
                self._tables(totals, warps),
                sharing.readers(self.emitter.hardware.lanes),
            )
            put = self._put(totals, tables, row, self._in_block // in_warp)
            gather = self._gathered(
                totals,
                warps // readers,
                lambda n: [
                    [self._cell(x, row, n * readers + self._in_block % readers) for x in each]
                    for each in tables
                ],
            )
            body += [
                self.emitter.when(self._in_block % in_warp < 1, each_row(put)),
                block_barrier(),
            ]
            body.append(
                where_needed(in_warp if readers > 1 else 1, [each_row(gather), *shuffled(readers)])
            )
        if sharing.cluster > 1 and (roles := self._roles):
            tables = self._tables(totals, 1)
            gather = self._gathered(
                totals,
                sharing.cluster,
                lambda rank: [
                    [roles.read_in_block(self._cell(x, row, 0), rank) for x in each]
                    for each in tables
                ],
            )
            body.append(
                self.emitter.when(self._in_block < 1, each_row(self._put(totals, tables, row, 0)))
            )
            body += [roles.cluster_barrier(), where_needed(1, [each_row(gather)])]
        return body

    def leave(self) -> list[ir.Stmt]:
        """No block may end while another can still read its memory."""
        return [self._roles.cluster_barrier()] if self._roles and self._sharing.cluster > 1 else []

    def _tables(self, totals: Sequence[Totals], entries: int) -> list[list[Tile]]:
        def table(buffer: ir.Buffer) -> Tile:
            dtype, (rows,) = ir.element_type(buffer), ir.shape_of(buffer)
            cells = entries * self._teams
            return self._arena.reserve(dtype, TileMemory(rows, cells, dtypes.size(dtype), cells))

        return [[table(buffer) for buffer in each.buffers] for each in totals]

    def _cell(self, table: Tile, row: ir.Expr, entry: ir.Expr) -> ir.Expr:
        return table.buffer[
            self.emitter.simplify(table.offset(0, row, entry * self._teams + self.number))
        ]

    def _put(
        self, totals: Sequence[Totals], tables: list[list[Tile]], row: ir.Expr, entry: ir.Expr
    ) -> ir.Stmt:
        return ir.sequence(
            tirx.BufferStore(
                table.buffer,
                value,
                self._cell(table, row, entry).indices,
            )
            for each, own in zip(totals, tables, strict=True)
            for value, table in zip(each.values, own, strict=True)
        )

    def _gathered(
        self, totals: Sequence[Totals], count: int, read: Callable[[ir.Expr], list[list[ir.Expr]]]
    ) -> ir.Stmt:
        def take(entry: ir.Expr, first: bool) -> ir.Stmt:
            body: list[ir.Stmt] = []
            for each, cells in zip(totals, read(entry), strict=True):
                theirs = [Var("theirs", ir.dtype_of(value)) for value in each.values]
                body += map(tirx.Bind, theirs, cells)
                body.append(each.assign(theirs) if first else each.merge(theirs))
            return ir.sequence(body)

        rest = self.emitter.unrolled("entry", count - 1, lambda n: take(n + 1, first=False))
        return ir.sequence([take(tirx.const(0, "int32"), first=True), rest])
