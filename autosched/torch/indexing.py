"""Converters for operators that only move elements: views, lookups and assignments."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import fx
from tvm import relax

from autosched.graph.nodes import widened
from autosched.relax.checks import Span
from autosched.relax.operators import dtype_of, shape_of
from autosched.tir.symbolic import is_symbolic
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import (
    arguments,
    as_size,
    fills_memory,
    is_dense,
    memory_order,
    name_of,
    order_of,
    result_dtype,
    result_shape,
    sizes_in,
)

_REDUCTIONS = {"sum": "add", "prod": "mul", "amin": "min", "amax": "max"}


def counting(
    importer: GuardedImporter, count: int, axis: int, rank: int, start: int = 0, step: int = 1
) -> Any:
    """So many numbers, along one axis."""
    if is_symbolic(count := as_size(count), start, step):
        counts = importer.emit(relax.op.arange, 0, count, 1, "int64")
        counts = importer.emit(relax.op.multiply, counts, importer.cast(step, "int64"))
        counts = importer.emit(relax.op.add, counts, importer.cast(start, "int64"))
    else:
        counts = importer.emit(relax.op.arange, start, start + count * step, step, "int64")
    return importer.emit(relax.op.reshape, counts, [count if n == axis else 1 for n in range(rank)])


def _broadcast(tensors: Iterable[Any]) -> list[int]:
    """The shape that they have together."""
    columns = zip_longest(*(shape_of(each)[::-1] for each in tensors), fillvalue=1)
    return [next((n for n in column if n != 1), 1) for column in columns][::-1]


def strided(
    importer: GuardedImporter, flat: Any, shape: Sequence[int], strides: Sequence[int], start: int
) -> Any:
    """A view of a vector."""
    shape, strides, start = sizes_in(shape), sizes_in(strides), as_size(start)
    own = [1 if stride == 0 else n for n, stride in zip(shape, strides, strict=True)]
    if fills_memory(own, strides) and prod(own) == shape_of(flat)[0]:
        order = order_of(strides)
        value = importer.emit(relax.op.reshape, flat, [own[n] for n in order])
        value = importer.emit(relax.op.permute_dims, value, [*map(order.index, range(len(own)))])
    else:
        steps = [(n, stride) for n, stride in enumerate(strides) if own[n] != 1]
        terms = [counting(importer, own[n], n, len(own), 0, x) for n, x in steps]
        first = importer.emit(relax.op.full, [1] * len(own), importer.cast(start, "int64"))
        offsets = reduce(partial(importer.emit, relax.op.add), terms, first)
        value = importer.emit(relax.op.take, flat, offsets, 0)
    return value if own == list(shape) else importer.emit(relax.op.broadcast_to, value, list(shape))


def _as_strided(importer: GuardedImporter, node: fx.Node) -> Any:
    source, view = node.args[0].meta["val"], node.meta["val"]
    start = view.storage_offset() - source.storage_offset()
    last = start + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    if not (is_dense(source) and start >= 0 and last < source.numel()):
        raise NotImplementedError("it reaches beyond its tensor, or into one with gaps")
    lying = importer.emit(relax.op.permute_dims, importer.env[node.args[0]], memory_order(source))
    flat = importer.emit(relax.op.reshape, lying, [-1])
    return strided(importer, flat, view.shape, view.stride(), start)


def reshaped(importer: GuardedImporter, node: fx.Node) -> Any:
    return importer.emit(relax.op.reshape, importer.env[node.args[0]], result_shape(node))


def _select(importer: GuardedImporter, node: fx.Node) -> Any:
    x, axis, index = importer.retrieve_args(node)
    mode = "wrap" if index < 0 else "fast"
    return importer.emit(relax.op.take, x, importer.cast(index, "int64"), axis, mode)


def drop_empty_parts(graph: fx.Graph) -> None:
    """Of each `cat`, as a cache is at first."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        parts, dtype = node.args[0], node.meta["val"].dtype
        kept = [x for x in parts if 0 not in (n for n in x.meta["val"].shape if type(n) is int)]
        if len(kept) < len(parts) and any(each.meta["val"].dtype == dtype for each in kept):
            node.update_arg(0, kept)
            for each in {*parts} - {*kept}:
                if not each.users and name_of(each) == "lift_fresh_copy.default":
                    graph.erase_node(each)


