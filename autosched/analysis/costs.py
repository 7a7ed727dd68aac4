"""What expressions cost for each element, roughly, in a GPU's instructions."""

from math import frexp
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name

_LIBRARY = 24
_EXACT = {
    "exp": 10, "exp2": 8, "rsqrt": 8, "sin": 48, "cos": 48, "tan": 64, "pow": 80, "fabs": 0,
    "copysign": 0, "if_then_else": 0, "reinterpret": 0, "likely": 0, "isnan": 0,
}  # fmt: skip
_QUICK = {
    "exp": 6, "sigmoid": 8, "tanh": 12, "erf": 12, "log": 12, "log1p": 12, "sqrt": 12, "divide": 10,
    "sin": 28, "cos": 28,
}  # fmt: skip
"""The functions that `quick_math` shortens. An approximation takes the time of four others."""


def count_operations(values: Any, quick: bool = True) -> int:
    """What they spell out several times counts once."""
    nodes = _distinct_operations(values)
    return len(nodes) + sum(_extra(each, quick) for each in nodes)


def count_calls(values: Any, quick: bool) -> int:
    """Of their functions and divisions alone."""
    return sum(_extra(each, quick) for each in _distinct_operations(values))


def is_scaling(node: ir.Expr) -> bool:
    """Whether it divides by a power of two, which compilers make a multiplication."""
    is_known = isinstance(node, tirx.Div) and isinstance(node.b, tirx.FloatImm)
    return is_known and abs(frexp(node.b.value)[0]) == 0.5


def _distinct_operations(values: Any) -> list[ir.Expr]:
    loaded: dict[Any, Var] = {}

    def named(load: TensorLoad) -> Var:
        return loaded.setdefault(tvm_ffi.StructuralKey(load), Var("loaded", ir.dtype_of(load)))

    # A choice between a load and a constant is mostly made once, as the load is.
    bare = ir.rewrite(ir.rewrite(values, TensorLoad, named), Call, _without_padding)
    nodes = [x for x in ir.find(bare, Expr) if not isinstance(x, Var | tirx.IntImm | tirx.FloatImm)]
    return list({tvm_ffi.StructuralKey(x): x for x in nodes}.values())


def _extra(node: ir.Expr, quick: bool) -> int:
    if not isinstance(node, Call | tirx.Div) or is_scaling(node):
        return 0
    name = "divide" if isinstance(node, tirx.Div) else call_name(node)
    dtype = ir.dtype_of(node)
    if quick and name in _QUICK and dtypes.is_float(dtype) and dtypes.size(dtype) <= 4:
        return _QUICK[name]
    return _EXACT.get(name, _LIBRARY)


def _without_padding(call: Call) -> ir.Expr:
    pads = ir.is_choice(call) and isinstance(call.args[2], tirx.IntImm | tirx.FloatImm)
    return call.args[1] if pads and isinstance(call.args[1], Var) else call
