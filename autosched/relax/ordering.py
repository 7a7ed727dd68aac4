"""Operators whose results depend on the order of a row: running sums and products, and sorts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tvm import tirx
from tvm.ir import Call

from autosched.graph import Value
from autosched.graph.nodes import widened
from autosched.graph.sorting import sorted_along
from autosched.relax.operators import dtype_of, name_of, shape_of
from autosched.tir import dtypes, ir

if TYPE_CHECKING:
    from autosched.relax.translating import Translation

_SCANS = {"cumsum": (tirx.Add, 0), "cumprod": (tirx.Mul, 1)}
_SORTED_DTYPES = "int32", "int64", "float32", "float64"
"""Given some others, TVM's own top-k writes past its results."""


def translation(call: Call) -> Callable[[Translation, Call], Any] | None:
    if name_of(call) in _SCANS:
        return _scan if dtype_of(call) != "bool" else None
    if name_of(call) in ("sort", "argsort", "topk"):
        return _sort if shape_of(call.args[0]) and dtype_of(call.args[0]) != "uint64" else None
    return None


def _scan(known: Translation, call: Call) -> Value:
    graph, (kind, neutral), dtype = known.graph, _SCANS[name_of(call)], dtype_of(call)
    x = graph.reshape(known[call.args[0]], shape_of(call))
    axis = int(call.attrs.axis or 0) % len(x.shape)

    def term(*at: ir.Expr) -> ir.Expr:
        if not call.attrs.exclusive:
            return x(*at)
        earlier = ir.cast(widened(dtype), x(*at[:axis], at[axis] - 1, *at[axis + 1 :]))
        return tirx.if_then_else(at[axis] > 0, earlier, ir.constant_like(earlier, neutral))

    return graph.scanned(name_of(call), graph.compute("cast", x.shape, dtype, term), axis, kind)


def _sort(known: Translation, call: Call) -> Any:
    graph, name, attrs, x = known.graph, name_of(call), call.attrs, known[call.args[0]]
    axis, is_top = int(attrs.axis) % len(x.shape), name == "topk"
    kept = int(attrs.k) if is_top and int(attrs.k) > 0 else x.shape[axis]
    ascending = not (attrs.largest if is_top else attrs.descending)
    wide = next(each for each in _SORTED_DTYPES if dtypes.holds(each, x.dtype))
    given = x if wide == x.dtype else graph.compute("cast", x.shape, wide, x)
    values, places = sorted_along(graph, given, axis, kept, ascending)
    values = graph.compute("cast", values.shape, x.dtype, values)
    if name == "sort":
        return values
    places = graph.compute("cast", places.shape, str(attrs.dtype), places)
    wanted = str(attrs.ret_type) if is_top else "indices"
    return {"values": values, "indices": places, "both": [values, places]}[wanted]
