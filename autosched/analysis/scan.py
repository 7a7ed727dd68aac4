"""Updates whose steps compose into one step of the same kind, so that threads can share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.folds import Commutative
from autosched.analysis.recurrence import Recurrence, State, choice
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir

_ALONE = (tirx.Mul, tirx.And, tirx.Or, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_TRUE, _FALSE = (tirx.const(each, "bool") for each in (True, False))


class Affine(NamedTuple):
    """The map from a state to `plus(times(factor, state), term)`, or to its term alone unless it
    `keeps` the state. A part that is None changes nothing."""

    term: ir.Expr = None
    factor: ir.Expr = None
    keeps: ir.Expr = None


@dataclass(frozen=True)
class Semiring:
    plus: type
    times: type | None
    dtype: str

    @property
    def zero(self) -> ir.Expr:
        return Commutative((), (self.plus,)).identity(0, self.dtype)

    @property
    def one(self) -> ir.Expr:
        return tirx.const(int(self.times is tirx.Mul), self.dtype)

    def add(self, left: ir.Expr, right: ir.Expr) -> ir.Expr:
        if left is None or right is None:
            return right if left is None else left
        if self.plus is tirx.Add and (ir.is_constant(left, 0) or ir.is_constant(right, 0)):
            return right if ir.is_constant(left, 0) else left
        return Commutative((), (self.plus,)).combine(0, left, right)

    def multiply(self, left: ir.Expr, right: ir.Expr) -> ir.Expr:
        if left is None or right is None or self.times is None:
            return right if left is None else left
        return self.times(left, right)

    def apply(self, step: Affine, state: ir.Expr) -> ir.Expr:
        moved = self.add(self.multiply(step.factor, state), step.term)
        return moved if step.keeps is None else tirx.Select(step.keeps, moved, step.term)

    def compose(self, first: Affine, second: Affine) -> Affine:
        keeps = None if first.keeps is None else tirx.And(first.keeps, second.keeps)
        return Affine(
            self.apply(second, first.term), self.multiply(first.factor, second.factor), keeps
        )

    def identity(self, like: Affine) -> Affine:
        parts = zip(like, (self.zero, self.one, _TRUE), strict=True)
        return Affine(*(None if own is None else neutral for own, neutral in parts))


class Fold(NamedTuple):
    """A state's steps. The first one includes its start, so that the scan begins at zero."""

    semiring: Semiring
    step: Affine


def is_scan(found: Recurrence | None) -> bool:
    """Whether its states are scalars, one for each of the rows that its axes make."""
    if found is None or found.sums or not found.outputs:
        return False
    rows = {axis.var for axis in found.axes}
    return all(rows <= ir.variables(list(x.store.indices)) for x in found.outputs)


def find_folds(found: Recurrence) -> list[Fold] | str:
    """One for each state, or why its steps must be taken in order."""
    folds, olds = [], {state.old for state in found.states}
    for state in found.states:
        name = state.old.name.removesuffix("_old")
        if ir.variables(state.update) & (olds - {state.old}):
            return f"the update of {name} reads another state"
        if (fold := _fold(state, found.step)) is None:
            return f"the update of {name} is neither associative nor affine in it"
        folds.append(fold)
    return folds


def state_type(dtype: str) -> str:
    """In which a scan keeps it."""
    return "float32" if dtypes.is_float(dtype) and dtypes.size(dtype) < 4 else dtype


def with_start(expr: ir.Expr, states: Sequence[State], step: Axis) -> ir.Expr:
    """For states that may hold anything before the first step."""
    is_first = tirx.EQ(step.var, step.var * 0)
    return ir.substitute(expr, {x.old: choice(is_first, x.start, x.old) for x in states})


def _fold(state: State, step: Axis) -> Fold | None:
    dtype = state_type(ir.dtype_of(state.old))
    # An integer that wraps around does not keep its order.
    shifts = tirx.Add if dtypes.is_float(dtype) else None
    kinds = [(tirx.Add, None), *((x, None) for x in _ALONE), (tirx.Add, tirx.Mul)]
    kinds += [(tirx.Max, shifts), (tirx.Min, shifts)]
    for plus, times in kinds:
        is_logic = plus in _ALONE[1:]
        if (dtype == "bool" and not is_logic) or (dtypes.is_float(dtype) and is_logic):
            continue
        semiring = Semiring(plus, times, dtype)
        if find_affine(state.update, state.old, semiring) is None:
            continue
        is_neutral = getattr(state.start, "value", None) == semiring.zero.value
        update = state.update if is_neutral else with_start(state.update, [state], step)
        if (found := find_affine(update, state.old, semiring)) is not None:
            term = semiring.zero if found.term is None else found.term
            keeps = None if _holds_later(found.keeps, step) else found.keeps
            return Fold(semiring, Affine(term, found.factor, keeps))
    return None


