"""Evaluating a block's own expressions for a run of neighbouring elements at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched import ir
from autosched.analysis.access import Runs
from autosched.errors import ScheduleError
from autosched.lowering.tiles.builder import Builder, registers
from autosched.lowering.tiles.program import Move

Place = Callable[[Any], Any]
"""Puts an expression about any run in terms of one thread's own."""


class RunCode:
    """A move's body in terms of runs. Accesses that are consecutive in a run become vectors."""

    def __init__(self, builder: Builder, move: Move, width: int, tile: ir.Buffer) -> None:
        if width.bit_count() != 1 or move.columns % width:
            raise ScheduleError(f"Block {move.name} cannot be cut into vectors of {width}.")
        self.builder, self.width, self._move = builder, width, move
        for axis in move.axes:
            builder.know(axis.var, axis.extent)
        column = move.axes[-1]
        self.runs = Runs(builder.analyzer, column.extent, width)
        flat = builder.flattened(move.body, tile)
        self.body = ir.substitute(flat, {column.var: self.runs.position})

    def at(self, row: ir.Expr, run: ir.Expr) -> Place:
        values = self._move.at(row, 0)
        first_run = self.builder.simplify(values.pop(self._move.axes[-1].var) // self.width)
        values[self.runs.run] = first_run + run
        return lambda expr: self.builder.simplify(ir.substitute(expr, values))

    def evaluate(
        self, place: Place, values: Sequence[ir.Expr], use: Callable[[Any, list[ir.Expr]], ir.Stmt]
    ) -> ir.Stmt:
        """Call `use` with each step of the run and the values there."""
        fetches: list[ir.Stmt] = []
        fetched: list[tuple[TensorLoad, ir.Buffer]] = []
        for load in _unconditional_loads(values):
            if any(ir.same(load, earlier) for earlier, _ in fetched):
                continue
            if load.source.scope() != "local" and (vectors := self.vectors(load.source, load)):
                start, length = place(vectors[0]), vectors[1]
                held = registers(f"{load.source.name}_run", self.width, str(load.source.dtype))
                fetched.append((load, held))
                fetches.append(tirx.AllocBuffer(held))
                fetches += (
                    self.builder.move(held, n, load.source, start + n, length)
                    for n in range(0, self.width, length)
                )

        def from_registers(load: TensorLoad) -> ir.Expr:
            found = (held for each, held in fetched if ir.same(load, each))
            return load if (held := next(found, None)) is None else held[self.runs.step]

        rewritten = [ir.rewrite(value, TensorLoad, from_registers) for value in values]

        def one_step(step: ir.Expr) -> ir.Stmt:
            at_step = (ir.substitute(value, {self.runs.step: step}) for value in rewritten)
            return use(step, [place(value) for value in at_step])

        return ir.sequence([*fetches, self.builder.unrolled("step", self.width, one_step)])

    def vectors(self, buffer: ir.Buffer, access: Any) -> tuple[ir.Expr, int] | None:
        """Where an access starts in a run, and the length of the vectors that cover it."""
        start = self.runs.start(access.indices[0]) if self.width > 1 else None
        if start is None:
            return None
        length = min(self.width, self.builder.longest_vector(ir.element_type(buffer)))
        if self.builder.hardware.aligns_vectors:
            length = min(length, self.runs.alignment(start))
        return (start, length) if length > 1 else None


def _unconditional_loads(values: Sequence[ir.Expr]) -> list[TensorLoad]:
    found: list[TensorLoad] = []

    def visit(node: Any) -> Any:
        if isinstance(node, TensorLoad):
            found.append(node)
        lazy = ir.is_choice(node) or isinstance(node, tirx.And | tirx.Or)
        return tvm_ffi.WalkResult.SKIP if lazy else tvm_ffi.WalkResult.ADVANCE

    kinds = (TensorLoad, Call, tirx.And, tirx.Or)
    tvm_ffi.structural_walk(list(values), (kinds, visit), order="pre")
    return found
