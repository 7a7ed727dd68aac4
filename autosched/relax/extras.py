"""Calls that a graph can hold, and for which Relax has no operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import relax, tirx
from tvm.ir import Call

from autosched.graph import Value
from autosched.graph.addresses import new_axis, position
from autosched.relax.operators import name_of, shape_of
from autosched.tir import ir

if TYPE_CHECKING:
    from autosched.relax.translating import Translation

ROUNDS = ((0x9E3779B9, 16), (0x7FEB352D, 15))
"""Each multiplies, adds a word of the seed, and folds the high bits down by so many."""
LAST_FACTOR = 0x846CA68B


def bits_from(seed: Any, shape: Sequence[int], least: int) -> Call:
    """Whether each element's 32 random bits come to `least` or more. They are a function of its
    position and the seed, which is two int32, so any kernel can draw them again."""
    given = [seed, relax.ShapeExpr([least])]
    return relax.call_dps_packed("autosched.drawn", given, relax.TensorType(list(shape), "bool"))


def in_order(x: Any) -> Call:
    """Stored in row-major order, however its inputs lie."""
    return relax.call_dps_packed("autosched.in_order", [x], x.ty)


def translation(call: Call) -> Callable[[Translation, Call], Any] | None:
    is_packed = name_of(call) == "call_dps_packed" and isinstance(call.args[0], relax.ExternFunc)
    known = {"autosched.drawn": _drawn, "autosched.in_order": _in_order}
    return known.get(str(call.args[0].global_symbol)) if is_packed else None


def _in_order(known: Translation, call: Call) -> Value:
    return known.graph.dense(known[call.args[1].fields[0]])


def _drawn(known: Translation, call: Call) -> Value:
    """It makes no node, as the bits cost less to draw than to load."""
    (words, least), shape = call.args[1].fields, shape_of(call)
    seed, axes = known[words], [new_axis(extent) for extent in shape]

    def word(number: int) -> ir.Expr:
        return tirx.const(number, "uint32")

    bits = ir.cast("uint32", position([x.var if x.extent > 1 else 0 for x in axes], shape))
    for n, (factor, shift) in enumerate(ROUNDS):
        bits = bits * word(factor) + ir.cast("uint32", seed(tirx.const(n, "int32")))
        bits = bits ^ (bits >> word(shift))
    return Value(axes, "bool", bits * word(LAST_FACTOR) >= word(int(least.values[0])))
