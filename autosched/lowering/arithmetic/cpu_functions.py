"""float32 functions as formulas without branches, so that a CPU computes them in vectors.

Each is within 2.5 units in the last place, denormals included. The polynomials are
minimax fits, with their coefficients from the lowest power up.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, log, nan, sqrt

import numpy as np
from tvm import tirx

from autosched.lowering.arithmetic.naming import Formula, Keep
from autosched.tir import ir

_EXP = 0.49999994, 0.16666517, 0.041668285, 0.008369248, 0.0013820456
"""(exp(r) - 1 - r) / r², for |r| up to half of log 2."""
_LOG = 0.66666776, 0.39977503, 0.29874387
"""(2 atanh(s) / s - 2) / s², in s²."""
_ERF = 0.12837915, -0.37612498, 0.11281827, -0.026766231, 0.004991762, -5.980214e-04
"""erf(x) / x - 1, in x², up to 0.93."""
_ERFC = -1.5940973, -2.471633, -0.8300327, -0.04569742, 0.010888546, -0.0019631127, 1.8925036e-04
"""log erfc(0.9 + x), up to where erf rounds to 1."""
_TANH = -0.3333332, 0.13332637, -0.053856857, 0.02108837, -0.006295775
"""(tanh(x) / x - 1) / x², in x², up to 0.55."""

_LOG_2_HIGH = 355 / 512
"""So short that its product with an exponent is exact."""
_LOG_2_LOW = log(2) - _LOG_2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding it leaves a whole number, in the lowest bits."""
_FRACTION, _BIAS, _SIGN = 23, 127, -(2**31)


def _exp(x: ir.Expr, keep: Keep, scale: Formula) -> ir.Expr:
    """What underflows altogether is never computed, since denormals are slow."""
    vanishes, zero = x < -104.0, ir.constant_like(x, 0)
    tame = keep(tirx.Select(vanishes, zero, at_most(x, 89)))
    return tirx.Select(vanishes, zero, scale(*_exp_parts(tame, keep), keep))


def _by_two_factors(fraction: ir.Expr, exponent: ir.Expr, keep: Keep) -> ir.Expr:
    """Neither is out of range when the result is a denormal or overflows."""
    half = keep(exponent >> 1)
    return fraction * _power_of_two(half) * _power_of_two(exponent - half)


def _by_ldexp(fraction: ir.Expr, exponent: ir.Expr, _: Keep) -> ir.Expr:
    return tirx.call_llvm_pure_intrin(ir.dtype_of(fraction), "llvm.ldexp", fraction, exponent)


def _moderate_exp(x: ir.Expr, keep: Keep) -> ir.Expr:
    """For a result that is a normal number."""
    fraction, exponent = _exp_parts(keep(x), keep)
    return fraction * _power_of_two(exponent)


def _exp_parts(x: ir.Expr, keep: Keep) -> tuple[ir.Expr, ir.Expr]:
    rounded = keep(x * (1 / log(2)) + _ROUNDER)
    whole = keep(rounded - _ROUNDER)
    rest = keep(whole * -_LOG_2_LOW + (whole * -_LOG_2_HIGH + x))
    fraction = rest * rest * polynomial(_EXP, rest) + rest + 1.0
    return fraction, keep(as_bits(rounded) - _bits_of(_ROUNDER))


def log_parts(x: ir.Expr, keep: Keep) -> tuple[ir.Expr, ir.Expr]:
    """An e and a g with x = 2^e (1 + g), and 1 + g between the roots of a half and of two."""
    is_denormal, least = x < 2.0**-126, _bits_of(sqrt(0.5))
    bits = keep(as_bits(tirx.Select(is_denormal, x * 2.0**_FRACTION, x)) - least)
    exponent = ir.cast(ir.dtype_of(x), bits >> _FRACTION)
    exponent = keep(tirx.Select(is_denormal, exponent - float(_FRACTION), exponent))
    return exponent, keep(as_float((bits & 2**_FRACTION - 1) + least) - 1.0)


def with_special_logs(x: ir.Expr, logarithm: ir.Expr) -> ir.Expr:
    """The logarithm of x, mended for zeros, negative numbers, infinity and NaN."""
    below = tirx.Select(x < 0.0, ir.constant_like(x, nan), ir.constant_like(x, -inf))
    return tirx.Select(x <= 0.0, below, tirx.Select(x < inf, logarithm, x))


def _log(x: ir.Expr, keep: Keep, correction: ir.Expr = None) -> ir.Expr:
    exponent, gap = log_parts(x, keep)
    s, half_square = keep(gap / (gap + 2.0)), keep(gap * gap * 0.5)
    square, low = keep(s * s), exponent * _LOG_2_LOW
    low = low if correction is None else low + correction
    small = s * (square * polynomial(_LOG, square) + half_square) + low
    return with_special_logs(x, exponent * _LOG_2_HIGH + (gap - (half_square - small)))


def _log1p(x: ir.Expr, keep: Keep) -> ir.Expr:
    whole = keep(x + 1.0)
    lost = x - keep(whole - 1.0)
    return tirx.Select(tirx.abs(x) < 2.0**-24, x, _log(whole, keep, lost / whole))


def _sigmoid(x: ir.Expr, keep: Keep, scale: Formula) -> ir.Expr:
    return ir.constant_like(x, 1) / (_exp(keep(x * -1.0), keep, scale) + 1.0)


def _tanh(x: ir.Expr, keep: Keep) -> ir.Expr:
    size, square = keep(tirx.abs(x)), keep(x * x)
    near = size * square * polynomial(_TANH, square) + size
    far = 1.0 - 2.0 / (_moderate_exp(at_most(size, 10) * 2.0, keep) + 1.0)
    return with_sign(tirx.Select(size < 0.55, near, far), x)


def _erf(x: ir.Expr, keep: Keep) -> ir.Expr:
    size = keep(tirx.abs(x))
    near = size * polynomial(_ERF, keep(x * x)) + size
    far = 1.0 - _moderate_exp(polynomial(_ERFC, keep(at_most(size, 4) - 0.9)), keep)
    return with_sign(tirx.Select(size < 0.93, near, far), x)


def functions(has_ldexp: bool = False) -> dict[str, Formula]:
    """They give the same bits whether or not there is an instruction for ldexp."""
    scale = _by_ldexp if has_ldexp else _by_two_factors
    return {
        "exp": partial(_exp, scale=scale),
        "log": _log,
        "log1p": _log1p,
        "sigmoid": partial(_sigmoid, scale=scale),
        "tanh": _tanh,
        "erf": _erf,
    }


def polynomial(coefficients: Sequence[float], x: ir.Expr) -> ir.Expr:
    total = ir.constant_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + ir.constant_like(x, coefficient)
    return total


def at_most(x: ir.Expr, limit: float) -> ir.Expr:
    """A NaN stays one."""
    return tirx.Select(x > (most := ir.constant_like(x, limit)), most, x)


def with_sign(size: ir.Expr, of: ir.Expr) -> ir.Expr:
    return as_float(as_bits(size) | as_bits(of) & _SIGN)


def _power_of_two(exponent: ir.Expr) -> ir.Expr:
    return as_float(exponent + _BIAS << _FRACTION)


def as_bits(x: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(ir.dtype_of(x).replace("float", "int"), x)


def as_float(bits: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(ir.dtype_of(bits).replace("int", "float"), bits)


def _bits_of(number: float) -> int:
    return int(np.float32(number).view("int32"))
