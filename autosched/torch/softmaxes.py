"""Other spellings of attention's softmax, as the one maximum and one sum that a chain takes."""

import operator
from functools import partial
from math import inf, log
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autosched.torch.gradients import WIDEST
from autosched.torch.nodes import arguments
from autosched.torch.rewriting import calls_of, replace, spliced, usual, widened
from autosched.torch.scores import is_elementwise

_ATEN = torch.ops.aten
_SOFTMAX, _LOG_SOFTMAX = _ATEN._softmax.default, _ATEN._log_softmax.default
_LOG_SUM_EXP = _ATEN.logsumexp.default
_ALIASES = _ATEN.alias.default, _ATEN.detach.default


def respell_softmaxes(graph: fx.Graph) -> None:
    """Only those that nothing but products read, since any other is stored anyway."""
    drop_shifts(graph)
    rules = {
        _ATEN.exp.default: _from_logarithms,
        _ATEN.slice.Tensor: _with_sinks,
        _SOFTMAX: _with_log_sum_exp,
    }
    for target, rule in rules.items():
        if sum(map(rule, calls_of(graph, target))):
            graph.eliminate_dead_code()


def drop_shifts(graph: fx.Graph) -> None:
    """A softmax subtracts each row's maximum itself."""
    for node in filter(_is_along_rows, calls_of(graph, _SOFTMAX, _LOG_SOFTMAX)):
        x = _shifted_by(node.args[0], _ATEN.amax.default, _ATEN.max.dim)
        if x is not None and _is_weights(node):
            dtype = node.args[0].meta["val"].dtype
            node.update_arg(0, spliced(node, partial(Tensor.to, dtype=dtype), x))
            graph.eliminate_dead_code()


def _from_logarithms(exp: fx.Node) -> bool:
    """`x.log_softmax(-1).exp()`, and `(x - x.logsumexp(-1, keepdim=True)).exp()`"""
    power = _unwidened(exp.args[0])
    is_log = power.target is _LOG_SOFTMAX and _is_along_rows(power)
    x = power.args[0] if is_log else _shifted_by(power, _LOG_SUM_EXP)
    if x is None or len(power.users) > 1 or not _is_weights(exp):
        return False
    replace(exp, lambda x: widened(x).softmax(-1), x)
    return True


def _with_sinks(cut: fx.Node) -> bool:
    """A few more columns take part in the softmax, and are then cut off."""
    softmax, named = cut.args[0], arguments(cut)
    softmax = softmax.args[0] if _is_float_cast(softmax) else softmax
    if softmax.target is not _SOFTMAX or not (_is_along_rows(softmax) and _is_along_rows(cut)):
        return False
    is_alone = len(softmax.users) == len(cut.args[0].users) == 1 and named["step"] == 1
    found = _with_more_columns(_unwidened(softmax.args[0])) if is_alone else None
    if found is None or not _is_weights(cut):
        return False
    x, start, sinks = found
    same = (named["start"] or 0) == start, _width(cut) == _width(x)
    if not all(map(statically_known_true, same)):
        return False
    replace(cut, _beside_sinks, x, *sinks)
    return True


def _with_more_columns(whole: fx.Node) -> tuple[fx.Node, int, list[Any]] | None:
    """Its widest part, where that starts, and the rest: tensors, or their log-sum-exp."""
    if whole.target is _ATEN.constant_pad_nd.default:
        x, widths, value = (arguments(whole)[name] for name in ("self", "pad", "value"))
        is_plain = all(type(n) is int and n >= 0 for n in widths) and not any(widths[2:])
        is_plain = is_plain and any(widths) and isinstance(value, int | float)
        return (x, widths[0], [value + log(sum(widths))]) if is_plain else None
    if whole.target is not _ATEN.cat.default or not _is_along_rows(whole):
        return None
    parts = [x for x in whole.args[0] if x.meta["val"].ndim == whole.meta["val"].ndim]
    n = max(range(len(parts)), key=lambda n: usual(_width(parts[n])))
    widths = list(map(_width, others := [*parts[:n], *parts[n + 1 :]]))
    is_few = all(type(each) is int for each in widths) and 0 < sum(widths) <= WIDEST
    return (parts[n], sum(widths[:n]), others) if is_few else None


