"""Evolutionary search, in which a cost model stands in for most measurements."""

from collections.abc import Hashable, Iterable, Sequence
from math import ceil
from random import Random
from typing import NamedTuple

from autosched.cost_model import CostModel
from autosched.garbage import without_collection
from autosched.search.variety import varied
from autosched.space import Decisions, Space, Trace, crossover, mutate

_FIRST_SAMPLES = 600
_FRESH_SAMPLES = 64
_GENERATIONS = 3
_OFFSPRING = 160
_PARENTS, _FEWEST_PARENTS = 24, 4
_LOW_EFFORT = 0.5
"""With no more effort than this, many small generations get further than a few large ones."""
_POPULATION = 1500
_EXPLORATION = 0.15
_TRIALS_BEFORE_EXPLORING = 16


class Hint(NamedTuple):
    """Decisions that were fast on a similar function."""

    decisions: Decisions
    credit: float
    """What the nearest candidate's score gains for that."""


class Evolution:
    """Its proposals depend only on the seed and on what it was told, and none is made twice."""

    def __init__(self, space: Space, model: CostModel, seed: int, effort: float = 1) -> None:
        """`effort` scales how many candidates are scored for each batch."""
        self._effort = effort
        self._space, self._model, self._rng = space, model, Random(seed)
        self._taken: set[str] = set()
        self._population: dict[str, Trace] = {}
        self._measured: list[tuple[float, Trace]] = []
        self._awaited: dict[str, Trace] = {}
        self._hints: dict[str, Trace] = {}
        self._credits: dict[str, float] = {}

    def exclude(self, keys: Iterable[str]) -> None:
        """Never propose these."""
        self._taken.update(keys)

    def hint(self, hints: Iterable[Hint]) -> None:
        for wishes, credit in hints:
            if (trace := self._space.generate(wishes, self._rng)) is not None:
                self._hints.setdefault(trace.key, trace)
                self._credits.setdefault(trace.key, credit)

    def observe(self, traces: Sequence[Trace], latencies: Sequence[float | None]) -> None:
        self._model.update(traces, latencies)
        for trace in traces:
            self._awaited.pop(trace.key, None)
        pairs = zip(latencies, traces, strict=True)
        self._measured += [(latency, trace) for latency, trace in pairs if latency is not None]
        self._measured = sorted(self._measured, key=lambda pair: pair[0])[:_PARENTS]

    def expected(self, trace: Trace) -> float:
        """The model's score of it."""
        return self._model.scores([trace])[0]

    def propose(self, count: int) -> list[Trace]:
        """The most promising first. Fewer than asked for means that the space is used up."""
        with without_collection():
            self._breed(is_first=len(self._population) <= count)
        ranked = self._ranked()
        may_explore = count - max(1, _TRIALS_BEFORE_EXPLORING - len(self._taken))
        explored = sum(self._rng.random() < _EXPLORATION for _ in range(may_explore))
        best = varied(ranked, count - explored, self._model, self._awaited.values())
        chosen = {trace.key: trace for trace in best}
        others = [trace for _, trace in ranked if trace.key not in chosen]
        for trace in self._rng.sample(others, min(len(others), count - len(chosen))):
            chosen[trace.key] = trace
        self.exclude(chosen)
        self._awaited |= chosen
        kept = [trace for trace in others if trace.key not in chosen][:_POPULATION]
        self._population = {trace.key: trace for trace in kept}
        return list(chosen.values())

    def _breed(self, is_first: bool) -> None:
        samples = _FIRST_SAMPLES if is_first else _FRESH_SAMPLES
        width, generations, parent_count = self._effort, _GENERATIONS * (1 + is_first), _PARENTS
        if is_first and self._effort <= _LOW_EFFORT:
            width, generations = width / 2, generations * 2
            parent_count = max(_FEWEST_PARENTS, round(_PARENTS * width))
        self._admit(self._hints.values())
        self._admit(self._space.sample(self._rng) for _ in range(ceil(samples * width)))
        wished: set[Hashable] = set()
        for _ in range(generations):
            parents = varied(self._ranked(), parent_count, self._model)
            parents += [trace for _, trace in self._measured]
            for _ in range(ceil(_OFFSPRING * width) if parents else 0):
                wishes = self._child(parents)
                if (key := frozenset(wishes.items())) not in wished:
                    wished.add(key)
                    self._admit([self._space.generate(wishes, self._rng)])

    def _child(self, parents: list[Trace]) -> Decisions:
        parent = self._rng.choice(parents)
        if self._rng.random() < 0.15:
            return crossover(parent, self._rng.choice(parents), self._rng)
        return mutate(parent, self._rng)

    def _admit(self, traces: Iterable[Trace | None]) -> None:
        for trace in traces:
            if trace is not None and trace.key not in self._taken:
                self._population.setdefault(trace.key, trace)

    def _ranked(self) -> list[tuple[float, Trace]]:
        traces = list(self._population.values())
        scored = (
            (score + self._credits.get(trace.key, 0), trace)
            for score, trace in zip(self._model.scores(traces), traces, strict=True)
        )
        return sorted(scored, key=lambda pair: -pair[0])
