"""Room for the other orders in which a kernel may add the terms that a scatter brings together.

The nest runs in order. Beside each element lie the sum of its terms' sizes, their number, and the
error that has been allowed so far. Each term is widened by what it adds to that error.
"""

from collections.abc import Hashable
from math import inf, prod

from tvm import tirx

from autosched.reference.code import Code, Number, Program
from autosched.reference.expressions import Expressions
from autosched.reference.formats import format_of
from autosched.reference.intervals import Interval, rounded
from autosched.reference.nests import Nest, added_terms
from autosched.reference.plan import Plan
from autosched.tir import dtypes, ir

_FIELDS = 3


def clearing(
    plan: Plan, buffer: ir.Buffer, is_gpu: bool
) -> tuple[Program, int, dict[Hashable, int]]:
    """The kernel that starts a buffer's tallies, its threads, and the bytes that they take."""
    code, count = Code(is_gpu), _FIELDS * prod(plan.shape_of(buffer))
    with code.threads() as at:
        code.memory(_key(buffer), "float64")[at] = 0
    return code.finish(), count, {_key(buffer): 8 * count}


def is_scattered_sum(nest: Nest, statement: ir.Stmt) -> bool:
    is_store = isinstance(statement, tirx.BufferStore) and statement.buffer in nest.scattered
    return is_store and bool(added_terms(statement))


def scattered_sum(state: Expressions, store: ir.Stmt) -> tuple[ir.Buffer, list[Interval], Interval]:
    """Where it stores, and what."""
    buffer, at = state.places(store.buffer, store.indices)
    value, offset = state.load(buffer, at), state.offset(buffer, [index.low for index in at])
    for written in added_terms(store):
        term = _in_any_order(buffer, offset, value, state(written))
        total = Interval(value.low + term.low, value.high + term.high, value.dtype)
        value = rounded(total.unless(total.low.is_nan() ^ total.high.is_nan()), as_written=False)
    return buffer, at, value


def _in_any_order(buffer: ir.Buffer, at: Number, held: Interval, term: Interval) -> Interval:
    """The term to add to what an element holds."""
    code, form = at.code, format_of(dtype := ir.element_type(buffer))
    tallies = code.memory(_key(buffer), "float64")
    size, terms, allowed = (tallies[at * _FIELDS + n] for n in range(_FIELDS))
    start, own = terms.equals(0).where(_size(held), 0), _size(term)
    size, terms = size + start + own, terms + (start > 0).where(1, 0) + (own > 0).where(1, 0)
    # A narrower sum is either added as it is written, or kept in float32.
    unit = form.unit if dtypes.size(dtype) >= 4 else format_of("float32").unit
    error = unit * (terms - 1).min(2 * code.call("sqrt", terms) + 8) * size
    is_exact = allowed.equals(0) & _is_whole(held) & _is_whole(term) & (size <= 2.0**form.precision)
    error = is_exact.where(0, error).max(allowed)
    for number, field in enumerate((size, terms, error)):
        tallies[at * _FIELDS + number] = field
    more = error - allowed
    wide = Interval(term.low - more, term.high + more, dtype)
    return wide.unless(size > form.largest)


def _key(buffer: ir.Buffer) -> Hashable:
    return "collisions", buffer


def _size(value: Interval) -> Number:
    """Of its finite ends."""
    low, high = ((abs(end) < inf).where(abs(end), 0) for end in (value.low, value.high))
    return low.max(high)


def _is_whole(value: Interval) -> Number:
    return value.low.code.call("rint", value.low).equals(value.high) & value.is_single()
