"""How a model's kernels are tuned and built."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autosched.intrinsics.catalog import IntrinsicsLike


@dataclass(frozen=True)
class Settings:
    intrinsics: IntrinsicsLike = None
    require_tuned: bool = False
    trials: int | None = None
    resumes: bool = False
    """Whether kernels that the log has are searched further."""
    search: Mapping[str, Any] = field(default_factory=dict)
    """Other options of `autosched.tune`."""

    def for_share(self, time_limit: float | None, count: int, total: int) -> dict[str, Any]:
        """The options of a search of `count` of the `total` kernels that share the budget."""
        trials = None if self.trials is None else max(count, self.trials * count // total)
        seconds = time_limit and time_limit * count / total
        given = {"time_limit": seconds, "trials": trials, "intrinsics": self.intrinsics}
        return {**given, **self.search}
