"""The model of one search: the prior, corrected by trees that learn from its measurements."""

from collections.abc import Hashable, Sequence
from math import log
from typing import Any

import numpy as np

from autosched.cost_model.features import Features, kernels_of
from autosched.cost_model.prior import Prior
from autosched.cost_model.roofline import added_seconds, in_sequence
from autosched.cost_model.trees import Group, Trees
from autosched.space import Space, Trace

_SETTINGS = {"max_depth": 5, "eta": 0.12, "min_child_weight": 0.1, "colsample_bynode": 0.3}
_ROUNDS = 40
_MOST_EXAMPLES = 2048
_MOST_REMEMBERED = 8000
_TRUSTED = 0.25
"""In the logarithm. The fastest candidate's roofline is nearly always this near the least."""


class BoostedModel:
    def __init__(self, space: Space, prior: Prior, seed: int) -> None:
        self._space, self._prior, self._seed = space, prior, seed
        self._seen: dict[str, tuple[Features, float]] = {}
        """With the prior's estimate."""
        self._examples: list[tuple[Features, float, float]] = []
        self._trees: Trees | None = None
        self._level = 0.0
        self._scores: dict[str, float] = {}
        self._stale = False
        self._rooflines: dict[str, tuple[Hashable, float]] = {}
        """With the kinds of its kernels, among which alone rooflines are comparable."""
        self._least: dict[Hashable, float] = {}
        self._shares: dict[str, list[float]] = {}

    def update(self, traces: Sequence[Trace], latencies: Sequence[float | None]) -> None:
        for seen, latency in zip(self._look_at(traces), latencies, strict=True):
            self._examples.append((*seen, np.log(latency or np.nan)))
            self._stale = True

    def scores(self, traces: Sequence[Trace]) -> list[float]:
        if self._stale:
            self._train()
        if new := [trace for trace in traces if trace.key not in self._scores]:
            rows, estimates = zip(*self._look_at(new), strict=True)
            times = np.add(estimates, self._level)
            times += self._trees.corrections(rows) if self._trees else 0
            self._scores.update(zip((trace.key for trace in new), (-times).tolist(), strict=True))
        return [self._scores[trace.key] - self._doubt(trace) for trace in traces]

    def shares(self, trace: Trace) -> list[float]:
        if trace.key not in self._shares:
            self._look_at([trace])
        return self._shares[trace.key]

    def _doubt(self, trace: Trace) -> float:
        """Evolution finds where the prior's trees excuse a poor roofline only for want of data."""
        if self._trees:
            return 0
        kinds, roofline = self._rooflines[trace.key]
        return max(0, roofline - self._least[kinds] - _TRUSTED)

    def _train(self) -> None:
        rows, *columns = zip(*self._examples[-_MOST_EXAMPLES:], strict=True)
        estimated, measured = map(np.array, columns)
        self._stale = False
        if np.isnan(measured).all():
            return
        self._level = float(np.nanmedian(measured - estimated))
        group = Group(rows, estimated + self._level, measured)
        self._trees = Trees.fit([group], _ROUNDS, _SETTINGS | {"seed": self._seed % 2**31})
        self._scores.clear()

    def _look_at(self, traces: Sequence[Trace]) -> list[tuple[Features, float]]:
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        new = {t.key: kernels_of(t, self._space) for t in traces if t.key not in self._seen}
        each: Any = iter(np.exp(self._prior.log_seconds([k for ks in new.values() for k in ks])))
        for key, kernels in new.items():
            added = added_seconds([float(next(each)) for _ in kernels], self._space.hardware)
            estimate, self._shares[key] = log(sum(added)), [x / sum(added) for x in added]
            row = kernels[0].features | {"estimate": estimate}
            for number, kernel in enumerate(kernels[1:], 1):
                row |= {f"{number}:{name}": value for name, value in kernel.features.items()}
            self._seen[key] = row, estimate
            kinds = tuple((x.features["bytes"], "length" in x.features) for x in kernels)
            roofline = log(in_sequence([x.seconds for x in kernels], self._space.hardware))
            self._rooflines[key] = kinds, roofline
            self._least[kinds] = min(roofline, self._least.get(kinds, roofline))
        return [self._seen[trace.key] for trace in traces]
