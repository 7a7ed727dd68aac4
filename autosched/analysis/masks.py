"""Conditions on a row and a column that switch terms off, and their truth over a whole tile."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, Var

from autosched.analysis.jagged import slack
from autosched.analysis.online import HOPELESS, WIDE, bare
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_OPPOSITES = dict(
    zip(_COMPARISONS, (tirx.GE, tirx.GT, tirx.LE, tirx.LT, tirx.NE, tirx.EQ), strict=True)
)
_EXPONENTIALS, _UNDERFLOWS = ("exp", "exp2"), -200.0
_ONLY_INFINITY = 1e-300
"""A rate at which no finite score is hopeless."""

Box = Mapping[Var, tuple[ir.Expr, ir.Expr]]
"""The first and the last value of some variables."""


def find_masks(
    terms: Sequence[ir.Expr], rate: float | None = None, underflows: bool = False
) -> list[tuple[ir.Expr, bool]]:
    """Each condition, and the value without which all terms are zero. With a `rate`, it is their
    shifted exponentials that must be. With `underflows`, `exp(masked - given)` counts as zero,
    which it is only where `find_provisos` holds."""
    masks: list[tuple[ir.Expr, bool]] = []
    for condition in _conditions(list(terms)):
        for live in (True, False):
            dead = assuming(list(terms), [(condition, not live)])
            dead = _underflowing(dead, terms)[0] if underflows else dead
            vanishes = all(_is_zero(x) if rate is None else _is_hopeless(x, rate) for x in dead)
            if vanishes and not any(ir.same(condition, each) for each, _ in masks):
                masks.append((condition, live))
    return masks


def find_provisos(terms: Sequence[ir.Expr], masks: Sequence[tuple[ir.Expr, bool]]) -> list[ir.Expr]:
    """What else must hold for masked terms to be zero: that a given log-sum-exp is well above the
    masked scores, say."""
    dead = (assuming(list(terms), [(condition, not live)]) for condition, live in masks)
    return [proviso for each in dead for proviso in _underflowing(each, terms)[1]]


def _underflowing(
    terms: list[ir.Expr], written: Sequence[ir.Expr]
) -> tuple[list[ir.Expr], list[ir.Expr]]:
    """The terms with 0 for each `exp(masked - given)`, and the conditions that make it 0. Those are
    tested unguarded, so `given` must load nothing that the `written` terms guard."""
    needed, choices = [], filter(ir.is_choice, ir.find(list(written), Call))
    guarded = {load.source for each in choices for load in ir.loads(list(each.args)[1:])}

    def as_zero(call: Call) -> ir.Expr:
        if call_name(call) not in _EXPONENTIALS or ir.dtype_of(call) != WIDE or _is_zero(call):
            return call
        power = call.args[0]
        if not (isinstance(power, tirx.Sub) and _is_hopeless(power.a, 1) and _has_no_score(power)):
            return call
        if not guarded.isdisjoint(ir.variables(power)):
            return call
        needed.append(power < _UNDERFLOWS)
        return tirx.const(0, WIDE)

    return list(ir.rewrite(terms, Call, as_zero)), needed


def find_needs(values: Sequence[ir.Expr], sums: Collection[ir.Buffer]) -> list[ir.Expr]:
    """The conditions without which the values read none of the sums."""
    return [
        condition if live else tirx.Not(condition)
        for condition in _conditions(list(values))
        if ir.variables(condition).isdisjoint(sums)
        for live in (True, False)
        if ir.variables(assuming(list(values), [(condition, not live)])).isdisjoint(sums)
    ]


def assuming(root: Any, known: Sequence[tuple[ir.Expr, bool]]) -> Any:
    def decided(node: ir.Expr) -> ir.Expr:
        condition, *sides = _as_choice(node) or [None]
        holds = next((value for each, value in known if sides and ir.same(each, condition)), None)
        return node if holds is None else sides[not holds]

    return ir.rewrite(root, (Call, tirx.Select, tirx.Cast), decided)


def may_hold(condition: ir.Expr, box: Box) -> ir.Expr:
    """False only if the condition fails throughout the box."""
    return _truth(condition, box, surely=False)


def must_hold(condition: ir.Expr, box: Box) -> ir.Expr:
    """True only if it holds throughout."""
    return _truth(condition, box, surely=True)


def reach(tests: Sequence[ir.Expr], axis: Axis, box: Box, tile: int) -> tuple[ir.Expr, ir.Expr]:
    """The first tile along an axis, and the end, beyond which some test fails throughout the box.
    Tests that load, or are not linear in the axis, are taken to hold."""
    zero, extent = ir.cast("int32", 0), ir.cast("int32", axis.extent)
    first, end = zero, extent
    for test in (
        x for each in tests if not ir.loads(each) for x in ir.conjuncts(may_hold(each, box))
    ):
        if axis.var not in ir.variables(test):
            end = tirx.Select(test, end, zero)
        elif (gap := slack(test)) is not None and (line := linear_in(gap, axis.var)):
            rises, rest = line[0] > 0, line[1]
            edge = -rest // line[0] + 1 if rises else (rest - 1) // -line[0] + 1
            edge = ir.cast("int32", tirx.max(tirx.min(edge, ir.cast(ir.dtype_of(edge), extent)), 0))
            first, end = (tirx.max(first, edge), end) if rises else (first, tirx.min(end, edge))
    end = end if first is zero else tirx.Select(first < end, end, zero)
    return first // tile, (end + (tile - 1)) // tile


def linear_in(expr: ir.Expr, var: Var) -> tuple[int, ir.Expr] | None:
    """The variable's constant factor, which is not 0, and the rest of the sum."""
    twin = Var(var.name, ir.dtype_of(expr))
    widened = ir.rewrite(
        expr, tirx.Cast, lambda x: twin if ir.same(x, ir.cast(ir.dtype_of(twin), var)) else x
    )
    line = tvm.sym.detect_linear_equation(ir.substitute(widened, {var: twin}), [twin])
    is_linear = len(line) and isinstance(line[0], tirx.IntImm) and int(line[0]) != 0
    return (int(line[0]), line[1]) if is_linear else None


