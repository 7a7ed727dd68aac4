"""A specialised block whose scores feed several later products."""

from autosched.errors import ScheduleError
from autosched.lowering.chains.crossing import Crossing
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.key_inputs import KeyInputs
from autosched.lowering.chains.middle import Middle
from autosched.lowering.chains.specialised import SpecialisedChain
from autosched.lowering.tiles.feeds import Feed
from autosched.lowering.tiles.product import Turn
from autosched.lowering.tiles.results import Results
from autosched.lowering.tiles.storage import Arena, Panels
from autosched.steps import marks
from autosched.tir import ir


class MergedChains(SpecialisedChain):
    """All that an iteration loads is in one slot, which is held until its last product is done."""

    def __init__(self, frame: Frame, arena: Arena) -> None:
        intrinsic = frame.firsts[0].intrinsic
        if frame.loop.overlap or intrinsic.memory or any(x.groups[1] > 1 for x in frame.seconds):
            raise ScheduleError("Merged chains keep whole rows in registers, one tile at a time.")
        super().__init__(frame, arena)
        _, self.values, own = self.rings
        self.values.feeds += own.feeds
        own.feeds = []

        stores = [*frame.stores, *frame.additions]
        bulk = (x for x in stores if x.marks.keys() & {marks.COPY, marks.ADDS})
        slots = {max(2, int(x.marks.get(marks.SLOTS, 2))) for x in bulk}
        if len(slots) > 1 or any(marks.STAGED in each.marks for each in stores):
            raise ScheduleError("Merged chains store from registers, or through one set of slots.")
        self.panels = Panels(arena, intrinsic.shape[0], self.groups * max(slots, default=0))
        self.crossing = None
        for dot in frame.crossings:
            arenas = arena, self.panels
            self.crossing = Crossing(frame, dot, self.feeds, arenas, self.group, self.lane)
            self.setup.append(self.crossing.init())
        self.by_key = KeyInputs(frame, arena, (self.copier, self.producer_threads))
        if self.by_key:
            self.values.feeds.append(Feed(self.feeds.b[0].port, copy=self.by_key))
            self.middle = Middle(frame, self.firsts, self.seconds, self.lane, self.by_key)

    def _consumer(self) -> list[ir.Stmt]:
        emitter, frame, span, queries = self.emitter, self.frame, self.span, self.rings[0]
        results = [
            Results(second, store, self.panels, (self.group, self.groups), self.lane)
            for second, store in zip(self.seconds, frame.stores, strict=True)
        ]
        is_bulk = any(marks.COPY in each.marks for each in frame.stores)
        sent = emitter.when(self.lane < 1, self.roles.bulk.wait_for_stores(0))
        vacated = emitter.when(
            is_bulk, ir.sequence([sent, self.second.dot.intrinsic.lane_barrier()])
        )

        def one_tile() -> list[ir.Stmt]:
            iterations = emitter.counted("n", span.count, frame.iterations, self._iteration)
            summed = ir.sequence([queries.wait(self.loaded[0], 0), iterations])
            if self.groups > 1 and not self.crossing:
                busy = frame.stores_in(self.second.corner[0], self.second.dot.strip(0))
                summed = emitter.when(busy, summed, ir.sequence(self._idle()))
            return [
                *(x for each in self.seconds for x in (each.clear(), each.hold())),
                emitter.when(span.count > 0, summed),
                emitter.when(self.crossing is not None, vacated),
                *(x for each in results for x in (each.store(frame.tiles), vacated)),
            ]

        return [
            *(each.allocate() for each in self.seconds),
            *(each.start() for each in results),
            *self._each_tile(one_tile),
            emitter.when(self.crossing is not None, sent),
        ]

    def _iteration(self, n: ir.Expr) -> ir.Stmt:
        """Sums that start afresh are declared in it, so that they can share registers."""
        position, crossing, stages = self.loaded[1] + n, self.crossing, self.loop.stages
        iteration, is_last = self.span.first + n, n + 1 >= self.span.count
        passed = self.emitter.when(is_last, self.rings[0].release(self.loaded[0], self.lane))
        awaited = [self.firsts[0].wait(0), *(first.hold() for first in self.firsts)]
        known = {self.frame.iteration: iteration, self.by_key.slot: position % stages}
        body = [
            *(first.allocate() for first in self.firsts),
            self.middle.allocate(),
            *self._in_order(n, self._score(n)),
            ir.substitute(self.middle.weigh(awaited), known),
            self.middle.hand_over(),
        ]
        turn, wait = Turn(position % stages, 0), self.second.wait
        held = ir.sequence(each.hold() for each in self.seconds)
        *early, last = (each.start_tile(turn, each.dot.steps) for each in self.seconds)
        mixed = [held, self.values.release(position, self.lane)]
        if crossing is None:
            return ir.sequence([*body, passed, held, *early, last, wait(0), *mixed])
        body += [crossing.post(position, self.middle), crossing.product.allocate(), held, *early]
        started, added = crossing.start(position), crossing.add(position, iteration)
        if self.loop.ping_pong:
            # The group that leads has its own products to run while it waits for the others.
            return ir.sequence([*body, last, started, wait(0), *mixed, passed, added])
        return ir.sequence([*body, started, last, wait(1), added, wait(0), *mixed, passed])
