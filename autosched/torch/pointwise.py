"""Converters for elementwise operators, and for those that make a tensor out of numbers."""

from collections.abc import Callable
from functools import partial, reduce
from math import log
from typing import Any

import numpy as np
import torch
from torch import fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.tir import dtypes
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import (
    SYMBOLIC,
    arguments,
    dtype_name,
    result_dtype,
    result_shape,
    sampled,
)

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_BITWISE = "bitwise_and", "bitwise_or", "bitwise_xor"
_IN_ONE_DTYPE = {
    "maximum.default": "maximum", "minimum.default": "minimum", "atan2.default": "atan2",
    **{f"{x}.{kind}": x for x in _BITWISE for kind in ("Tensor", "Scalar")},
}  # fmt: skip
_DIVISIONS = {
    "div.Tensor_mode": None, "div.Scalar_mode": None, "floor_divide.default": "floor",
    "remainder.Tensor": "floor_mod", "remainder.Scalar": "floor_mod", "fmod.Tensor": "mod",
    "fmod.Scalar": "mod",
}  # fmt: skip
_MOST_FACTORS = 8


def _binary(name: str, importer: GuardedImporter, node: fx.Node) -> Any:
    examples = [each.meta["val"] if isinstance(each, fx.Node) else each for each in node.args]
    compares, operands = name in _COMPARISONS.values(), node.args[:2]
    kind = torch.result_type(*map(sampled, examples[:2])) if compares else node.meta["val"].dtype
    if name == "divide" and node.meta["val"].is_cuda and _has_rounded_reciprocal(examples[1]):
        # As PyTorch does on a GPU, where an exact division is a subroutine.
        name, examples[1] = "multiply", 1 / examples[1]
        operands = operands[0], examples[1]
    dtype, alpha = dtype_name(kind), arguments(node).get("alpha", 1)
    if dtype == "bool" and not compares:
        dtype = "int32"
    elif not compares and not all(_fits(each, kind) for each in (*examples, alpha)):
        dtype = widened(dtype)  # PyTorch does not round a number to a small float.
    left, right = (importer.cast(each, dtype) for each in operands)
    if alpha != 1:
        right = importer.emit(relax.op.multiply, right, importer.cast(alpha, dtype))
    return importer.emit(getattr(relax.op, name), left, right)


def _has_rounded_reciprocal(divisor: Any) -> bool:
    is_number = isinstance(divisor, int | float) and 1e-30 < abs(divisor) < 1e30
    return is_number and abs(np.frexp(divisor)[0]) != 0.5


def _fits(example: Any, dtype: torch.dtype) -> bool:
    if isinstance(example, torch.Tensor):
        return example.dtype == dtype or not example.dtype.is_floating_point
    if not (dtype.is_floating_point and isinstance(example, int | float)):
        return not (dtype.is_floating_point and isinstance(example, SYMBOLIC))
    with np.errstate(over="ignore"):
        return float(dtypes.as_numpy(dtype_name(dtype)).type(example)) == example


def _in_one_dtype(name: str, importer: GuardedImporter, node: fx.Node) -> Any:
    operands = (importer.cast(each, result_dtype(node)) for each in node.args)
    return importer.emit(getattr(relax.op, name), *operands)


def _division(how: str | None, importer: GuardedImporter, node: fx.Node) -> Any:
    how, dtype = how or arguments(node)["rounding_mode"], widened(result_dtype(node))
    a, b = (importer.cast(each, dtype) for each in node.args[:2])
    op, zero, one = relax.op, importer.cast(0, dtype), importer.cast(1, dtype)
    if not dtypes.is_float(dtype):
        if isinstance(node.args[1], fx.Node):
            a, b = _without_traps(importer, a, b, dtype)
        elif node.args[1] in (0, -1):
            raise NotImplementedError(f"an integer division by {node.args[1]} is not supported")
        name = {"trunc": "divide", "floor": "floor_divide"}.get(how, how)
        return importer.emit(getattr(op, name), a, b)
    if how in (None, "trunc"):
        return importer.emit(op.trunc, a / b) if how else importer.emit(op.divide, a, b)
    # By way of the exact remainder, since a rounded quotient may be a whole number too soon.
    rest = importer.emit(op.mod, a, b)
    if how == "mod":
        return rest
    wraps = op.logical_and(op.not_equal(rest, zero), op.logical_xor(rest < zero, b < zero))
    if how == "floor_mod":
        return importer.emit(op.where, wraps, rest + b, rest)
    whole = op.round((a - rest) / b) - op.where(wraps, one, zero)
    return importer.emit(op.where, op.equal(b, zero), a / b, whole)


def _without_traps(importer: GuardedImporter, a: Any, b: Any, dtype: str) -> tuple[Any, Any]:
    """A CPU stops the process at a division by 0, or of the lowest integer by -1."""
    op, zero, one = relax.op, importer.cast(0, dtype), importer.cast(1, dtype)
    is_zero = importer.emit(op.equal, b, zero)
    importer.check(importer.cast(is_zero, "int32"), range(1), "an integer is divided by zero")
    b = importer.emit(op.where, is_zero, one, b)
    if dtype.startswith("u"):
        return a, b
    negates = importer.emit(op.equal, b, importer.cast(-1, dtype))
    return op.where(negates, zero - a, a), op.where(negates, one, b)


