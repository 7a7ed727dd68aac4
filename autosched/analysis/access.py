"""How an expression walks through memory along one axis."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.tir import ir, symbolic
from autosched.tir.shields import Analyzer

VECTOR_BYTES = 16
"""The widest aligned access that analysis looks for. Rules narrow it to what a target has."""


class Guarded(NamedTuple):
    """`value` where the condition holds, and zero elsewhere."""

    condition: ir.Expr
    value: ir.Expr


def peel_zero_guards(expr: ir.Expr) -> Guarded:
    conditions = []
    while ir.is_choice(expr):
        condition, taken, other = expr.args
        if ir.is_constant(other, 0):
            conditions.append(condition)
            expr = taken
        elif ir.is_constant(taken, 0):
            conditions.append(tirx.Not(condition))
            expr = other
        else:
            break
    return Guarded(ir.every(conditions), expr)


def pieces_of(expr: ir.Expr) -> list[Guarded]:
    """If it is a load, or one of several that its indices choose among, as in a concatenation:
    each load, with the condition for it once those before it have failed. Otherwise nothing."""
    if isinstance(expr, TensorLoad):
        return [Guarded(ir.every([]), expr)]
    if not ir.is_choice(expr) or ir.loads(expr.args[0]):
        return []
    condition, taken, other = expr.args
    if not ((firsts := pieces_of(taken)) and (others := pieces_of(other))):
        return []
    return [*(Guarded(ir.every([condition, x.condition]), x.value) for x in firsts), *others]


def main_load(expr: ir.Expr) -> TensorLoad | None:
    """The load from the largest buffer, if it is always made and no load steers another."""
    loads = ir.loads(expr)
    lazy = any(map(ir.is_choice, ir.find(expr, Call)))
    if not loads or lazy or any(ir.loads(load.indices) for load in loads):
        return None
    return max(loads, key=lambda load: symbolic.sampled(ir.bytes_of(load.source)))


def steps_sharing(load: TensorLoad, var: Var, extents: Mapping[Var, int]) -> int:
    """How many neighbouring steps along an axis load one and the same element."""
    width = 1
    while width < 32 and var in ir.variables(load):
        runs = Runs(ir.analyzer_over(extents), extents[var], 2 * width)
        indices = ir.substitute(list(load.indices), {var: runs.position})
        if any(runs.uniform(index) is None for index in indices):
            break
        width *= 2
    return width


class Runs:
    """Questions about runs of `width` steps along an axis, each starting at a multiple of it.

    `run` numbers the runs and `step` the places in one; expressions put to this class are
    written in terms of `position`.
    """

    def __init__(self, analyzer: Analyzer, extent: int, width: int) -> None:
        self.analyzer, self.width = analyzer, width
        self.run, self.step = Var("run", "int32"), Var("step", "int32")
        ir.bind_extent(analyzer, self.run, -(-extent // width))
        ir.bind_extent(analyzer, self.step, width)
        self.position = self.run * width + self.step

    def uniform(self, expr: ir.Expr) -> ir.Expr | None:
        """`expr` without the step, if it is the same throughout a run."""
        simple = self.simplified(expr)
        return None if self.step in ir.variables(simple) else simple

    def throughout(self, guard: ir.Expr) -> ir.Expr | None:
        """When a guard holds for a whole run. A bound on an index is tested at the run's ends."""

        def whole(test: ir.Expr) -> ir.Expr | None:
            if (uniform := self.uniform(test)) is not None:
                return uniform
            is_order = isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE)
            if not (is_order and "int" in ir.dtype_of(test.a)):
                return None
            if all(self.start(x) is None for x in (test.a - test.b, test.b - test.a)):
                return None
            return ir.every(ir.substitute(test, {self.step: n}) for n in (0, self.width - 1))

        tests = list(map(whole, ir.conjuncts(guard)))
        return None if any(each is None for each in tests) else ir.every(tests)

    def simplified(self, expr: ir.Expr) -> ir.Expr:
        kinds = tirx.FloorDiv, tirx.FloorMod, tirx.LT, tirx.LE
        return self.analyzer.simplify(ir.rewrite(expr, kinds, self._without_carry))

    def start(self, offset: ir.Expr) -> ir.Expr | None:
        """Where a run starts, if its offsets are consecutive."""
        return self.uniform(offset - ir.cast(ir.dtype_of(offset), self.step))

    def alignment(self, start: ir.Expr) -> int:
        """The largest divisor of the width that every start is a multiple of."""
        multiples = self.analyzer.modular_set(start)
        return gcd(self.width, multiples.coeff, multiples.base)

    def _without_carry(self, node: ir.Expr) -> ir.Expr:
        """A step never carries an aligned run past a multiple of the width. TVM sees that only
        when the other terms' factors divide each other."""
        if isinstance(node, tirx.LE):
            below = self._without_carry(negated := tirx.LT(node.b, node.a))
            return node if below is negated else tirx.Not(below)
        whole = (limit := ir.as_extent(node.b)) is not None and limit % self.width == 0
        if (
            not whole
            or not ir.dtype_of(node.a).startswith("int")
            or self.step not in ir.variables(node.a)
        ):
            return node
        step = ir.cast(ir.dtype_of(node.a), self.step)
        first = self.analyzer.simplify(node.a - step)
        if self.step in ir.variables(first) or self.alignment(first) != self.width:
            return node
        result = type(node)(first, node.b)
        return result + step if isinstance(node, tirx.FloorMod) else result


def unconditional_loads(values: Sequence[ir.Expr]) -> list[TensorLoad]:
    """Each once."""
    found: list[TensorLoad] = []

    def visit(node: Any) -> Any:
        if isinstance(node, TensorLoad) and not any(ir.same(node, each) for each in found):
            found.append(node)
        lazy = ir.is_choice(node) or isinstance(node, tirx.And | tirx.Or)
        return tvm_ffi.WalkResult.SKIP if lazy else tvm_ffi.WalkResult.ADVANCE

    kinds = (TensorLoad, Call, tirx.And, tirx.Or)
    tvm_ffi.structural_walk(list(values), (kinds, visit), order="pre")
    return found
