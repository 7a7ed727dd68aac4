"""A block whose groups have roles: producers fill a ring of tiles, and sets of consumers empty it.

A block may stay for many tiles of the output. With two sets, they take those in turns, so that
one multiplies while the other stores.
"""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.boxes import find_any_box, find_box
from autosched.errors import ScheduleError
from autosched.layout import Spread
from autosched.lowering.tile_ir import Dot, Kernel, TileOp
from autosched.lowering.tiles.block_pairs import BlockPair
from autosched.lowering.tiles.bulk import BulkPort, PiecedPort
from autosched.lowering.tiles.cluster_sums import ClusterSums
from autosched.lowering.tiles.emitter import Emitter, registers, zero
from autosched.lowering.tiles.feeds import Feed, with_widest_copy
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.operands import connect_operand
from autosched.lowering.tiles.product import Product, Turn, operands_of
from autosched.lowering.tiles.prologue import Prologue
from autosched.lowering.tiles.reductions import Reductions
from autosched.lowering.tiles.results import Results
from autosched.lowering.tiles.ring import Barriers, Ring
from autosched.lowering.tiles.roles import SpecialisedBlock
from autosched.lowering.tiles.skipping import conditions_of
from autosched.lowering.tiles.source import TileSource
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.stored_tiles import StoredTiles
from autosched.lowering.tiles.stores import BulkStore, store_direct, store_staged
from autosched.lowering.tiles.tensor_memory import Allotment, MemoryProduct
from autosched.lowering.tiles.thread_copies import thread_copy
from autosched.steps import marks
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

_FEW_REGISTERS = 96


