"""Evaluating a TVM expression with NumPy, at many points at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import special
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched import dtypes, ir
from autosched.reference import estimates
from autosched.reference.estimates import Array, Estimate, working_type
from autosched.reference.hazards import division_by_zero, out_of_bounds
from autosched.reference.windows import gather


class Unsupported(Exception):
    """It cannot be evaluated with arrays."""


_COMPARISONS = {
    tirx.EQ: np.equal, tirx.NE: np.not_equal, tirx.LT: np.less,
    tirx.LE: np.less_equal, tirx.GT: np.greater, tirx.GE: np.greater_equal,
}  # fmt: skip
_ON_INTEGERS: dict[type, Callable[..., Array]] = {
    tirx.Add: np.add, tirx.Sub: np.subtract, tirx.Mul: np.multiply,
    tirx.Div: lambda a, b: (a - np.fmod(a, b)) // b, tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide, tirx.FloorMod: np.mod,
    tirx.Min: np.minimum, tirx.Max: np.maximum,
    tirx.And: np.logical_and, tirx.Or: np.logical_or,
    tirx.BitwiseAnd: np.bitwise_and, tirx.BitwiseOr: np.bitwise_or, tirx.BitwiseXor: np.bitwise_xor,
    tirx.LShift: np.left_shift, tirx.RShift: np.right_shift,
}  # fmt: skip
_EXACT: dict[str, Callable[..., Array]] = {
    "fabs": np.abs, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "nearbyint": np.rint,
}  # fmt: skip
_RELATIVE: dict[str, Callable[..., Array]] = {
    "exp": np.exp, "exp2": np.exp2, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power, "sigmoid": special.expit, "cosh": np.cosh,
}  # fmt: skip
# Libraries compute these to a few units of 1 near their zeros.
_ABSOLUTE: dict[str, Callable[..., Array]] = {
    "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p, "erf": special.erf,
    "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "sinh": np.sinh, "atan": np.arctan,
}  # fmt: skip
_LIBRARY_UNITS = 8
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def calls_library(root: ir.Stmt) -> bool:
    """Whether it calls a function that makes fractions of whole numbers, as exp does."""
    return any(_name_of(call) in _RELATIVE | _ABSOLUTE for call in ir.find(root, Call))


def _name_of(call: Call) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


@dataclass(frozen=True)
class Points:
    """A box of iterations: each loop's range lies along one axis of the arrays."""

    ranges: Mapping[Var, slice]
    buffers: Mapping[ir.Buffer, Estimate]
    whole_numbers: bool
    bound: Mapping[Var, Estimate] | None = None
    taken: tuple[Array, ...] = ()
    """The conditions under which the expression is reached. Elsewhere it can do no harm."""

    def evaluate(self, expr: ir.Expr) -> Estimate:
        kind, dtype = type(expr), ir.dtype_of(expr)
        if "x" in dtype:
            raise Unsupported("a vector")
        if kind in (tirx.IntImm, tirx.FloatImm):
            written = np.asarray(expr.value).astype(dtypes.as_numpy(dtype))
            return Estimate(written.astype(working_type(dtype)))
        if kind is Var:
            return self._variable(expr, dtype)
        if kind is TensorLoad:
            return self._load(expr, dtype)
        if kind is tirx.Cast:
            return self.convert(self.evaluate(expr.value), ir.dtype_of(expr.value), dtype)
        if kind is tirx.Select:
            return self._choose(expr.condition, expr.true_value, expr.false_value)
        if kind is Call:
            return self._call(expr, dtype)
        if kind is tirx.Let:
            bound = {**(self.bound or {}), expr.var: self.evaluate(expr.value)}
            return replace(self, bound=bound).evaluate(expr.body)
        if kind in (tirx.Not, tirx.BitwiseNot):
            inner = self.evaluate(expr.a)
            return estimates.discrete(np.invert(inner.value), inner)
        if kind in _COMPARISONS:
            return estimates.compare(
                self.evaluate(expr.a), self.evaluate(expr.b), _COMPARISONS[kind]
            )
        if kind in _ON_INTEGERS:
            a, reached = self.evaluate(expr.a), self
            if kind in (tirx.And, tirx.Or):
                reached = self.where(a.value if kind is tirx.And else ~a.value)
            b = reached.evaluate(expr.b)
            if kind in _DIVISIONS and not dtypes.is_float(dtype) and self._met(b.value == 0).any():
                raise division_by_zero(expr.b)
            return self.binary(kind, a, b, dtype)
        raise Unsupported(kind.__name__)

    def binary(self, kind: type, a: Estimate, b: Estimate, dtype: str) -> Estimate:
        if not dtypes.is_float(dtype):
            value = np.asarray(_ON_INTEGERS[kind](a.value, b.value), working_type(dtype))
            return estimates.discrete(value, a, b)
        if kind in (tirx.Min, tirx.Max):
            return estimates.by_corners(_ON_INTEGERS[kind], a, b)
        if kind in (tirx.Add, tirx.Sub):
            result = estimates.add(a, b, _ON_INTEGERS[kind])
        elif kind is tirx.Mul:
            result = estimates.multiply(a, b)
        elif kind is tirx.Div:
            result = estimates.divide(a, b)
        else:
            raise Unsupported(f"{kind.__name__} of floats")
        return estimates.rounded(result, dtype, self.whole_numbers, units=2)

    def convert(self, given: Estimate, source: str, dtype: str) -> Estimate:
        if dtypes.is_float(dtype):
            widened = Estimate(np.asarray(given.value, "float64"), given.error)
            if dtypes.holds(dtype, source):
                return widened
            return estimates.rounded(widened, dtype, self.whole_numbers)
        if dtype == "bool":
            return estimates.compare(given, Estimate(np.asarray(0)), np.not_equal)
        if not dtypes.is_float(source):
            return estimates.discrete(given.value.astype(working_type(dtype)), given)
        whole = estimates.by_corners(np.trunc, given)
        low, high = dtypes.limits(dtype)
        fits = (whole.value >= low) & (whole.value <= high)
        return Estimate(
            whole.value.astype(working_type(dtype)), np.where(fits, whole.slack, np.inf)
        )

    def _choose(self, condition: ir.Expr, taken: ir.Expr, other: ir.Expr) -> Estimate:
        holds = self.evaluate(condition)
        sides = self.where(holds.value).evaluate(taken), self.where(~holds.value).evaluate(other)
        return estimates.choose(holds, *sides)

    def where(self, condition: Array) -> "Points":
        return replace(self, taken=(*self.taken, condition))

    def _met(self, faults: Array) -> Array:
        return reduce(np.logical_and, self.taken, faults) if faults.any() else faults

    def _variable(self, var: Var, dtype: str) -> Estimate:
        if self.bound and var in self.bound:
            return self.bound[var]
        if var in self.buffers:
            return Estimate(np.asarray(self.buffers[var].value).astype(working_type(dtype)))
        if var not in self.ranges:
            raise Unsupported(f"variable {var.name}")
        shape = [-1 if each.same_as(var) else 1 for each in self.ranges]
        span = self.ranges[var]
        return Estimate(np.arange(span.start, span.stop, dtype=dtype).reshape(shape))

    def _load(self, load: TensorLoad, dtype: str) -> Estimate:
        if load.source not in self.buffers:
            raise Unsupported(f"buffer {load.source.name}")
        held, indices = self.buffers[load.source], list(load.indices)
        plain = all(isinstance(index, Var) and index in self.ranges for index in indices)
        if plain and len(set(indices)) == len(indices) and self._within(indices, held.value.shape):
            value, error = held.map(lambda array: self._view(array, indices))
            return Estimate(value.astype(working_type(dtype), copy=False), error)
        places = [self.evaluate(index) for index in indices]
        at = [self.inside(load, axis, place) for axis, place in enumerate(places)]
        if not held.value.size:
            return Estimate(np.zeros((), working_type(dtype)))
        value, error = held.map(lambda array: gather(array, at))
        result = estimates.discrete(value.astype(working_type(dtype), copy=False), *places)
        return result if error is None else Estimate(result.value, error + result.slack)

    def inside(self, load: TensorLoad, axis: int, place: Estimate) -> Array:
        """Both sides of a condition are evaluated, so the side not taken may be out of bounds."""
        index, extent = np.asarray(place.value).astype("int64"), int(load.source.shape[axis])
        if index.min() >= 0 and index.max() < extent:
            return index
        if (faults := self._met((index < 0) | (index >= extent))).any():
            seen = np.broadcast_to(index, faults.shape)[faults]
            worst = seen.max() if seen.max() >= extent else seen.min()
            raise out_of_bounds(load.source, axis, load.indices[axis], int(worst))
        return np.clip(index, 0, extent - 1)

    def _within(self, indices: list[Var], shape: tuple[int, ...]) -> bool:
        return all(self.ranges[var].stop <= n for var, n in zip(indices, shape, strict=True))

    def _view(self, array: Array, indices: list[Var]) -> Array:
        """Indexed by loops alone, a buffer needs only slicing and turning."""
        position = {var: n for n, var in enumerate(indices)}
        piece = array[(*(self.ranges[var] for var in indices), ...)]
        piece = piece.transpose([position[var] for var in self.ranges if var in position])
        return piece[(*(slice(None) if var in position else None for var in self.ranges), ...)]

    def _call(self, call: Call, dtype: str) -> Estimate:
        name = _name_of(call)
        if name not in {"if_then_else", "likely", *_EXACT, *_RELATIVE, *_ABSOLUTE}:
            raise Unsupported(name)
        if name == "if_then_else":
            return self._choose(*call.args)
        inputs = [self.evaluate(argument) for argument in call.args]
        if name == "likely":
            return inputs[0]
        if name in _EXACT:
            return estimates.by_corners(_EXACT[name], *inputs)
        result = estimates.by_corners((_RELATIVE | _ABSOLUTE)[name], *inputs)
        floor = _LIBRARY_UNITS * estimates.unit(dtype) * (name in _ABSOLUTE)
        result = Estimate(result.value, result.slack + floor)
        return estimates.rounded(result, dtype, whole_numbers=False, units=_LIBRARY_UNITS)
