"""The expression that fills an operand's tile, and filling it on one thread."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import Guarded, peel_zero_guards
from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.edges import with_edges_packed
from autosched.lowering.tiles.emitter import Emitter, registers, zero
from autosched.lowering.tiles.fragments import round_in_place
from autosched.lowering.tiles.runs import Place, RunCode
from autosched.lowering.tiles.storage import Tile
from autosched.tir import ir


class TileSource:
    """The expression that fills a tile, with its zero padding peeled off where runs allow."""

    def __init__(self, emitter: Emitter, move: TileOp, tile: Tile, iteration: Var) -> None:
        if tile.memory.panel % move.width:
            raise ScheduleError(f"Block {move.name} has vectors that straddle its tile's panels.")
        self.emitter, self.move, self.tile, self.iteration = emitter, move, tile, iteration
        self.code = RunCode(emitter, move, move.width, move.body.buffer)
        condition, self.value = peel_zero_guards(self.code.body.value)
        self.condition = self.code.runs.uniform(condition)
        self._inner: Guarded | None = None
        """On a CPU, the runs that no edge cuts short are still moved as vectors."""
        if self.condition is None:
            if not emitter.hardware.is_gpu:
                whole = self.code.runs.throughout(condition)
                self._inner = None if whole is None else Guarded(whole, self.value)
            self.condition, self.value = ir.every([]), self.code.body.value

    def at(self, row: ir.Expr, run: ir.Expr, iteration: ir.Expr) -> Place:
        place = self.code.at(row, run)
        # The iteration goes in last: past the final one, where nothing is read, bounds do not hold.
        return lambda expr: ir.substitute(place(expr), {self.iteration: iteration})

    def inside(self, row: ir.Expr, run: ir.Expr, iteration: ir.Expr, turn: ir.Expr) -> ir.Expr:
        """Whether a run is read. `turn` counts the thread's unrolled copies."""
        condition = self.code.at(row, run)(self.condition)
        if isinstance(turn, Var):
            condition = with_edges_packed(self.emitter, condition, turn, self.iteration)
        return ir.substitute(condition, {self.iteration: iteration})

    def load(
        self,
        place: Place,
        wanted: ir.Expr,
        held: ir.Buffer,
        first: ir.Expr,
        fetched: Sequence[tuple[TensorLoad, Fragment]] | None = None,
    ) -> ir.Stmt:
        """One run, into registers; from memory, unless its inputs were `fetched` already."""
        emitter, code = self.emitter, self.code

        def keep(step: ir.Expr, got: list[ir.Expr]) -> ir.Stmt:
            return tirx.BufferStore(held, got[0], [first + step])

        if fetched is None:
            read = code.evaluate(place, [self.value], keep)
            if self._inner is not None:
                quick = code.evaluate(place, [self._inner.value], keep)
                read = emitter.when(place(self._inner.condition), quick, read)
        else:
            read = code.compute(place, [self.value], fetched, keep)
        clear = emitter.unrolled("step", code.width, lambda step: zero(held, first + step))
        return emitter.when(ir.every([wanted, place(self.condition)]), read, clear)

    def store(
        self, slot: ir.Expr, row: ir.Expr, run: ir.Expr, held: ir.Buffer, first: ir.Expr
    ) -> ir.Stmt:
        tile, width = self.tile, self.code.width
        vector = min(width, self.emitter.longest_vector(ir.element_type(held)))
        moves = (
            self.emitter.move(
                tile.buffer, tile.offset(slot, row, run * width + n), held, first + n, vector
            )
            for n in range(0, width, vector)
        )
        return ir.sequence([*round_in_place(Fragment(held, first), width, tile.rounded), *moves])


def fill_alone(source: TileSource) -> ir.Stmt:
    """The whole tile by one thread, in the order in which its source is read best."""
    emitter, move = source.emitter, source.move

    def one_run(row: ir.Expr, run: ir.Expr) -> ir.Stmt:
        held = registers("run", move.width, str(source.tile.buffer.dtype))
        load = source.load(source.code.at(row, run), ir.every([]), held, 0)
        return ir.sequence([tirx.AllocBuffer(held), load, source.store(0, row, run, held, 0)])

    rows, runs = move.rows, move.columns // move.width
    code = source.code
    stretches = (code.stretch(load.source, load) for load in ir.loads(source.value))
    along_rows = (stretch is not None and stretch.length > 1 for stretch in stretches)
    if move.width == 1 or any(along_rows):
        return emitter.loop(
            "row", rows, lambda i: emitter.loop("run", runs, lambda j: one_run(i, j))
        )
    return emitter.loop("run", runs, lambda j: emitter.loop("row", rows, lambda i: one_run(i, j)))
