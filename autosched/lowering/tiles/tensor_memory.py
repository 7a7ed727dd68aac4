"""Products whose sums lie in tensor memory, and a block's share of that memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment, Intrinsic
from autosched.layout import TileMemory
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import Emitter, registers, zero
from autosched.lowering.tiles.operands import InRegisters, Port
from autosched.lowering.tiles.product import Product, Turn
from autosched.lowering.tiles.ring import Barriers
from autosched.lowering.tiles.storage import Arena
from autosched.tir import dtypes, ir


class Allotment:
    """Every group has an equal run of a block's columns, and a barrier for each of its products."""

    def __init__(
        self,
        emitter: Emitter,
        intrinsic: Intrinsic,
        arena: Arena,
        groups: tuple[ir.Expr, int],
        lane: ir.Expr,
        products: int = 1,
    ) -> None:
        """`groups` are this one's number, and how many there are."""
        assert intrinsic.memory is not None and intrinsic.roles is not None
        self.memory, self.roles, self.lane = intrinsic.memory, intrinsic.roles, lane
        self._emitter, (self.group, self._groups) = emitter, groups
        self._ready = Barriers(emitter, self.roles, arena, 1)
        self._done = [Barriers(emitter, self.roles, arena, self._groups) for _ in range(products)]
        self._unused = iter(self._done)
        word = arena.reserve("int32", TileMemory(1, 1, 4, 1))
        self._address = word.buffer[word.start]
        self._base, self._each = emitter.variable("columns", 1 << 16), 0

    def reserve(self, columns: int) -> ir.Expr:
        """The address of so many more, in each group."""
        address, self._each = self._base + self._each, self._each + self.memory.aligned(columns)
        return address

    def new_barrier(self) -> ir.Expr:
        return next(self._unused).at(self.group)

    def init(self) -> ir.Stmt:
        done = (each.init(1) for each in self._done)
        return ir.sequence([self._ready.init(self._emitter.hardware.lanes), *done])

    def take(self) -> ir.Stmt:
        """For every consumer. It comes after any wait for the kernel before, whose blocks may
        still need the memory."""
        memory, lanes = self.memory, self._emitter.hardware.lanes
        if self._columns > memory.columns:
            raise ScheduleError(
                f"The sums take {self._columns} columns of tensor memory, of {memory.columns}."
            )
        allocate = memory.allocate(tirx.address_of(self._address), self._columns)
        first = [allocate, memory.release(), self.roles.arrive(self._ready.at(0))]
        return ir.sequence(
            [
                self._emitter.when(tirx.And(self.group < 1, self.lane < lanes), ir.sequence(first)),
                self._ready.wait(0),
                memory.acquire(),
                tirx.Bind(self._base, self.roles.uniform(self._address) + self.group * self._each),
            ]
        )

    def give_back(self, consumer: ir.Expr) -> ir.Stmt:
        """After a barrier, for every thread. `consumer` is its number among the consumers'."""
        freed = [self.memory.acquire(), self.memory.free(self._address, self._columns)]
        is_first = tirx.And(consumer >= 0, consumer < self._emitter.hardware.lanes)
        return self._emitter.when(is_first, ir.sequence(freed))

    @property
    def _columns(self) -> int:
        return self.memory.allotted(self._groups * self._each)