def _holds_later(keeps: ir.Expr, step: Axis) -> bool:
    """Whether only the first step may drop the state, which is zero there anyway."""
    if keeps is None:
        return True
    analyzer = ir.analyzer_over({step.var: step.extent})
    return analyzer.can_prove(ir.substitute(keeps, {step.var: step.var + 1}))


def find_affine(expr: ir.Expr, state: Var, ring: Semiring) -> Affine | None:
    """An expression as a map of the state. Roundings of a float state are left out."""
    kind, dtype = type(expr), ir.dtype_of(expr)
    if state not in ir.variables(expr):
        return Affine(ir.cast(ring.dtype, expr), None, _FALSE)
    if expr.same_as(state):
        return Affine()
    if kind is tirx.Cast:
        inner = ir.dtype_of(expr.value)
        is_rounding = all(
            dtypes.is_float(x) and state_type(x) == ring.dtype for x in (dtype, inner)
        )
        is_coarser = not dtypes.holds(dtype, ir.dtype_of(state))
        return find_affine(expr.value, state, ring) if is_rounding and not is_coarser else None
    parts = ir.choice_parts(expr)
    if parts is None and kind not in (ring.plus, ring.times, tirx.Sub, tirx.Div):
        return None
    a, b = (find_affine(x, state, ring) for x in (parts[1:] if parts else (expr.a, expr.b)))
    if a is None or b is None:
        return None
    if parts:
        return None if state in ir.variables(parts[0]) else _chosen(parts[0], a, b, ring)
    if kind is tirx.Sub and ring.plus is tirx.Add:
        return _added(a, b, ring, subtracts=True)
    if kind is ring.plus:
        return _added(a, b, ring)
    inverse = {tirx.Mul: tirx.Div, tirx.Add: tirx.Sub}.get(ring.times)
    if kind is ring.times and _is_constant(a):
        a, b = b, a
    if not _is_constant(b) or not (
        kind is ring.times or (kind is inverse and dtypes.is_float(dtype))
    ):
        return None
    factor = b.term if kind is ring.times else kind(ring.one, b.term)
    term = None if a.term is None else kind(a.term, b.term)
    return Affine(term, ring.multiply(a.factor, factor), a.keeps)


def _is_constant(step: Affine) -> bool:
    return step.keeps is _FALSE


def _added(a: Affine, b: Affine, ring: Semiring, subtracts: bool = False) -> Affine | None:
    if subtracts:
        if not (_is_constant(b) or ring.times):
            return None
        factor = ring.one if b.factor is None else b.factor
        term = None if b.term is None else tirx.Sub(ring.zero, b.term)
        b = Affine(term, None if _is_constant(b) else tirx.Sub(ring.zero, factor), b.keeps)
    if _is_constant(a) or _is_constant(b):
        return (b if _is_constant(a) else a)._replace(term=ring.add(a.term, b.term))
    if ring.times is not tirx.Mul:
        return None
    factors = (ring.one if x.factor is None else x.factor for x in (a, b))
    kept = [
        factor if x.keeps is None else choice(x.keeps, factor, ring.zero)
        for x, factor in zip((a, b), factors, strict=True)
    ]
    keeps = None if a.keeps is None or b.keeps is None else tirx.Or(a.keeps, b.keeps)
    return Affine(ring.add(a.term, b.term), ring.add(*kept), keeps)


def _chosen(test: ir.Expr, a: Affine, b: Affine, ring: Semiring) -> Affine:
    def either(name: str, neutral: ir.Expr) -> ir.Expr:
        sides = [getattr(each, name) for each in (a, b)]
        if all(side is None for side in sides):
            return None
        return choice(test, *(neutral if side is None else side for side in sides))

    return Affine(either("term", ring.zero), either("factor", ring.one), either("keeps", _TRUE))
