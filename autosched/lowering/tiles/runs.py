"""Evaluating a block's own expressions for a run of neighbouring elements at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.access import Runs, unconditional_loads
from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment
from autosched.lowering.bounds import Bounds
from autosched.lowering.interior import with_selects
from autosched.lowering.tile_ir import Store, TileOp
from autosched.lowering.tiles.casts import with_quick_casts
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.tir import ir

Place = Callable[[Any], Any]
"""Puts an expression about any run in terms of one thread's own."""
Use = Callable[[Any, list[ir.Expr]], ir.Stmt]
"""Takes a step of the run, and the values there."""


class Stretch(NamedTuple):
    start: ir.Expr
    length: int
    """Less than the run's if neighbouring steps share an element, as packed values do."""
    vector: int
    """Elements that one instruction can move."""


class RunCode:
    """A move's body in terms of runs. Accesses that are consecutive in a run become vectors."""

    def __init__(
        self, emitter: Emitter, move: TileOp, width: int, *tiles: ir.Buffer, in_vectors: bool = True
    ) -> None:
        if move.columns % width or (in_vectors and width.bit_count() != 1):
            raise ScheduleError(f"Block {move.name} cannot be cut into vectors of {width}.")
        self.emitter, self.width, self._move = emitter, width, move
        for axis in move.axes:
            emitter.know(axis.var, axis.extent)
        column = move.axes[-1]
        self.runs = Runs(emitter.analyzer, column.extent, width)
        # Left to itself, LLVM would branch on each element, and not vectorise a long formula.
        self._is_vectorized = isinstance(move, Store) and not emitter.hardware.is_gpu
        body = _with_selects_under_guard(move) if self._is_vectorized else move.body
        flat = emitter.flattened(body, tiles)
        self._stretches: dict[Any, Stretch | None] = {}
        self.body = ir.substitute(flat, {column.var: self.runs.position})

    def at(self, row: ir.Expr, run: ir.Expr) -> Place:
        values = self._move.at(row, 0)
        first_run = self.emitter.simplify(values.pop(self._move.axes[-1].var) // self.width)
        values[self.runs.run] = first_run + run
        return lambda expr: self.emitter.simplify(ir.substitute(expr, values))

    def fetchable(self, values: Sequence[ir.Expr]) -> list[TensorLoad]:
        """The loads that can be done for a whole run beforehand."""
        loads = (x for x in unconditional_loads(values) if x.source.scope() != "local")
        return [load for load in loads if self.stretch(load.source, load)]

    def stretch(self, buffer: ir.Buffer, access: Any) -> Stretch | None:
        """The consecutive elements that an access covers in a run, if that is what it does."""
        # Every run of a tile asks the same question, and answering takes the simplifier.
        key = tvm_ffi.StructuralKey([buffer, access.indices[0]])
        if key not in self._stretches:
            self._stretches[key] = self._find_stretch(buffer, access.indices[0])
        return self._stretches[key]

    def _find_stretch(self, buffer: ir.Buffer, offset: ir.Expr) -> Stretch | None:
        for count in (self.width >> n for n in range(self.width.bit_length())):
            along = ir.cast(ir.dtype_of(offset), self.runs.step // (self.width // count))
            if (start := self.runs.uniform(offset - along)) is not None:
                vector = min(count, self.emitter.longest_vector(ir.element_type(buffer)))
                if self.emitter.hardware.aligns_vectors:
                    vector = min(vector, self.runs.alignment(start))
                return Stretch(start, count, vector)
        return None

    def length(self, load: TensorLoad) -> int:
        """The different elements that a fetchable load reads in a run."""
        return self._stretch_of(load).length

    def fetch(
        self, place: Place, load: TensorLoad, into: Fragment, needed: ir.Expr = None
    ) -> ir.Stmt:
        """Where it is not `needed`, and may be out of bounds, it reads elsewhere in the buffer."""
        start, length, vector = self._stretch_of(load)
        start = place(start) if needed is None else self._inside(load, place(start), needed)
        return ir.sequence(
            self.emitter.move(into.buffer, into.offset + n, load.source, start + n, vector)
            for n in range(0, length, vector)
        )

    def compute(
        self,
        place: Place,
        values: Sequence[ir.Expr],
        fetched: Sequence[tuple[TensorLoad, Fragment]],
        use: Use,
    ) -> ir.Stmt:
        def from_registers(load: TensorLoad, _: Any) -> ir.Expr:
            for each, held in fetched:
                if ir.same(load, each):
                    return held[self.runs.step // (self.width // self.length(each))]
            return tirx.BufferLoad(load.source, [replaced(index) for index in load.indices])

        def replaced(value: ir.Expr) -> ir.Expr:
            return tvm_ffi.structural_mutate(value, (TensorLoad, from_registers))

        rewritten = [replaced(value) for value in values]

        def one_step(step: ir.Expr) -> ir.Stmt:
            at_step = (place(ir.substitute(value, {self.runs.step: step})) for value in rewritten)
            return use(step, [with_quick_casts(value, self.emitter) for value in at_step])

        emitter = self.emitter
        each = emitter.vectorized if self._is_vectorized else emitter.unrolled
        return each("step", self.width, one_step)

    def evaluate(
        self, place: Place, values: Sequence[ir.Expr], use: Use, needed: ir.Expr = None
    ) -> ir.Stmt:
        """Fetch and compute at once."""
        fetched = [
            (
                load,
                Fragment(
                    registers(f"{load.source.name}_run", self.length(load), ir.dtype_of(load)), 0
                ),
            )
            for load in self.fetchable(values)
        ]
        allocations = (tirx.AllocBuffer(held.buffer) for _, held in fetched)
        fetches = (self.fetch(place, *each, needed) for each in fetched)
        return ir.sequence([*allocations, *fetches, self.compute(place, values, fetched, use)])

    def _inside(self, load: TensorLoad, start: ir.Expr, needed: ir.Expr) -> ir.Expr:
        """In a form that unrolled loads can share."""
        emitter, stretch = self.emitter, self._stretch_of(load)
        nothing = tirx.const(0, ir.dtype_of(start))
        last = (load.source.shape[0] - stretch.length) // stretch.vector * stretch.vector

        def is_inside(offset: ir.Expr) -> bool:
            return bool(emitter.analyzer.can_prove(tirx.all(offset >= 0, offset <= last)))

        if is_inside(start):
            return start
        if not {self._move.axes[-2].var, self.runs.run} <= ir.variables(stretch.start):
            # As for a bias, which is the same in every row.
            return tirx.max(tirx.min(start, ir.cast(ir.dtype_of(start), last)), nothing)
        constant = sum(filter(emitter.is_constant, ir.terms(start)), nothing)
        constant = constant if is_inside(constant) else nothing
        return tirx.Select(needed, emitter.simplify(start - constant), nothing) + constant

    def _stretch_of(self, load: TensorLoad) -> Stretch:
        stretch = self.stretch(load.source, load)
        assert stretch is not None
        return stretch


def _with_selects_under_guard(move: TileOp) -> ir.Stmt:
    """A load need only be in bounds where the move's guard holds, not in the tile's padding."""
    bounds = Bounds({axis.var: axis.extent for axis in move.axes})
    guard = move.body.condition if isinstance(move.body, tirx.IfThenElse) else ir.every([])
    with bounds.analyzer.constraint_scope(guard):
        return with_selects(move.body, move.axes[-1].var, bounds)
