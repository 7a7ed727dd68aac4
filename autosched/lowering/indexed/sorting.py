"""The first items of each row in order: sorted runs, merged until a row has one."""

from collections.abc import Callable
from itertools import pairwise

from tvm import tirx

from autosched.lowering.indexed.items import Item, Items, either, precedes
from autosched.lowering.indexed.network import Network
from autosched.lowering.indexed.runs import Put, Rows, held_in, sort_tiles, stream_parts
from autosched.lowering.indexed.writer import Cell, Writer, count
from autosched.steps.indexed import Sorting
from autosched.steps.passes import RunLengths, merge_levels
from autosched.tir import ir, symbolic

Result = Callable[[ir.Expr, ir.Expr, Item], None]
"""Stores an item, given its row and its rank."""


def sort_rows(code: Writer, rows: Rows, kept: int, how: Sorting, result: Result) -> None:
    levels = merge_levels(rows.length, kept, how)
    # Passes go back and forth between two arrays, and none holds more than the one before.
    arrays = [Items.scratch(code, rows.packing, rows.count * x.total) for x in levels[:-1][:2]]

    def put_at(level: int) -> Put:
        if level == len(levels) - 1:
            return lambda row, _, rank, item: result(row, rank, item)
        runs, array = levels[level], arrays[level % 2]
        return lambda row, run, rank, item: array.set(_start(runs, row, run) + rank, item)

    (stream_parts if how.parts else sort_tiles)(code, rows, levels[0], how, put_at(0))
    for level, (runs, longer) in enumerate(pairwise(levels)):
        merge = _Merge(code, rows, arrays[level % 2], runs, put_at(level + 1))
        if how.ways == 2:
            merge.by_tiles(longer, how)
        else:
            merge.by_ranks(longer, min(how.ways, symbolic.most(runs.count)), how.ways)


def _start(runs: RunLengths, row: ir.Expr, run: ir.Expr) -> ir.Expr:
    return row * count(runs.total) + run * count(runs.each)


class _Merge:
    def __init__(self, code: Writer, rows: Rows, source: Items, runs: RunLengths, put: Put) -> None:
        self._code, self._rows, self._source, self._runs, self._put = code, rows, source, runs, put

    def by_ranks(self, longer: RunLengths, present: int, ways: int) -> None:
        """A thread for each item, which counts those before it by a binary search in each run."""
        code, runs, source = self._code, self._runs, self._source
        with code.each(self._rows.count * runs.total) as number:
            row = code.let("row", number // count(runs.total))
            group = code.let("group", number % count(runs.total) // count(runs.each) // ways)
            item, before = source.get(number), code.local("before", present, "int32")
            with code.unrolled("way", present) as way:
                code.store(before, way, 0)
            steps = symbolic.most(runs.each).bit_length()
            with code.loop("step", steps) as step, code.unrolled("way", present) as way:
                run = group * ways + way
                probe = code.let("probe", before[way] + (count(1) << steps - 1 - step))
                is_inside = code.let("is_inside", probe <= held_in(runs, run))
                at = tirx.Select(is_inside, _start(runs, row, run) + probe - 1, number)
                code.store(
                    before, way, tirx.Select(precedes(source.get(at), item), probe, before[way])
                )
            rank = code.let("rank", sum((before[n] for n in range(1, present)), before[0]))
            with code.when(rank < count(longer.each)):
                self._put(row, group, rank, item)

    def by_tiles(self, longer: RunLengths, how: Sorting) -> None:
        """Pairs of runs. A block makes one tile of the result, from the piece of each that a
        search along the merge path has found."""
        code, rows, source = self._code, self._rows, self._source
        tiles = -(-longer.each // how.tile)
        in_row = (longer.count - 1) * tiles - (-longer.last // how.tile)
        cuts = code.view(code.scratch("cuts", rows.count * in_row * 2, "int32"))

        def locate(number: ir.Expr) -> list[ir.Expr]:
            row, own = number // count(in_row), number % count(in_row)
            run, first = own // count(tiles), own % count(tiles) * how.tile
            end = tirx.min(first + how.tile, held_in(longer, run))
            return [code.let("place", each) for each in (row, run, first, end)]

        with code.each(rows.count * in_row * 2) as number:
            row, run, first, end = locate(number // 2)
            code.store(cuts, number, self._cut(row, run, tirx.Select(number % 2 < 1, first, end)))
        threads = max(how.team, code.hardware.lanes)
        with code.kernel(rows.count * in_row, threads) as (block, thread):
            network = Network(code, rows.packing, how, thread, threads)
            row, run, first, end = locate(block)
            low, high = (code.let("cut", cuts[block * 2 + n]) for n in range(2))
            left, right = (_start(self._runs, row, run * 2 + n) for n in range(2))
            with code.unrolled("slot", how.items) as slot:
                # The right run's piece comes backwards, and the padding between the two.
                at = code.let("at", slot * how.team + network.lane)
                back = first - low + how.tile - 1 - at
                is_left, is_right = at < high - low, back < end - high
                place = tirx.Select(
                    is_left, left + low + at, tirx.Select(is_right, right + back, 0)
                )
                item = either(tirx.Or(is_left, is_right), source.get(place), rows.packing.last)
                network.held.set(slot, item)
            network.merge()
            with code.unrolled("slot", how.items) as slot:
                rank = code.let("rank", first + slot * how.team + network.lane)
                with code.when(tirx.And(rank < end, thread < how.team)):
                    self._put(row, run, rank, network.held.get(slot))

    def _cut(self, row: ir.Expr, pair: ir.Expr, rank: ir.Expr) -> ir.Expr:
        """How many of a pair's first `rank` items are in its left run."""
        code, runs, rank = self._code, self._runs, self._code.let("rank", rank)
        left, right = (_start(runs, row, pair * 2 + n) for n in range(2))
        low = Cell(code, "low", tirx.max(rank - held_in(runs, pair * 2 + 1), 0))
        high = Cell(code, "high", tirx.min(rank, held_in(runs, pair * 2)))
        with code.repeat(low.get() < high.get()):
            middle = code.let("middle", (low.get() + high.get()) >> 1)
            items = self._source.get(left + middle), self._source.get(right + rank - 1 - middle)
            is_more = code.let("is_more", precedes(*items))
            low.set(tirx.Select(is_more, middle + 1, low.get()))
            high.set(tirx.Select(is_more, high.get(), middle))
        return low.get()
