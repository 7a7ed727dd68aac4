"""Rewriting sums over a row so that one pass computes them together with what they depend on.

A factor that is the same along the row is taken out of its sum. An exponential that is shifted by
the row's maximum is shifted by the maximum so far, and its sums are rescaled when that grows.

A factor may not be finite in a row whose terms are all switched off, as 1/0 is under a mask. So
one that is taken out of a condition comes with a count of the terms that pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, log
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Call, Var

from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name

WIDE = "float32"
HOPELESS = -1e30
"""Beside any other score, the exponential of this one is zero."""
_MOST_GAIN = 128
"""A weight times so much, as under dropout, still fits every float of 16 bits."""
_RATES = {"exp": 1.0, "exp2": log(2)}


class NotOnline(Exception):
    """Says what stands in the way."""


class Statistic(NamedTuple):
    """A reduction along the row, as written."""

    var: Var
    kind: type
    term: ir.Expr
    start: ir.Expr


class Shift(NamedTuple):
    top: Var
    start: ir.Expr
    value: ir.Expr
    """What the maximum is taken of."""
    held: Var
    """Stands for that."""
    exponential: Var
    """Stands for exp(rate * (held - top))."""
    rate: float
    written: ir.Expr
    """The maximum as the function has it, in terms of `top`."""


class Sum(NamedTuple):
    """It comes to start + factor * the sum of its terms."""

    var: Var
    term: ir.Expr
    factor: ir.Expr
    start: ir.Expr
    rescaled: bool
    is_count: bool = False
    """Of the terms that pass a condition, for a later sum's factor."""


@dataclass(frozen=True)
class Online:
    shift: Shift | None
    sums: tuple[Sum, ...]
    """Each factor needs only earlier ones. The last one's terms are the second product's."""

    @property
    def written(self) -> list[Sum]:
        """Without the counts, which need not see a tile that adds nothing to the others."""
        return [each for each in self.sums if not each.is_count]

    @property
    def all_rescaled(self) -> bool:
        return all(each.rescaled for each in self.written)


def make_online(
    statistics: Sequence[Statistic], weights: Statistic, factor: ir.Expr, along: set[Var]
) -> Online:
    """The weights' sum is also multiplied by `factor`. `along` is what changes along the row."""
    tops = [each for each in statistics if each.kind is tirx.Max]
    if len(tops) > 1 or any(each.kind not in (tirx.Add, tirx.Max) for each in statistics):
        raise NotOnline("its row reductions are not sums and one maximum")
    results, shift = {each.var for each in statistics}, None
    sums = [each for each in (*statistics, weights) if each.kind is tirx.Add]
    terms = [each.term for each in sums]
    if tops:
        if ir.variables([tops[0].term, tops[0].start]) & results:
            raise NotOnline("its maximum needs another reduction first")
        shift, terms = _shifted(tops[0], terms)
        if ir.variables(terms) & {var for var in along if dtypes.is_float(ir.dtype_of(var))}:
            raise NotOnline("it uses its scores other than through what it takes the maximum of")
        along = along | {shift.held, shift.exponential}
    factoring, online = _Factoring(results, along, shift), []
    for each, term in zip(sums, terms, strict=True):
        inner, outer = factoring.factored(term)
        degree = _degree(inner, shift.exponential) if shift else 0
        if inner is None or degree not in (0, 1):
            raise NotOnline("a sum is not proportional to its shifted exponential")
        online.append(Sum(each.var, inner, outer, each.start, bool(degree)))
    online[-1] = online[-1]._replace(factor=online[-1].factor * factor)
    return Online(shift, (*factoring.counts, *online))


def with_scale_in_rate(online: Online) -> Online:
    """A constant factor of every score need not be applied until the exponential."""
    shift, used = online.shift, ir.variables([[x.term, x.factor, x.start] for x in online.sums])
    if shift is None or used & {shift.top, shift.held}:
        return online
    return Online(_unscaled(shift), online.sums)


