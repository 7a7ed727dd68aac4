"""The mathematical functions, on intervals."""

from collections.abc import Callable
from functools import partial
from typing import Any

from autosched.reference import intervals
from autosched.reference.code import Number
from autosched.reference.formats import format_of
from autosched.reference.intervals import Interval, Operation, by_corners, magnitude
from autosched.tir import dtypes

_LIBRARY_UNITS = 16
"""CUDA's least exact functions are within 4 units in the last place, which is 8 roundings."""
_EXACT = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "nearbyint": "rint", "round": "rint"}
_MONOTONIC = (
    "exp", "exp2", "log", "log2", "log10", "log1p", "erf", "tanh", "sinh", "asin", "acos", "atan",
    "asinh", "acosh", "atanh",
)  # fmt: skip
_CHAIN_FLOORS = {"exp": 2.0**-125, "exp2": 2.0**-125, "sigmoid": 2.0**-62, "tanh": 2.0**-21}
"""The absolute errors of `quick_math` between a chain's products."""
_QUICK_FLOORS = {
    **dict.fromkeys(("exp", "sigmoid", "log", "log1p"), 0.0),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), 2.0**-20),
}
"""Those of the functions that it shortens elsewhere."""
_QUICK_UNITS = 256


def _library(name: str, *arguments: Number) -> Number:
    return arguments[0].code.call(name, *arguments)


def _corners(operation: Operation | str, *operands: Interval) -> Interval:
    operation = partial(_library, operation) if isinstance(operation, str) else operation
    return by_corners(operation, operands, operands[0].dtype)


def _wave(name: str, x: Interval) -> Interval:
    """Between its ends it bulges by no more than its curvature allows."""
    ends = _corners(name, x)
    if x.is_exact:
        return ends
    bulge = x.is_single().where(0.0, (x.high - x.low) * (x.high - x.low) / 8)
    within = Interval((ends.low - bulge).max(-1), (ends.high + bulge).min(1), x.dtype)
    return within.unless(ends.is_unknown())


def _tan(x: Interval) -> Interval:
    ends = x.map(partial(_library, "tan"))
    return ends if x.is_exact else ends.unless(~x.is_single() & ~_rises(x, ends, 1.0))


def _rises(x: Interval, ends: Interval, period: Any) -> Number:
    """Whether a function that rises between its jumps has none in the interval."""
    return (x.high - x.low < period) & (ends.low < ends.high)


def _power(base: Interval, power: Interval) -> Interval:
    result = _corners("pow", base, power)
    zero = intervals.constant(base.low.code, 0, base.dtype)
    is_plain = (base.low > 0) | (~base.holds(0) & power.is_single())
    through_zero = intervals.hull(result, zero).unless(~(power.is_single() & (power.low > 0)))
    return intervals.either(is_plain, result, through_zero).unless(_has_nan(base, power))


def _has_nan(a: Interval, b: Interval) -> Number:
    """C lets the other operand overrule a quiet NaN, but not a signalling one."""
    return a.low.is_nan() | b.low.is_nan()


def _remainder(a: Interval, b: Interval) -> Interval:
    ends = a.map(lambda end: _library("fmod", end, b.low))
    is_smooth = a.is_single() | _rises(a, ends, abs(b.low))
    return ends.unless(~(is_smooth & b.is_single()))


_INEXACT: dict[str, Callable[..., Interval]] = {
    **{name: partial(_corners, name) for name in _MONOTONIC},
    "sin": partial(_wave, "sin"),
    "cos": partial(_wave, "cos"),
    "tan": _tan,
    "pow": _power,
    "exp10": partial(_corners, lambda x: _library("pow", x.code.number(10, "float64"), x)),
    "sigmoid": partial(_corners, lambda x: 1 / (1 + _library("exp", -x))),
    "rsqrt": lambda x: _corners(lambda end: 1 / _library("sqrt", end), x).unless(x.holds(0)),
    "cosh": lambda x: _corners("cosh", magnitude(x)),
    "hypot": lambda x, y: _corners("hypot", magnitude(x), magnitude(y)).unless(_has_nan(x, y)),
    "atan2": lambda y, x: _corners("atan2", y, x).unless(y.holds(0) & ~(x.low > 0)),
}
_OTHERS: dict[str, Callable[..., Interval]] = {
    **{name: partial(_corners, exact) for name, exact in _EXACT.items()},
    "fabs": magnitude,
    "sqrt": lambda x: intervals.rounded(_corners("sqrt", x)),
    "fmod": _remainder,
    "fma": lambda a, b, c: intervals.add(intervals.multiply(a, b), c),
    "copysign": lambda x, y: _corners("copysign", magnitude(x), y).unless(
        y.holds(0) | y.low.is_nan()
    ),
    "isnan": lambda x: Interval(x.low.is_nan(), x.low.is_nan() | x.is_unknown(), "bool"),
}
INEXACT, KNOWN = frozenset(_INEXACT), frozenset(_INEXACT | _OTHERS)
DISCONTINUOUS = frozenset({*_EXACT, "fmod", "copysign", "isnan", "atan2"})


def apply(
    name: str, operands: list[Interval], is_in_chain: bool = False, may_be_quick: bool = False
) -> Interval:
    may_be_quick &= operands[0].dtype != "float64"
    if name == "sqrt" and may_be_quick:
        return nearly(_OTHERS[name](*operands))
    if name in _OTHERS:
        return _OTHERS[name](*operands)
    # Once exp(-x) overflows, a sigmoid is 0.
    wide = "float64" if operands[0].dtype == "float64" else "float32"
    floor = 2 / format_of(wide).largest * (name == "sigmoid")
    floor = max(floor, _CHAIN_FLOORS.get(name, 0) * is_in_chain)
    true = _INEXACT[name](*operands)
    if may_be_quick and name in _QUICK_FLOORS:
        return from_a_library(true, max(floor, _QUICK_FLOORS[name]), _QUICK_UNITS)
    return from_a_library(true, floor)


def nearly(exact: Interval, may_underflow: Any = None) -> Interval:
    """A quick quotient or root may be off by a unit in float32's last place, even from a zero that
    it is only by rounding."""
    if dtypes.size(exact.dtype) != 4:
        return exact
    least = format_of(exact.dtype).smallest
    floor = 0 if may_underflow is None else may_underflow.where(least, 0.0)
    return intervals.widened(exact, 4, floor).unless(exact.is_unknown())


def from_a_library(true: Interval, floor: float = 0, roundings: int = _LIBRARY_UNITS) -> Interval:
    """A small float's functions are those of float32, rounded."""
    own = format_of(true.dtype)
    wide = own if dtypes.size(true.dtype) >= 4 else format_of("float32")
    units = 1 + roundings * wide.unit / own.unit
    if true.dtype == "float64":  # Its own result may have underflowed.
        floor += units * own.smallest
    return intervals.widened(true, units, floor).unless(true.is_unknown())
