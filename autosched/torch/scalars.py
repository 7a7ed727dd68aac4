"""Python's floats, which Dynamo makes into tensors on the CPU once it has symbolic sizes.

Left so, a norm's epsilon would be loaded by its kernel, or on a GPU keep the norm from having one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autosched.torch.nodes import call_on_examples, name_of

_ATEN = torch.ops.aten
_CONVERSION = "convert_element_type.default"


class Floats:
    """Those among a graph's inputs. Each is taken for a constant until it has changed once."""

    def __init__(self, graph: fx.Graph) -> None:
        self.places = [
            n for n, x in enumerate(graph.find_nodes(op="placeholder")) if _is_pythons(x)
        ]
        self._constants: dict[int, float] | None = None

    def have_changed(self, inputs: Sequence[Any]) -> bool:
        if self._constants is None:
            self._constants = {n: inputs[n].item() for n in self.places}
        changed = [n for n, value in self._constants.items() if inputs[n].item() != value]
        for n in changed:
            del self._constants[n]
        return bool(changed)

    def place(self, graph: fx.Graph, device: torch.device) -> None:
        """On the device, along with whatever is worked out of them and the sizes alone."""
        placeholders, moved = graph.find_nodes(op="placeholder"), dict[fx.Node, fx.Node]()
        given = {placeholders[n]: (self._constants or {}).get(n) for n in self.places}
        for node in list(graph.nodes):
            is_map = torch.Tag.pointwise in getattr(node.target, "tags", ())
            with graph.inserting_before(node):
                if node in given:
                    continue
                for source in (x for x in node.all_input_nodes if x in given and x not in moved):
                    moved[source] = _on_device(graph, source, given[source], device)
                if _is_scalar(node) and moved.keys() >= set(node.all_input_nodes):
                    if (twin := _twin(graph, node, moved, device, is_map)) is not None:
                        moved[node] = twin
                elif is_map and node.meta["val"].device == device:
                    for source in (x for x in node.all_input_nodes if x in moved):
                        node.replace_input_with(source, moved[source])
        for node in reversed(graph.nodes):
            if not node.users and node not in given and (node in moved or node in moved.values()):
                graph.erase_node(node)


def _is_pythons(node: fx.Node) -> bool:
    """Only those get to a tensor's dtype by this primitive."""
    is_float = _is_scalar(node) and node.meta["val"].dtype == torch.float64
    return is_float and any(name_of(x) == _CONVERSION or _is_pythons(x) for x in node.users)


def _is_scalar(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and not example.ndim and example.is_cpu


def _on_device(graph: fx.Graph, node: fx.Node, value: float | None, device: Any) -> fx.Node:
    example = node.meta["val"]
    options = {"dtype": example.dtype, "device": device}
    if value is None and device.type == "cpu":
        return node
    made = call_on_examples(graph, example, _ATEN.scalar_tensor.default, 0, **options)
    if value is None:
        made.target, made.args = _filled_with, (node,)
    else:
        made.args = (value,)
    return made


def _filled_with(scalar: torch.Tensor, **options: Any) -> torch.Tensor:
    """A copy would make the host wait."""
    return torch.full((), scalar.item(), **options)


def _twin(
    graph: fx.Graph, node: fx.Node, moved: dict[fx.Node, fx.Node], device: Any, is_map: bool
) -> fx.Node | None:
    example, name = node.meta["val"], name_of(node)
    args, kwargs = fx.map_arg((node.args, node.kwargs), moved.__getitem__)
    if name == _CONVERSION:
        return call_on_examples(graph, example, _ATEN._to_copy.default, args[0], dtype=args[1])
    if name == "scalar_tensor.default":
        made = call_on_examples(graph, example, node.target, 0, dtype=example.dtype, device=device)
        made.args = args
        return made
    return call_on_examples(graph, example, node.target, *args, **kwargs) if is_map else None
