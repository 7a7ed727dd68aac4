"""Elementwise functions that TVM lacks, or spells at a loss of precision or speed.

Each takes a widened element, and the dtype that its result is declared with. For one of 16 bits,
the error of a shorter formula is still a small part of the rounding.
"""

from functools import reduce
from math import e, log2

from tvm import tirx

from autosched.tir import dtypes, ir

_LOG1P = 1.0, -0.49777448, 0.30922464, -0.16136283, 0.043106142
"""log(1 + t) / t for t up to 1, within 7e-5, from the lowest power up."""
SATURATED = 20.0
"""From here on, a float32 softplus is its argument, and the tanh of that is 1."""


def expm1(x: ir.Expr, dtype: str) -> ir.Expr:
    if _is_small(dtype):
        return tirx.Select(tirx.abs(x) < 2.0**-6, x * (x * 0.5 + 1), tirx.exp(x) - 1)
    return tirx.tanh(x * ir.constant_like(x, 0.5)) * (tirx.exp(x) + 1)


def softplus(x: ir.Expr, dtype: str, is_gpu: bool) -> ir.Expr:
    if is_gpu and _is_small(dtype):
        t = tirx.exp2(tirx.abs(x) * -log2(e))
        rest = reduce(lambda total, each: (total + each) * t, _LOG1P[-2::-1], t * _LOG1P[-1])
    else:
        rest = tirx.log1p(tirx.exp(tirx.abs(x) * -1))
    return tirx.max(x, ir.constant_like(x, 0)) + rest


def tanh_of_softplus(x: ir.Expr, dtype: str, is_gpu: bool) -> ir.Expr:
    """With one exponential, where three functions were."""
    power = tirx.exp(tirx.Select(x > SATURATED, ir.constant_like(x, SATURATED), x))
    above = power * (power + 2)
    if is_gpu and _is_small(dtype):
        root = tirx.rsqrt(above + 2)  # An exact division would branch.
        return above * root * root
    return above / (above + 2)


def _is_small(dtype: str) -> bool:
    return dtypes.size(dtype) <= 2
