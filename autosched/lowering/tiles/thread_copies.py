"""How a block's threads fill an operand's tile together."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import Runs, pieces_of
from autosched.errors import ScheduleError
from autosched.intrinsics import AsyncCopy, Fragment, Intrinsic
from autosched.layout import Spread
from autosched.lowering.tiles.emitter import registers, zero
from autosched.lowering.tiles.source import TileSource
from autosched.steps import marks
from autosched.tir import dtypes, ir


class ThreadCopy(Protocol):
    """One thread's share of a copy, in two halves that a pipeline can keep apart."""

    passes: int
    engine: AsyncCopy | None
    restarts_early: bool
    """Whether the next iteration may start as soon as this one has landed."""

    def allocate(self) -> ir.Stmt: ...

    def start(self, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        """Begin some passes for an iteration of the reduction. An unwanted tile is not read."""

    def land(self) -> ir.Stmt:
        """Comes between `start` and `finish`."""

    def finish(self, slot: ir.Expr, iteration: ir.Expr) -> ir.Stmt: ...


class _SharedCopy:
    engine: AsyncCopy | None = None
    restarts_early = False

    def __init__(self, source: TileSource, spread: Spread, thread: Var) -> None:
        self.source, self.emitter, self.spread, self.thread = source, source.emitter, spread, thread
        self.passes = spread.passes

    def land(self) -> ir.Stmt:
        return ir.sequence([])

    def position(self, turn: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """A thread's row and run in a pass, and whether it has one."""
        row, run = map(self.emitter.simplify, self.spread.position(self.thread, turn))
        return row, run, self.emitter.simplify(row < self.spread.rows)


class RegisterCopy(_SharedCopy):
    """Loads into registers, evaluating any expression, and stores them later."""

    def __init__(self, source: TileSource, spread: Spread, thread: Var) -> None:
        super().__init__(source, spread, thread)
        count, dtype = spread.passes * spread.width, str(source.tile.buffer.dtype)
        self.held = registers("held", count, dtype)

    def allocate(self) -> ir.Stmt:
        return tirx.AllocBuffer(self.held)

    def start(self, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        def one_pass(number: ir.Expr) -> ir.Stmt:
            turn = turns.start + number
            row, run, has_run = self.position(turn)
            place, first = self.source.at(row, run, iteration), turn * self.spread.width
            return self.source.load(place, ir.every([wanted, has_run]), self.held, first)

        return self.emitter.unrolled("turn", len(turns), one_pass)

    def finish(self, slot: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        def one_pass(turn: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turn)
            store = self.source.store(slot, row, run, self.held, turn * self.spread.width)
            return self.emitter.when(has_run, store)

        return self.emitter.unrolled("turn", self.passes, one_pass)


class DecodingCopy(_SharedCopy):
    """Loads only what an expression reads, and evaluates it later, so as not to wait for it."""

    restarts_early = True

    def __init__(self, source: TileSource, spread: Spread, thread: Var) -> None:
        super().__init__(source, spread, thread)
        self.loads = source.code.fetchable([source.value])
        self.lengths = [source.code.length(load) for load in self.loads]
        self.coming, self.landed = (
            [
                registers(f"{load.source.name}_{state}", self.passes * length, ir.dtype_of(load))
                for load, length in zip(self.loads, self.lengths, strict=True)
            ]
            for state in ("coming", "landed")
        )

    @staticmethod
    def suits(source: TileSource) -> bool:
        early = source.code.fetchable([source.value])
        return not isinstance(source.value, TensorLoad) and all(
            any(ir.same(load, each) for each in early) for load in ir.loads(source.value)
        )

    def allocate(self) -> ir.Stmt:
        allocations = map(tirx.AllocBuffer, (*self.coming, *self.landed))
        return ir.sequence(
            [*allocations, self._each_register(lambda coming, _, i: zero(coming, i))]
        )

    def start(self, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        source = self.source

        def one_pass(number: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turn := turns.start + number)
            place = source.at(row, run, iteration)
            fetches = (source.code.fetch(place, *each) for each in self._held(self.coming, turn))
            inside = ir.every([wanted, has_run, place(source.condition)])
            return self.emitter.when(inside, ir.sequence(fetches))

        return self.emitter.unrolled("turn", len(turns), one_pass)

    def land(self) -> ir.Stmt:
        return self._each_register(
            lambda coming, landed, i: tirx.BufferStore(landed, coming[i], [i])
        )

    def finish(self, slot: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        source, emitter = self.source, self.emitter

        def one_pass(turn: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turn)
            place = source.at(row, run, iteration)
            held = registers("run", self.spread.width, str(source.tile.buffer.dtype))
            value = source.load(place, ir.every([]), held, 0, self._held(self.landed, turn))
            body = [tirx.AllocBuffer(held), value, source.store(slot, row, run, held, 0)]
            return emitter.when(has_run, ir.sequence(body))

        return emitter.unrolled("turn", self.passes, one_pass)

    def _held(self, buffers: list[ir.Buffer], turn: ir.Expr) -> list[tuple[TensorLoad, Fragment]]:
        each = zip(self.loads, buffers, self.lengths, strict=True)
        return [(load, Fragment(buffer, turn * length)) for load, buffer, length in each]

    def _each_register(self, act: Callable[[ir.Buffer, ir.Buffer, ir.Expr], ir.Stmt]) -> ir.Stmt:
        return ir.sequence(
            self.emitter.unrolled("i", ir.shape_of(coming)[0], partial(act, coming, landed))
            for coming, landed in zip(self.coming, self.landed, strict=True)
        )


class EngineCopy(_SharedCopy):
    """Hands each run to a copy engine."""

    def __init__(self, source: TileSource, spread: Spread, thread: Var, engine: AsyncCopy) -> None:
        super().__init__(source, spread, thread)
        self.engine = engine
        self._emit = (source.move.marks.get(marks.CACHED) and engine.emit_cached) or engine.emit
        self.size = spread.width * dtypes.size(ir.dtype_of(source.value))
        self._pieces = aligned_pieces(source.value, source.code.runs)
        if not self._pieces or self.size not in engine.sizes:
            raise ScheduleError(
                f"Block {source.move.name} is not a copy that {engine.name} can do."
            )

    def allocate(self) -> ir.Stmt:
        return ir.sequence([])

    def start(self, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        source, tile = self.source, self.source.tile

        def one_pass(number: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turns.start + number)
            place = source.at(row, run, iteration)
            offset = self.emitter.simplify(tile.offset(slot, row, run * self.spread.width))
            to = self.emitter.pointer(tile.buffer, offset)
            reads, copy = ir.every([wanted, source.inside(row, run, iteration, number)]), None
            for chosen, buffer, start in reversed(self._pieces):
                own = self._one_run(to, buffer, place(start), reads, number)
                copy = own if copy is None else self.emitter.when(place(chosen), own, copy)
            return self.emitter.when(has_run, copy)

        return self.emitter.unrolled("turn", len(turns), one_pass)

    def _one_run(
        self, to: ir.Expr, buffer: ir.Buffer, start: ir.Expr, reads: ir.Expr, turn: ir.Expr
    ) -> ir.Stmt:
        if ir.loads(start):
            # An address that is not read from must not be looked up either.
            start = tirx.if_then_else(reads, start, ir.cast(ir.dtype_of(start), 0))
        if not ir.loads(reads) and len(ir.conjuncts(reads)) > 2 * (self.spread.stacked == 1):
            # A branch in each pass would keep them from sharing their tests.
            reads = ir.without_branches(reads)
        return self._emit(to, self.emitter.pointer(buffer, start, turn), self.size, reads)

    def finish(self, slot: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        return ir.sequence([])


def aligned_pieces(value: ir.Expr, runs: Runs) -> list[tuple[ir.Expr, ir.Buffer, ir.Expr]]:
    """Of each piece: its condition, its buffer and a run's start. None, unless every run is one
    aligned vector in one piece."""
    pieces = [
        (runs.uniform(chosen), load.source, runs.start(load.indices[0]))
        for chosen, load in pieces_of(value)
    ]
    are_aligned = all(
        chosen is not None and start is not None and runs.alignment(start) == runs.width
        for chosen, _, start in pieces
    )
    return pieces if are_aligned else []


def thread_copy(
    source: TileSource, spread: Spread, thread: Var, intrinsic: Intrinsic
) -> ThreadCopy:
    """By the engine that the schedule names, or else through registers."""
    if marks.COPY not in source.move.marks:
        return (DecodingCopy if DecodingCopy.suits(source) else RegisterCopy)(
            source, spread, thread
        )
    engines = {engine.name: engine for engine in intrinsic.copies}
    return EngineCopy(source, spread, thread, engines[str(source.move.marks[marks.COPY])])
