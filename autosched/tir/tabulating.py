"""The values of a small expression for whole arrays of its variables."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Call, Var

from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod,
    tirx.Min: np.minimum, tirx.Max: np.maximum, tirx.And: operator.and_, tirx.Or: operator.or_,
    tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le,
    tirx.GT: operator.gt, tirx.GE: operator.ge, tirx.BitwiseXor: operator.xor,
    tirx.BitwiseOr: operator.or_, tirx.BitwiseAnd: operator.and_,
    tirx.RShift: operator.rshift, tirx.LShift: operator.lshift,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {"exp2": np.exp2, "fabs": np.abs, "pow": np.power}


class _Unknown(Exception):
    pass


def tabulate(expr: ir.Expr, values: Mapping[Var, Any]) -> Any:
    """In its own dtypes. None if it has other variables, or anything but plain arithmetic."""
    try:
        with np.errstate(all="ignore"):
            table = _value(expr, values)
    except _Unknown:
        return None
    return np.broadcast_to(table, np.broadcast_shapes(*map(np.shape, values.values())))


def _value(node: ir.Expr, values: Mapping[Var, Any]) -> Any:
    def each(*nodes: ir.Expr) -> list[Any]:
        return [_value(x, values) for x in nodes]

    kind, name = dtypes.as_numpy(ir.dtype_of(node)), isinstance(node, Call) and call_name(node)
    if isinstance(node, Var) and node in values:
        result = values[node]
    elif isinstance(node, tirx.IntImm | tirx.FloatImm):
        result = node.value
    elif type(node) in _BINARY:
        result = _BINARY[type(node)](*each(node.a, node.b))
    elif isinstance(node, tirx.Not | tirx.BitwiseNot):
        result = ~_value(node.a, values)
    elif isinstance(node, tirx.Cast):
        result = _value(node.value, values)
    elif (parts := ir.choice_parts(node)) is not None:
        result = np.where(*each(*parts))
    elif name == "reinterpret":
        result = _value(node.args[0], values).view(kind)
    elif name in _FUNCTIONS:
        result = _FUNCTIONS[name](*(x.astype("float64") for x in each(*node.args)))
    else:
        raise _Unknown
    return np.asarray(result).astype(kind)
