"""Recurrences on a matrix that decays and gains an outer product, and that a product reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.assignments import Unreadable
from autosched.analysis.recurrence import Output, Recurrence, State, Sum, When, choice
from autosched.analysis.scan import Semiring, find_affine, state_type
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir


class Matrix(NamedTuple):
    """state[r, c] = decay[r] * state[r, c] + key[r] * value[c], for a channel r and a column c."""

    new: Var
    start: ir.Expr
    decay: ir.Expr
    """None if there is none."""
    key: ir.Expr
    value: ir.Expr


class Query(NamedTuple):
    """sum[c] = scale[c] * the sum over r of query[r] * state[r, c]"""

    sum: Var
    matrix: int
    query: ir.Expr
    scale: ir.Expr
    is_strict: bool
    """Whether it reads the state from before the step."""


@dataclass(frozen=True)
class MatrixRecurrence:
    batch: tuple[Axis, ...]
    step: Axis
    channel: Axis
    column: Axis
    matrices: tuple[Matrix, ...]
    queries: tuple[Query, ...]
    outputs: tuple[Output, ...]
    """Those of every step use only the sums, and the last ones only the states."""
    dtype: str

    @property
    def is_in_place(self) -> bool:
        """Whether a last state replaces a first."""
        starts = ir.variables([matrix.start for matrix in self.matrices])
        return any(output.store.buffer in starts for output in self.outputs)


def find_matrices(found: Recurrence) -> MatrixRecurrence | str:
    """Or why it has no chunked form."""
    try:
        return _read(found)
    except Unreadable as reason:
        return str(reason)


def _read(found: Recurrence) -> MatrixRecurrence:
    kinds = {state_type(ir.dtype_of(state.old)) for state in found.states}
    if len(kinds) > 1 or not dtypes.is_float(dtype := kinds.pop()):
        raise Unreadable("its states are not floats of one type")
    if not found.sums or any(x.axis.extent != found.sums[0].axis.extent for x in found.sums):
        raise Unreadable("it does not read its states by sums of one length")
    channel, ring = found.sums[0].axis, Semiring(tirx.Add, tirx.Mul, dtype)
    channels = {each.axis.var: channel.var for each in found.sums}
    carried = {var for x in found.states for var in (x.old, x.new)} | {x.var for x in found.sums}
    readings = [_reading(each, found, ring, carried) for each in found.sums]
    updates = []
    for n, state in enumerate(found.states):
        own = {x.axis.var for x, (m, _, _) in zip(found.sums, readings, strict=True) if m == n}
        if len(own) != 1 or ir.variables([state.start, state.update]) & (channels.keys() - own):
            raise Unreadable("one of its states is not a matrix that a sum reads")
        updates.append(ir.substitute(_update(state, ring, carried), channels))
    readings = [(n, ir.substitute(factors, channels), is_old) for n, factors, is_old in readings]
    along = [x for _, *term in updates for x in term] + [y for _, x, _ in readings for y in x]
    fixed = ir.variables([[x[0] for x in updates], [x for x in along if _has(x, channel)]])
    others = [axis for axis in found.axes if axis.var not in channels]
    columns = [axis for axis in others if axis.var not in fixed]
    stored = [x for output in found.stored(When.EVERY) for x in output.store.indices]
    place = {var: n for n, index in enumerate(stored) for var in ir.variables(index)}
    if not (columns := [axis for axis in columns if axis.var in place]):
        raise Unreadable("its decay, its key or its query differs between the state's columns")
    column = max(columns, key=lambda axis: place[axis.var])
    matrices = tuple(
        Matrix(
            state.new,
            ir.cast(dtype, ir.substitute(state.start, channels)),
            None if ir.is_constant(decay, 1) else decay,
            *_apart(term, channel, ring),
        )
        for state, (decay, *term) in zip(found.states, updates, strict=True)
    )
    queries = tuple(
        Query(each.var, n, *_apart(list(factors), channel, ring), is_old)
        for each, (n, factors, is_old) in zip(found.sums, readings, strict=True)
    )
    _check_outputs(found, others, set(channels))
    outputs = found.substituted(channels).outputs
    batch = tuple(axis for axis in others if axis is not column)
    return MatrixRecurrence(batch, found.step, channel, column, matrices, queries, outputs, dtype)


def _reading(
    total: Sum, found: Recurrence, ring: Semiring, carried: set[Var]
) -> tuple[int, list[ir.Expr], bool]:
    """Which state a sum reads, the other factors, and whether it is the old one."""
    used = ir.variables(total.term) & carried
    for n, state in enumerate(found.states):
        for var in (x for x in (state.new, state.old) if used == {x}):
            line = find_affine(total.term, var, ring)
            if line is not None and line.term is None and line.keeps is None:
                return n, list(_factors(line.factor, ring)), var is state.old
    raise Unreadable("a sum's term is not a multiple of one state")


def _update(state: State, ring: Semiring, carried: set[Var]) -> list[ir.Expr]:
    """The decay, and then the factors of what is added. A reset is a decay of zero."""
    if ir.variables(state.update) & (carried - {state.old}):
        raise Unreadable("a state's update reads a sum or another state, as the delta rule's does")
    line = find_affine(state.update, state.old, ring)
    if line is None or line.term is None:
        raise Unreadable("a state's update is not affine in it")
    decay = ring.one if line.factor is None else line.factor
    kept = decay if line.keeps is None else choice(line.keeps, decay, ring.zero)
    return [kept, *_factors(line.term, ring)]


def _factors(expr: ir.Expr, ring: Semiring) -> Iterator[ir.Expr]:
    is_widened = isinstance(expr, tirx.Cast) and dtypes.is_float(ir.dtype_of(expr.value))
    if is_widened and dtypes.holds(ir.dtype_of(expr), ir.dtype_of(expr.value)):
        yield from _factors(expr.value, ring)
    elif isinstance(expr, tirx.Mul | tirx.Div):
        yield from _factors(expr.a, ring)
        is_product = isinstance(expr, tirx.Mul)
        yield from (
            _factors(expr.b, ring) if is_product else [ring.one / ir.cast(ring.dtype, expr.b)]
        )
    elif expr is not None and not ir.is_constant(expr, 1):
        yield ir.cast(ring.dtype, expr)


def _has(expr: ir.Expr, axis: Axis) -> bool:
    return axis.var in ir.variables(expr)


def _apart(factors: list[ir.Expr], channel: Axis, ring: Semiring) -> tuple[ir.Expr, ir.Expr]:
    """The product of those that differ between channels, and that of the others."""
    sides = ([x for x in factors if _has(x, channel) == side] for side in (True, False))
    along, others = (reduce(tirx.Mul, side) if side else ring.one for side in sides)
    return along, others


def _check_outputs(found: Recurrence, grid: list[Axis], channels: set[Var]) -> None:
    olds, news = ({x.old for x in found.states}, {x.new for x in found.states})
    barred = {
        When.EVERY: olds | news | channels,
        When.LAST: olds | {found.step.var, *(each.var for each in found.sums)},
    }
    read = ir.variables(ir.loads(found.expressions))
    for when, guard, store in found.outputs:
        used = ir.variables([guard, store])
        if when not in barred or used & barred[when] or len(used & channels) > 1:
            raise Unreadable("it stores other things than its sums and its last states")
        if store.buffer in read and not all(_has(list(store.indices), axis) for axis in grid):
            raise Unreadable("it replaces a state that several of its columns start from")
