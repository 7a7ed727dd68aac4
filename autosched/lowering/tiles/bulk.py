"""Moving whole tiles with a bulk copy engine."""

from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.boxes import Box
from autosched.analysis.pieces import find_pieces
from autosched.errors import ScheduleError
from autosched.intrinsics.roles import BulkCopy, Window
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.storage import Tile
from autosched.steps import marks
from autosched.tir import ir


class BulkPort:
    """Connects a tile with the global array that a move's guarded access is a window on."""

    def __init__(
        self,
        emitter: Emitter,
        engine: BulkCopy,
        move: TileOp,
        box: Box | None,
        tile: Tile,
        share: int = 1,
    ) -> None:
        """With a `share`, so many blocks each load some rows of the tile for them all."""
        self.emitter, self.engine, self.move, self.tile = emitter, engine, move, tile
        self.share = share
        memory = tile.memory
        self._rows = engine.piece_rows((box and box.page) or memory.rows, share)
        fits = memory == engine.arrange(
            memory.rows, memory.columns, memory.element_bytes, memory.panel
        )
        if not fits and share == 1 and engine.fills_plain(memory):
            fits, self._rows = True, memory.rows
        if box is None or len(box.dimensions) > engine.max_dimensions or not (fits and self._rows):
            raise ScheduleError(f"Block {move.name} is not a copy that {engine.name} can do.")
        self._box = box
        runs, looked_up = memory.rows // self._rows, (x.coordinate for x in box.dimensions)
        self._lookups = {
            n: registers("pages", runs, "int32") for n, x in enumerate(looked_up) if ir.loads(x)
        }
        """By dimension, the coordinates that a table gives: one for each run of rows."""
        window = Window(
            tirx.address_of(emitter.view(box.buffer)[ir.cast("int32", box.start)]),
            [each.extent for each in box.dimensions],
            [each.stride * memory.element_bytes for each in box.dimensions[1:]],
            memory,
            self._rows,
            ir.element_type(box.buffer) if marks.ADDS in move.marks else "",
            tile.rounded is not None,
        )
        describe, self.handle = engine.describe(window)
        emitter.on_host.append(describe)

    def warm(self) -> ir.Stmt:
        return self.engine.warm(self.handle)

    def allocate(self) -> ir.Stmt:
        return ir.sequence(map(tirx.AllocBuffer, self._lookups.values()))

    def look_up(self, iteration: dict[Var, ir.Expr]) -> list[ir.Stmt]:
        """Comes before `load`. It needs no slot, so its latency can pass while one is awaited."""
        return [
            tirx.BufferStore(
                held, ir.substitute(self._coordinates(run * self._rows, 0)[n], iteration), [run]
            )
            for n, held in self._lookups.items()
            for run in range(ir.shape_of(held)[0])
        ]

    def load(
        self, slot: ir.Expr, iteration: dict[Var, ir.Expr], barrier: ir.Expr, rank: ir.Expr
    ) -> ir.Stmt:
        memory = self.tile.memory
        mine = memory.rows // self.share
        pieces = mine // self._rows, memory.columns // memory.panel
        hinted = self.move.marks.get(marks.EVICT_FIRST) and self.engine.load_evict_first
        load = hinted or self.engine.load

        def one_piece(number: ir.Expr) -> ir.Stmt:
            row = rank % self.share * mine + number % pieces[0] * self._rows
            column = number // pieces[0] * memory.panel
            at = ir.substitute(self._coordinates(row, column), iteration)
            run = number % pieces[0]
            at = [self._lookups[n][run] if n in self._lookups else x for n, x in enumerate(at)]
            to = self._pointer(slot, row, column)
            return load(self.handle, at, to, barrier, self.share)

        return self.emitter.unrolled("piece", prod(pieces), one_piece)

    def store(self, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        """The whole of a one-panel tile, to a place in the move's."""
        put = self.engine.add if marks.ADDS in self.move.marks else self.engine.store
        assert put is not None
        return put(self.handle, self._coordinates(row, column), self._pointer(slot, 0, 0))

    def _coordinates(self, row: ir.Expr, column: ir.Expr) -> list[ir.Expr]:
        values = self.move.at(row, column)
        placed = (ir.substitute(each.coordinate, values) for each in self._box.dimensions)
        return [self.emitter.simplify(self.emitter.flattened(each)) for each in placed]

    def _pointer(self, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        offset = self.emitter.simplify(self.tile.corner(slot, row, column))
        return self.emitter.pointer(self.tile.buffer, offset)


class PiecedPort(BulkPort):
    """Loads each tile of a concatenation from the piece that it lies in."""

    def __init__(
        self, emitter: Emitter, engine: BulkCopy, move: TileOp, tile: Tile, share: int
    ) -> None:
        guard, value = peel_zero_guards(move.body.value)
        value = ir.rewrite(value, ir.COMPARISONS, emitter.simplify)
        if (pieces := find_pieces(value, guard, move.axes)) is None:
            raise ScheduleError(f"Block {move.name} computes, which {engine.name} cannot.")
        extent = move.rows if pieces.axis is move.axes[1] else move.columns
        if any(joint % extent for joint in pieces.joints):
            raise ScheduleError(f"Block {move.name} has tiles that lie in two of its pieces.")
        super().__init__(emitter, engine, move, pieces.boxes[0], tile, share)
        self._start = move.at(0, 0)[pieces.axis.var]
        later = (BulkPort(emitter, engine, move, box, tile, share) for box in pieces.boxes[1:])
        self._later = dict(zip(pieces.joints, later, strict=True))

    def warm(self) -> ir.Stmt:
        return ir.sequence([super().warm(), *(port.warm() for port in self._later.values())])

    def load(
        self, slot: ir.Expr, iteration: dict[Var, ir.Expr], barrier: ir.Expr, rank: ir.Expr
    ) -> ir.Stmt:
        start = ir.substitute(self._start, iteration)
        loaded = super().load(slot, iteration, barrier, rank)
        for joint, port in self._later.items():
            own = port.load(slot, iteration, barrier, rank)
            loaded = self.emitter.when(self.emitter.simplify(start < joint), loaded, own)
        return loaded
