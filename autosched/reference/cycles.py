"""The values of a nest that depend on their own earlier ones, and what is done to them."""

from collections import defaultdict
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.tir import dtypes, ir

_ROUNDING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)

Cycle = frozenset[Var]
"""The buffers and variables through which one value goes round."""


class Operation(NamedTuple):
    """One that rounds a carried float."""

    cycle: Cycle
    carried: ir.Expr
    other: ir.Expr
    """The operand that does not depend on the cycle, if there is one."""


class Cycles:
    def __init__(self, nest: ir.Stmt) -> None:
        definitions = [
            (node.var if isinstance(node, tirx.Bind) else node.buffer, node.value)
            for node in ir.find(nest, (tirx.Bind, tirx.BufferStore))
            if dtypes.is_float(ir.dtype_of(node.value))
        ]
        reached: dict[Var, set[Var]] = defaultdict(set)
        for target, value in definitions:
            reached[target] |= ir.variables(value)
        for middle in list(reached):
            for sources in (each for each in reached.values() if middle in each):
                sources |= reached[middle]
        self.operations: dict[ir.Expr, Operation] = {}
        self.is_linear = True
        """Whether each is used once a step, and only scaled, added to or compared. Intervals then
        grow no faster than errors can."""
        for target, value in definitions:
            cycle = frozenset(x for x in reached[target] if target in reached.get(x, ()))
            self.is_linear &= _uses(value, cycle) <= 1
            for node in ir.find(value, _ROUNDING):
                own = [x for x in (node.a, node.b) if ir.variables(x) & cycle]
                if own and dtypes.is_float(ir.dtype_of(node)):
                    other = None if len(own) > 1 else node.b if own[0].same_as(node.a) else node.a
                    self.operations[node] = Operation(cycle, own[0], other)
        added = [
            each
            for node, each in self.operations.items()
            if isinstance(node, tirx.Add | tirx.Sub) and each.other is not None
        ]
        self.terms = {each.other for each in added}
        self.matrices = {
            x.cycle
            for x in added
            for y in added
            if x.cycle != y.cycle
            and isinstance(y.other, tirx.Mul)
            and _reads(y.other, x.cycle, reached)
        }
        """The states that gain terms, and are a factor of another sum's."""

    @property
    def are_bounded(self) -> bool:
        """Whether intervals say enough. In 16 bits, the roundings of many steps compound."""
        return self.is_linear and all(dtypes.size(ir.dtype_of(x)) >= 4 for x in self.operations)


def _reads(term: ir.Expr, cycle: Cycle, reached: dict[Var, set[Var]]) -> bool:
    used = ir.variables(term)
    return any(cycle & (used | reached.get(var, set())) for var in used)


def _uses(expr: ir.Expr, cycle: Cycle) -> int:
    """Any use that is not linear counts twice."""
    if not ir.variables(expr) & cycle:
        return 0
    if isinstance(expr, Var | TensorLoad):
        return 1
    if isinstance(expr, tirx.Cast):
        return _uses(expr.value, cycle)
    if parts := ir.choice_parts(expr):
        return 2 * _uses(parts[0], cycle) + max(_uses(side, cycle) for side in parts[1:])
    if isinstance(expr, (*_ROUNDING, tirx.Min, tirx.Max)):
        return _uses(expr.a, cycle) + _uses(expr.b, cycle) * (1 + isinstance(expr, tirx.Div))
    return 2
