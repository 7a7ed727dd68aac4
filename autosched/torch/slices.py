"""Assignments to a slice of an input, which the tracer spells as a new copy of all of it."""

from collections.abc import Container, Iterator
from typing import Any

from torch import fx
from tvm import relax

from autosched.torch.guarded import GuardedImporter
from autosched.torch.indexing import counting, put
from autosched.torch.nodes import arguments, name_of, result_dtype, whole_of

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
    picks: list[Any] = [range(extent) for extent in node.meta["val"].shape]
    start, view = node.args[0], node.args[0]
    while True:
        named, new = arguments(node), node.args[1]
        axis = [n for n, each in enumerate(picks) if isinstance(each, range)][named["dim"]]
        picks[axis] = picks[axis][_pick(named)]
        if name_of(new) not in _VIEWS or new not in among or not _is_view(new.args[0], view, node):
            break
        node, view = new, new.args[0]
    ranges = [each if isinstance(each, range) else range(each, each + 1) for each in picks]
    indices = [counting(importer, each, n, len(ranges)) for n, each in enumerate(ranges)]
    value = importer.cast(new, result_dtype(node))
    value = importer.emit(relax.op.reshape, value, list(map(len, ranges)))
    return put(importer, importer.env[start], indices, value)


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
