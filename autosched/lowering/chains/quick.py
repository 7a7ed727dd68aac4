"""Common functions in terms of the hardware's approximate power of two and reciprocal."""

from math import e, log2

from tvm import tirx
from tvm.ir import Call

from autosched import ir
from autosched.effects import call_name
from autosched.intrinsics.records import QuickMath


def with_quick_functions(expr: ir.Expr, quick: QuickMath) -> ir.Expr:
    def exp(x: ir.Expr, rate: float = 1) -> ir.Expr:
        while isinstance(x, tirx.Mul) and isinstance(x.b, tirx.FloatImm):
            x, rate = x.a, rate * x.b.value
        return quick.exp2(x * (rate * log2(e)))

    functions = {
        "exp": exp,
        "exp2": quick.exp2,
        "sigmoid": lambda x: quick.reciprocal(exp(x, -1) + 1),
        "tanh": lambda x: 1 - quick.reciprocal(exp(x, 2) + 1) * 2,
    }

    def replace(node: ir.Expr) -> ir.Expr:
        if ir.dtype_of(node) != "float32":
            return node
        if isinstance(node, tirx.Div):
            is_known = isinstance(node.b, tirx.FloatImm) and node.b.value
            return node.a * (1 / node.b.value if is_known else quick.reciprocal(node.b))
        function = functions.get(call_name(node))
        return function(node.args[0]) if function else node

    return ir.rewrite(expr, (Call, tirx.Div), replace)
