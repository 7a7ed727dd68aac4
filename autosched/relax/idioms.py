"""Calls that have a better formula, given what their arguments are made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import isclose, log
from typing import TYPE_CHECKING, Any

from tvm import tirx
from tvm.ir import Call

from autosched.graph import Value, functions
from autosched.relax import norms
from autosched.relax.operators import dtype_of, name_of, shape_of
from autosched.tir import ir

if TYPE_CHECKING:
    from autosched.relax.translating import Translation


def find_idiom(known: Translation, call: Call) -> Value | None:
    idiom = _IDIOMS.get(name_of(call))
    return idiom(known, call) if idiom else None


def softplus(known: Translation, call: Call) -> Value:
    beta, threshold, dtype = call.attrs.beta, call.attrs.threshold, dtype_of(call)

    def element(x: ir.Expr) -> ir.Expr:
        scaled = x * ir.constant_like(x, beta)
        value = functions.softplus(scaled, dtype, known.is_gpu) * ir.constant_like(x, 1 / beta)
        is_over = scaled > ir.constant_like(x, threshold)
        return value if _is_saturated(call) else tirx.Select(is_over, x, value)

    return _mapped(known, call, "softplus", call.args[0], element)


def _is_saturated(softplus: Any) -> bool:
    """Whether its threshold makes no difference."""
    return softplus.attrs.threshold >= functions.SATURATED and dtype_of(softplus) != "float64"


def _log1p(known: Translation, call: Call) -> Value | None:
    total = _made_by(known, call.args[0], "add")
    if total is None or _number(known, total.args[1]) != 1:
        return None
    return _mapped(known, call, "log1p", total.args[0], tirx.log1p)


def _expm1(known: Translation, call: Call) -> Value | None:
    power, dtype = _made_by(known, call.args[0], "exp"), dtype_of(call)
    if power is None or _number(known, call.args[1]) != 1:
        return None
    return _mapped(known, call, "expm1", power.args[0], lambda x: functions.expm1(x, dtype))


def _logarithm(known: Translation, call: Call) -> Value | None:
    """To base 2 or 10, whose powers must give whole numbers."""
    natural, unit = _made_by(known, call.args[0], "log"), _number(known, call.args[1])
    for base, function in ((2, tirx.log2), (10, tirx.log10)):
        if natural is not None and isclose(unit or 0, log(base), rel_tol=1e-7):
            return _mapped(known, call, f"log{base}", natural.args[0], function)
    return None


def _mish(known: Translation, call: Call) -> Value | None:
    inner = _made_by(known, call.args[0], "nn.softplus")
    if inner is None or inner.attrs.beta != 1 or not _is_saturated(inner):
        return None
    formula = partial(functions.tanh_of_softplus, dtype=dtype_of(call), is_gpu=known.is_gpu)
    return _mapped(known, call, "mish", inner.args[0], formula)


_IDIOMS: dict[str, Callable[[Translation, Call], Value | None]] = {
    "log": _log1p,
    "subtract": _expm1,
    "divide": _logarithm,
    "tanh": _mish,
    "mean": norms.mean_beside_variance,
    "nn.layer_norm": norms.long_layer_norm,
}


def _made_by(known: Translation, expr: Any, name: str) -> Any:
    return made if name_of(made := known.exprs.get(expr)) == name else None


def _number(known: Translation, expr: Any) -> float | None:
    value = known[expr].expr
    return float(value.value) if isinstance(value, tirx.FloatImm) else None


def _mapped(
    known: Translation, call: Call, name: str, source: Any, function: Callable[[ir.Expr], ir.Expr]
) -> Value:
    x = known[source]
    return known.graph.compute(name, shape_of(call), dtype_of(call), lambda *at: function(x(*at)))
