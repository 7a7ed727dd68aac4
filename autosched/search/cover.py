"""Choosing a few candidates that are, between them, fast on every one of many cases."""

from typing import Any

import numpy as np

_UNSERVED = 100.0
_WORTH_ANOTHER = 0.01
"""Of the time of the mean case."""
_TOO_SLOW = 1.1


def cover(times: Any, most: int) -> list[int | None]:
    """The candidate for each case, given each one's time on each: infinite if it cannot serve."""
    best = times.min(axis=0, initial=np.inf)
    served = np.isfinite(best)
    if not served.any():
        return [None] * len(best)
    # Squares, since one slow case is worse than many that are a little slow.
    losses = np.minimum(times[:, served] / best[served], _UNSERVED) ** 2

    def addition(kept: list[int]) -> int:
        return int(np.minimum(losses, losses[kept].min(axis=0, initial=np.inf)).mean(1).argmin())

    chosen = [addition([])]
    while len(chosen) < most:
        trial = [*chosen, addition(chosen)]
        # The first ones were compromises, which the later ones may have made needless.
        for _ in trial:
            trial = [*trial[1:], addition(trial[1:])]
        before, after = (losses[each].min(axis=0) for each in (chosen, trial))
        if before.mean() - after.mean() < _WORTH_ANOTHER and (before / after).max() < _TOO_SLOW**2:
            break
        chosen = trial
    fastest = times[chosen].argmin(axis=0)
    return [
        chosen[n] if np.isfinite(times[chosen[n], case]) else None for case, n in enumerate(fastest)
    ]
