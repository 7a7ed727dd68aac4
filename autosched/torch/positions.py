"""Lookups and running sums that depend on no input, and only count.

A decoder makes its mask from such positions. Left as they are, they make of a causal mask one that
is loaded for every key, and skips no tiles.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from autosched.torch.nodes import SCANS, call_on_examples, is_symbolic, name_of

_OPAQUE = (*SCANS, "index.Tensor")
_MOST_ELEMENTS = 1 << 22
_ATEN = torch.ops.aten


def spell_out_positions(graph: fx.Graph) -> None:
    """Those that are linear in their indices become arithmetic on `arange`."""
    closed: set[fx.Node] = set()
    for node in graph.nodes:
        if closed.issuperset(node.all_input_nodes) and _is_repeatable(node):
            closed.add(node)
    known: dict[fx.Node, Any] = {}
    forms = {
        node: _linear_form(node, known)
        for node in graph.nodes
        if node in closed and name_of(node) in _OPAQUE
    }
    for node, form in forms.items():
        if form is not None:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_counted(graph, node.meta["val"], *form))
            graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    """Integers come out on the CPU as on any other device."""
    example = node.meta.get("val")
    if not (getattr(node.target, "namespace", "") == "aten" and isinstance(example, torch.Tensor)):
        return False
    is_small = not is_symbolic(node) and example.numel() <= _MOST_ELEMENTS
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return is_small and not (is_random or example.is_floating_point())


def _evaluated(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    if node not in known:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: _evaluated(each, known))
        on_cpu = {"device": "cpu"} if "device" in kwargs else {}
        known[node] = node.target(*args, **{**kwargs, **on_cpu})
    return known[node]


def _linear_form(node: fx.Node, known: dict[fx.Node, Any]) -> tuple[int, list[int]] | None:
    """The first element, and the step along each axis."""
    example = node.meta["val"]
    if example.dtype != torch.int64 or not (example.numel() and example.is_contiguous()):
        return None
    try:
        value = _evaluated(node, known)
    except (IndexError, RuntimeError):
        return None
    steps = [value.diff(dim=axis).unique().tolist() or [0] for axis in range(value.ndim)]
    if any(len(each) > 1 for each in steps):
        return None
    return int(value.flatten()[0]), [step for (step,) in steps]


def _counted(graph: fx.Graph, example: Any, first: int, steps: list[int]) -> fx.Node:
    call = partial(call_on_examples, graph, example)
    alike = {"dtype": example.dtype, "device": example.device}
    total = call(_ATEN.full.default, [*example.shape], first, **alike)
    for axis, (extent, step) in enumerate(zip(example.shape, steps, strict=True)):
        if step:
            counts = call(_ATEN.arange.start_step, 0, extent, 1, **alike)
            counts = call(_ATEN.view.default, counts, [extent, *[1] * (len(steps) - axis - 1)])
            total = call(_ATEN.add.Tensor, total, counts, alpha=step)
    return total