def _unscaled(shift: Shift) -> Shift:
    value, scale, fills = _without_scale(shift.value)
    rate, fills = shift.rate * scale, [*fills, shift.start]
    if scale == 1 or not all(
        isinstance(x, tirx.FloatImm) and x.value * min(rate, shift.rate) <= HOPELESS for x in fills
    ):
        return shift
    is_fill = reduce(tirx.Or, (tirx.EQ(shift.top, ir.cast(WIDE, each)) for each in fills))
    written = tirx.Select(is_fill, shift.top, shift.top * _number(scale))
    return shift._replace(written=written, value=value, rate=rate)


def _without_scale(value: ir.Expr) -> tuple[ir.Expr, float, list[ir.Expr]]:
    """The score without its constant factor, that factor, and the fill of each mask around it."""
    if parts := ir.choice_parts(value):
        kept = 2 if isinstance(parts[1], tirx.FloatImm) else 1
        parts[kept], scale, fills = _without_scale(parts[kept])
        choice = tirx.if_then_else if ir.is_choice(value) else tirx.Select
        return choice(*parts), scale, [*fills, parts[3 - kept]]
    rest, scale = ir.unscaled(value)
    return (rest, scale, []) if scale > 0 and ir.dtype_of(value) == WIDE else (value, 1, [])


def shifted_exponential(shift: Shift, value: ir.Expr, top: ir.Expr) -> ir.Expr:
    """While a row has seen nothing but minus infinity, all its terms are zero."""
    if not (isinstance(shift.start, tirx.FloatImm) and shift.start.value > -inf):
        top = tirx.Select(top > -inf, top, _number(0))
    return tirx.exp(value - top if shift.rate == 1 else (value - top) * shift.rate)


def row_values(online: Online, results: Sequence[ir.Expr]) -> dict[Var, ir.Expr]:
    """What each of a row's reductions comes to, given its maximum and the sums of its terms."""
    known = {online.shift.top: results[0]} if online.shift else {}
    for each, total in zip(online.sums[:-1], results[1:], strict=True):
        value = total * ir.substitute(each.factor, known)
        known[each.var] = (
            value
            if ir.is_constant(each.start, 0)
            else value + ir.substitute(ir.cast(WIDE, each.start), known)
        )
    return known


def bare(expr: ir.Expr) -> ir.Expr:
    """Without the casts between floats around it."""
    while isinstance(expr, tirx.Cast) and dtypes.is_float(ir.dtype_of(expr.value)):
        expr = expr.value
    return expr


def _shifted(top: Statistic, terms: list[ir.Expr]) -> tuple[Shift, list[ir.Expr]]:
    held, exponential, rates = Var("held", WIDE), Var("exponential", WIDE), set()

    def is_value(expr: ir.Expr) -> bool:
        return ir.same(_unwidened(expr), _unwidened(top.term))

    def replace(call: Call) -> ir.Expr:
        if (rate := _RATES.get(call_name(call))) is None:
            return call
        argument = bare(call.args[0])
        if isinstance(argument, tirx.Mul) and isinstance(argument.a, tirx.FloatImm):
            argument = tirx.Mul(argument.b, argument.a)
        if isinstance(argument, tirx.Mul | tirx.Div) and isinstance(argument.b, tirx.FloatImm):
            rate *= argument.b.value ** (1 if isinstance(argument, tirx.Mul) else -1)
            argument = argument.a
        shifts = isinstance(argument, tirx.Sub) and bare(argument.b).same_as(top.var)
        if not (shifts and rate > 0 and is_value(argument.a)):
            return call
        rates.add(rate)
        return ir.cast(ir.dtype_of(call), exponential)

    def as_held(expr: ir.Expr) -> ir.Expr:
        return ir.cast(ir.dtype_of(expr), held) if is_value(expr) else expr

    terms = ir.rewrite(ir.rewrite(terms, Call, replace), type(_unwidened(top.term)), as_held)
    if len(rates) > 1:
        raise NotOnline("its exponentials have different temperatures")
    shift = Shift(
        top.var, top.start, top.term, held, exponential, rates.pop() if rates else 1.0, top.var
    )
    return shift, list(terms)


def _unwidened(expr: ir.Expr) -> ir.Expr:
    widens = isinstance(expr, tirx.Cast) and dtypes.holds(
        ir.dtype_of(expr), ir.dtype_of(expr.value)
    )
    return _unwidened(expr.value) if widens else expr


