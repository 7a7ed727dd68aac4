"""Operators that read or write at indices which are themselves tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import relax, tirx
from tvm.ir import Call

from autosched.graph import Value
from autosched.relax.operators import dtype_of, name_of, shape_of, tensors_in
from autosched.tir import ir

if TYPE_CHECKING:
    from autosched.relax.translating import Translation

_COMBINATIONS = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


def translation(call: Call) -> Callable[[Translation, Call], Any] | None:
    name = name_of(call)
    is_logic = isinstance(call.ty, relax.TensorType) and dtype_of(call) == "bool"
    if name == "take":
        is_plain = call.attrs.mode == "fast" and isinstance(call.args[1].ty, relax.TensorType)
        return _take if is_plain and call.attrs.axis is not None else None
    if name == "index_put":
        shapes = {shape_of(each) for each in list(tensors_in(call))[1:]}
        is_plain = isinstance(call.args[1], relax.Tuple) and len(shapes) == 1 and shape_of(call)
        return _put if is_plain and not (call.attrs.accumulate and is_logic) else None
    if name == "scatter_elements":
        how = str(call.attrs.reduction)
        return _scatter if how == "update" or (how in _COMBINATIONS and not is_logic) else None
    return _index if name == "index_tensor" else None


def _take(known: Translation, call: Call) -> Value:
    return _gathered(
        known, call, int(call.attrs.axis) % call.args[0].ty.ndim, [known[call.args[1]]]
    )


def _index(known: Translation, call: Call) -> Value:
    return _gathered(known, call, 0, known[call.args[1]])


def _gathered(known: Translation, call: Call, first: int, indices: Sequence[Value]) -> Value:
    """The indices are broadcast together, and pick along the axes from `first` on."""
    table, end = known[call.args[0]], first + max(len(each.shape) for each in indices)

    def picked(index: ir.Expr, extent: int) -> ir.Expr:
        if name_of(call) == "take" and ir.loads(index):
            return index  # Its mode promises that they are in bounds.
        return _wrapped(index, extent)

    def element(*at: ir.Expr) -> ir.Expr:
        places = (picked(x(*at[first:end]), table.shape[n]) for n, x in enumerate(indices, first))
        return table(*at[:first], *places, *at[end:])

    return known.graph.compute("take", shape_of(call), table.dtype, element)


def _wrapped(index: ir.Expr, extent: int) -> ir.Expr:
    return tirx.Select(index < 0, index + extent, index)


def _put(known: Translation, call: Call) -> Value:
    """Its indices and new elements are vectors, perhaps made of tensors that have one shape."""
    vectors = [*call.args[1].fields, call.args[2]]
    made: list[Any] = [known.exprs.get(each) for each in vectors]
    tensors = [each.args[0] for each in made if name_of(each) == "reshape"]
    is_alike = len(tensors) == len(vectors) and len(set(map(shape_of, tensors))) == 1
    start, (*indices, new) = (
        known[call.args[0]],
        (known[x] for x in (tensors if is_alike else vectors)),
    )
    pairs = zip(indices, start.shape, strict=True)
    places = [Value(x.axes, x.dtype, _wrapped(x.expr, extent)) for x, extent in pairs]
    return known.graph.updated(
        "put", start, places, new, tirx.Add if call.attrs.accumulate else None
    )


def _scatter(known: Translation, call: Call) -> Value:
    graph, (start, index, given) = known.graph, (known[each] for each in call.args)
    axis, shape = int(call.attrs.axis) % len(start.shape), index.shape
    places = [
        graph.compute("at", shape, "int32", lambda *at, n=n: at[n]) for n in range(len(shape))
    ]
    places[axis] = Value(index.axes, index.dtype, _wrapped(index.expr, start.shape[axis]))
    new = graph.compute("slice", shape, given.dtype, given)
    return graph.updated("put", start, places, new, _COMBINATIONS.get(str(call.attrs.reduction)))