def _beside_sinks(x: Tensor, *sinks: Any) -> Tensor:
    x, sink = widened(x), sinks[0]
    if isinstance(sink, Tensor):
        sink = (torch.cat(sinks, -1) if sinks[1:] else sink).to(x.dtype)
        sink = sink if sink.shape[-1] == 1 else sink.logsumexp(-1, keepdim=True)
    top = x.amax(-1, keepdim=True)
    top = top.maximum(sink) if isinstance(sink, Tensor) else top.clamp(min=sink)
    powers = (x - top).exp()
    return powers / (powers.sum(-1, keepdim=True) + (sink - top).exp())


def _with_log_sum_exp(softmax: fx.Node) -> bool:
    """As a part of attention gives it, to be merged with other parts."""
    x = _unwidened(softmax.args[0])
    given = [x]
    for each in given:
        given += [user for user in each.users if _unwidened(user) is x]
    logs = [y for each in given for y in each.users if y.target is _LOG_SUM_EXP]
    logs = list(filter(_is_along_rows, logs))
    if not (logs and _is_along_rows(softmax) and _is_weights(softmax)):
        return False
    weights, logarithm = spliced(min(softmax, *logs), _both, x)
    replace(softmax, lambda y: y, weights)
    for each in logs:
        is_kept = arguments(each)["keepdim"]
        replace(each, lambda y, is_kept=is_kept: y if is_kept else y.squeeze(-1), logarithm)
    return True


def _both(x: Tensor) -> tuple[Tensor, Tensor]:
    x = widened(x)
    top = x.amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    powers = (x - top).exp()
    total = powers.sum(-1, keepdim=True)
    return powers / total, torch.where(top == inf, top, total.log() + top)


def _shifted_by(node: fx.Node, *reductions: Any) -> fx.Node | None:
    """The x of `x - reduction(x)`, where that is of each row."""
    node = _unwidened(node)
    if node.target is not _ATEN.sub.Tensor or arguments(node)["alpha"] != 1:
        return None
    if not all(isinstance(each, fx.Node) for each in node.args):
        return None
    x, shift = map(_unwidened, node.args)
    is_raised = shift.target is _ATEN.unsqueeze.default and _is_last(shift.args[1], shift)
    shift = _unwidened(shift.args[0]) if is_raised else shift
    shift = shift.args[0] if shift.target is operator.getitem and shift.args[1] == 0 else shift
    if shift.target not in reductions or _unwidened(shift.args[0]) is not x:
        return None
    return x if _is_along_rows(shift) and arguments(shift)["keepdim"] != is_raised else None


def _is_weights(node: fx.Node) -> bool:
    """Whether it leads to products alone, by elementwise work. A backward pass may read it too."""
    found, ends = {node}, set[Any]()
    waiting = [node]
    while waiting:
        for user in waiting.pop().users.keys() - found:
            found.add(user)
            if user.meta.get("partitioner_tag") != "is_backward":
                waiting.append(user) if is_elementwise(user) else ends.add(user.target)
    return bool(ends) and ends <= {_ATEN.mm.default, _ATEN.bmm.default}


def _unwidened(node: fx.Node) -> fx.Node:
    is_wider = _is_float_cast(node) and _dtype(node) == torch.promote_types(
        _dtype(node), _dtype(node.args[0])
    )
    return _unwidened(node.args[0]) if is_wider or node.target in _ALIASES else node


def _is_float_cast(node: fx.Node) -> bool:
    if node.target is not _ATEN._to_copy.default:
        return False
    old, new = node.args[0].meta["val"], node.meta["val"]
    is_float = all(x.is_floating_point() and x.itemsize > 1 for x in (old, new))
    return is_float and old.device == new.device


def _is_along_rows(node: fx.Node) -> bool:
    axes, source = arguments(node)["dim"], node.all_input_nodes[0]
    axes = axes if isinstance(axes, list | tuple) else [axes]
    return len(axes) == 1 and _is_last(
        axes[0], node if node.target is _ATEN.cat.default else source
    )


def _is_last(axis: int, node: fx.Node) -> bool:
    rank = node.meta["val"].ndim
    return rank > 0 and axis in (-1, rank - 1)


def _width(node: fx.Node) -> Any:
    return node.meta["val"].shape[-1]


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype
