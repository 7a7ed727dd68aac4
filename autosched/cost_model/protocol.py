"""What the search needs of a cost model."""

from collections.abc import Sequence
from typing import Protocol

from autosched.space import Trace


class CostModel(Protocol):
    def update(self, traces: Sequence[Trace], latencies: Sequence[float | None]) -> None:
        """Learn from new measurements; None is a failure."""

    def scores(self, traces: Sequence[Trace]) -> list[float]:
        """Minus the logarithm of the seconds that each is expected to take."""

    def shares(self, trace: Trace) -> list[float]:
        """Of its time, that each of its kernels takes."""
