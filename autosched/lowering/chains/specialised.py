"""A chain in a block whose first group only copies, while the others multiply in the background."""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.middle import Middle
from autosched.lowering.chains.operands import connect_feeds, make_memory_products, make_products
from autosched.lowering.chains.relay import Relay
from autosched.lowering.chains.span import Span
from autosched.lowering.tiles.emitter import registers, zero
from autosched.lowering.tiles.product import Turn
from autosched.lowering.tiles.results import Results
from autosched.lowering.tiles.ring import Barriers, Ring
from autosched.lowering.tiles.roles import SpecialisedBlock
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.tensor_memory import Allotment
from autosched.lowering.tiles.work_queue import WorkQueue
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class SpecialisedChain(SpecialisedBlock):
    def __init__(self, frame: Frame, arena: Arena) -> None:
        emitter, work, counter = frame.emitter, frame.work, frame.work.counter
        if frame.loop.stages < 2:
            raise ScheduleError("Roles need two stages.")
        self.frame, self.emitter, self.loop, self.arena = frame, emitter, frame.loop, arena
        down, across = frame.dots[-1].groups
        if across > 1 and (down, across, frame.loop.ping_pong) != (1, 2, False):
            raise ScheduleError("Only two groups, on the same rows, can share a tile's weights.")
        self.groups, self.scoring_groups = down * across, down
        if not is_symbolic(frame.tiles):
            work = replace(work, blocks=min(work.blocks, frame.tiles))
        super().__init__(emitter, frame.dots[0].intrinsic, work, self.groups)
        self.span = Span(frame, self.thread)
        slots = 1, self.loop.stages, self.loop.stages
        self.rings = [Ring(emitter, self.roles, arena, count, frame.iteration) for count in slots]
        self.queue = None if counter is None else WorkQueue(emitter, self.roles, arena, counter)
        self.order = Barriers(emitter, self.roles, arena, self.groups)
        intrinsic, lanes = frame.dots[0].intrinsic, frame.dots[0].intrinsic.lanes
        if intrinsic.memory and (across > 1 or intrinsic.blocks > 1):
            raise ScheduleError("In tensor memory, a tile of a chain's rows is one group's alone.")
        if intrinsic.memory:
            groups = self.group, self.groups
            self.allotment = Allotment(
                emitter, intrinsic, arena, groups, self.lane, len(frame.dots)
            )
        self.relay = Relay(emitter, self.roles, arena, self.lane, lanes) if across > 1 else None
        """If the second group gets its weights from the first."""
        self.values = self.rings[2 if frame.keys_with_values is None else 1]
        copier = self.copier, self.producer_threads
        self.feeds = feeds = connect_feeds(frame, arena, copier, self.lane)
        for ring, own in zip(self.rings, feeds, strict=True):
            ring.feeds += own
        self.firsts, self.seconds = (
            make_memory_products(frame, feeds, self.allotment)
            if self.allotment
            else make_products(frame, feeds, self.group)
        )
        self.second, self.middle = (
            self.seconds[0],
            Middle(frame, self.firsts, self.seconds, self.lane),
        )
        self.setup = [self.relay.init()] if self.relay else []
        if self.relay:
            self.relay.make_room(self.middle.for_totals(), self.middle.carried())
        self.loaded = (
            emitter.variable("loaded", frame.tiles + 1),
            emitter.variable("trips", 1 << 28),
        )
        """How many tiles of rows, and of keys, came before this tile's."""

    def emit(self) -> ir.Stmt:
        warps, alone = self.group_warps, self.emitter.hardware.lanes
        producer = self.producer(self.rings, self._produce(), alone)
        readers = (self.groups if x is self.values else self.scoring_groups for x in self.rings)
        setup = [
            ring.init(self.producer_threads, groups * warps)
            for ring, groups in zip(self.rings, readers, strict=True)
            if ring.feeds
        ]
        setup += self.setup
        copying = warps if any(ring.copies for ring in self.rings) else 1
        setup += [self.queue.init(copying + self.groups * warps)] if self.queue else []
        kernel = self.launch(
            self.arena, [*setup, self.order.init(warps)], producer, self._consumer()
        )
        return ir.sequence([self.queue.reset(), kernel]) if self.queue else kernel

    def _each_tile(self, body: Callable[[], list[ir.Stmt]], draws: bool = False) -> list[ir.Stmt]:
        emitter, frame, span = self.emitter, self.frame, self.span
        counts = registers("counts", 2, "int32")

        def one_tile(tile: ir.Expr) -> ir.Stmt:
            before = (tirx.Bind(var, counts[n]) for n, var in enumerate(self.loaded))
            more = tirx.min(span.count, 1), span.count
            after = (tirx.BufferStore(counts, self.loaded[n] + x, [n]) for n, x in enumerate(more))
            work = ir.sequence([*span.find(), *before, *body(), *after])
            return ir.sequence([*frame.enter(tile), emitter.when(frame.has_work, work)])

        if self.queue is None:
            loop = self.each_turn(0, 1, lambda _, tile: one_tile(tile))
        else:
            grid = self.block, self.launched
            loop = self.queue.each_tile(grid, frame.tiles, self.thread, draws, one_tile)
        return [tirx.AllocBuffer(counts), zero(counts, 0), zero(counts, 1), loop]

    def _produce(self) -> ir.Stmt:
        emitter, span, (a, b, c) = self.emitter, self.span, self.rings

        def produce(ring: Ring, position: ir.Expr) -> ir.Stmt:
            # No one waits for a thread that fills nothing of a slot. If that thread waited for the
            # slot, the barrier could get a whole lap ahead of it.
            is_mixed = not ring.copies and any(other.copies for other in self.rings)
            rank = tirx.const(0, "int32")
            filled = ring.produce(position, self.frame.iteration, self.copier, rank)
            return emitter.when(self.copier < 1 if is_mixed else True, filled)

        def one_iteration(n: ir.Expr) -> ir.Stmt:
            return ir.sequence(
                [
                    tirx.Bind(self.frame.iteration, span.first + n),
                    produce(b, self.loaded[1] + n),
                    emitter.when(n < 1, produce(a, self.loaded[0])),
                    *([produce(c, self.loaded[1] + n)] if c.feeds else []),
                ]
            )

        return ir.sequence(
            self._each_tile(
                lambda: [emitter.counted("n", span.count, self.frame.iterations, one_iteration)],
                draws=True,
            )
        )

    def _consumer(self) -> list[ir.Stmt]:
        second = self.second
        results = Results(
            second, self.frame.store, self.arena, (self.group, self.groups), self.lane
        )

        def one_tile() -> list[ir.Stmt]:
            stored = results.store(self.frame.tiles)
            summed = ir.sequence(self._overlapped() if self.loop.overlap else self._in_turn())
            busy = self.frame.stores_in(second.corner[0], second.dot.strip(0))
            if self.relay:
                summed = self._relayed(self.relay, summed)
            elif self.groups > 1:
                summed = self.emitter.when(busy, summed, ir.sequence(self._idle()))
            start = [second.clear(), self.middle.start(), second.hold()]
            return [
                *start,
                self.emitter.when(self.span.count > 0, summed),
                self.middle.finish(),
                stored,
            ]

        return [
            *(each.allocate() for each in (*self.firsts, second)),
            self.middle.allocate(),
            results.start(),
            *(first.clear() for first in self.firsts),
            *self._each_tile(one_tile),
            results.finish(),
        ]

    def _in_turn(self) -> list[ir.Stmt]:
        def one_iteration(n: ir.Expr) -> ir.Stmt:
            scored = [*self._score(n), *self._weigh(n, running=0)]
            return ir.sequence([*scored, *self._prepare(n), *self._mix(n), *self._mixed(n)])

        iterations = self.emitter.counted(
            "n", self.span.count, self.frame.iterations, one_iteration
        )
        return [self.rings[0].wait(self.loaded[0], 0), iterations]

    def _overlapped(self) -> list[ir.Stmt]:
        """A tile is weighed while the one before it is mixed."""

        def one_iteration(n: ir.Expr) -> ir.Stmt:
            issued = self._in_order(n + 1, [*self._score(n + 1), *self._mix(n)])
            return ir.sequence(
                [*issued, *self._weigh(n + 1, running=1), *self._mixed(n), *self._prepare(n + 1)]
            )

        zero, last = ir.cast("int32", 0), self.span.count - 1
        return [
            self.rings[0].wait(self.loaded[0], 0),
            *self._in_order(zero, self._score(zero)),
            *self._weigh(zero, running=0),
            *self._hand_over(zero),
            self.emitter.counted("n", last, self.frame.iterations, one_iteration),
            *self._mix(last),
            *self._mixed(last),
        ]

    def _relayed(self, relay: Relay, leading: ir.Stmt) -> ir.Stmt:
        """The second group only mixes its columns. At the end it gets the rows' reductions."""
        middle, count = self.middle, self.span.count

        def one_iteration(n: ir.Expr) -> ir.Stmt:
            taken = relay.take(self._message(n), middle.for_totals())
            prepared = [taken, middle.rescale(), self.second.hold()]
            return ir.sequence([*prepared, *self._mix(n), *self._mixed(n)])

        following = self.emitter.counted("n", count, self.frame.iterations, one_iteration)
        last = self._message(count), middle.carried()
        sides = [leading, relay.post(*last)], [following, relay.take(*last)]
        return self.emitter.when(self.group < 1, *map(ir.sequence, sides))

    def _message(self, n: ir.Expr) -> ir.Expr:
        """Each earlier tile of rows had one more than it had tiles of keys."""
        return self.loaded[0] + self.loaded[1] + n

    def _idle(self) -> list[ir.Stmt]:
        """A group with no rows leaves the matrix cores to the others, but keeps the rings going."""
        a, *streamed = (ring for ring in self.rings if ring.feeds)

        def passed(ring: Ring, position: ir.Expr) -> list[ir.Stmt]:
            return [ring.wait(position, self.span.first), ring.release(position, self.lane)]

        def one_iteration(n: ir.Expr) -> ir.Stmt:
            each = (x for ring in streamed for x in passed(ring, self.loaded[1] + n))
            return ir.sequence([*self._in_order(n, []), *each])

        iterations = self.emitter.counted(
            "n", self.span.count, self.frame.iterations, one_iteration
        )
        return [*passed(a, self.loaded[0]), iterations]

    def _in_order(self, n: ir.Expr, issuing: list[ir.Stmt]) -> list[ir.Stmt]:
        """In ping-pong, the groups issue their products strictly in turns."""
        if not self.loop.ping_pong:
            return issuing
        turn = (self.loaded[1] + n) * self.groups + self.group
        leads = self.lane % self.emitter.hardware.lanes < 1
        passed = self.emitter.when(leads, self.roles.arrive(self.order.at(turn)))
        return [self.order.wait(turn + self.groups - 1, laps_before=1), *issuing, passed]

    def _score(self, n: ir.Expr) -> list[ir.Stmt]:
        position = self.loaded[1] + n
        turn = Turn(position % self.loop.stages, 0)
        started = (first.start_tile(turn, first.dot.steps) for first in self.firsts)
        return [self.rings[1].wait(position, self.span.first + n), *started]

    def _weigh(self, n: ir.Expr, running: int) -> list[ir.Stmt]:
        a, b, _ = self.rings
        awaited = [
            *(first.wait(running) for first in self.firsts[: None if self.allotment else 1]),
            *(first.hold() for first in self.firsts),
            self.emitter.when(b is not self.values, b.release(self.loaded[1] + n, self.lane)),
            self.emitter.when(n + 1 >= self.span.count, a.release(self.loaded[0], self.lane)),
            *(first.fetch_all() for first in self.firsts if self.allotment),
        ]
        weighed = ir.substitute(
            self.middle.weigh(awaited), {self.frame.iteration: self.span.first + n}
        )
        return [weighed, *(first.hold() for first in self.firsts)]

    def _hand_over(self, n: ir.Expr) -> list[ir.Stmt]:
        posted = [self.relay.post(self._message(n), self.middle.for_totals())] if self.relay else []
        return [self.middle.hand_over(), *posted]

    def _prepare(self, n: ir.Expr) -> list[ir.Stmt]:
        """A group that waits for the weights gets them first."""
        rescaled, handed = [self.middle.rescale()], self._hand_over(n)
        return [*(handed + rescaled if self.relay else rescaled + handed), self.second.hold()]

    def _mix(self, n: ir.Expr) -> list[ir.Stmt]:
        position, second = self.loaded[1] + n, self.second
        started = second.start_tile(Turn(position % self.loop.stages, 0), second.dot.steps)
        return [self.values.wait(position, self.span.first + n), started]

    def _mixed(self, n: ir.Expr) -> list[ir.Stmt]:
        return [
            self.second.wait(0),
            self.second.hold(),
            self.values.release(self.loaded[1] + n, self.lane),
        ]
