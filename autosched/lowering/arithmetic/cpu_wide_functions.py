"""float32 functions that a CPU computes in vectors of float64, and rounds once.

Each is within 0.7 units in the last place. The polynomials are Chebyshev fits.
"""

from functools import partial
from math import inf, log10, nan, pi

from tvm import tirx

from autosched.lowering.arithmetic.cpu_functions import (
    as_bits,
    as_float,
    at_most,
    log_parts,
    polynomial,
    with_sign,
    with_special_logs,
)
from autosched.lowering.arithmetic.naming import Formula, Keep
from autosched.tir import ir

_SIN = 3.14159265353, -5.16771276397, 2.55016329471, -0.599251890554, 0.0820488348, -0.0070256216
"""sin(πr) / r, in r², for |r| a little past a half."""
_EXP2 = 0.693147188026, 0.240226507606, 0.0555035711422, 0.00961808256, 0.00133908634, 1.5453163e-04
"""(2^r - 1) / r, for |r| up to a half."""
_LOG2 = (
    1.44269504096, -0.721347524895, 0.480898311082, -0.360672845353, 0.288541455539, -0.24050279808,
    0.206071650808, -0.179051234693, 0.15931301174, -0.157226518525, 0.153452827749, -0.08433518357,
)  # fmt: skip
"""log2(1 + g) / g."""
_ATAN = (
    0.999999997161, -0.33333276292, 0.199980752815, -0.142600160857, 0.109323415133, -0.08349724997,
    0.0570895563308, -0.0303518651147, 0.0104876493999, -0.00170117009038,
)  # fmt: skip
"""atan(x) / x, in x², up to 1."""

_OVER_PI_HIGH, _OVER_PI_LOW = 170891318 / 2**29, 1.665405738066088e-09
"""The first is so short that its product with a float32 is exact."""
_LARGEST_ANGLE = 2.0**20
_ROUNDER, _FRACTION = 1.5 * 2**52, 52
WHOLE_POWERS = range(-15, 16)
"""The constant exponents that are multiplied out."""


def _sine(x: ir.Expr, keep: Keep, phase: float) -> ir.Expr:
    """sin(x + π phase), in float64."""
    wide = keep(_wide(x))
    number = partial(ir.constant_like, wide)
    half_turns = keep(wide * number(_OVER_PI_HIGH))
    rounded = keep((half_turns + number(phase) if phase else half_turns) + number(_ROUNDER))
    whole = rounded - number(_ROUNDER)
    rest = keep(wide * number(_OVER_PI_LOW) + (half_turns - (whole - number(phase))))
    return as_float(as_bits(rest * polynomial(_SIN, keep(rest * rest))) ^ as_bits(rounded) << 63)


def _trigonometric(x: ir.Expr, keep: Keep, name: str) -> ir.Expr:
    """Reducing a huge angle takes hundreds of bits of π, so a branch gives it to the C library."""
    wide = _sine(x, keep, 0.5 if name == "cos" else 0.0)
    ours = keep(_narrow(wide / _sine(x, keep, 0.5) if name == "tan" else wide))
    is_huge = tirx.abs(x) > _LARGEST_ANGLE
    mended = tirx.Select(
        is_huge, tirx.call_llvm_pure_intrin(ir.dtype_of(x), f"llvm.{name}", x), ours
    )
    if x.ty.dtype.lanes > 1:
        is_huge = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", is_huge)
    return tirx.if_then_else(is_huge, mended, ours)


def _atan(x: ir.Expr, keep: Keep) -> ir.Expr:
    size = keep(_wide(tirx.abs(x)))
    is_large, number = tirx.abs(x) > 1.0, partial(ir.constant_like, size)
    reduced = keep(tirx.Select(is_large, number(1) / size, size))
    angle = keep(reduced * polynomial(_ATAN, keep(reduced * reduced)))
    return with_sign(_narrow(tirx.Select(is_large, number(pi / 2) - angle, angle)), x)


def _wide_log2(x: ir.Expr, keep: Keep) -> ir.Expr:
    """Of a positive, finite number."""
    exponent, gap = map(_wide, log_parts(x, keep))
    return keep(gap) * polynomial(_LOG2, keep(gap)) + exponent


def _log(x: ir.Expr, keep: Keep, log_of_two: float) -> ir.Expr:
    wide = _wide_log2(x, keep)
    return with_special_logs(x, _narrow(wide * ir.constant_like(wide, log_of_two)))


def _exp2(x: ir.Expr, keep: Keep) -> ir.Expr:
    """Takes float32 or float64. What underflows altogether is not computed, since that is slow."""
    number = partial(ir.constant_like, wide := keep(_wide(x)))
    vanishes = wide < number(-151)
    tame = keep(tirx.Select(vanishes, number(0), at_most(wide, 129)))
    rounded = keep(tame + number(_ROUNDER + 1023))
    rest = keep(tame - (rounded - number(_ROUNDER + 1023)))
    result = (rest * polynomial(_EXP2, rest) + number(1)) * as_float(as_bits(rounded) << _FRACTION)
    return _narrow(tirx.Select(vanishes, number(0), result))


def _power(x: ir.Expr, y: ir.Expr, keep: Keep) -> ir.Expr:
    """With C's special cases."""
    size, number = keep(tirx.abs(x)), partial(ir.constant_like, x)
    is_finite = tirx.And(size > 0.0, size < inf)
    logarithm = tirx.Select(is_finite, _wide_log2(size, keep), _wide(with_special_logs(size, size)))
    result = keep(_exp2(logarithm * _wide(y), keep))
    is_whole, is_even = tirx.EQ(tirx.floor(y), y), tirx.EQ(tirx.floor(y * 0.5) * 2.0, y)
    is_one = tirx.Or(tirx.EQ(x, number(1)), tirx.And(tirx.EQ(size, number(1)), is_even))
    signed = tirx.Select(is_even, result, with_sign(result, x))
    fractional = tirx.Select(tirx.And(is_finite, x < 0.0), number(nan), result)
    is_one = tirx.Or(is_one, tirx.EQ(y, number(0)))
    return tirx.Select(is_one, number(1), tirx.Select(is_whole, signed, fractional))


def _whole_power(x: ir.Expr, n: ir.Expr, keep: Keep) -> ir.Expr:
    """LLVM folds the choices, since n is a constant."""
    square = keep(_wide(x))
    result = one = ir.constant_like(square, 1)
    for bit in range(WHOLE_POWERS[-1].bit_length()):
        result = result * tirx.Select(tirx.abs(n) & 1 << bit > 0, square, one)
        square = keep(square * square)
    return _narrow(tirx.Select(n < 0, one / keep(result), keep(result)))


WIDE_FUNCTIONS: dict[str, Formula] = {
    **{name: partial(_trigonometric, name=name) for name in ("sin", "cos", "tan")},
    "atan": _atan,
    "exp2": _exp2,
    "log2": partial(_log, log_of_two=1),
    "log10": partial(_log, log_of_two=log10(2)),
    "pow": _power,
    "whole_pow": _whole_power,
}


def _wide(x: ir.Expr) -> ir.Expr:
    return ir.cast(ir.with_element(x, "float64"), x)


def _narrow(x: ir.Expr) -> ir.Expr:
    return ir.cast(ir.with_element(x, "float32"), x)
