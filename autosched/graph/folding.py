"""Working out, with NumPy and ahead of time, what depends on the weights alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name

_BINARY: dict[type, Callable[..., Any]] = {
    tirx.Add: np.add, tirx.Sub: np.subtract, tirx.Mul: np.multiply, tirx.Div: np.divide,
    tirx.FloorDiv: np.floor_divide, tirx.FloorMod: np.mod, tirx.Min: np.minimum,
    tirx.Max: np.maximum, tirx.EQ: np.equal, tirx.NE: np.not_equal, tirx.LT: np.less,
    tirx.LE: np.less_equal, tirx.GT: np.greater, tirx.GE: np.greater_equal,
    tirx.And: np.logical_and, tirx.Or: np.logical_or,
}  # fmt: skip
_CALLS: dict[str, Callable[..., Any]] = {
    "if_then_else": np.where, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp,
    "log": np.log, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "pow": np.power, "exp2": np.exp2,
}  # fmt: skip
_OTHERS = (Var, TensorLoad, tirx.IntImm, tirx.FloatImm, tirx.Cast, tirx.Select, tirx.Not)


def can_evaluate(value: ir.Expr) -> bool:
    def is_known(part: ir.Expr) -> bool:
        if isinstance(part, tirx.Div):
            return dtypes.is_float(ir.dtype_of(part))
        if isinstance(part, Call):
            return call_name(part) in _CALLS
        return type(part) in _BINARY or isinstance(part, _OTHERS)

    return all(map(is_known, ir.find(value, Expr)))


def evaluate(value: ir.Expr, axes: Sequence[Axis], arrays: Mapping[ir.Buffer, Any]) -> Any:
    shape = [axis.extent for axis in axes]
    grid = dict(zip((x.var for x in axes), np.indices(shape, "int32", sparse=True), strict=True))

    def result(expr: ir.Expr) -> Any:
        if isinstance(expr, Var):
            return grid[expr]
        if isinstance(expr, TensorLoad):
            array = arrays[expr.source].reshape(ir.shape_of(expr.source))
            # Both sides of a choice are worked out, and the one not taken may be out of bounds.
            pairs = zip(expr.indices, array.shape, strict=True)
            found = array[tuple(np.clip(result(index), 0, n - 1) for index, n in pairs)]
        elif isinstance(expr, tirx.IntImm | tirx.FloatImm):
            found = expr.value
        elif isinstance(expr, tirx.Cast):
            found = result(expr.value)
        elif isinstance(expr, tirx.Not):
            found = np.logical_not(result(expr.a))
        elif isinstance(expr, Call):
            found = _CALLS[call_name(expr)](*map(result, expr.args))
        elif isinstance(expr, tirx.Select):
            found = np.where(*map(result, ir.choice_parts(expr) or ()))
        else:
            found = _BINARY[type(expr)](result(expr.a), result(expr.b))
        return np.asarray(found).astype(dtypes.as_numpy(ir.dtype_of(expr)), copy=False)

    with np.errstate(all="ignore"):
        return np.broadcast_to(result(value), shape)
