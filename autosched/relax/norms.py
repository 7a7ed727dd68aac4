"""Norms, variances and searches for an extreme."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import tirx
from tvm.ir import Call

from autosched.graph import Value
from autosched.graph.nodes import widened
from autosched.graph.statistics import Moments, moments, position_of_extreme, stays_on_chip
from autosched.relax.operators import dtype_of, name_of, shape_of
from autosched.tir import dtypes, ir

if TYPE_CHECKING:
    from autosched.relax.translating import Translation


def translation(call: Call) -> Callable[[Translation, Call], Any] | None:
    name = name_of(call)
    if name == "variance":
        return _variance if dtypes.is_float(dtype_of(call)) else None
    if name in ("argmax", "argmin"):
        return _position
    return _grouped_norm if name in ("nn.group_norm", "nn.instance_norm") else None


def mean_beside_variance(known: Translation, call: Call) -> Value | None:
    """The variance of the same rows has worked it out."""
    others = (known.exprs[user] for user in known.users[call.args[0]])
    twins = (x for x in others if name_of(x) == "variance" and translation(x))
    if all(reduced_axes(each) != reduced_axes(call) for each in twins):
        return None
    return _as_result(known, call, _moments(known, call).mean)


def long_layer_norm(known: Translation, call: Call) -> Value | None:
    """TVM's form would read such rows three times, and keep each to one block."""
    x, gain, shift = (known[each] for each in call.args)
    rank, attrs = len(x.shape), call.attrs
    reduced = [int(axis) % rank for axis in attrs.axes]
    if stays_on_chip(x, reduced):
        return None
    found, wide = moments(known.graph, "layer_norm", x, reduced), widened(x.dtype)

    def element(*at: ir.Expr) -> ir.Expr:
        row, own = [at[n] for n in range(rank) if n not in reduced], [at[n] for n in reduced]
        value = _normalised(x(*at), found, row, attrs.epsilon)
        value = value * ir.cast(wide, gain(*own)) if attrs.scale else value
        return value + ir.cast(wide, shift(*own)) if attrs.center else value

    return known.graph.compute("layer_norm", x.shape, x.dtype, element)


def _grouped_norm(known: Translation, call: Call) -> Value:
    """TVM's variance cancels."""
    graph, attrs, (given, gain, shift) = known.graph, call.attrs, (known[x] for x in call.args)
    rank, wide = len(given.shape), widened(given.dtype)
    channel, reduced = int(attrs.channel_axis) % rank, sorted(int(n) % rank for n in attrs.axes)
    kept = [n for n in range(rank) if n != channel and n not in reduced]
    x = graph.permute(given, order := [*kept, channel, *reduced])
    channels = given.shape[channel]
    groups = int(attrs.num_groups) if name_of(call) == "nn.group_norm" else channels
    rows, columns = [*x.shape[: len(kept)], groups], [channels // groups, *x.shape[len(kept) + 1 :]]
    grouped, cut = graph.reshape(x, [*rows, *columns]), len(rows)
    found = moments(graph, "norm", grouped, range(cut, cut + len(columns)))

    def element(*at: ir.Expr) -> ir.Expr:
        own = at[cut - 1] * columns[0] + at[cut]
        value = _normalised(grouped(*at), found, at[:cut], attrs.epsilon)
        value = value * ir.cast(wide, gain(own)) if attrs.scale else value
        return value + ir.cast(wide, shift(own)) if attrs.center else value

    result = graph.reshape(graph.compute("norm", grouped.shape, given.dtype, element), x.shape)
    return graph.permute(result, [order.index(n) for n in range(rank)])


def _normalised(x: ir.Expr, found: Moments, row: Sequence[ir.Expr], epsilon: float) -> ir.Expr:
    return (x - found.mean(*row)) * tirx.rsqrt(found.variance(*row) + ir.constant_like(x, epsilon))


def _variance(known: Translation, call: Call) -> Value:
    return _as_result(known, call, _moments(known, call).variance)


def _moments(known: Translation, call: Call) -> Moments:
    if (key := (call.args[0], reduced_axes(call))) not in known.moments:
        known.moments[key] = moments(known.graph, "variance", known[key[0]], key[1])
    return known.moments[key]


def _position(known: Translation, call: Call) -> Value:
    kind = tirx.Max if name_of(call) == "argmax" else tirx.Min
    found = position_of_extreme(known.graph, known[call.args[0]], reduced_axes(call), kind)
    return _as_result(known, call, found)


def reduced_axes(call: Call) -> tuple[int, ...]:
    rank, given = len(shape_of(call.args[0])), call.attrs.axis
    axes = range(rank) if given is None else given if isinstance(given, Sequence) else [given]
    return tuple(sorted(int(axis) % rank for axis in axes))


def _as_result(known: Translation, call: Call, rows: Value) -> Value:
    """With the call's dtype, and the axes of extent 1 that it keeps."""
    value = known.graph.reshape(rows, shape_of(call))
    return known.graph.compute(name_of(call), value.shape, dtype_of(call), value)
