"""Matrices that are larger than the factors they are a product of, as attention's scores and a
loss's logits are. The backward pass computes them again, from a few numbers for each row."""

from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from autosched.torch.dropout import DROPOUT
from autosched.torch.gradients import WIDEST, has_chains, row_products
from autosched.torch.nodes import name_of
from autosched.torch.rewriting import (
    ancestors_of,
    calls_of,
    descendants_of,
    replace,
    usual,
    widened,
)

_ATEN = torch.ops.aten
_MATRIX = _ATEN.mm.default, _ATEN.addmm.default
_BATCHED = _ATEN.bmm.default, _ATEN.baddbmm.default
_SECOND = _ATEN.mm.default, _ATEN.bmm.default
_SOFTMAXES = _ATEN._softmax.default, _ATEN._safe_softmax.default
_UNTAGGED_MAPS = frozenset({
    "_to_copy", "_unsafe_view", "clone", "masked_fill", "tril", "triu", "where", "gelu", "silu",
    "softplus", "elu", "leaky_relu", "gelu_backward", "softplus_backward", "elu_backward",
    "leaky_relu_backward", "slice_backward", "empty_like", "fill",
})  # fmt: skip
_LINEAR = (
    *(getattr(_ATEN, x).default for x in ("_to_copy", "clone", "expand", "permute", "unsqueeze")),
    *(_ATEN.view.default, _ATEN._unsafe_view.default, DROPOUT),
)
_COPYING = _ATEN.clone.default, _ATEN._unsafe_view.default
_CHAINED = "autosched_chained"
_AFTER_ANY_CHECKPOINT = 1 << 40


def recompute_attention(graph: fx.Graph, forward: Collection[fx.Node]) -> None:
    """What lies between two products of the forward pass, in a graph of both."""
    for second in (x for x in calls_of(graph, *_SECOND) if x in forward):
        between = work_before(second.args[0], WIDEST, _SOFTMAXES)
        softmaxes = [node for node in between if node.target in _SOFTMAXES]
        if not between or reach_results(between) or len(softmaxes) > 1:
            continue
        # With neither a softmax nor a batch it is a perceptron, whose gradients make poor chains.
        if (
            _with_statistics(softmaxes[0], second, forward)
            if softmaxes
            else second.target in _BATCHED
        ):
            recompute(work := work_before(second.args[0], WIDEST))
            if has_chains(second.meta["val"]):
                firsts = [node for node in work if _is_large(node, WIDEST)]
                for node in firsts:
                    node.meta[_CHAINED] = True
                factors = second.args[1], *(x for each in firsts for x in each.args[-2:])
                recompute([node for each in factors for node in _copies_behind(each)])


def _copies_behind(factor: fx.Node) -> list[fx.Node]:
    """PyTorch copies heads to make one batch of them, where a chain reads them as they lie."""
    moves = []
    while getattr(factor.target, "is_view", False) or factor.target in _COPYING:
        moves.append(factor)
        factor = factor.args[0]
    while moves and moves[-1].target is not _ATEN.clone.default:
        moves.pop()
    return moves


def _with_statistics(softmax: fx.Node, second: fx.Node, forward: Collection[fx.Node]) -> bool:
    """Makes it elementwise work on each row's maximum and sum, if it can. A log-sum-exp alone would
    be wrong for a row in which a finite number hides every key."""
    x, axis = softmax.args[:2]
    if axis % x.meta["val"].ndim != x.meta["val"].ndim - 1:
        return False
    path = [softmax]
    while len(users := [each for each in path[-1].users if each in forward]) == 1:
        if not _only_scales(users[0], path[-1]):
            break
        path += users
    if users != [second] or second.args[1] in path or not _ends_in_order(path):
        return False
    gradients = [x for x in softmax.users if x.target is _ATEN._softmax_backward_data.default]
    sources = [_product_behind(each.args[0]) for each in gradients]
    if None in sources:
        return False
    for gradient, source in zip(gradients, sources, strict=True):
        replace(gradient, _softmax_gradient, gradient.args[0], softmax, source.args[0], second)
    replace(softmax, _softmax, x, softmax.target is _ATEN._safe_softmax.default)
    return True


def _softmax(x: Tensor, is_safe: bool) -> Tensor:
    x = widened(x)
    top = x.amax(-1, keepdim=True)
    powers = (x - (top.clamp(min=torch.finfo(x.dtype).min) if is_safe else top)).exp()
    total = powers.sum(-1, keepdim=True)
    return powers * (total.clamp(min=1e-30) if is_safe else total).reciprocal()


def _softmax_gradient(of_weights: Tensor, weights: Tensor, of_mix: Tensor, mix: Tensor) -> Tensor:
    """The sum of the weights times their gradients is that of the mix times its own."""
    mean = row_products(of_mix, mix).reshape(*weights.shape[:-1], 1)
    return widened(weights) * (widened(of_weights) - mean)


def _only_scales(node: fx.Node, source: fx.Node) -> bool:
    """Whether it only scales the elements of its source, each by a number of its own."""
    if not (_is_tensor(node) and _elements(node) == _elements(source)):
        return False
    if node.target is _ATEN.mul.Tensor:
        return node.args[0] is not node.args[1]
    is_hidden = node.target is _ATEN.masked_fill.Scalar and node.args[2] == 0
    return node.args[0] is source and (is_hidden or node.target in _LINEAR)