def turning_points(condition: ir.Expr, var: Var) -> Iterator[ir.Expr]:
    """The values of a variable next to which a linear comparison in a condition changes."""
    comparisons = ir.find(condition, _COMPARISONS)
    negated = ir.find(ir.find(condition, tirx.Not), _COMPARISONS)
    for comparison in (*comparisons, *(_OPPOSITES[type(x)](x.a, x.b) for x in negated)):
        if ir.dtype_of(comparison.a) != ir.dtype_of(var):
            continue
        linear = tvm.sym.detect_linear_equation(comparison.a - comparison.b, [var])
        if len(linear) and isinstance(linear[0], tirx.IntImm) and abs(int(linear[0])) == 1:
            edge, sign = linear[1] * -int(linear[0]), int(linear[0])
            yield edge + {tirx.LT: -sign, tirx.GT: sign, tirx.NE: 1}.get(type(comparison), 0)


def _as_choice(node: ir.Expr) -> list[ir.Expr] | None:
    if isinstance(node, tirx.Cast) and ir.dtype_of(node.value) == "bool":
        return [node.value, *(tirx.const(n, ir.dtype_of(node)) for n in (1, 0))]
    return ir.choice_parts(node)


def _conditions(roots: list[ir.Expr]) -> list[ir.Expr]:
    choices = map(_as_choice, ir.find(roots, (Call, tirx.Select, tirx.Cast)))
    return [each[0] for each in choices if each and _has_no_score(each[0])]


def _has_no_score(expr: ir.Expr) -> bool:
    scalars = (var for var in ir.variables(expr) if not tirx.is_buffer_var(var))
    return not any(dtypes.is_float(ir.dtype_of(var)) for var in scalars)