def _power(importer: GuardedImporter, node: fx.Node) -> Any:
    (base, power), dtype = node.args, result_dtype(node)
    if isinstance(power, fx.Node) and not dtypes.is_float(dtype):
        raise NotImplementedError("integers as exponents of integers are not supported")
    if power in (2, 3) and dtypes.is_float(dtype):
        return importer.emit(relax.op.power, *(importer.cast(x, dtype) for x in node.args))
    x, one = importer.cast(base, widened(dtype)), importer.cast(1, widened(dtype))
    if power in (0.5, -0.5):
        return importer.emit(relax.op.sqrt if power > 0 else relax.op.rsqrt, x)
    if power == 0:
        return importer.emit(relax.op.ones_like, x)
    if power in range(-2, _MOST_FACTORS + 1) or not dtypes.is_float(dtype):
        product = reduce(partial(importer.emit, relax.op.multiply), [x] * abs(int(power)))
        return product if power > 0 else importer.emit(relax.op.divide, one, product)
    return importer.emit(relax.op.power, x, importer.cast(power, widened(dtype)))


def _rounding(op: Callable[..., Any], importer: GuardedImporter, node: fx.Node) -> Any:
    x = importer.env[node.args[0]]
    return importer.emit(op, x) if dtypes.is_float(result_dtype(node)) else x


def _logarithm(base: int, importer: GuardedImporter, node: fx.Node) -> Any:
    wide = widened(result_dtype(node))
    natural = importer.emit(relax.op.log, importer.cast(node.args[0], wide))
    return importer.emit(relax.op.divide, natural, importer.cast(log(base), wide))


def _log1p(importer: GuardedImporter, node: fx.Node) -> Any:
    x, one = (importer.cast(each, result_dtype(node)) for each in (node.args[0], 1))
    return importer.emit(relax.op.log, importer.emit(relax.op.add, x, one))


def _expm1(importer: GuardedImporter, node: fx.Node) -> Any:
    x, one = (importer.cast(each, result_dtype(node)) for each in (node.args[0], 1))
    return importer.emit(relax.op.subtract, importer.emit(relax.op.exp, x), one)


def _softplus(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    options = float(named["beta"]), float(named["threshold"])
    return importer.emit(relax.op.nn.softplus, importer.env[named["self"]], *options)


def _clamp(importer: GuardedImporter, node: fx.Node) -> Any:
    named, dtype = arguments(node), result_dtype(node)
    result = importer.cast(named["self"], dtype)
    for op, bound in ((relax.op.maximum, named["min"]), (relax.op.minimum, named["max"])):
        result = result if bound is None else importer.emit(op, result, importer.cast(bound, dtype))
    return result


def _choice(importer: GuardedImporter, node: fx.Node) -> Any:
    sides = (importer.cast(each, result_dtype(node)) for each in node.args[1:])
    return importer.emit(relax.op.where, importer.env[node.args[0]], *sides)


def _arange(importer: GuardedImporter, node: fx.Node) -> Any:
    """TVM miscounts when it steps down, or by fractions."""
    named, result = arguments(node), node.meta["val"]
    start, step = named.get("start", 0), named.get("step", 1)
    is_plain = all(isinstance(x, int) for x in (start, named["end"], step)) and step > 0
    if is_plain or node.all_input_nodes:
        return importer._arange(node)
    exact = "float64" if result.dtype.is_floating_point else "int64"
    counts = importer.cast(importer.emit(relax.op.arange, 0, len(result), 1, "int64"), exact)
    steps = importer.emit(relax.op.multiply, counts, importer.cast(step, exact))
    return importer.emit(relax.op.add, steps, importer.cast(start, exact))


def _filled(argument: str | None, importer: GuardedImporter, node: fx.Node) -> Any:
    """With that argument, or else with zeros."""
    value = importer.cast(arguments(node)[argument] if argument else 0, result_dtype(node))
    return importer.emit(relax.op.full, result_shape(node), value)


def _copy(importer: GuardedImporter, node: fx.Node) -> Any:
    value = importer.cast(node.args[1], result_dtype(node))
    return importer.emit(relax.op.broadcast_to, value, result_shape(node))


def _same(importer: GuardedImporter, node: fx.Node) -> Any:
    return importer.env[node.args[0]]


CONVERTERS: dict[str, Converter] = {
    **{
        f"{theirs}.{kind}": partial(_binary, ours)
        for theirs, ours in (_ARITHMETIC | _COMPARISONS).items()
        for kind in ("Tensor", "Scalar")
    },
    **{name: partial(_in_one_dtype, op) for name, op in _IN_ONE_DTYPE.items()},
    **{name: partial(_division, how) for name, how in _DIVISIONS.items()},
    **{
        f"{name}.default": partial(_rounding, getattr(relax.op, name))
        for name in ("ceil", "floor", "round", "trunc")
    },
    **dict.fromkeys(("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"), _power),
    **dict.fromkeys(("clamp.default", "clamp.Tensor"), _clamp),
    **dict.fromkeys(("clone.default", "_to_copy.default", "lift_fresh_copy.default"), _same),
    **dict.fromkeys(("full.default", "full_like.default"), partial(_filled, "fill_value")),
    **dict.fromkeys(
        ("empty.memory_format", "empty_strided.default", "empty_permuted.default"),
        partial(_filled, None),
    ),
    "scalar_tensor.default": partial(_filled, "s"),
    "log2.default": partial(_logarithm, 2),
    "log10.default": partial(_logarithm, 10),
    "log1p.default": _log1p,
    "expm1.default": _expm1,
    "softplus.default": _softplus,
    "where.self": _choice,
    "arange.start_step": _arange,
    "copy.default": _copy,
}
