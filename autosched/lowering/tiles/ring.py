"""A ring of tiles between groups that only copy and groups that only multiply."""

from collections.abc import Mapping, Sequence

from tvm import tirx
from tvm.ir import Var

from autosched.intrinsics.roles import Roles
from autosched.layout import TileMemory
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.feeds import Feed, copy_now
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.thread_copies import ThreadCopy
from autosched.tir import ir


class Barriers:
    """A row of barriers, each used once in every lap of a count that only grows."""

    def __init__(self, emitter: Emitter, roles: Roles, arena: Arena, count: int) -> None:
        self._emitter, self._roles, self._count = emitter, roles, count
        self._tile = arena.reserve("int64", TileMemory(1, 1, 8, 1), count)

    def at(self, position: ir.Expr) -> ir.Expr:
        return tirx.address_of(self._tile.buffer[self._tile.start + position % self._count])

    def init(self, arrivals: int) -> ir.Stmt:
        return self._emitter.unrolled(
            "n", self._count, lambda n: self._roles.init(self.at(n), arrivals)
        )

    def wait(self, position: ir.Expr, laps_before: int = 0) -> ir.Stmt:
        """For the arrivals of this lap, or the one before, which for the first is over."""
        return self._roles.wait(self.at(position), (position // self._count + laps_before) % 2)


class Ring:
    """A slot holds a tile of each feed. Position p, counted over all that a block loads, uses slot
    p % slots."""

    def __init__(
        self,
        emitter: Emitter,
        roles: Roles,
        arena: Arena,
        slots: int,
        iteration: Var,
        cluster: int = 1,
    ) -> None:
        """`iteration` is the variable in terms of which the feeds load."""
        self._emitter, self._roles, self._iteration = emitter, roles, iteration
        self.slots, self._cluster = slots, cluster
        self._full, self._empty = (Barriers(emitter, roles, arena, slots) for _ in range(2))
        self.feeds: list[Feed] = []

    @property
    def copies(self) -> list[ThreadCopy]:
        return [feed.copy for feed in self.feeds if feed.copy]

    def init(self, producer_threads: int, consumers: int) -> ir.Stmt:
        """So many `consumers` of each block release a slot."""
        bulk = [feed.bulk for feed in self.feeds if feed.bulk]
        arrivals = bool(bulk) + len({copy.engine for copy in self.copies}) * producer_threads
        warmed = (port.warm() for port in bulk)
        releases = consumers * self._cluster
        return ir.sequence([*warmed, self._full.init(arrivals), self._empty.init(releases)])

    def start_early(self, wanted: ir.Expr) -> ir.Stmt:
        """Loads into registers need no slot, so they can run an iteration ahead."""
        return _start(self._ahead, 0, 0, wanted)

    def produce(
        self,
        position: ir.Expr,
        iteration: ir.Expr,
        copier: Var,
        rank: ir.Expr,
        more: ir.Expr = None,
    ) -> ir.Stmt:
        """Fill a slot. After `start_early`, `more` says whether another iteration follows."""
        roles, slot, full = self._roles, position % self.slots, self._full.at(position)
        held = [copy for copy in self.copies if copy.engine is None]
        ahead = [] if more is None else self._ahead
        early, late = ([x for x in ahead if x.restarts_early == each] for each in (True, False))
        at_once = {
            x: copy_now(x, slot, iteration, ir.every([])) for x in self.copies if x not in ahead
        }
        body = [
            *(copy.land() for copy in ahead),
            _start(early, slot, iteration + 1, more),
            *self._look_up(iteration, copier),
            self._empty.wait(position, laps_before=1),
            self._with_bulk(at_once, position, iteration, copier, rank),
            *(engine.signal(full) for engine in {copy.engine for copy in self.copies} if engine),
            *(copy.finish(slot, iteration) for copy in ahead),
            *([roles.publish(), roles.arrive(full)] if held else []),
            _start(late, slot, iteration + 1, more),
        ]
        return ir.sequence(body)

    def wait(self, position: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        """What the threads' copy engine wrote is not yet visible to the instructions."""
        whole = self._whole(iteration)
        is_sure = whole is None or any(x.copy and not x.bulk for x in self.feeds)
        publish = self._emitter.when(is_sure or tirx.Not(whole), self._roles.publish())
        has_engine = any(copy.engine for copy in self.copies)
        return ir.sequence([self._full.wait(position), self._emitter.when(has_engine, publish)])

    def release(self, position: ir.Expr, lane: ir.Expr) -> ir.Stmt:
        """Each warp tells every block that writes to this slot."""
        barrier, number, roles = (
            self._empty.at(position),
            lane % self._emitter.hardware.lanes,
            self._roles,
        )
        alone = self._cluster == 1
        arrive = roles.arrive(barrier) if alone else roles.arrive_in_block(barrier, number)
        return self._emitter.when(number < self._cluster, arrive)

    def emptied(self, position: ir.Expr) -> ir.Expr:
        """The barrier that `release` arrives at, for instructions that tell it themselves."""
        return self._empty.at(position)

    def released(self, position: ir.Expr) -> ir.Stmt:
        """Wait until every consumer is through with it."""
        return self._empty.wait(position)

    @property
    def _ahead(self) -> list[ThreadCopy]:
        return [x.copy for x in self.feeds if x.copy and not (x.bulk or x.copy.engine)]

    def _whole(self, iteration: ir.Expr) -> ir.Expr | None:
        """Whether all the feeds that have both kinds of copy may use the bulk one."""
        both = [feed.whole for feed in self.feeds if feed.bulk and feed.copy]
        return ir.substitute(ir.every(both), {self._iteration: iteration}) if both else None

    def _look_up(self, iteration: ir.Expr, copier: Var) -> list[ir.Stmt]:
        """Where a tile's pages are, if the bulk copy will take it."""
        when, at, body = self._emitter.when, {self._iteration: iteration}, []
        for feed in self.feeds:
            if feed.bulk and (lookups := feed.bulk.look_up(at)):
                whole = ir.substitute(feed.whole, at) if feed.copy else True
                body += [feed.bulk.allocate(), when(copier < 1, when(whole, ir.sequence(lookups)))]
        return body

    def _with_bulk(
        self,
        by_threads: Mapping[ThreadCopy, ir.Stmt],
        position: ir.Expr,
        iteration: ir.Expr,
        copier: Var,
        rank: ir.Expr,
    ) -> ir.Stmt:
        if not any(feed.bulk for feed in self.feeds):
            return ir.sequence(by_threads.values())
        when, full, slot = self._emitter.when, self._full.at(position), position % self.slots

        def filled(is_whole: bool) -> ir.Stmt:
            bulk = {x.bulk: x.copy for x in self.feeds if x.bulk and (is_whole or not x.copy)}
            size = sum(port.tile.memory.bytes for port in bulk)
            issued = [self._roles.bulk.expect(full, size) if bulk else self._roles.arrive(full)]
            issued += (x.load(slot, {self._iteration: iteration}, full, rank) for x in bulk)
            others = (each for copy, each in by_threads.items() if copy not in bulk.values())
            leads = tirx.EQ(copier, ir.cast("int32", 0))
            return ir.sequence([when(leads, ir.sequence(issued)), *others])

        whole = self._whole(iteration)
        return filled(True) if whole is None else when(whole, filled(True), filled(False))


def _start(
    copies: Sequence[ThreadCopy], slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr
) -> ir.Stmt:
    return ir.sequence(copy.start(slot, iteration, wanted, range(copy.passes)) for copy in copies)