def _ends_in_order(path: Sequence[fx.Node]) -> bool:
    """Whether its permutations undo each other, as those of `einsum` do."""
    shape = _shape(path[0])
    probe = torch.empty(shape, device="meta")
    for node in path[1:]:
        if node.target is _ATEN.permute.default:
            probe = probe.permute(node.args[1])
        elif probe.is_contiguous() or node.target is _ATEN.unsqueeze.default:
            probe = probe.view(_shape(node))
        elif list(probe.shape) != _shape(node):
            return False
    return bool(probe.is_contiguous()) and probe.shape[-1] == shape[-1]


def _product_behind(gradient: fx.Node) -> Any:
    """The product that gives the weights' gradient, which autograd scales as the weights were."""
    node, length = gradient, _shape(gradient)[-1]
    while node.target not in _SECOND:
        source = node.args[0] if node.args else None
        is_squeeze = name_of(node).startswith("squeeze.")
        if not (_is_tensor(source) and (is_squeeze or _only_scales(node, source))):
            return None
        node = source
    return node if _shape(node)[-1] == length else None


def work_before(last: fx.Node, deepest: float, also: Collection[Any] = ()) -> list[fx.Node]:
    """The large products that a node comes from by elementwise work alone, and that work, in order.
    `also` are other operators to take as such."""
    size, found = _elements(last), [last]
    for node in found:
        if node.target in also or is_elementwise(node):
            large = (x for x in node.all_input_nodes if _is_tensor(x) and _elements(x) >= size)
            found += [each for each in large if each not in found]
    work: list[fx.Node] = []
    for node in sorted(found):
        is_passed = node.target in also or is_elementwise(node)
        if _is_large(node, deepest) or (is_passed and any(x in work for x in node.all_input_nodes)):
            work.append(node)
    return work


def _is_large(node: fx.Node, deepest: float) -> bool:
    if node.target not in (*_MATRIX, *_BATCHED):
        return False
    depth, (rows, columns) = _shape(node.args[-2])[-1], _shape(node)[-2:]
    return depth <= min(deepest, rows, columns) and depth < max(rows, columns)


def is_elementwise(node: fx.Node) -> bool:
    if not (hasattr(node.target, "tags") and _is_tensor(node)):
        return False
    tags, name = node.target.tags, name_of(node).partition(".")[0]
    is_map = torch.Tag.pointwise in tags or name in _UNTAGGED_MAPS or node.target is DROPOUT
    is_plain = torch.Tag.nondeterministic_seeded not in tags and not node.target._schema.is_mutable
    return is_plain and (is_map or node.target.is_view)


def reach_results(nodes: Iterable[fx.Node]) -> bool:
    """Whether the caller gets one of them, which is then stored anyway."""
    return any(
        user.op == "output" or (getattr(user.target, "is_view", False) and reach_results([user]))
        for node in nodes
        for user in node.users
    )


def recompute(work: Collection[fx.Node]) -> None:
    """Also the masks that it makes from positions, so that its kernels can still skip tiles."""
    read = ancestors_of(work)
    given = (x for x in read if (x.op != "call_function" and _is_tensor(x)) or _is_random(x))
    data = descendants_of(given)
    for node in (x for x in read - data if _is_tensor(x)):
        node.meta["ac_graph_id"] = _AFTER_ANY_CHECKPOINT
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    for node in work:
        node.meta.setdefault("ac_graph_id", _AFTER_ANY_CHECKPOINT)
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def is_never_saved(node: fx.Node) -> bool:
    return node.meta.get("recompute") == CheckpointPolicy.MUST_RECOMPUTE


def _is_random(node: fx.Node) -> bool:
    """Or anything else that may not give the same twice."""
    if not hasattr(node.target, "namespace"):
        return False
    return node.target.namespace != "aten" or torch.Tag.nondeterministic_seeded in node.target.tags


def separate_chains(graph: fx.Graph, after_gradients: Collection[fx.Node]) -> None:
    """In a backward pass, each product of recomputed scores gets copies of its own, with which it
    is a chain."""
    found = []
    for second in (x for x in calls_of(graph, *_SECOND) if x in after_gradients):
        for side, columns in enumerate(_shape(second)[:-3:-1]):
            work = work_before(second.args[side], WIDEST)
            is_chain = columns <= WIDEST and any(_CHAINED in node.meta for node in work)
            if is_chain and not _needs_a_pass(work, after_gradients):
                found.append((second, side, work))
                break
    for second, side, work in found:
        made: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(second):
            for node in work:
                made[node] = graph.node_copy(node, lambda x, made=made: made.get(x, x))
        second.update_arg(side, made[second.args[side]])
        if side:  # A chain's rows are its result's.
            replace(second, lambda a, b, op=second.target: op(b.mT, a.mT).mT, *second.args)
    graph.eliminate_dead_code()


def _needs_a_pass(work: Sequence[fx.Node], after_gradients: Collection[fx.Node]) -> bool:
    """Whether it reads a sum over the scores' gradients, as that of a softmax does that was spelled
    out. No chain takes that."""
    found = list(work)
    for node in filter(is_elementwise, found):
        found += [x for x in node.all_input_nodes if x in after_gradients and x not in found]
    sums = (x for x in found if x.target is _ATEN.sum.dim_IntList)
    return any(_elements(x.args[0]) == _elements(work[0]) for x in sums)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _shape(node: fx.Node) -> list[int]:
    return list(map(usual, node.meta["val"].shape))


def _elements(node: fx.Node) -> int:
    return prod(_shape(node))