class MemoryProduct(Product):
    """One lane of a group's first warp issues its instructions. Registers hold sums only from
    `fetch` to their use."""

    def __init__(
        self,
        emitter: Emitter,
        dots: Sequence[Dot],
        ports: Sequence[Port | InRegisters],
        group: tuple[ir.Expr, ir.Expr],
        allotment: Allotment,
        zeroed: bool,
        passing: ir.Expr = None,
    ) -> None:
        """Unless its sums are `zeroed`, the first iteration replaces them. `passing` is where a
        passes through, if it may lie over other columns."""
        super().__init__(emitter, dots, ports, group, allotment.lane, dots[0].steps)
        self.memory, self._roles, self._lane = allotment.memory, allotment.roles, allotment.lane
        self._zeroed, self._done = zeroed, allotment.new_barrier()
        self._phase = registers("phase", 1, "int32")
        sums, columns = self.dot.intrinsic.memory_columns(self.dot.repeats, self.dot.steps)
        self.addresses = [allotment.reserve(sums) for _ in dots]
        self._passing = {
            name: allotment.reserve(columns) if passing is None else passing
            for name in (self._sides[0] if columns else ())
        }
        self._spare = allotment.reserve(self.dot.repeats[0] * self.memory.spare)

    def allocate(self) -> ir.Stmt:
        return ir.sequence(
            [super().allocate(), tirx.AllocBuffer(self._phase), zero(self._phase, 0)]
        )

    def clear(self) -> ir.Stmt:
        if not self._zeroed:
            return ir.sequence([])
        zeros = self.each_sum(lambda i, j: ir.sequence(self._move(self.memory.store, i, j)))
        return ir.sequence([super().clear(), zeros, self.memory.release()])

    def fetch(self, row: ir.Expr, column: ir.Expr) -> list[ir.Stmt]:
        return self._move(self.memory.load, row, column)

    def rewritten(self, change: Callable[[ir.Expr, ir.Expr], ir.Stmt]) -> ir.Stmt:
        def one_fragment(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            return ir.sequence(
                [*self.fetch(i, j), change(i, j), *self._move(self.memory.store, i, j)]
            )

        return ir.sequence([self.each_sum(one_fragment), self.memory.release()])

    def start_tile(self, turn: Turn, count: int, iterations: int = 0) -> ir.Stmt:
        """For the whole group, which must `wait` before it starts another."""
        reads = (self.read(turn, step, bank=step) for step in range(count))
        passed = (self._pass_on(step) for step in range(count))
        issued = self.issue_steps(turn, count, [self.signal()])
        return ir.sequence([*reads, *passed, self.in_first_warp(issued)])

    def in_first_warp(self, body: ir.Stmt) -> ir.Stmt:
        """Once the whole group is through with its columns."""
        is_first = self._lane < self.emitter.hardware.lanes
        met = self.memory.release(), self.dot.intrinsic.lane_barrier()
        return ir.sequence([*met, self.emitter.when(is_first, body)])

    def issue_steps(self, turn: Turn, count: int, then: Sequence[ir.Stmt]) -> ir.Stmt:
        """For the first warp, once their fragments have been read."""
        dot, intrinsic = self.dot, self.dot.intrinsic
        is_first = dot.afresh or (not self._zeroed and ir.cast("int32", turn.iteration) < 1)

        def one_row(step: int, i: ir.Expr) -> ir.Stmt:
            body = []
            for each, address in zip(self.accumulators, self.addresses, strict=True):
                a, *others = self._factors(each.dot, i, 0, step)
                c = replace(each.total(i, 0), count=dot.repeats[1], fresh=step == 0 and is_first)
                c = replace(
                    c, address=address + c.offset, spare=self._spare + i * self.memory.spare
                )
                body.append(intrinsic.emit(c, self._passed(a, each.dot.operands[0].name), *others))
            return ir.sequence(body)

        rows = (
            self.emitter.unrolled("i", dot.repeats[0], partial(one_row, n)) for n in range(count)
        )
        return self.elected([*rows, *then])

    def elected(self, body: Sequence[ir.Stmt]) -> ir.Stmt:
        issued = self.emitter.when(self.memory.elect(), ir.sequence(body))
        return ir.sequence([self.memory.acquire(), issued])

    def signal(self) -> ir.Stmt:
        """For the elected lane: ends a `wait` once the instructions so far are done."""
        return self.memory.commit(self._done, self.dot.intrinsic.blocks)

    def wait(self, running: int) -> ir.Stmt:
        """For its own instructions, whatever other products' are running."""
        phase = self._phase[0]
        flipped = tirx.BufferStore(self._phase, 1 - phase, [0])
        return ir.sequence([self._roles.wait(self._done, phase), self.memory.acquire(), flipped])

    def hold(self, runs: Sequence[int] = ()) -> ir.Stmt:
        return ir.sequence([])

    def _move(self, move: Callable[..., ir.Stmt], row: ir.Expr, column: ir.Expr) -> list[ir.Stmt]:
        values = self.dot.intrinsic.c.fragment.values
        fragments = (each.total(row, column) for each in self.accumulators)
        pairs = zip(fragments, self.addresses, strict=True)
        return [move(x, address + x.offset, self._lane, values) for x, address in pairs]

    def _passed(self, a: Fragment, name: str) -> Fragment:
        if name not in self._passing:
            return a
        in_column = 4 // dtypes.size(ir.element_type(a.buffer))
        return replace(a, address=self._passing[name] + a.offset // in_column)

    def _pass_on(self, step: int) -> ir.Stmt:
        columns = self.dot.intrinsic.a.bytes // 4
        fragments = (
            self._passed(self._fragment(self._sides[0][name], 0, i, step), name)
            for name in self._passing
            for i in range(self.dot.repeats[0])
        )
        return ir.sequence(self.memory.store(x, x.address, self._lane, columns) for x in fragments)
