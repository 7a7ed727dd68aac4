"""Arithmetic on intervals that hold whatever a right kernel may compute.

A float's ends are float64. Both are NaN where it must be NaN, and from -inf to inf it is *unknown*:
anything is allowed, NaN too. An operation on single values gives the single value that IEEE 754
does; on wider intervals it adds its rounding. A boolean's ends say "certainly" and "possibly".
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import inf
from typing import Any, NamedTuple

from autosched.reference.code import Code, Number
from autosched.reference.formats import format_of, nearest
from autosched.tir import dtypes

Operation = Callable[..., Number]
_REST_UNDERFLOWS = 2.0**-960


class Interval(NamedTuple):
    low: Number
    high: Number
    dtype: str
    unrounded: bool = False
    """Whether it may be a product, which a kernel can add before it is rounded."""

    @property
    def is_exact(self) -> bool:
        """A single value whatever the data, so that no code is spent on its other end."""
        return self.low is self.high

    @property
    def ends(self) -> list[Number]:
        return [self.low] if self.is_exact else [self.low, self.high]

    def is_single(self) -> Any:
        return True if self.is_exact else ~(self.low < self.high)

    def is_unknown(self) -> Any:
        """Of a float."""
        return False if self.is_exact else self.low.equals(-inf) & self.high.equals(inf)

    def holds(self, value: float) -> Number:
        return (self.low <= value) & (self.high >= value)

    def map(self, rising: Operation, dtype: str | None = None) -> "Interval":
        ends = [rising(end) for end in self.ends]
        return Interval(ends[0], ends[-1], dtype or self.dtype)

    def unless(self, lost: Any) -> "Interval":
        """Unknown where a condition holds."""
        return self if lost is False else either(lost, unknown(lost.code, self.dtype), self)


def exactly(value: Number, dtype: str) -> Interval:
    return Interval(value, value, dtype)


def constant(code: Code, value: float, dtype: str) -> Interval:
    return exactly(code.number(value, held_as(dtype)), dtype)


def unknown(code: Code, dtype: str) -> Interval:
    ends = (-inf, inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    low, high = (code.number(end, held_as(dtype)) for end in ends)
    return Interval(low, high, dtype)


def held_as(dtype: str) -> str:
    return "float64" if dtypes.is_float(dtype) else dtype


def any_of(*conditions: Any) -> Any:
    return reduce(operator.or_, conditions, False)


def all_of(*conditions: Any) -> Any:
    return reduce(operator.and_, conditions, True)


def either(condition: Any, taken: Interval, other: Interval) -> Interval:
    if isinstance(condition, bool):
        return taken if condition else other
    low = condition.where(taken.low, other.low)
    high = low if taken.is_exact and other.is_exact else condition.where(taken.high, other.high)
    return Interval(low, high, taken.dtype, taken.unrounded or other.unrounded)


def hull(a: Interval, b: Interval) -> Interval:
    both = Interval(a.low.min(b.low), a.high.max(b.high), a.dtype, a.unrounded or b.unrounded)
    return both.unless(a.low.is_nan() ^ b.low.is_nan()) if dtypes.is_float(a.dtype) else both


def choose(condition: Interval, taken: Interval, other: Interval) -> Interval:
    chosen = either(condition.low, taken, other)
    return (
        chosen if condition.is_exact else either(condition.is_single(), chosen, hull(taken, other))
    )


def by_corners(operation: Operation, operands: Sequence[Interval], dtype: str) -> Interval:
    """Before rounding, for an operation that is monotonic in each operand over its interval."""
    corners = [operation(*corner) for corner in product(*(each.ends for each in operands))]
    if len(corners) == 1:
        return exactly(corners[0], dtype)
    result = Interval(reduce(Number.min, corners), reduce(Number.max, corners), dtype)
    if not dtypes.is_float(dtype):
        return result
    lost = any_of(*map(Number.is_nan, corners), *(each.is_unknown() for each in operands))
    return result.unless(lost & ~all_of(*(each.is_single() for each in operands)))


def widened(x: Interval, units: Any = 1, floor: Any = 0) -> Interval:
    """By so many roundings, which keep the sign, and then by an absolute error, which need not.
    An end that passes the dtype's largest value may overflow."""
    form = format_of(x.dtype)

    def raised(end: Number) -> Number:
        relative, absolute = units * form.unit, units * form.smallest
        moved = (end > 0).where(
            end * (1 + relative) + absolute, (end * (1 - relative) + absolute).min(0)
        )
        moved = moved + floor if isinstance(floor, Number) or floor else moved
        return (moved > form.largest).where(form.overflow, moved.max(-form.largest))

    wide = Interval(-raised(-x.low), raised(x.high), x.dtype)
    # Float8 saturates, but that must not make a known range of an unknown value.
    return wide.unless(x.is_unknown()) if form.overflow < inf else wide


