"""Timing kernels that serve many sizes at many of them, without checking."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autosched.measure.bench import Bench
from autosched.runtime.kernel import Kernel

SurveyPlan = Sequence[tuple[Mapping[str, int], Sequence[int]]]
"""Sizes, each with the numbers of the kernels to time there, of which the first always is."""

_CONTENDING = 1.15
_ROUNDS = 3
_SHARE_FOR_LOADING = 0.6


def survey(bench: Bench, kernels: Sequence[Kernel], plan: SurveyPlan, seconds: float) -> Any:
    """Each kernel's time at each of the sizes; infinite if it was not taken."""
    times, end = np.full((len(kernels), len(plan)), np.inf), time.monotonic() + seconds
    # A kernel's first call loads it, which is slow. Those that some size ranks highest go first.
    loaded: set[int] = set()
    wishes = ((rank, n, at) for at, numbers in plan for rank, n in enumerate(numbers))
    for rank, number, at in sorted(wishes, key=lambda wish: wish[:2]):
        has_time = not rank or time.monotonic() < end - seconds * (1 - _SHARE_FOR_LOADING)
        if number not in loaded and has_time and bench.resize(kernels[number], at):
            bench.time(kernels[number], 1)
            loaded.add(number)
    for column, (at, wanted) in enumerate(plan):
        numbers = [n for n in wanted if n in loaded]
        if numbers and bench.resize(kernels[0], at):
            share = (end - time.monotonic()) / (len(plan) - column)
            taken = _in_two_rounds(bench, [kernels[n] for n in numbers], share)
            times[numbers[: len(taken)], column] = taken
    return times


def _in_two_rounds(bench: Bench, kernels: Sequence[Kernel], seconds: float) -> list[float]:
    started, first = time.monotonic(), []
    for kernel in kernels:
        first.append(min(bench.time(kernel, 2)))
        if time.monotonic() > started + seconds * 0.7:
            break
    # Contenders then take turns, so that the device's clock is alike for all.
    again: dict[int, list[float]] = {
        n: [] for n, once in enumerate(first) if once < _CONTENDING * min(first)
    }
    for _ in range(_ROUNDS):
        for n, taken in again.items():
            taken += bench.time(kernels[n], 2)
        if time.monotonic() > started + seconds:
            break
    medians = {n: statistics.median(taken) for n, taken in again.items()}
    drift = max(1, statistics.median(medians[n] / first[n] for n in again))
    return [medians.get(n, once * drift) for n, once in enumerate(first)]
