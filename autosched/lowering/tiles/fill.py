"""Filling an operand's tile from global memory."""

from typing import Protocol

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched import dtypes, ir
from autosched.analysis.access import peel_zero_guards
from autosched.errors import ScheduleError
from autosched.intrinsics import AsyncCopy, Intrinsic
from autosched.layout import Spread
from autosched.lowering.tiles.builder import Builder, registers, zero
from autosched.lowering.tiles.program import Move
from autosched.lowering.tiles.runs import Place, RunCode
from autosched.lowering.tiles.storage import Tile
from autosched.steps import marks


class Fill(Protocol):
    """One thread's share of a copy, in two halves that a pipeline can keep apart."""

    passes: int
    engine: AsyncCopy | None

    def allocate(self) -> ir.Stmt: ...

    def start(self, slot: ir.Expr, trip: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        """Begin some passes for a trip of the reduction. An unwanted tile is not read."""

    def finish(self, slot: ir.Expr) -> ir.Stmt: ...


class TileSource:
    """The expression that fills a tile, with its zero padding peeled off where runs allow."""

    def __init__(self, builder: Builder, move: Move, tile: Tile, trip: Var) -> None:
        if tile.memory.panel % move.width:
            raise ScheduleError(f"Block {move.name} has vectors that straddle its tile's panels.")
        self.builder, self.move, self.tile, self.trip = builder, move, tile, trip
        self.code = RunCode(builder, move, move.width, move.body.buffer)
        condition, self.value = peel_zero_guards(self.code.body.value)
        self.condition = self.code.runs.uniform(condition)
        if self.condition is None:
            self.condition, self.value = ir.every([]), self.code.body.value

    def at(self, row: ir.Expr, run: ir.Expr, trip: ir.Expr) -> Place:
        place = self.code.at(row, run)
        # The trip goes in last: past the final one, where nothing is read, bounds do not hold.
        return lambda expr: ir.substitute(place(expr), {self.trip: trip})

    def load(self, place: Place, wanted: ir.Expr, held: ir.Buffer, first: ir.Expr) -> ir.Stmt:
        """One run, into registers."""
        builder, code = self.builder, self.code
        read = code.evaluate(
            place, [self.value], lambda step, got: tirx.BufferStore(held, got[0], [first + step])
        )
        clear = builder.unrolled("step", code.width, lambda step: zero(held, first + step))
        return builder.when(ir.every([wanted, place(self.condition)]), read, clear)

    def store(
        self, slot: ir.Expr, row: ir.Expr, run: ir.Expr, held: ir.Buffer, first: ir.Expr
    ) -> ir.Stmt:
        offset = self.tile.offset(slot, row, run * self.code.width)
        return self.builder.move(self.tile.buffer, offset, held, first, self.code.width)


def fill_alone(source: TileSource) -> ir.Stmt:
    """The whole tile by one thread, in the order in which its source is read best."""
    builder, move = source.builder, source.move

    def one_run(row: ir.Expr, run: ir.Expr) -> ir.Stmt:
        held = registers("run", move.width, str(source.tile.buffer.dtype))
        load = source.load(source.code.at(row, run), ir.every([]), held, 0)
        return ir.sequence([tirx.AllocBuffer(held), load, source.store(0, row, run, held, 0)])

    rows, runs = move.rows, move.columns // move.width
    along_rows = (source.code.vectors(load.source, load) for load in ir.loads(source.value))
    if move.width == 1 or any(along_rows):
        return builder.loop(
            "row", rows, lambda i: builder.loop("run", runs, lambda j: one_run(i, j))
        )
    return builder.loop("run", runs, lambda j: builder.loop("row", rows, lambda i: one_run(i, j)))


class _SharedFill:
    def __init__(self, source: TileSource, spread: Spread, thread: Var) -> None:
        self.source, self.builder, self.spread, self.thread = source, source.builder, spread, thread
        self.passes = spread.passes

    def position(self, turn: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """A thread's row and run in a pass, and whether it has one."""
        row, run = map(self.builder.simplify, self.spread.position(self.thread, turn))
        return row, run, self.builder.simplify(row < self.spread.rows)


class RegisterFill(_SharedFill):
    """Loads into registers, evaluating any expression, and stores them later."""

    engine: AsyncCopy | None = None

    def __init__(self, source: TileSource, spread: Spread, thread: Var) -> None:
        super().__init__(source, spread, thread)
        count, dtype = spread.passes * spread.width, str(source.tile.buffer.dtype)
        self.held = registers(f"{source.move.name}_held", count, dtype)

    def allocate(self) -> ir.Stmt:
        return tirx.AllocBuffer(self.held)

    def start(self, slot: ir.Expr, trip: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        def one_pass(number: ir.Expr) -> ir.Stmt:
            turn = turns.start + number
            row, run, has_run = self.position(turn)
            place, first = self.source.at(row, run, trip), turn * self.spread.width
            return self.source.load(place, ir.every([wanted, has_run]), self.held, first)

        return self.builder.unrolled("turn", len(turns), one_pass)

    def finish(self, slot: ir.Expr) -> ir.Stmt:
        def one_pass(turn: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turn)
            store = self.source.store(slot, row, run, self.held, turn * self.spread.width)
            return self.builder.when(has_run, store)

        return self.builder.unrolled("turn", self.passes, one_pass)


class AsyncFill(_SharedFill):
    """Hands each run to a copy engine."""

    def __init__(self, source: TileSource, spread: Spread, thread: Var, engine: AsyncCopy) -> None:
        super().__init__(source, spread, thread)
        self.engine: AsyncCopy | None = engine
        self._emit = engine.emit
        load, runs = source.value, source.code.runs
        self.size = spread.width * dtypes.size(ir.dtype_of(load))
        self.offset = runs.start(load.indices[0]) if isinstance(load, TensorLoad) else None
        aligned = self.offset is not None and runs.alignment(self.offset) == spread.width
        if not aligned or self.size not in engine.sizes:
            raise ScheduleError(
                f"Block {source.move.name} is not a copy that {engine.name} can do."
            )

    def allocate(self) -> ir.Stmt:
        return ir.sequence([])

    def start(self, slot: ir.Expr, trip: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        source, tile = self.source, self.source.tile

        def one_pass(number: ir.Expr) -> ir.Stmt:
            row, run, has_run = self.position(turns.start + number)
            place = source.at(row, run, trip)
            offset = self.builder.simplify(tile.offset(slot, row, run * self.spread.width))
            copy = self._emit(
                self.builder.pointer(tile.buffer, offset),
                self.builder.pointer(source.value.source, place(self.offset)),
                self.size,
                ir.every([wanted, place(source.condition)]),
            )
            return self.builder.when(has_run, copy)

        return self.builder.unrolled("turn", len(turns), one_pass)

    def finish(self, slot: ir.Expr) -> ir.Stmt:
        return ir.sequence([])


def shared_fill(source: TileSource, spread: Spread, thread: Var, intrinsic: Intrinsic) -> Fill:
    """By the engine that the schedule names, or else through registers."""
    if marks.COPY not in source.move.marks:
        return RegisterFill(source, spread, thread)
    engines = {engine.name: engine for engine in intrinsic.copies}
    return AsyncFill(source, spread, thread, engines[str(source.move.marks[marks.COPY])])
