"""Gradient-boosted trees that learn to correct the roofline's ranking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autosched.cost_model.features import CYCLES, features
from autosched.hardware import Hardware
from autosched.space import Trace

_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "lambdarank_normalization": False,
    "max_depth": 5,
    "eta": 0.15,
    "min_child_weight": 0.5,
    "colsample_bynode": 0.6,
    "max_bin": 64,
    "nthread": 1,
}
_ROUNDS = 60
_TRUST_IN_ROOFLINE = 3.0
"""Score for each factor of e in estimated time."""
_MOST_EXAMPLES = 2048


class BoostedRanker:
    def __init__(self, hardware: Hardware, seed: int) -> None:
        self._hardware, self._seed = hardware, seed
        self._columns: dict[str, int] = {CYCLES: 0}
        self._rows: dict[str, Any] = {}
        self._examples: list[tuple[Any, float]] = []
        self._booster: Any = None
        self._stale = False

    def update(self, traces: Sequence[Trace], latencies: Sequence[float | None]) -> None:
        for trace, latency in zip(traces, latencies, strict=True):
            self._examples.append((self._row(trace), 1 / latency if latency else 0.0))
            self._stale = True

    def scores(self, traces: Sequence[Trace]) -> list[float]:
        if self._stale:
            self._train()
        width = self._booster.num_features() if self._booster else 1
        matrix = _matrix([self._row(trace) for trace in traces], width)
        scores = _prior(matrix)
        if self._booster and traces:
            scores = self._booster.inplace_predict(matrix, base_margin=scores)
        return list(scores.tolist())

    def _train(self) -> None:
        import xgboost  # Slow to import, and building from a log never needs it.

        rows, speeds = zip(*self._examples[-_MOST_EXAMPLES:], strict=True)
        self._stale = False
        if len(set(speeds)) < 2:
            return
        matrix = _matrix(rows, len(self._columns))
        data = xgboost.DMatrix(matrix, np.array(speeds) / max(speeds), nthread=1)
        data.set_info(base_margin=_prior(matrix), group=[len(rows)])
        self._booster = xgboost.train(_PARAMETERS | {"seed": self._seed % 2**31}, data, _ROUNDS)

    def _row(self, trace: Trace) -> Any:
        if trace.key not in self._rows:
            named = features(trace, self._hardware)
            columns = [self._columns.setdefault(name, len(self._columns)) for name in named]
            self._rows[trace.key] = row = np.zeros(len(self._columns), "float32")
            row[columns] = list(named.values())
        return self._rows[trace.key]


def _matrix(rows: Sequence[Any], width: int) -> Any:
    """Rows made before a feature was first seen are shorter."""
    matrix = np.zeros((len(rows), width), "float32")
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row[:width]
    return matrix


def _prior(matrix: Any) -> Any:
    return -_TRUST_IN_ROOFLINE * np.log(matrix[:, 0])
