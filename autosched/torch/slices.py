"""Assignments to a slice of an input, which the tracer spells as a new copy of all of it."""

from collections.abc import Container, Iterator
from typing import Any

from torch import fx
from tvm import relax

from autosched.torch.guarded import GuardedImporter
from autosched.torch.indexing import counting, put
from autosched.torch.nodes import arguments, as_size, name_of, result_dtype, sizes_in, whole_of

_VIEWS = {"slice_scatter.default": "slice.Tensor", "select_scatter.default": "select.int"}
_PUTS = (
    "index_put.default", "index_copy.default", "index_add.default", "scatter.src", "scatter.value",
    "scatter_add.default", "scatter_reduce.two",
)  # fmt: skip


def assignments(result: fx.Node, given: fx.Node) -> Iterator[fx.Node]:
    """Those that make the result of the input, if nothing else does."""
    steps = [result]
    while name_of(steps[-1]) in (*_VIEWS, *_PUTS):
        steps.append(steps[-1].args[0])
    return (node for node in steps if name_of(node) in _VIEWS and whole_of(steps[-1]) is given)


def as_put(importer: GuardedImporter, node: fx.Node, among: Container[fx.Node]) -> Any:
    """The slice may be one of another, in assignments that are `among` the region's."""
    counts = sizes_in(node.meta["val"].shape)
    starts, steps, kept = [0] * len(counts), [1] * len(counts), list(range(len(counts)))
    start, view = node.args[0], node.args[0]
    while True:
        named, new = arguments(node), node.args[1]
        axis = kept.pop(named["dim"]) if "index" in named else kept[named["dim"]]
        starts[axis] += first_of(named.get("index", named.get("start")), counts[axis]) * steps[axis]
        steps[axis] *= as_size(named.get("step", 1))
        counts[axis] = 1 if "index" in named else as_size(new.meta["val"].shape[named["dim"]])
        if name_of(new) not in _VIEWS or new not in among or not _is_view(new.args[0], view, node):
            break
        node, view = new, new.args[0]
    rank = len(counts)
    indices = [counting(importer, counts[n], n, rank, starts[n], steps[n]) for n in range(rank)]
    value = importer.cast(new, result_dtype(node))
    value = importer.emit(relax.op.reshape, value, counts)
    return put(importer, importer.env[start], indices, value)


def first_of(start: Any, extent: int) -> int:
    """Where a slice starts that is not empty."""
    first: int = 0 if start is None else as_size(start)
    return max(0, first + extent) if first < 0 else first


def _pick(named: dict[str, Any]) -> Any:
    return (
        named["index"] if "index" in named else slice(named["start"], named["end"], named["step"])
    )


def _is_view(inner: fx.Node, outer: fx.Node, assignment: fx.Node) -> bool:
    """Whether it is the very part that is assigned to."""
    if name_of(inner) != _VIEWS[name_of(assignment)] or inner.args[0] is not outer:
        return False
    mine, theirs = arguments(inner), arguments(assignment)
    return bool(mine["dim"] == theirs["dim"] and _pick(mine) == _pick(theirs))
