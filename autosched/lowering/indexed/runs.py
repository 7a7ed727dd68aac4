"""Rows of items as sorted runs, and the kernels that make the first of those."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.intrinsics.records import block_barrier
from autosched.lowering.cuda import atomics
from autosched.lowering.indexed.items import Item, Items, Packing, either, precedes
from autosched.lowering.indexed.network import Network
from autosched.lowering.indexed.writer import Cell, Writer, count
from autosched.steps.indexed import Sorting
from autosched.steps.passes import STREAMED, RunLengths
from autosched.tir import ir

Put = Callable[[ir.Expr, ir.Expr, ir.Expr, Item], None]
"""Stores an item, given its row, its run and its rank there."""
_LEAST_THREADS = 128


@dataclass(frozen=True)
class Rows:
    count: int
    length: int
    packing: Packing
    key: Callable[[ir.Expr, ir.Expr], ir.Expr]
    """Of an element, given its row and its position, as an unsigned integer."""
    interleaved: bool = False
    """Whether rows are closer to each other in memory than a row's elements are."""

    def item(self, code: Writer, row: ir.Expr, at: ir.Expr, end: ir.Expr | None) -> Item:
        """From `end` on it is the last. Loads stay free of branches, so that they overlap."""
        safe = code.let("at", at if end is None else tirx.min(at, count(self.length - 1)))
        item = self.packing.pack(self.key(row, safe), safe)
        return either(end is None or at < end, item, self.packing.last)

    def place(self, code: Writer, number: ir.Expr, each: int) -> tuple[ir.Expr, ir.Expr]:
        """The row of a piece of work, and its number among the row's."""
        if self.interleaved:
            row, own = number % count(self.count), number // count(self.count)
        else:
            row, own = number // count(each), number % count(each)
        return code.let("row", row), code.let("run", own)


def held_in(runs: RunLengths, run: ir.Expr) -> ir.Expr:
    """The items in a run, which are none past a row's last."""
    last = runs.count - 1
    return tirx.Select(
        run < count(last), count(runs.each), tirx.Select(run > count(last), 0, count(runs.last))
    )


def sort_tiles(code: Writer, rows: Rows, runs: RunLengths, how: Sorting, put: Put) -> None:
    """A run of each tile."""
    threads, tiles = max(how.team, _LEAST_THREADS), rows.count * runs.count
    teams = threads // how.team
    with code.kernel(-(-tiles // teams), threads) as (block, thread):
        network = Network(code, rows.packing, how, thread, threads)
        number = code.let("tile", block * teams + thread // how.team)
        row, run = rows.place(code, tirx.min(number, count(tiles - 1)), runs.count)
        end = None if rows.length % how.tile == 0 else count(rows.length)
        with code.unrolled("slot", how.items) as slot:
            at = run * how.tile + slot * how.team + network.lane
            network.held.set(slot, rows.item(code, row, at, end))
        network.sort()
        network.take_turns()
        kept = code.let("kept", tirx.Select(number < count(tiles), held_in(runs, run), 0))
        with code.unrolled("slot", how.items) as slot:
            rank = code.let("rank", slot * how.team + network.lane)
            with code.when(rank < kept):
                put(row, run, rank, network.held.get(slot))


def stream_parts(code: Writer, rows: Rows, runs: RunLengths, how: Sorting, put: Put) -> None:
    """A run of the best of each part. Only items that beat the worst of those so far enter the
    block's tile, which is sorted and cut back when it is full."""
    kept, team, stride = runs.each, how.team, how.team * STREAMED
    if team < code.hardware.lanes or 2 * kept > how.tile:
        raise ScheduleError("A team that streams a row needs a warp, and room for twice its best.")
    batches = -(-runs.span // stride)
    with code.kernel(rows.count * runs.count, team) as (block, thread):
        network, filled = Network(code, rows.packing, how, thread, team), code.shared(1, "int32")
        tile, (row, run) = network.tile, rows.place(code, block, runs.count)
        first = code.let("first", run * count(runs.span))
        end = code.let("end", tirx.min(first + count(runs.span), count(rows.length)))
        is_even = rows.length % runs.span == 0 and runs.span % stride == 0
        waiting, worst = (Items.local(code, rows.packing, n) for n in (STREAMED, 1))
        worst.set(count(0), rows.packing.last)
        with code.when(thread < 1):
            code.store(filled.buffer, filled.start, 0)
        code.emit(block_barrier())
        with code.loop("batch", batches) as batch:
            with code.unrolled("slot", STREAMED) as slot:
                at = first + batch * stride + slot * team + thread
                waiting.set(slot, rows.item(code, row, at, None if is_even else end))
            is_full = Cell(code, "is_full", count(1))
            with code.repeat(is_full.get() > 0):
                bar = worst.get(count(0))
                with code.unrolled("slot", STREAMED) as slot:
                    item = waiting.get(slot)
                    with code.when(precedes(item, bar)):
                        place = code.let("place", atomics.ticket(filled.at(count(0))))
                        with code.when(place < how.tile):
                            tile.set(place, item)
                            waiting.set(slot, rows.packing.last)
                code.emit(block_barrier())
                entered = code.let("entered", filled.at(count(0)))
                code.emit(block_barrier())
                is_full.set(entered > how.tile)
                with code.when(tirx.Or(entered > how.tile, batch >= count(batches - 1))):
                    _cut_back(code, network, rows.packing, how, entered, kept)
                    with code.when(thread < 1):
                        code.store(filled.buffer, filled.start, kept)
                    code.emit(block_barrier())
                    worst.set(count(0), tile.get(count(kept - 1)))
        with code.loop("turn", -(-kept // team)) as turn:
            rank = code.let("rank", turn * team + thread)
            with code.when(rank < held_in(runs, run)):
                put(row, run, rank, tile.get(rank))


def _cut_back(
    code: Writer, network: Network, packing: Packing, how: Sorting, entered: ir.Expr, kept: int
) -> None:
    with code.unrolled("slot", how.items) as slot:
        at = slot * how.team + network.lane
        network.held.set(slot, either(at < entered, network.tile.get(at), packing.last))
    code.emit(block_barrier())
    network.sort()
    with code.unrolled("slot", how.items) as slot:
        rank = network.lane * how.items + slot
        with code.when(rank < count(kept)):
            network.tile.set(rank, network.held.get(slot))
