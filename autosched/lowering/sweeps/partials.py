"""A thread's partial results of reductions down the rows, one for each of its columns."""

from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.program import SweepProgram
from autosched.lowering.tiles.emitter import registers, zero
from autosched.steps.patches import Formula
from autosched.tir import ir


class Partials:
    def __init__(self, program: SweepProgram, loops: dict[Var, int]) -> None:
        """`loops` run over the thread's columns."""
        self.formulas, self.loops = [x for x in program.formulas if x.crosses], loops
        buffers = (store.buffer for each in self.formulas for store in each.stores)
        self.known = {
            x: registers(x.name, prod(loops.values()), ir.element_type(x))[position(loops)]
            for x in buffers
        }

    def start(self) -> ir.Stmt:
        held = self.known.values()
        cleared = ir.sequence(zero(each.source, each.indices[0]) for each in held)
        return ir.sequence(
            [*(tirx.AllocBuffer(x.source) for x in held), unrolled(self.loops, cleared)]
        )

    def update(self, formula: Formula, value: ir.Expr) -> ir.Stmt:
        """Rows past the edge leave them as they are."""
        held = self.known[formula.stores[0].buffer]
        if not ir.is_constant(formula.valid, 1):
            value = tirx.Select(formula.valid, value, held)
        return tirx.BufferStore(held.source, value, held.indices)