def _is_zero(expr: ir.Expr) -> bool:
    expr = bare(expr)
    if isinstance(expr, tirx.Mul | tirx.Div):
        return _is_zero(expr.a) or (isinstance(expr, tirx.Mul) and _is_zero(expr.b))
    if isinstance(expr, Call) and call_name(expr) in _EXPONENTIALS:
        power = expr.args[0]
        return _is_hopeless(power.a if isinstance(power, tirx.Sub) else power, _ONLY_INFINITY)
    choice = _as_choice(expr)
    return all(map(_is_zero, choice[1:])) if choice else ir.is_constant(expr, 0)


def _is_hopeless(expr: ir.Expr, rate: float) -> bool:
    expr = bare(expr)
    if isinstance(expr, tirx.Add):
        return _is_hopeless(expr.a, rate) or _is_hopeless(expr.b, rate)
    if isinstance(expr, tirx.Mul) and isinstance(expr.b, tirx.FloatImm) and expr.b.value > 0:
        return _is_hopeless(expr.a, rate * expr.b.value)
    if choice := _as_choice(expr):
        return all(_is_hopeless(side, rate) for side in choice[1:])
    return isinstance(expr, tirx.FloatImm) and expr.value * rate <= HOPELESS


def _truth(condition: ir.Expr, box: Box, surely: bool) -> ir.Expr:
    kind = type(condition)
    if not ir.variables(condition) & box.keys():
        return condition
    if kind is tirx.Not:
        return tirx.Not(_truth(condition.a, box, not surely))
    if kind in (tirx.And, tirx.Or):
        return kind(_truth(condition.a, box, surely), _truth(condition.b, box, surely))
    if kind in (tirx.EQ, tirx.NE):
        equal = tirx.And(tirx.LE(condition.a, condition.b), tirx.GE(condition.a, condition.b))
        return _truth(equal if kind is tirx.EQ else tirx.Not(equal), box, surely)
    a, b = (
        (_ends(x, box) for x in (condition.a, condition.b))
        if kind in _COMPARISONS
        else (None, None)
    )
    if a is None or b is None:
        return tirx.const(not surely, "bool")
    high = surely == (kind in (tirx.LT, tirx.LE))
    return kind(a[high], b[not high])


def _ends(expr: ir.Expr, box: Box) -> tuple[ir.Expr, ir.Expr] | None:
    """The least and the greatest value of an integer expression, if they can be told."""
    kind = type(expr)
    if not ir.variables(expr) & box.keys():
        return expr, expr
    if kind is Var:
        return box[expr]
    if ir.dtype_of(expr) not in ("int32", "int64"):
        return None
    if kind is tirx.Cast and dtypes.holds(ir.dtype_of(expr), ir.dtype_of(expr.value)):
        inner = _ends(expr.value, box)
        return inner and (
            ir.cast(ir.dtype_of(expr), inner[0]),
            ir.cast(ir.dtype_of(expr), inner[1]),
        )
    if kind not in (tirx.Add, tirx.Sub, tirx.Min, tirx.Max, tirx.Mul, tirx.FloorDiv, tirx.FloorMod):
        return None
    a, b = _ends(expr.a, box), _ends(expr.b, box)
    if a is None or b is None:
        return None
    if kind is tirx.FloorMod:
        if not (isinstance(expr.b, tirx.IntImm) and expr.b.value > 0):
            return None
        wraps = tirx.NE(a[0] // expr.b, a[1] // expr.b)
        low = tirx.Select(wraps, expr.b * 0, a[0] % expr.b)
        return low, tirx.Select(wraps, expr.b - 1, a[1] % expr.b)
    if kind in (tirx.Mul, tirx.FloorDiv):
        if not isinstance(expr.b, tirx.IntImm):
            return None
        a = a if expr.b.value > 0 else (a[1], a[0])
    b = (b[1], b[0]) if kind is tirx.Sub else b
    return kind(a[0], b[0]), kind(a[1], b[1])
