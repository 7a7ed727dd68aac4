"""A bitonic network over the items that a team of threads holds in registers."""

from tvm import tirx

from autosched.intrinsics.records import block_barrier
from autosched.lowering.indexed.items import Item, Items, Packing, either, precedes
from autosched.lowering.indexed.writer import Writer, count
from autosched.steps.indexed import Sorting
from autosched.tir import ir

_ASCENDING = tirx.const(False, "bool")


class Network:
    """Items meet within a thread, by shuffles within a warp, and else through shared memory.
    Every thread of the block must take part."""

    def __init__(
        self, code: Writer, packing: Packing, how: Sorting, thread: ir.Expr, threads: int
    ) -> None:
        self._code, self._how, self._thread, self._threads = code, how, thread, threads
        self.lane = code.let("lane", code.simplify(thread % how.team))
        self.held = Items.local(code, packing, how.items)
        room = threads * (how.items + 1)
        self.tile = Items.made(code, packing, lambda word: code.shared(room, word))

    def sort(self) -> None:
        """Afterwards a thread holds neighbours: those from `lane * items` on."""
        code, items = self._code, self._how.items
        for size in (1 << bit for bit in range(1, items.bit_length() - 1)):
            self._within(size, None)
        self._within(items, code.let("descends", _has(self.lane, count(1))))
        if levels := self._how.team.bit_length() - 1:
            with code.loop("level", levels) as level:
                descends = code.let("descends", _has(self.lane, count(2) << level))
                self._across(level + 1, descends)
                self._within(items, descends)

    def merge(self) -> None:
        """A rising and then falling tile, whose items the threads hold in turns, as they stay."""
        self._within(self._how.items, _ASCENDING)
        self._across(count(self._how.team.bit_length() - 1), _ASCENDING)

    def take_turns(self) -> None:
        """From neighbours in each thread to neighbours in neighbouring threads."""
        code, team, items = self._code, self._how.team, self._how.items
        with code.unrolled("slot", items) as slot:
            self.tile.set(self._thread * (items + 1) + slot, self.held.get(slot))
        code.emit(block_barrier())
        with code.unrolled("slot", items) as slot:
            position = (self._thread - self.lane) * items + slot * team + self.lane
            self.held.set(slot, self.tile.get(position + position // items))

    def _within(self, size: int, descends: ir.Expr | None) -> None:
        """Merges each `size` items of a thread. Without a direction, they alternate."""
        code, held = self._code, self.held
        for distance in (size >> bit for bit in range(1, size.bit_length())):
            with code.unrolled("pair", self._how.items // 2) as pair:
                first = code.let("first", pair // distance * (2 * distance) + pair % distance)
                a, b = held.get(first), held.get(first + distance)
                falls = _has(first, count(size)) if descends is None else descends
                swaps = code.let("swaps", tirx.NE(precedes(b, a), falls))
                held.set(first, either(swaps, b, a))
                held.set(first + distance, either(swaps, a, b))

    def _across(self, stages: ir.Expr, descends: ir.Expr) -> None:
        code, items, threads = self._code, self._how.items, self._threads
        in_warp = code.hardware.lanes.bit_length() - 1
        if self._how.team > code.hardware.lanes:
            with code.loop("stage", tirx.max(stages - in_warp, 0)) as stage:
                distance = code.let("distance", count(1) << stages - 1 - stage)
                with code.unrolled("slot", items) as slot:
                    self.tile.set(slot * threads + self._thread, self.held.get(slot))
                code.emit(block_barrier())
                with code.unrolled("slot", items) as slot:
                    theirs = self.tile.get(slot * threads + (self._thread ^ distance))
                    self._keep(slot, theirs, distance, descends)
                code.emit(block_barrier())
        near = code.let("near", tirx.min(stages, in_warp))
        with code.loop("stage", near) as stage:
            distance = code.let("distance", count(1) << near - 1 - stage)
            with code.unrolled("slot", items) as slot:
                theirs = [code.across(word, distance) for word in self.held.get(slot)]
                self._keep(slot, theirs, distance, descends)

    def _keep(self, slot: ir.Expr, theirs: Item, distance: ir.Expr, descends: ir.Expr) -> None:
        mine, wants_later = self.held.get(slot), tirx.NE(_has(self.lane, distance), descends)
        takes = self._code.let("takes", tirx.NE(precedes(theirs, mine), wants_later))
        self.held.set(slot, either(takes, theirs, mine))


def _has(number: ir.Expr, bit: ir.Expr) -> ir.Expr:
    return tirx.NE(number & bit, count(0))
