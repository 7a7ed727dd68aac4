"""Common functions in terms of the hardware's approximate power of two and reciprocal."""

from collections.abc import Callable
from functools import reduce
from math import e, log2, prod

from tvm import tirx
from tvm.ir import Call

from autosched.intrinsics.records import QuickMath
from autosched.lowering.arithmetic import with_quick_roundings
from autosched.tir import ir
from autosched.tir.effects import call_name

_LARGEST_POWER = 63.0
"""Two such denominators still have a product, and its reciprocal is no denormal."""

Pair = Callable[[ir.Expr], tuple[list[ir.Expr], int] | None]
"""An expression at both of two neighbours, in a fixed order, and which of them this one is."""


def with_quick_functions(expr: ir.Expr, quick: QuickMath, pair: Pair = lambda _: None) -> ir.Expr:
    def logistic(x: ir.Expr) -> ir.Expr:
        power = _product(x * -log2(e))
        if (both := pair(power)) is None:
            return quick.reciprocal(quick.exp2(power) + 1)
        # These two instructions share a slow unit, so neighbours share one reciprocal.
        largest, (powers, mine) = tirx.const(_LARGEST_POWER, "float32"), both
        below = [quick.exp2(quick.minimum(each, largest)) + 1 for each in powers]
        return quick.reciprocal(below[0] * below[1]) * below[1 - mine]

    functions: dict[str, Callable[[ir.Expr], ir.Expr]] = {
        "exp": lambda x: quick.exp2(_product(x * log2(e))),
        "exp2": quick.exp2,
        "sigmoid": logistic,
        "tanh": lambda x: 1 - logistic(x * -2) * 2,
    }

    def replace(node: ir.Expr) -> ir.Expr:
        if ir.dtype_of(node) != "float32":
            return node
        if isinstance(node, tirx.Div):
            is_known = isinstance(node.b, tirx.FloatImm) and node.b.value
            return _product(node.a * (1 / node.b.value if is_known else quick.reciprocal(node.b)))
        function = functions.get(call_name(node))
        return function(node.args[0]) if function else node

    expr = ir.rewrite(expr, (Call, tirx.Div), replace)
    return with_quick_roundings(ir.without_round_trips(expr), quick)


def _product(expr: ir.Expr) -> ir.Expr:
    """With its constant factors multiplied into one."""
    factors = ir.operands(expr, tirx.Mul)
    others = [each for each in factors if not isinstance(each, tirx.FloatImm)]
    constant = prod(each.value for each in factors if isinstance(each, tirx.FloatImm))
    return reduce(tirx.Mul, others) * constant if others else expr