class _Factoring:
    def __init__(self, results: set[Var], along: set[Var], shift: Shift | None) -> None:
        self._results, self._along, self._shift = results, along, shift
        self.counts: list[Sum] = []

    def factored(self, expr: ir.Expr, guards: Sequence[ir.Expr] = ()) -> tuple[ir.Expr, ir.Expr]:
        """As what needs no row's result, or None, times what is the same along the row. `guards`
        are the conditions that it stands under."""
        seen, shift = ir.variables(expr), self._shift
        if not seen & self._results:
            return expr, _number(1)
        if not seen & self._along:
            return None, ir.cast(WIDE, expr)
        if isinstance(expr, tirx.Mul | tirx.Div):
            (a, left), (b, right) = (self.factored(x, guards) for x in (expr.a, expr.b))
            if b is None or (a is None and isinstance(expr, tirx.Mul)):
                return a if b is None else b, type(expr)(left, right)
            a = ir.cast(ir.dtype_of(b), 1) if a is None else a
            return type(expr)(a, b), type(expr)(left, right)
        if (parts := zero_guarded(expr)) and not ir.variables(parts[0]) & self._results:
            inner, outer = self.factored(parts[1], guards := [*guards, parts[0]])
            inner = ir.constant_like(expr, 1) if inner is None else inner
            outer = tirx.Select(self._count(guards) > _number(0), outer, _number(0))
            return tirx.if_then_else(parts[0], inner, parts[2]), outer
        if not bare(expr).same_as(expr):
            inner, outer = self.factored(expr.value, guards)
            # Before it is scaled down, only a shifted exponential is sure to fit a narrower range.
            reach = dtypes.limits(ir.dtype_of(expr))[1] / dtypes.limits(ir.dtype_of(inner))[1]
            if reach > 0.5 or (shift and _most(inner, shift.exponential) <= _MOST_GAIN):
                return ir.cast(ir.dtype_of(expr), inner), outer
        raise NotOnline("a sum needs a row's result other than as a factor")

    def _count(self, guards: Sequence[ir.Expr]) -> Var:
        term = _number(1)
        for condition in reversed(guards):
            term = tirx.if_then_else(condition, term, _number(0))
        if not any(ir.same(each.term, term) for each in self.counts):
            self.counts.append(Sum(Var("passed", WIDE), term, _number(1), _number(0), False, True))
        return next(each.var for each in self.counts if ir.same(each.term, term))


def _number(value: float) -> ir.Expr:
    return tirx.const(value, WIDE)


def _most(expr: ir.Expr, exponential: Var) -> float:
    """How far it can be above a shifted exponential."""
    if parts := zero_guarded(expr := bare(expr)):
        return _most(parts[1], exponential)
    if isinstance(expr, tirx.Mul) and isinstance(expr.b, tirx.FloatImm):
        return _most(expr.a, exponential) * max(1.0, abs(float(expr.b.value)))
    return 1 if expr.same_as(exponential) else inf


def zero_guarded(expr: ir.Expr) -> list[ir.Expr] | None:
    """Of a choice with a side that is zero: the condition for the other side, that, and zero."""
    parts = ir.choice_parts(expr)
    if parts and ir.is_constant(parts[1], 0) and not ir.is_constant(parts[2], 0):
        return [tirx.Not(parts[0]), parts[2], parts[1]]
    return parts if parts and ir.is_constant(parts[2], 0) else None


def _degree(expr: ir.Expr, var: Var) -> int | None:
    """The power of a variable that an expression is proportional to, if it is to one."""
    if expr is None or var not in ir.variables(expr):
        return 0
    if (expr := bare(expr)).same_as(var):
        return 1
    if (parts := zero_guarded(expr)) and var not in ir.variables(parts[0]):
        return _degree(parts[1], var)
    if isinstance(expr, tirx.Mul | tirx.Div):
        a, b = _degree(expr.a, var), _degree(expr.b, var)
        if a is not None and b is not None:
            return a + b if isinstance(expr, tirx.Mul) else a - b
    return None
