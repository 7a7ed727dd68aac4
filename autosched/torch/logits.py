"""Taking the gradient of a loss's logits a part of the vocabulary at a time. It goes through
memory, on the way to its two products."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from autosched.torch.nodes import is_symbolic, name_of
from autosched.torch.rewriting import (
    ancestors_of,
    calls_of,
    descendants_of,
    replace,
    spliced,
    widened,
)
from autosched.torch.scores import is_elementwise, is_never_saved

_ATEN = torch.ops.aten
PART_BYTES = 256 << 20
_MOST_PARTS = 8
"""Each has kernels of its own."""
_STEP = 256
"""The widest tile."""
_BY_POSITION = ("tril", "triu", "seeded_dropout", "as_strided", "diagonal", "unfold")


def cut_logits(graph: fx.Graph) -> None:
    """In a backward pass."""
    for first in filter(is_never_saved, calls_of(graph, _ATEN.mm.default, _ATEN.addmm.default)):
        if is_symbolic(first) or first.meta["val"].nbytes <= PART_BYTES:
            continue
        words, (work, ends) = first.meta["val"].shape[1], _work_after(first)
        given = {x for node in (*work, *ends) for x in node.all_input_nodes}.difference(work)
        is_cuttable = all(_keeps_words(node, words) for node in (*work, *ends))
        if is_cuttable and ends and given.isdisjoint(descendants_of(ends)):
            count = min(_MOST_PARTS, -(-first.meta["val"].nbytes // PART_BYTES))
            for node in (x for x in sorted(ancestors_of(given)) if x > ends[0]):
                ends[0].prepend(node)
            _cut(work, ends, words, -(-words // (count * _STEP)) * _STEP)
    graph.eliminate_dead_code()


def _work_after(first: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The elementwise work of the logits' size, and whatever else reads it."""
    work = [first]
    for node in work:
        size = node.meta["val"].numel()
        sources = (x for x in node.all_input_nodes if is_elementwise(x) and node is not first)
        near = (
            *filter(is_elementwise, node.users),
            *(x for x in sources if x.meta["val"].numel() == size),
        )
        work += dict.fromkeys(each for each in near if each not in work)
    return sorted(work), sorted({x for node in work for x in node.users}.difference(work))


def _keeps_words(node: fx.Node, words: int) -> bool:
    """Whether its only axis of that length is the vocabulary, of which it could do any part."""
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not all(isinstance(x, Tensor) and x.shape.count(words) <= 1 for x in examples):
        return False
    if node.target is _ATEN.mm.default:
        return True
    name, (own, *_) = name_of(node).partition(".")[0], examples
    is_known = is_elementwise(node) or node.target in (_ATEN.addmm.default, _ATEN.sum.dim_IntList)
    is_last = own.shape[-1:] == (words,) or name in ("t", "transpose", "permute")
    is_slice = name.startswith("slice") and words in node.args[1:]
    return is_known and is_last and name not in _BY_POSITION and not is_slice


def _cut(work: Sequence[fx.Node], ends: Sequence[fx.Node], words: int, length: int) -> None:
    parts: dict[fx.Node, list[fx.Node]] = {node: [] for node in ends}
    for start in range(0, words, length):
        made: dict[fx.Node, fx.Node] = {}
        for node in (*work, *ends):
            span = range(start, min(start + length, words))
            sources = [made.get(each, each) for each in node.all_input_nodes]
            made[node] = spliced(ends[0], partial(_part_of, node, words, span, work), *sources)
        for node in ends:
            is_summed = words not in node.meta["val"].shape
            if is_summed and parts[node]:
                made[node] = spliced(ends[0], _added, parts[node].pop(), made[node])
            parts[node].append(made[node])
    for node, own in parts.items():
        shape = node.meta["val"].shape
        axis = shape.index(words) if words in shape else None
        replace(node, lambda *x, n=axis: x[0] if n is None else torch.cat(x, n), *own)


def _added(total: Tensor, part: Tensor) -> Tensor:
    return widened(total) + widened(part)


def _part_of(
    node: fx.Node, words: int, span: range, cut: Collection[fx.Node], *tensors: Tensor
) -> Tensor:
    given = dict(zip(node.all_input_nodes, tensors, strict=True))

    def part(each: Any) -> Any:
        if isinstance(each, list):  # A shape.
            return [len(span) if n == words else n for n in each]
        if not isinstance(each, fx.Node):
            return each
        x = given[each]
        is_whole = each not in cut and words in x.shape
        return x.narrow(x.shape.index(words), span.start, len(span)) if is_whole else x

    return node.target(*map(part, node.args), **node.kwargs)
