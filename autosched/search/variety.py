"""Picking candidates that differ where the time goes, since the model errs alike on like ones."""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from autosched.cost_model import CostModel
from autosched.space import Trace

_SAME_GRID, _SAME_DECISIONS = 0.03, 0.06
"""What a score loses for each earlier pick with such a kernel, times its share of the time."""


def varied(
    ranked: list[tuple[float, Trace]], count: int, model: CostModel, before: Iterable[Trace] = ()
) -> list[Trace]:
    """The best, but only one of those that the model cannot tell apart, and few of one kind."""
    crowds = Counter(trait for trace in before for trait, _ in _traits(trace, model))
    by_score: dict[float, Trace] = {}
    for score, trace in ranked:
        by_score.setdefault(score, trace)
    # Crowds only grow, so a place in the heap is checked when it comes to the top.
    heap, picked = [(-score, score) for score in by_score], list[Trace]()
    while heap and len(picked) < count:
        cost, score = heapq.heappop(heap)
        traits = dict(_traits(trace := by_score[score], model))
        if (now := sum(loss * crowds[x] for x, loss in traits.items()) - score) > cost:
            heapq.heappush(heap, (now, score))
        else:
            picked.append(trace)
            crowds.update(traits.keys())
    return picked


def _traits(trace: Trace, model: CostModel) -> Iterator[tuple[Hashable, float]]:
    for (handle, usage), share in zip(trace.usages.items(), model.shares(trace), strict=True):
        own = (x for x in trace.decisions.items() if x[0].startswith(f"{handle}."))
        yield (handle, usage.blocks, usage.threads), share * _SAME_GRID
        yield (handle, *own), share * _SAME_DECISIONS