class Specialised(SpecialisedBlock):
    def __init__(
        self, emitter: Emitter, kernel: Kernel, arena: Arena, whole: ir.Stmt = None
    ) -> None:
        """`whole` is the block around the kernel and its prologue, if it has one."""
        self.emitter, self.kernel, self.arena = emitter, kernel, arena
        work, loop, self.dot = kernel.work, kernel.loop, kernel.loop.dots[0]
        self.cluster, self.sets = work.cluster, work.consumer_sets
        self.set_groups = self.dot.groups[0] * self.dot.groups[1]
        super().__init__(emitter, kernel.intrinsic, work, self.set_groups)
        limit = emitter.hardware.register_limit(self._threads, work.resident)
        emitter.has_spare_registers = bool(work.producer_registers) or limit > _FEW_REGISTERS
        whole_clusters = self.blocks % self.cluster == self.tiles % self.cluster == 0
        fits = is_symbolic(self.tiles) or 0 < self.blocks <= self.tiles
        if loop.stages < 2 or not fits or not whole_clusters:
            raise ScheduleError("Roles need two stages, and a grid of whole clusters of tiles.")
        intrinsic, dots = kernel.intrinsic, loop.dots
        self.sharing = self.cluster // intrinsic.blocks // work.parts
        """The blocks that fill each other's tiles."""
        self.ring = Ring(emitter, self.roles, arena, loop.stages, loop.var, self.sharing)
        self.order = Barriers(emitter, self.roles, arena, self.sets)
        self.prologue = (
            None if whole is None else Prologue(emitter, kernel, whole, self.roles, arena)
        )
        consumers = self._threads - self.producer_threads
        self.consumer = self.group * intrinsic.lanes + self.lane, consumers
        """A thread's number among those that multiply, and how many there are."""
        self.pair = None
        if intrinsic.blocks > 1:
            is_pair = self.cluster == 2 and self.dot.groups[1] == 1 and not work.hoists
            if not (is_pair and self._same_in_cluster(self.dot.operands[1])):
                raise ScheduleError(f"{intrinsic.name} needs clusters of two that share their b.")
            self.pair = BlockPair(emitter, self.roles, arena, loop.stages, self.block)
            dots = list(map(self.pair.own_half, dots))
        if intrinsic.memory:
            groups = self.group, self.sets * self.set_groups
            self.allotment = Allotment(emitter, intrinsic, arena, groups, self.lane)
        self.is_unattended = bool(intrinsic.memory) and not intrinsic.a.bytes
        """Whether one thread runs the K loop, and never waits for its instructions."""
        self._reads_ahead = loop.prefetch and any(each.is_picked for each in intrinsic.inputs)
        self._loaded = emitter.variable("trips", 1 << 28)
        """If K loops differ in length, the iterations of the block's tiles before this one."""
        self.ring.feeds += (self._connect(*each) for each in operands_of(dots))

    def emit(self) -> ir.Stmt:
        warps = self.set_groups * self.group_warps
        alone = self.emitter.hardware.lanes if self.kernel.work.skips else 1
        producer = self.producer([self.ring], self._each_tile(0, 1, self._produce), alone)
        if self.kernel.work.parts > 1:
            producer = ir.sequence([producer, self.roles.cluster_barrier()])  # The sums' own.
        releases = self.set_groups if self.is_unattended else warps
        setup = [self.ring.init(self.producer_threads, releases), self.order.init(warps)]
        setup += [self.pair.init(self.set_groups)] if self.pair else []
        setup += [self.prologue.init(self.consumer[1])] if self.prologue else []
        return self.launch(self.arena, setup, producer, self._consumer())

    def _connect(self, dot: Dot, number: int) -> Feed:
        emitter, engine = self.emitter, self.roles.bulk
        is_whole = self.prologue is not None and number == 1
        slots = self.kernel.loop.extent if is_whole else self.ring.slots
        port, move, spread, is_bulk = connect_operand(
            emitter, dot, number, self.arena, self.producer_threads, slots, self.lane
        )
        if is_whole and isinstance(port, FragmentPort):
            return Feed(replace(port, is_whole=True))
        if not is_bulk:
            source = TileSource(emitter, move, port.tile, self.kernel.loop.var)
            return Feed(port, copy=thread_copy(source, spread, self.copier, dot.intrinsic))
        guard, load = peel_zero_guards(move.body.value)
        share = self.sharing if number < 2 and self._same_in_cluster(move) else 1
        if not isinstance(load, TensorLoad):
            return Feed(port, PiecedPort(emitter, engine, move, port.tile, share))
        if self.kernel.work.hoists:
            box, guard = find_any_box(load, guard, move.axes)
            guard = conditions_of(self.kernel).binding(guard)
        else:
            box, guard = find_box(load.source, load.indices, guard, move.axes), ir.every([])
        if ir.is_constant(whole := emitter.throughout(guard, move.box(0, move.rows)), 1):
            return Feed(port, BulkPort(emitter, engine, move, box, port.tile, share))
        bulk = BulkPort(emitter, engine, move, box, port.tile)
        move = with_widest_copy(emitter, dot.intrinsic, move)
        source = TileSource(emitter, move, port.tile, self.kernel.loop.var)
        spread = Spread(move.rows, move.columns, move.width, self.producer_threads)
        return Feed(port, bulk, thread_copy(source, spread, self.copier, dot.intrinsic), whole)

    def _same_in_cluster(self, move: TileOp) -> bool:
        if self.kernel.work.apart is not None:
            return self.kernel.work.apart not in ir.variables(list(move.origin))
        first = self.emitter.variable("cluster", self.tiles // self.cluster) * self.cluster
        rank = self.emitter.variable("rank", self.cluster)
        origin = ir.substitute(list(move.origin), {self.kernel.work.bound_loop().var: first + rank})
        return rank not in ir.variables([self.emitter.simplify(each) for each in origin])

    def _each_tile(self, first: ir.Expr, step: int, body: Callable[[ir.Expr], ir.Stmt]) -> ir.Stmt:
        if (count := self.kernel.loop.count) is None:
            return self._each_place(first, step, body)
        loaded = registers("loaded", 1, "int32")

        def counting(turn: ir.Expr) -> ir.Stmt:
            """A set also counts the iterations of the other's tiles."""
            own = self.emitter.when(step == 1 or tirx.EQ(turn % step, first), body(turn))
            more = tirx.BufferStore(loaded, self._loaded + count, [0])
            return ir.sequence([tirx.Bind(self._loaded, loaded[0]), own, more])

        start = [tirx.AllocBuffer(loaded), zero(loaded, 0)]
        return ir.sequence([*start, self._each_place(0, 1, counting)])

    def _each_place(self, first: ir.Expr, step: int, body: Callable[[ir.Expr], ir.Stmt]) -> ir.Stmt:
        work = self.kernel.work
        if work.skips:
            tiles = StoredTiles(self.emitter, self.kernel, self.thread)
            return tiles.each_turn((self.block, self.launched), first, step, body)

        def one_turn(turn: ir.Expr, tile: ir.Expr) -> ir.Stmt:
            return ir.sequence([tirx.Bind(work.bound_loop().var, tile), *work.enter(), body(turn)])

        return self.each_turn(first, step, one_turn)

    def _position(self, turn: ir.Expr) -> ir.Expr:
        """In the ring, of a turn's first iteration."""
        return turn * self.kernel.loop.extent if self.kernel.loop.count is None else self._loaded

    @property
    def _sums_any(self) -> ir.Expr:
        count = self.kernel.loop.count
        return ir.every([] if count is None else [count > 0])

    def _produce(self, turn: ir.Expr) -> ir.Stmt:
        iterations, rank = self.kernel.loop.iterations, self.block % self.cluster

        def one_iteration(iteration: ir.Expr) -> ir.Stmt:
            position, more = self._position(turn) + iteration, iteration + 1 < iterations
            return self.ring.produce(position, iteration, self.copier, rank, more)

        started = self.ring.start_early(self._sums_any)
        loop = ir.sequence([started, self.emitter.rolled("trip", iterations, one_iteration)])
        # A whole warp finds the tile, but one thread is enough to issue bulk copies.
        is_alone = self.kernel.work.skips and not self.ring.copies
        return self.emitter.when(self.copier < 1 if is_alone else True, loop)

    def _consume(self, turn: ir.Expr, product: Product, issued: ir.Stmt) -> ir.Stmt:
        """Sum one tile of the output. `issued` runs once its last instruction is under way."""
        emitter, ring, dot, iterations = (
            self.emitter,
            self.ring,
            self.dot,
            self.kernel.loop.iterations,
        )
        first, lag = self._position(turn), int(product.runs_ahead)

        def read_ahead(iteration: ir.Expr) -> list[ir.Stmt]:
            turn = Turn((first + iteration) % ring.slots, iteration)
            landed = ring.wait(first + iteration, iteration)
            # The second wait passes at once. Its loop keeps ptxas from putting the arithmetic off.
            return [landed, product.read_ahead(turn), landed]

        def one_iteration(iteration: ir.Expr, steps: int = dot.steps) -> ir.Stmt:
            position = first + iteration
            started = product.start_tile(Turn(position % ring.slots, iteration), steps, iterations)
            if self._reads_ahead:
                following = tirx.min(iteration + 1, ir.cast("int32", iterations - 1))
                issuing = [started, *read_ahead(following)]
            else:
                issuing = [ring.wait(position, iteration), started]
            return ir.sequence(
                [
                    *issuing,
                    product.wait(lag),
                    emitter.when(
                        emitter.simplify(iteration >= lag), ring.release(position - lag, self.lane)
                    ),
                    product.carry(iteration, iterations),
                ]
            )

        last = emitter.when(
            bool(lag) and self._sums_any, ring.release(first + iterations - 1, self.lane)
        )
        started = [product.clear(), product.hold()]
        started += read_ahead(ir.cast("int32", 0)) if self._reads_ahead else []
        started += [self._each_iteration(one_iteration), issued]
        finished = [] if self.allotment else [product.wait(0), product.hold(), last]
        return ir.sequence([*started, *finished])

    def _consume_unattended(
        self, turn: ir.Expr, product: MemoryProduct, issued: ir.Stmt
    ) -> ir.Stmt:
        """The instructions release each slot, and the group waits only for the last of them."""
        when, ring, first = self.emitter.when, self.ring, self._position(turn)
        leads = self.pair.leads if self.pair else True

        def one_iteration(iteration: ir.Expr, steps: int = self.dot.steps) -> ir.Stmt:
            position = first + iteration
            at = Turn(position % ring.slots, iteration)
            body = [product.read(at, step, bank=step) for step in range(steps)]
            released = product.memory.commit(ring.emptied(position), self.cluster)
            issuing = ir.sequence([*body, product.issue_steps(at, steps, [released])])
            issuing = self.pair.together(position, self.lane, issuing) if self.pair else issuing
            return ir.sequence([ring.wait(position, iteration), issuing])

        loop = self._each_iteration(one_iteration), when(leads, product.elected([product.signal()]))
        issuing = product.in_first_warp(ir.sequence(loop))
        return ir.sequence([product.clear(), issuing, issued, product.wait(0)])

    def _each_iteration(self, body: Callable[..., ir.Stmt]) -> ir.Stmt:
        """`body` takes the iteration, and its steps if it is a short last one."""
        dot, iterations = self.dot, self.kernel.loop.iterations
        is_short = dot.last_steps < dot.steps
        loop = [self.emitter.rolled("trip", iterations - 1 if is_short else iterations, body)]
        if is_short:
            loop.append(body(ir.cast("int32", iterations - 1), dot.last_steps))
        return ir.sequence(loop)

    def _consumer(self) -> list[ir.Stmt]:
        emitter, dot, kernel, store = self.emitter, self.dot, self.kernel, self.kernel.store
        own_set, member = self.group // self.set_groups, self.group % self.set_groups
        place = member % dot.groups[0], member // dot.groups[0]
        ports = [feed.port for feed in self.ring.feeds]
        given = emitter, kernel.loop.dots, ports, place
        product = (
            MemoryProduct(*given, self.allotment, zeroed=kernel.loop.count is not None)
            if self.allotment
            else Product(*given, self.lane, dot.steps, self._reads_ahead)
        )
        reductions = Reductions(product, kernel.epilogue, self.lane)
        notes, groups, bulk = (
            store.marks if store else {},
            (self.group, self.sets * self.set_groups),
            None,
        )
        over_ring = self.blocks == self.tiles and any(map(notes.get, (marks.COPY, marks.STAGED)))
        parts, sums = kernel.work.parts, None
        if parts > 1:
            # Other blocks put their sums where the first one stages its results.
            self.arena.release(ports[0].tile)
            over_ring, sums = True, ClusterSums(product, self.roles, self.arena, self.consumer)
        if over_ring:
            self.arena.release(ports[0].tile)
        results = None
        if store and kernel.work.hoists:
            results = Results(product, store, self.arena, groups, self.lane)
        elif store and notes.get(marks.COPY) == self.roles.bulk.name:
            bulk = BulkStore(product, store, self.arena, groups, self.lane, (), reductions)

        def stored(turn: ir.Expr) -> ir.Stmt:
            if store is None:
                return ir.sequence([])
            if results is not None:
                return results.store(self.tiles)
            if bulk is not None:
                return bulk.emit(turn // self.sets)
            if notes.get(marks.STAGED, 0):
                return store_staged(product, store, self.arena, groups, self.lane)
            return store_direct(product, store, self.lane, reductions)

        def one_tile(turn: ir.Expr) -> ir.Stmt:
            # A set must not run a lap ahead, where it would mistake the ring's phases.
            wait = self.order.wait(turn + self.sets - 1, laps_before=1)
            leads = self.lane % emitter.hardware.lanes < 1
            issued = emitter.when(leads, self.roles.arrive(self.order.at(turn)))
            wait, issued = (emitter.when(self.sets > 1, each) for each in (wait, issued))
            if self.is_unattended and isinstance(product, MemoryProduct):
                summed = self._consume_unattended(turn, product, issued)
            else:
                summed = self._consume(turn, product, issued)
            last = ir.cast("int32", kernel.loop.iterations - 1)
            free = emitter.when(over_ring and self._sums_any, self.ring.released(last))
            if sums is None:
                return ir.sequence([wait, summed, reductions.emit(), free, stored(turn)])
            epilogue = ir.sequence([reductions.emit(), stored(turn)])
            return ir.sequence([summed, free, sums.emit(self.block, parts, epilogue)])

        loop = self._each_tile(own_set, self.sets, one_tile)
        if self.prologue:
            operand = next(x.tile for x in ports if isinstance(x, FragmentPort) and x.is_whole)
            loop = ir.sequence([self.prologue.emit(operand, self.consumer, self.block), loop])
        if results is not None:
            return [product.allocate(), results.start(), loop, results.finish()]
        return [product.allocate(), loop, *([] if bulk is None else [bulk.finish()])]
