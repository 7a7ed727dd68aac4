"""Turning an expression into a function of a warp.

A scalar comes out with one element for each lane, or just one. A vector has a second axis.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import special
from tvm import tirx
from tvm.ir import Call, StringImm, TensorLoad, Var

from autosched.hardware import Hardware
from autosched.inspection.emulator.machine import Array, Warp
from autosched.inspection.emulator.models import Models, NoModel, lookup
from autosched.intrinsics.calls import llvm_name
from autosched.tir import dtypes, effects, ir

Value = Callable[[Warp], Any]

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.Div: operator.truediv, tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod,
    tirx.Min: np.minimum, tirx.Max: np.maximum, tirx.And: operator.and_, tirx.Or: operator.or_,
    tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.LT: operator.lt, tirx.LE: operator.le,
    tirx.GT: operator.gt, tirx.GE: operator.ge, tirx.BitwiseXor: operator.xor,
    tirx.BitwiseOr: operator.or_, tirx.Mod: np.fmod,
    tirx.BitwiseAnd: operator.and_, tirx.RShift: operator.rshift, tirx.LShift: operator.lshift,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": special.erf, "exp": np.exp, "tanh": np.tanh, "sqrt": np.sqrt, "fabs": np.abs,
    "copysign": np.copysign, "sin": np.sin, "cos": np.cos, "log1p": np.log1p,
    "log": np.log, "rsqrt": lambda x: 1 / np.sqrt(x), "sigmoid": special.expit,
    "fma": lambda a, b, c: a * b + c, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "round": np.rint, "nearbyint": np.rint, "exp2": np.exp2, "isnan": np.isnan, "pow": np.power,
}  # fmt: skip


class Expressions:
    def __init__(self, hardware: Hardware, models: Models) -> None:
        self._hardware, self._models = hardware, models

    def __call__(self, node: ir.Expr) -> Value:
        kind = type(node)
        if kind is Var:
            return lambda warp: warp.values[node]
        if kind in (StringImm, tirx.IntImm, tirx.FloatImm):
            constant = node.value
            if kind is not StringImm and ir.dtype_of(node) not in ("int32", "int64"):
                constant = np.asarray(constant).astype(_typed(node)[0])
            return lambda warp: constant
        if kind in (tirx.And, tirx.Or) and ir.dtype_of(node) == "bool" and ir.loads(node.b):
            sides = self(node.b), lambda warp: np.asarray(kind is tirx.Or)
            return _choice([self(node.a), *sides[:: 1 if kind is tirx.And else -1]], False)
        if kind in _BINARY:
            apply, a, b = _BINARY[kind], self(node.a), self(node.b)
            if kind is tirx.Div and "int" in ir.dtype_of(node):
                apply = _truncated_quotient
            return lambda warp: apply(a(warp), b(warp))
        if kind in (tirx.Not, tirx.BitwiseNot):
            invert, a = np.logical_not if kind is tirx.Not else np.invert, self(node.a)
            return lambda warp: invert(a(warp))
        if kind is tirx.Cast:
            value, to = self(node.value), _typed(node)[0]
            if to.name.startswith("float8"):  # It saturates.
                ends = dtypes.limits(to.name)
                return lambda warp: np.clip(np.asarray(value(warp), "float64"), *ends).astype(to)
            return lambda warp: np.asarray(value(warp)).astype(to)
        if kind is tirx.Select:
            parts = self._condition(node.condition, node), self(node.true_value)
            otherwise = self(node.false_value)
            return lambda warp: np.where(parts[0](warp), parts[1](warp), otherwise(warp))
        if kind is TensorLoad:
            return self._load(node)
        if kind is tirx.Let:
            value, body = self(node.value), self(node.body)
            return lambda warp: warp.values.update({node.var: value(warp)}) or body(warp)
        if kind in (tirx.Broadcast, tirx.Ramp, tirx.Shuffle):
            return self._vector(node)
        if kind is not Call:
            raise NoModel(kind.__name__)
        return self._call(node, effects.call_name(node))

    def table(self, node: ir.Expr) -> Value:
        """Always as an array of (lanes, elements), of its own dtype."""
        value, (kind, count) = self(node), _typed(node)

        def tabulate(warp: Warp) -> Array:
            table = np.empty((warp.lanes, count), kind)
            table[:] = np.asarray(value(warp)).astype(kind).reshape(-1, count)
            return table

        return tabulate

    def accesses(self, buffer: ir.Buffer, indices: Any) -> tuple[list[Value], int, int]:
        """A pointer for each piece that is moved at once, a piece's elements and its alignment."""
        (index,), (kind, in_element) = indices, parsed(ir.element_type(buffer))
        size = kind.itemsize * in_element
        starts, count = [self(index)], _typed(index)[1]
        if isinstance(index, tirx.Ramp) and ir.is_constant(index.stride, 1):
            starts = [self(index.base)]
        elif count > 1:
            starts, count = [_column(self.table(index), n) for n in range(count)], 1

        def pointer(start: Value) -> Value:
            return lambda warp: warp.values[buffer] + np.asarray(start(warp), "int64") * size

        whole = min(count * size, self._hardware.vector_bytes)
        alignment = whole if self._hardware.aligns_vectors else kind.itemsize
        return list(map(pointer, starts)), count * in_element, alignment

    def _load(self, node: TensorLoad) -> Value:
        places, count, alignment = self.accesses(node.source, node.indices)
        dtype, is_scalar = _typed(node)[0].name, _typed(node)[1] == 1

        def load(warp: Warp) -> Array:
            pieces = [place(warp).read(dtype, count, warp.active, alignment) for place in places]
            return pieces[0][:, 0] if is_scalar else np.concatenate(pieces, 1)

        return load

    def _vector(self, node: ir.Expr) -> Value:
        count = _typed(node)[1]
        if isinstance(node, tirx.Broadcast):
            value = self.table(node.value)
            return lambda warp: np.tile(value(warp), count // _typed(node.value)[1])
        if isinstance(node, tirx.Ramp):
            base, stride = self.table(node.base), self.table(node.stride)
            steps = np.arange(count, dtype=_typed(node)[0])
            return lambda warp: base(warp) + stride(warp) * steps
        vectors, picks = list(map(self.table, node.vectors)), list(map(int, node.indices))
        picked = picks if count > 1 else picks[0]
        return lambda warp: np.concatenate([each(warp) for each in vectors], 1)[:, picked]

    def _condition(self, condition: ir.Expr, choice: ir.Expr) -> Value:
        return self.table(condition) if _typed(choice)[1] > 1 else self(condition)

    def _call(self, node: Call, name: str) -> Value:
        if name == "address_of" and not isinstance(node.args[0], Var):
            return self.accesses(node.args[0].source, node.args[0].indices)[0][0]
        if name in ("address_of", "buffer_data"):
            return self(node.args[0])
        if name == "reinterpret":
            return _as_result(node, self.table(node.args[0]), np.ndarray.view)
        if name.startswith("call_llvm"):
            return self._modelled(node, llvm_name(node), node.args[1:])
        if name in ("call_extern", "call_pure_extern", "tvm_call_packed", "func_call"):
            last = -1 if name == "func_call" else None  # Its source.
            return self._modelled(node, node.args[0].value, list(node.args)[1:last])
        arguments = list(map(self, node.args))
        if name == "if_then_else":
            return _choice(arguments, is_vector=_typed(node)[1] > 1)
        if name == "tvm_stack_alloca":
            return lambda warp: {}
        if name == "tvm_storage_sync":
            return lambda warp: None if node.args[0].value == "warp" else warp.meet_block()
        if name == "tvm_warp_shuffle_xor":
            return lambda warp: warp.from_lane_across(arguments[1](warp), arguments[2](warp))
        if name == "handle_add_byte_offset":
            return lambda warp: arguments[0](warp) + arguments[1](warp)
        if name not in _FUNCTIONS:
            raise NoModel(name)
        apply, kind = _FUNCTIONS[name], _typed(node)[0]
        return lambda warp: apply(*(x(warp).astype("float64") for x in arguments)).astype(kind)

    def _modelled(self, node: Call, name: str, given: Any) -> Value:
        model = lookup(name, self._models)
        arguments = [self.table(each) if _is_vector(each) else self(each) for each in given]

        def run(warp: Warp) -> Any:
            return model(warp, *(argument(warp) for argument in arguments))

        return _as_result(node, run, np.ndarray.astype) if _is_vector(node) else run


def _is_vector(node: ir.Expr) -> bool:
    return getattr(getattr(node.ty, "dtype", None), "lanes", 1) > 1


def _typed(node: ir.Expr) -> tuple[Any, int]:
    """The NumPy type of its elements, and their number."""
    return parsed(ir.dtype_of(node))


@cache
def parsed(dtype: str) -> tuple[Any, int]:
    element, _, count = dtype.partition("x")
    return dtypes.as_numpy(element), int(count or 1)


def _as_result(node: ir.Expr, value: Value, convert: Callable[[Array, Any], Array]) -> Value:
    kind, count = _typed(node)
    shape = (-1, count) if count > 1 else (-1,)
    return lambda warp: convert(np.asarray(value(warp)), kind).reshape(shape)


def _column(table: Value, number: int) -> Value:
    return lambda warp: table(warp)[:, number]


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _choice(arguments: list[Value], is_vector: bool) -> Value:
    def choose(warp: Warp) -> Array:
        condition, active, sides = np.asarray(arguments[0](warp), bool), warp.active, []
        for side, mask in zip(arguments[1:], (condition, ~condition), strict=True):
            warp.active = active & mask
            sides.append(side(warp))
        warp.active = active
        return np.where(condition.reshape(-1, 1) if is_vector else condition, *sides)

    return choose
