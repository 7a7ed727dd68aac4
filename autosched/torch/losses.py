"""Cross entropy and its gradient from the logits and each row's log-sum-exp, so that no
log-probability is stored."""

from math import inf
from typing import Any

import torch
from torch import Tensor, fx

from autosched.torch.gradients import WIDEST, has_chains
from autosched.torch.rewriting import calls_of, replace, spliced, usual, widened
from autosched.torch.scores import reach_results, recompute, work_before

_ATEN = torch.ops.aten
_EACH, _MEAN = 0, 1


def recompute_losses(graph: fx.Graph) -> None:
    """In a graph of both passes."""
    for node in calls_of(graph, _ATEN._log_softmax.default):
        logits, axis, _ = node.args
        is_loss = any(each.target is _ATEN.nll_loss_forward.default for each in node.users)
        if not (is_loss and logits.meta["val"].ndim == 2 and axis in (1, -1)):
            continue
        work = work_before(logits, inf)
        is_cheap = all(has_chains(x.meta["val"]) for x in work[:1]) or work_before(logits, WIDEST)
        if is_cheap and not reach_results(work):
            recompute(work)
        _from_logits(node, logits)


def _from_logits(node: fx.Node, logits: fx.Node) -> None:
    known, wide = set(node.graph.nodes), spliced(node, widened, logits)
    lse = spliced(node, _log_sum_exp, wide)
    for user in sorted(node.users, reverse=True):
        if user.target is _ATEN.nll_loss_forward.default:
            for result in list(user.users):
                if result.args[1]:
                    replace(result, _total_weight, wide, *user.args[1:])
                else:
                    replace(result, _loss, wide, lse, *user.args[1:])
            node.graph.erase_node(user)
        elif user.target is _ATEN.nll_loss_backward.default:
            replace(user, _of_probabilities, user.args[0], wide, *user.args[2:])
        elif user.target is _ATEN._log_softmax_backward_data.default:
            if (sums := _row_sums(user.args[0], user, wide)) is not None:
                replace(user, _of_logits, user.args[0], sums, wide, lse)
        elif user.target is _ATEN.sum.dim_IntList and user.args[1:] in (([1],), ([-1],)):
            replace(user, _smoothing, wide, lse)
    replace(node, torch.sub, wide, lse)
    recompute([x for x in logits.graph.nodes if x not in known and _is_as_large(x, logits)])


def _row_sums(gradient: fx.Node, place: fx.Node, wide: fx.Node) -> fx.Node | None:
    """Of the log-probabilities' gradient, if they can be had without a pass over it."""
    if gradient.target is _ATEN.nll_loss_backward.default:
        given = gradient.args[0], wide, *gradient.args[2:]
        return spliced(place, lambda *x: -_row_gradients(*x), *given)
    if gradient.target is _ATEN.expand.default:
        is_level = [*map(usual, gradient.args[0].meta["val"].shape)][-1:] in ([], [1])
        given = gradient.args[0], wide
        return spliced(place, lambda x, y: widened(x) * y.shape[1], *given) if is_level else None
    if gradient.target is _ATEN.add.Tensor and len(gradient.all_input_nodes) == 2:
        parts = [_row_sums(each, place, wide) for each in gradient.args]
        return None if None in parts or gradient.kwargs else spliced(place, torch.add, *parts)
    return None


def _is_as_large(node: fx.Node, logits: fx.Node) -> bool:
    shapes = ([*map(usual, getattr(x.meta["val"], "shape", ()))] for x in (node, logits))
    return next(shapes) == next(shapes)


def _log_sum_exp(x: Tensor) -> Tensor:
    top = x.amax(1, keepdim=True)
    return (x - top).exp().sum(1, keepdim=True).log() + top


def _smoothing(x: Tensor, lse: Tensor) -> Tensor:
    return x.sum(1) - lse[:, 0] * x.shape[1]


def _weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Of each row. To look them up checks the targets."""
    counts = target != ignored
    weight = torch.ones(x.shape[1], dtype=x.dtype, device=x.device) if weight is None else weight
    return torch.where(counts, weight.gather(0, torch.where(counts, target.long(), 0)), 0).to(x)


def _is_target(x: Tensor, target: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device) == target[:, None]


def _total_weight(x: Tensor, target: Tensor, weight: Tensor | None, _: int, ignored: int) -> Tensor:
    return _weights(x, target, weight, ignored).sum()


def _loss(
    x: Tensor, lse: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    own = torch.where(_is_target(x, target), x, 0).sum(1)
    weights = _weights(x, target, weight, ignored)
    rows = torch.where(target != ignored, (lse[:, 0] - own) * weights, 0)
    if reduction == _EACH:
        return rows
    return rows.sum() / weights.sum() if reduction == _MEAN else rows.sum()


def _row_gradients(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    gradient = widened(gradient) / total if reduction == _MEAN else widened(gradient)
    weights = 1 if weight is None else _weights(x, target, weight, ignored)
    return torch.where(target != ignored, gradient * weights, 0)[:, None]


def _of_probabilities(gradient: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    return torch.where(_is_target(x, target), -_row_gradients(gradient, x, target, *rest), 0)


def _of_logits(of_probabilities: Tensor, sums: Tensor, x: Tensor, lse: Tensor) -> Tensor:
    return of_probabilities - (x - lse).exp() * sums
