"""Changing a traced graph, with what takes a node's place written in PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

_INHERITED = ("recompute", "ac_graph_id", "partitioner_tag")
"""What says which pass a node is in, and which checkpoint."""


def spliced(place: fx.Node, function: Callable[..., Any], *given: Any) -> Any:
    """The nodes of what the function returns, traced and put before `place`."""
    sources = list(dict.fromkeys(each for each in given if isinstance(each, fx.Node)))
    examples = [each.meta["val"] for each in sources]

    def call(*tensors: Tensor) -> Any:
        return function(*fx.map_arg(given, dict(zip(sources, tensors, strict=True)).__getitem__))

    with detect_fake_mode(examples):
        traced = make_fx(call)(*(each.detach() for each in examples)).graph
    traced.eliminate_dead_code()
    made = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with place.graph.inserting_before(place):
        for node in (each for each in traced.nodes if each.op == "call_function"):
            made[node] = place.graph.node_copy(node, made.__getitem__)
            made[node].meta |= {x: place.meta[x] for x in _INHERITED if x in place.meta}
    return fx.map_arg(traced.output_node().args[0], made.__getitem__)


def replace(old: fx.Node, function: Callable[..., Tensor], *given: Any) -> fx.Node:
    """By the function's result, in the old dtype and layout, on which later views rely."""
    new = spliced(old, lambda *x: laid_out_as(function(*x), old.meta["val"]), *given)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def laid_out_as(x: Tensor, example: Tensor) -> Tensor:
    x, order = x.to(example.dtype), _order_of(example)
    if order == _order_of(x) and x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute([*map(order.index, range(x.ndim))])


def _order_of(example: Tensor) -> list[int]:
    return sorted(range(example.ndim), key=lambda n: -usual(example.stride(n)))


def usual(size: Any) -> int:
    """A size as the examples have it. To compare a symbolic one would tie the graph to them."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def calls_of(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def ancestors_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Themselves included."""
    return _reached(nodes, lambda node: node.all_input_nodes)


def descendants_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    return _reached(nodes, lambda node: node.users)


def _reached(nodes: Iterable[fx.Node], step: Callable[[fx.Node], Any]) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += step(node)
    return found
