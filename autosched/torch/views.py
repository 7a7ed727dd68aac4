"""Converters for views and fills whose sizes are symbolic.

TVM's would work those out again, by clamps and divisions that none of its operators sees through.
"""

from functools import partial
from itertools import accumulate, chain
from typing import Any

from torch import fx
from tvm import relax

from autosched.relax.operators import shape_of
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.indexing import counting, reshaped
from autosched.torch.nodes import arguments, as_size, result_shape, sizes_in
from autosched.torch.slices import as_put, first_of


def _expand(importer: GuardedImporter, node: fx.Node) -> Any:
    return importer.emit(relax.op.broadcast_to, importer.env[node.args[0]], result_shape(node))


def _repeat(importer: GuardedImporter, node: fx.Node) -> Any:
    x, counts = importer.env[node.args[0]], sizes_in(node.args[1])
    shape = [*[1] * (len(counts) - x.ty.ndim), *shape_of(x)]
    x = importer.emit(relax.op.reshape, x, [each for n in shape for each in (1, n)])
    x = importer.emit(relax.op.broadcast_to, x, list(chain(*zip(counts, shape, strict=True))))
    return importer.emit(relax.op.reshape, x, result_shape(node))


def _part(importer: GuardedImporter, x: Any, axis: int, count: int, start: int, step: int) -> Any:
    if count == shape_of(x)[axis]:
        return x
    return importer.emit(relax.op.take, x, counting(importer, count, 0, 1, start, step), axis)


def _slice(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    x, axis = importer.env[named["self"]], named["dim"]
    start, step = first_of(named["start"], shape_of(x)[axis]), as_size(named["step"])
    return _part(importer, x, axis, result_shape(node)[axis], start, step)


def _select(importer: GuardedImporter, node: fx.Node) -> Any:
    x, axis = importer.env[node.args[0]], node.args[1]
    part = _part(importer, x, axis, 1, first_of(node.args[2], shape_of(x)[axis]), 1)
    return importer.emit(relax.op.reshape, part, result_shape(node))


def _split(importer: GuardedImporter, node: fx.Node) -> Any:
    x, axis = importer.env[node.args[0]], arguments(node)["dim"]
    counts = [sizes_in(each.shape)[axis] for each in node.meta["val"]]
    pairs = zip(counts, accumulate([0, *counts]), strict=False)
    return [_part(importer, x, axis, count, start, 1) for count, start in pairs]


def _arange(importer: GuardedImporter, node: fx.Node) -> Any:
    named, (count,) = arguments(node), result_shape(node)
    start, step = named["start"], named["step"]
    if not (isinstance(start, float) or isinstance(step, float)):
        return counting(importer, count, 0, 1, as_size(start), as_size(step))
    counts = importer.cast(counting(importer, count, 0, 1), "float64")
    steps = importer.emit(relax.op.multiply, counts, importer.cast(step, "float64"))
    return importer.emit(relax.op.add, steps, importer.cast(start, "float64"))


CONVERTERS: dict[str, Converter] = {
    "view.default": reshaped,
    "expand.default": _expand,
    "repeat.default": _repeat,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split_with_sizes.default": _split,
    "arange.start_step": _arange,
    **dict.fromkeys(("slice_scatter.default", "select_scatter.default"), partial(as_put, among=())),
}
