"""Which of several searches is worth the next batch, and when one has converged."""

from math import inf

_BATCH = 8
_RECENT_TRIALS = 24
_FIRST_HOPE = 0.25
"""The share of its time that a workload is expected to lose to its second batch."""
_PROGRESS = 0.01
_PATIENCE_TRIALS = 100


class Curve:
    """A search's best time after each trial."""

    def __init__(self) -> None:
        self._bests: list[float] = []

    @property
    def best(self) -> float:
        return self._bests[-1] if self._bests else inf

    def add(self, latency: float | None) -> None:
        self._bests.append(min(self.best, latency or inf))

    def expected_gain(self, awaited: int = 0) -> float:
        """The seconds that a batch after the awaited trials may save: as many as the last ones
        did, and a share that shrinks as the search goes on."""
        if self.best == inf:
            return 0
        earlier = min(self._before(_RECENT_TRIALS), 2 * self.best)
        recent = (earlier - self.best) * _BATCH / _RECENT_TRIALS / (1 + awaited / _BATCH)
        batches = (len(self._bests) + awaited) / _BATCH
        return recent / 2 + self.best * _FIRST_HOPE / (1 + batches) ** 1.5

    @property
    def has_converged(self) -> bool:
        is_long = len(self._bests) > _PATIENCE_TRIALS and self._bests[-_PATIENCE_TRIALS - 1] < inf
        return is_long and self.best > (1 - _PROGRESS) * self._before(_PATIENCE_TRIALS)

    def _before(self, trials: int) -> float:
        """The best so many trials ago, or the first."""
        return next(each for each in self._bests[-trials - 1 :] if each < inf)
