"""Dividing a graph of both passes into the forward pass, what it saves, and the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

from autosched.torch.dropout import seed_dropouts
from autosched.torch.gradients import save_less_of_attention
from autosched.torch.logits import cut_logits
from autosched.torch.losses import recompute_losses
from autosched.torch.nodes import is_dense, is_symbolic, whole_of
from autosched.torch.rewriting import ancestors_of, calls_of, descendants_of, laid_out_as, spliced
from autosched.torch.scores import is_never_saved, recompute_attention, separate_chains
from autosched.torch.softmaxes import drop_shifts

_ATEN = torch.ops.aten


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's minimum cut chooses what is saved, once we have said what never is."""
    graph = joint.graph
    with torch._C._DisableAutocast(), torch.no_grad():
        _without_aliases(graph)
        save_less_of_attention(graph)
        seed_dropouts(graph)
        drop_shifts(graph)
        results = tree_leaves(graph.output_node().args)[:num_fwd_outputs]
        recompute_attention(graph, ancestors_of(x for x in results if isinstance(x, fx.Node)))
        recompute_losses(graph)
    given = [x.meta.get("val") for x in graph.find_nodes(op="placeholder") if not _is_gradient(x)]
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    with torch._C._DisableAutocast(), torch.no_grad():
        separate_chains(backward.graph, _after_gradients(backward.graph))
        cut_logits(backward.graph)
        _lay_out_gradients(backward.graph, given)
    early = set(backward.graph.nodes) - _after_gradients(backward.graph)
    early.update(node for node in forward.graph.nodes if is_never_saved(node))
    for node in (each for each in early if each.op == "call_function"):
        node.meta = node.meta | {"can_wait": True}
    backward.recompile()
    return forward, backward


def _without_aliases(graph: fx.Graph) -> None:
    """Autograd detaches what it saves."""
    for node in calls_of(graph, _ATEN.detach.default, _ATEN.alias.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
    graph.eliminate_dead_code()


def _is_gradient(placeholder: fx.Node) -> bool:
    return "tangents" in placeholder.target


def _after_gradients(graph: fx.Graph) -> set[fx.Node]:
    return descendants_of(filter(_is_gradient, graph.find_nodes(op="placeholder")))


def _lay_out_gradients(graph: fx.Graph, given: Sequence[Any]) -> None:
    """As their inputs lie, where a product has just been turned. Autograd would copy them."""
    output = graph.output_node()
    gradients = list(output.args[0])
    for n, (node, example) in enumerate(zip(gradients, given, strict=False)):
        if not (isinstance(node, fx.Node) and torch.is_tensor(example)) or is_symbolic(node):
            continue
        own, is_copy = node.meta["val"], whole_of(node).target is _ATEN.clone.default
        is_alike = (own.shape, own.dtype) == (example.shape, example.dtype) and is_dense(example)
        if is_copy and is_alike and own.stride() != example.stride():
            gradients[n] = spliced(output, lambda x, like=example: laid_out_as(x, like), node)
    output.args = (type(output.args[0])(gradients),)
