"""A block whose first groups only copy while the others multiply, and which may take many tiles."""

from collections.abc import Callable, Sequence

from tvm import tirx

from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import block_barrier
from autosched.lowering.tile_ir import Work
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.launch import launch_resident
from autosched.lowering.tiles.ring import Ring
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.tensor_memory import Allotment
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class SpecialisedBlock:
    def __init__(self, emitter: Emitter, intrinsic: Intrinsic, work: Work, groups: int) -> None:
        """A set of consumers has so many `groups`."""
        assert intrinsic.roles is not None
        self._emitter, self._work, self.roles = emitter, work, intrinsic.roles
        self._lanes, self.tiles = intrinsic.lanes, work.bound_loop().extent
        self.blocks = work.blocks or self.tiles
        self.producer_threads = work.producers * intrinsic.lanes
        self.group_warps = intrinsic.lanes // emitter.hardware.lanes
        self._threads = self.producer_threads + work.consumer_sets * groups * intrinsic.lanes
        self.block = emitter.variable("block", self.blocks)
        self.thread = emitter.variable("thread", self._threads)
        self.copier = emitter.variable("copier", self.producer_threads)
        self.group = emitter.variable("group", work.consumer_sets * groups)
        self.lane = self.thread % intrinsic.lanes
        self.allotment: Allotment | None = None
        """Of tensor memory, if the sums lie there."""

    @property
    def launched(self) -> int:
        """Blocks."""
        if not (self._work.blocks and is_symbolic(self.tiles)):
            return self.blocks
        return ir.extent_of(tirx.min(ir.cast("int32", self.blocks), self.tiles))

    def each_turn(
        self, first: ir.Expr, step: int, body: Callable[[ir.Expr, ir.Expr], ir.Stmt]
    ) -> ir.Stmt:
        """The persistent loop: for every `step`th of this block's turns, from `first` on. `body`
        takes the turn and its tile."""
        emitter, turns, most = self._emitter, 1, 1
        if not is_symbolic(self.blocks):
            turns = (self.tiles - self.block + self.blocks - 1) // self.blocks
            most = -(-self.tiles // self.blocks)
        number = emitter.variable("number", most)
        turn = emitter.simplify(number * step + first)
        inside = body(turn, emitter.simplify(turn * self.blocks + self.block))
        count, notes = (
            emitter.simplify((turns - first + step - 1) // step),
            {"disable_unroll": True},
        )
        return tirx.For(number, 0, count, tirx.ForKind.SERIAL, inside, annotations=notes)

    def producer(self, rings: Sequence[Ring], loop: ir.Stmt, alone: int = 1) -> ir.Stmt:
        """With only bulk copies, the first `alone` threads are enough."""
        copies = [copy for ring in rings for copy in ring.copies]
        return ir.sequence(
            [
                tirx.Bind(self.copier, self.thread),
                *(copy.allocate() for copy in copies),
                self._emitter.when(True if copies else self.thread < alone, loop),
                *(engine.settle() for engine in {copy.engine for copy in copies} if engine),
            ]
        )

    def launch(
        self, arena: Arena, setup: Sequence[ir.Stmt], producer: ir.Stmt, consumer: Sequence[ir.Stmt]
    ) -> ir.Stmt:
        """One thread runs `setup` first."""
        emitter, roles, work, when = self._emitter, self.roles, self._work, self._emitter.when
        group = roles.uniform((self.thread - self.producer_threads) // self._lanes)
        if allotment := self.allotment:
            setup = [*setup, allotment.init()]
            consumer = [allotment.take(), *consumer, allotment.memory.release()]
        sides = [producer], [tirx.Bind(self.group, group), *consumer]
        if kept := work.producer_registers:
            shares = self._threads, work.resident, self.producer_threads, kept
            sides[0].insert(0, roles.set_registers(kept, False))
            sides[1].insert(
                0, roles.set_registers(emitter.hardware.registers_after_sharing(*shares), True)
            )
        # No block may leave while another can still signal it.
        meet = roles.cluster_barrier if work.cluster > 1 else block_barrier
        body = [
            arena.allocate(),
            when(self.thread < 1, ir.sequence([*setup, roles.publish()])),
            meet(),
            when(self.thread < self.producer_threads, *map(ir.sequence, sides)),
            when(work.cluster > 1 or allotment is not None, meet()),
            *([allotment.give_back(self.thread - self.producer_threads)] if allotment else []),
        ]
        grid, threads = (self.block, self.launched), (self.thread, self._threads)
        return launch_resident(grid, threads, ir.sequence(body), work.resident, work.cluster)