def rounded(x: Interval, as_written: bool = True, floor: float = 0) -> Interval:
    """To its dtype. Unless it is `as_written`, a kernel may round something else in its place, so
    only a value that needs no rounding stays single."""
    near = nearest(x.low, x.dtype)
    is_kept = x.is_single() if as_written else x.is_single() & near.equals(x.low)
    if is_kept is True:
        return exactly(near, x.dtype)
    return either(is_kept, exactly(near, x.dtype), widened(x, floor=floor))


def settled(x: Interval) -> Interval:
    """As any operation but an addition sees it."""
    if not x.unrounded or x.is_exact:
        return x
    low, high = nearest(x.low, x.dtype), nearest(x.high, x.dtype)
    return either(low.equals(high), exactly(low, x.dtype), x._replace(unrounded=False))


def add(a: Interval, b: Interval, sign: int = 1) -> Interval:
    b = b if sign > 0 else negated(b)
    if a.is_exact and b.is_exact:
        return rounded(exactly(a.low + b.low, a.dtype))
    total = Interval(a.low + b.low, a.high + b.high, a.dtype)
    return rounded(total.unless(total.low.is_nan() ^ total.high.is_nan()))


def negated(x: Interval) -> Interval:
    low = -x.high
    return Interval(low, low if x.is_exact else -x.low, x.dtype, x.unrounded)


def magnitude(x: Interval) -> Interval:
    if x.is_exact:
        return x.map(abs)
    low, high = abs(x.low), abs(x.high)
    size = Interval(x.holds(0).where(0, low.min(high)), low.max(high), x.dtype)
    return size.unless(x.is_unknown())


def multiply(a: Interval, b: Interval) -> Interval:
    exact = by_corners(operator.mul, [a, b], a.dtype)
    if a.dtype == "float64":
        # Its product is rounded already, unless nothing is left over.
        rest = a.low.code.call("fma", a.low, b.low, -exact.low)
        is_exact = rest.equals(0) & (exact.low.equals(0) | (abs(exact.low) > _REST_UNDERFLOWS))
        return either(is_exact & exact.is_single(), exact, widened(exact))
    near = rounded(exact)
    return Interval(near.low.min(exact.low), near.high.max(exact.high), a.dtype, unrounded=True)


def divide(a: Interval, b: Interval) -> Interval:
    """A zero's sign depends on the order of a sum or a maximum, so no quotient by it is known."""
    return rounded(by_corners(operator.truediv, [a, b], a.dtype)).unless(b.holds(0))


def extreme(pick: Operation, a: Interval, b: Interval) -> Interval:
    """A minimum or a maximum. Either operand may win against a NaN."""
    result = Interval(pick(a.low, b.low), pick(a.high, b.high), a.dtype)
    if dtypes.is_float(a.dtype):
        return result.unless(any_of(*(x.low.is_nan() | x.is_unknown() for x in (a, b))))
    return exactly(result.low, a.dtype) if a.is_exact and b.is_exact else result


def less(a: Interval, b: Interval, or_equal: bool = False) -> Interval:
    test = operator.le if or_equal else operator.lt
    certainly = test(a.high, b.low)
    if a.is_exact and b.is_exact:
        return exactly(certainly, "bool")
    if dtypes.is_float(a.dtype):
        certainly &= ~any_of(a.is_unknown(), b.is_unknown())
    return Interval(certainly, test(a.low, b.high), "bool")


def equal(a: Interval, b: Interval) -> Interval:
    certainly = a.low.equals(b.low) & a.is_single() & b.is_single()
    if a.is_exact and b.is_exact:
        return exactly(certainly, "bool")
    return Interval(certainly, (a.low <= b.high) & (b.low <= a.high), "bool")


def inverted(x: Interval) -> Interval:
    """Of a boolean, or of an integer's bits."""
    low = ~x.high
    return Interval(low, low if x.is_exact else ~x.low, x.dtype)
