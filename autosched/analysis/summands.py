"""A term that needs a row's results, as summands that each need them only as a factor.

Where a result is subtracted from an element, a segment's own estimate of it is subtracted instead,
and the gap between the two is a summand. Nothing large cancels, so a variance stays right far
from zero.
"""

from collections.abc import Mapping

from tvm import tirx
from tvm.ir import Call, Var

from autosched.analysis.online import WIDE, NotOnline, zero_guarded
from autosched.tir import ir
from autosched.tir.effects import call_name

_MOST_SUMMANDS = 16


class Expansion:
    def __init__(self, estimates: Mapping[Var, Var | None], along: set[Var]) -> None:
        """`estimates` has every result. `along` is what changes along the row."""
        self._estimates, self._along = estimates, along

    def summands(self, expr: ir.Expr) -> list[ir.Expr]:
        if not (self._has_results(expr) and self._varies(expr)) or ir.dtype_of(expr) != WIDE:
            return [expr]
        found, name = [expr], call_name(expr) if isinstance(expr, Call) else ""
        if isinstance(expr, tirx.Add | tirx.Sub):
            near, gaps = self._centred(expr)
            found = gaps if near is None else [near, *gaps]
        elif isinstance(expr, tirx.Mul):
            found = [tirx.Mul(a, b) for a in self.summands(expr.a) for b in self.summands(expr.b)]
        elif isinstance(expr, tirx.Div):
            found = [tirx.Div(each, expr.b) for each in self.summands(expr.a)]
        elif ir.is_choice(expr) and (parts := zero_guarded(expr)):
            found = [tirx.if_then_else(parts[0], x, parts[2]) for x in self.summands(parts[1])]
        elif name == "pow" and ir.is_constant(expr.args[1], 2):
            found = self.summands(tirx.Mul(expr.args[0], expr.args[0]))
        elif name == "exp":
            found = [self._exponential(expr.args[0])]
        if len(found) > _MOST_SUMMANDS:
            raise NotOnline("its term is too high a power of the row's results")
        return found

    def _centred(self, expr: ir.Expr) -> tuple[ir.Expr | None, list[ir.Expr]]:
        """What a segment can compute of a sum by itself, if anything, and the other summands."""
        if not self._has_results(expr):
            return expr, []
        if isinstance(expr, tirx.Add | tirx.Sub):
            (a, left), (b, right) = self._centred(expr.a), self._centred(expr.b)
            if isinstance(expr, tirx.Add):
                return b if a is None else a if b is None else tirx.Add(a, b), left + right
            near = a if b is None else -b if a is None else tirx.Sub(a, b)
            return near, left + [-each for each in right]
        if (result := _multiple_of(expr)) is not None and self._estimates.get(result) is not None:
            near = ir.substitute(expr, {result: self._estimates[result]})
            return near, [tirx.Sub(expr, near)]
        return None, self.summands(expr)

    def _exponential(self, power: ir.Expr) -> ir.Expr:
        """Of a log-softmax, as a shifted one times a factor."""
        if isinstance(power, tirx.Sub) and not self._varies(power.b):
            if isinstance(power.b, tirx.Add):
                first, second = sorted((power.b.a, power.b.b), key=lambda x: not isinstance(x, Var))
                return self._exponential(tirx.Sub(tirx.Sub(power.a, first), second))
            if self._has_results(power.a):
                return tirx.Mul(self._exponential(power.a), tirx.exp(-power.b))
        return tirx.exp(power)

    def _has_results(self, expr: ir.Expr) -> bool:
        return not ir.variables(expr).isdisjoint(self._estimates)

    def _varies(self, expr: ir.Expr) -> bool:
        return not ir.variables(expr).isdisjoint(self._along)


def _multiple_of(expr: ir.Expr) -> Var | None:
    """The variable that it is a constant multiple of."""
    if isinstance(expr, tirx.Mul) and not ir.variables(expr.a):
        return _multiple_of(expr.b)
    if isinstance(expr, tirx.Mul | tirx.Div) and not ir.variables(expr.b):
        return _multiple_of(expr.a)
    return expr if isinstance(expr, Var) else None
