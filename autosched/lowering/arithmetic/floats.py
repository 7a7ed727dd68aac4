"""Operations on floats that a target lacks, or that TVM would generate wrongly."""

import struct
from math import inf, isfinite

import numpy as np
from tvm import tirx
from tvm.ir import Call

from autosched.hardware import Hardware
from autosched.tir import dtypes, effects, ir

ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_FUNCTIONS = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign", "cos", "cosh",
    "erf", "exp", "exp10", "exp2", "fabs", "floor", "fma", "fmod", "hypot", "isnan", "log", "log10",
    "log1p", "log2", "nearbyint", "pow", "round", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan",
    "tanh", "trunc",
})  # fmt: skip
_PRINTED_DECIMALS = 15


def in_float32(body: ir.Stmt, hardware: Hardware) -> ir.Stmt:
    """Small floats have no functions but float32's, and few targets have arithmetic on them. Each
    result is rounded, as are their constants."""
    native = {"cuda": ("float16", "bfloat16")}.get(hardware.kind, ("float16",))

    def widened(expr: ir.Expr) -> ir.Expr:
        return tirx.Cast(ir.with_element(expr, "float32"), expr) if is_small(expr) else expr

    def respelt(node: ir.Expr) -> ir.Expr:
        dtype = ir.dtype_of(node)
        if isinstance(node, tirx.FloatImm):
            return _rounded(node) if is_small(node) else node
        if isinstance(node, tirx.Div) and _is_times_zero(node.b):
            # TVM's passes refuse a division by zero. This divisor can only be that, or NaN.
            infinity = ir.constant_like(wide := widened(node.b), inf)
            signed = Call("tirx.copysign", [infinity, wide], ret_ty=wide.ty)
            return respelt(tirx.Mul(node.a, ir.cast(dtype, tirx.Add(signed, wide))))
        if isinstance(node, tirx.Cast):
            if dtype.startswith("bool") and dtypes.is_float(ir.dtype_of(node.value)):
                return tirx.NE(wide := widened(node.value), ir.constant_like(wide, 0))
            ends = {ir.element_of(node), ir.element_of(node.value)}
            lacking = ends - {*native, "float64"} if hardware.kind == "cuda" else ends - {*native}
            has_way = not any(each.startswith(("bool", "bfloat16", "float8")) for each in lacking)
            if has_way or "float32" in ends or len(ends) == 1 or not is_small_either(node):
                return node
            return tirx.Cast(dtype, tirx.Cast(ir.with_element(node, "float32"), node.value))
        if isinstance(node, Call):
            if effects.call_name(node) not in _FUNCTIONS or not is_small(node.args[0]):
                return node
            result = ir.with_element(node, "float32") if is_small(node) else dtype
            wide = Call(node.op, list(map(widened, node.args)), ret_ty=result)
        elif is_small(node.a) and ir.element_of(node.a) not in native:
            wide = type(node)(widened(node.a), widened(node.b))
        else:
            return node
        return tirx.Cast(dtype, wide) if is_small(node) else wide

    return ir.rewrite(body, (*ARITHMETIC, *ir.COMPARISONS, tirx.Cast, tirx.FloatImm, Call), respelt)


def for_code_generators(body: ir.Stmt, hardware: Hardware) -> ir.Stmt:
    """TVM's for LLVM makes `!=` false for a NaN. Its one for CUDA misprints some constants, and
    knows no fma."""

    def unordered(test: ir.Expr) -> ir.Expr:
        return tirx.Not(tirx.EQ(test.a, test.b)) if dtypes.is_float(ir.dtype_of(test.a)) else test

    def printable(constant: ir.Expr) -> ir.Expr:
        value = constant.value
        if not isfinite(value) and ir.dtype_of(constant).startswith(("bfloat16", "float8")):
            return tirx.Cast(ir.dtype_of(constant), tirx.FloatImm("float32", value))
        is_misprinted = abs(round(value, _PRINTED_DECIMALS) - value) > 0
        if ir.dtype_of(constant) != "float64" or not is_misprinted:
            return constant
        bits = tirx.const(*struct.unpack("q", struct.pack("d", value)), "int64")
        return tirx.call_pure_extern("float64", "__longlong_as_double", bits)

    def named(call: ir.Expr) -> ir.Expr:
        is_fma = effects.call_name(call) == "fma"
        return tirx.call_pure_extern(ir.dtype_of(call), "fma", *call.args) if is_fma else call

    if hardware.kind == "cuda":
        body = ir.rewrite(body, tirx.Cast, _shifted_up)
        return ir.rewrite(ir.rewrite(body, tirx.FloatImm, printable), Call, named)
    return ir.rewrite(body, tirx.NE, unordered)


def _shifted_up(cast: ir.Expr) -> ir.Expr:
    """Widens a bfloat16 in the low half of a word by one shift, where a cast takes two steps."""
    half = cast.value
    if (ir.dtype_of(cast), ir.dtype_of(half)) != ("float32", "bfloat16"):
        return cast
    is_recast = isinstance(half, Call) and effects.call_name(half) == "reinterpret"
    bits = half.args[0] if is_recast else None
    if not (isinstance(bits, tirx.Cast) and ir.dtype_of(bits.value) == "uint32"):
        return cast
    return tirx.reinterpret("float32", bits.value << tirx.const(16, "uint32"))


def is_small_either(cast: ir.Expr) -> bool:
    return is_small(cast) or is_small(cast.value)


def is_small(expr: ir.Expr) -> bool:
    dtype = ir.dtype_of(expr)
    return dtype.startswith(("float16", "bfloat16", "float8"))


def _is_times_zero(expr: ir.Expr) -> bool:
    if isinstance(expr, tirx.Cast):
        return _is_times_zero(expr.value)
    if isinstance(expr, tirx.Mul):
        return _is_times_zero(expr.a) or _is_times_zero(expr.b)
    return isinstance(expr, tirx.FloatImm) and not expr.value


def _rounded(constant: ir.Expr) -> ir.Expr:
    """TVM keeps all the digits that were written, and may use them."""
    dtype = ir.dtype_of(constant)
    with np.errstate(over="ignore"):
        value = float(np.asarray(constant.value).astype(dtypes.as_numpy(dtype)))
    return tirx.FloatImm(dtype, value) if abs(value - constant.value) > 0 else constant