def _joined(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    parts = [importer.cast(each, result_dtype(node)) for each in named["tensors"]]
    return importer.emit(relax.op.concat, parts, named["dim"])


def _padded(importer: GuardedImporter, node: fx.Node) -> Any:
    """A negative width cuts."""
    named = arguments(node)
    x, widths = importer.env[named["self"]], [*named["pad"]]
    widths += [0] * (2 * x.ty.ndim - len(widths))
    widths = [width for n in range(x.ty.ndim, 0, -1) for width in widths[2 * n - 2 : 2 * n]]
    if any(width > 0 for width in widths):
        x = importer.emit(
            relax.op.nn.pad, x, [max(0, n) for n in widths], "constant", named["value"]
        )
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        if min(before, after) < 0:
            ends = [max(0, -before)], [x.ty.shape[axis] + min(0, after)]
            x = importer.emit(relax.op.strided_slice, x, [axis], *ends)
    return x


def _checked(importer: GuardedImporter, index: fx.Node, extent: int, wraps: bool) -> Any:
    """Where checks are made, an index that fails its own is kept from reaching outside."""
    value = importer.env[index]
    if dtype_of(value) not in ("int32", "int64"):
        raise NotImplementedError("a mask as an index makes a size depend on data")
    if importer.checks is None:
        return value
    allowed = Span(-(extent := as_size(extent)) * wraps, extent)
    described = "that varies in size" if is_symbolic(extent) else f"of size {extent}"
    importer.check(value, allowed, f"an index is out of range for a dimension {described}")
    return importer.emit(relax.op.clip, value, allowed.start, extent - 1)


def _embedding(importer: GuardedImporter, node: fx.Node) -> Any:
    table, index = node.args[:2]
    if importer.checks is None:
        return importer._embedding_impl(importer.env[index], importer.env[table])
    rows = _checked(importer, index, table.meta["val"].shape[0], False)
    picked = importer.emit(relax.op.take, importer.env[table], relax.op.reshape(rows, [-1]), 0)
    return importer.emit(relax.op.reshape, picked, result_shape(node))


def _index_select(importer: GuardedImporter, node: fx.Node) -> Any:
    x, axis, index = node.args
    picks = _checked(importer, index, (x.meta["val"].shape or [1])[axis], False)
    picked = relax.op.take(_with_an_axis(importer, x), relax.op.reshape(picks, [-1]), axis)
    return importer.emit(relax.op.reshape, picked, result_shape(node))


def _with_an_axis(importer: GuardedImporter, node: fx.Node) -> Any:
    x = importer.env[node]
    return x if x.ty.ndim else importer.emit(relax.op.reshape, x, [1])


def _along(importer: GuardedImporter, node: fx.Node) -> list[Any]:
    """An index for each axis, of an operator that is given one for a single axis."""
    x, axis, index = node.args[:3]
    extents, shape = (each.meta["val"].shape or [1] for each in (x, index))
    picks = importer.emit(
        relax.op.reshape, _checked(importer, index, extents[axis], False), [*shape]
    )
    indices = [counting(importer, n, at, len(shape)) for at, n in enumerate(shape)]
    indices[axis] = importer.cast(picks, "int64")
    return indices


def _gather(importer: GuardedImporter, node: fx.Node) -> Any:
    x = importer.env[node.args[0]]
    if importer.checks is None and x.ty.ndim:
        return importer.emit(relax.op.gather_elements, x, importer.env[node.args[2]], node.args[1])
    picked = relax.op.index_tensor(_with_an_axis(importer, node.args[0]), _along(importer, node))
    return importer.emit(relax.op.reshape, picked, result_shape(node))


def _picks(importer: GuardedImporter, node: fx.Node, checks: bool) -> tuple[dict[int, Any], int]:
    """The indices by their axes, and where the axes that they make go. Neighbours put those in
    their own place, and others put them first."""
    shape = node.args[0].meta["val"].shape
    picks = {
        axis: _checked(importer, each, shape[axis], True) if checks else importer.env[each]
        for axis, each in enumerate(node.args[1])
        if each is not None
    }
    return picks, min(picks) if max(picks) - min(picks) < len(picks) else 0


def _index(checks: bool, importer: GuardedImporter, node: fx.Node) -> Any:
    """TVM would not wrap a lone negative index, nor skip an axis."""
    x, (picks, before) = importer.env[node.args[0]], _picks(importer, node, checks)
    others = [axis for axis in range(x.ty.ndim) if axis not in picks]
    moved = importer.emit(relax.op.permute_dims, x, [*picks, *others])
    picked = importer.emit(relax.op.index_tensor, moved, list(picks.values()))
    count, order = picked.ty.ndim - len(others), list(range(picked.ty.ndim))
    order[: count + before] = [*order[count : count + before], *order[:count]]
    return importer.emit(relax.op.permute_dims, picked, order)


def _index_put(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    picks, before = _picks(importer, node, True)
    return _put(importer, node, picks, before, importer.cast(named["values"], result_dtype(node)))


def _by_one_index(importer: GuardedImporter, node: fx.Node) -> Any:
    x, axis, index, new = node.args[:4]
    if not x.meta["val"].ndim:
        raise NotImplementedError("a tensor without axes is not supported")
    extent, axis = x.meta["val"].shape[axis], axis % x.meta["val"].ndim
    picks = importer.emit(relax.op.reshape, _checked(importer, index, extent, False), [-1])
    new, named = importer.env[new], arguments(node)
    if (alpha := named.get("alpha", 1)) != 1:
        wide = widened(result_dtype(node))
        new = importer.emit(relax.op.multiply, importer.cast(new, wide), importer.cast(alpha, wide))
    return _put(importer, node, {axis: picks}, axis, importer.cast(new, result_dtype(node)))


def _put(
    importer: GuardedImporter, node: fx.Node, picks: dict[int, Any], before: int, new: Any
) -> Any:
    extents = node.meta["val"].shape
    picked = _broadcast(picks.values())
    others = [axis for axis in range(len(extents)) if axis not in picks]
    shape = [
        *(extents[n] for n in others[:before]),
        *picked,
        *(extents[n] for n in others[before:]),
    ]
    indices = {
        axis: counting(importer, extents[axis], n + len(picked) * (n >= before), len(shape))
        for n, axis in enumerate(others)
    }
    for axis, index in picks.items():
        grown = [*shape_of(index), *[1] * len(others[before:])]
        grown = [*[1] * (len(shape) - len(grown)), *grown]
        indices[axis] = importer.emit(relax.op.reshape, importer.cast(index, "int64"), grown)
    adds = arguments(node).get("accumulate", name_of(node) == "index_add.default")
    return put(
        importer, importer.env[node.args[0]], [indices[n] for n in sorted(indices)], new, adds
    )


def put(
    importer: GuardedImporter, x: Any, indices: Sequence[Any], new: Any, adds: bool = False
) -> Any:
    """There is an index for each axis. They and the new elements are broadcast together."""
    shape = _broadcast(indices) or [1]
    new = importer.emit(relax.op.reshape, new, shape_of(new)[-len(shape) :])
    spread = (importer.emit(relax.op.broadcast_to, each, shape) for each in (*indices, new))
    *indices, new = (importer.emit(relax.op.reshape, each, [-1]) for each in spread)
    return importer.emit(relax.op.index_put, x, indices, new, adds)


def _scatter(importer: GuardedImporter, node: fx.Node) -> Any:
    (x, axis, index, new), named = node.args[:4], arguments(node)
    shape = index.meta["val"].shape or [1]
    how = named.get("reduce", "sum" if name_of(node) == "scatter_add.default" else None)
    if how == "mean" or not named.get("include_self", True):
        raise NotImplementedError("a mean, or include_self=False, is not supported")
    new = importer.cast(new, result_dtype(node))
    if new.ty.ndim and shape_of(new) != tuple(sizes_in(shape)):
        new = importer.emit(
            relax.op.strided_slice, new, [*range(len(shape))], [0] * len(shape), [*shape]
        )
    new, places = importer.emit(relax.op.broadcast_to, new, [*shape]), _along(importer, node)[axis]
    x, how = _with_an_axis(importer, x), _REDUCTIONS.get(str(how), "update")
    result = importer.emit(relax.op.scatter_elements, x, places, new, axis, how)
    return importer.emit(relax.op.reshape, result, result_shape(node))


CONVERTERS: dict[str, Converter] = {
    "as_strided.default": _as_strided,
    "select.int": _select,
    "squeeze.dims": reshaped,
    "cat.default": _joined,
    "constant_pad_nd.default": _padded,
    "embedding.default": _embedding,
    "index_select.default": _index_select,
    "gather.default": _gather,
    "index.Tensor": partial(_index, True),
    "_unsafe_index.Tensor": partial(_index, False),
    "index_put.default": _index_put,
    **dict.fromkeys(("index_copy.default", "index_add.default"), _by_one_index),
    **dict.fromkeys(
        ("scatter.src", "scatter.value", "scatter_add.default", "scatter_reduce.two"), _scatter
    ),
}
