"""The progress bar, and how times and rates are written."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from tqdm import tqdm

from autosched.analysis import Program
from autosched.analysis.work import Work, count_work
from autosched.logs import Trial

Item = TypeVar("Item")

_QUIET_SECONDS = 2
_COMPUTE_BOUND = 16
"""Operations a byte from which a rate is given in FLOP/s."""


def format_time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.4g} {unit}"


def format_rate(work: Work, seconds: float) -> str:
    bound = "at most " * work.is_bound
    if work.flops >= _COMPUTE_BOUND * work.bytes:
        return f"{bound}{work.flops / seconds / 1e12:.3g} TFLOP/s"
    return f"{bound}{work.bytes / seconds / 1e9:.4g} GB/s"


def counted(items: Collection[Item], what: str) -> Iterable[Item]:
    """On a terminal, a loop over them that takes long shows how far it has come."""
    layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {n} of {total} " + what
    return tqdm(items, bar_format=layout, disable=None, delay=_QUIET_SECONDS, leave=False)


class Progress:
    """Writes to standard error, and only if that is a terminal."""

    def __init__(
        self,
        program: Program | None,
        time_limit: float | None,
        trials: int | None,
        inputs: Mapping[int, Any] | None = None,
    ) -> None:
        """Without a program, the trials are of several, and none is the best."""
        self._time_limit, self._trials = time_limit, trials
        self._count, self._best = 0, float("inf")
        self._failures: Counter[str] = Counter()
        layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {desc}"
        self._bar = tqdm(total=1, bar_format=layout, disable=None, desc="starting", miniters=0)
        self._work = count_work(program, inputs) if program and not self._bar.disable else None

    def add(self, trial: Trial) -> None:
        self._count += 1
        parts = [f"{self._count} trials"]
        if trial.latency is None:
            self._failures[trial.status] += 1
        self._best = min(self._best, trial.latency or self._best)
        if self._work and self._count > self._failures.total():
            parts += [f"best {format_time(self._best)}", format_rate(self._work, self._best)]
        parts += (f"{count} {status}" for status, count in sorted(self._failures.items()))
        self._bar.set_description_str(", ".join(parts), refresh=False)
        by_time = trial.elapsed / self._time_limit if self._time_limit else 0
        done = min(1, max(by_time, self._count / self._trials if self._trials else 0))
        self._bar.update(max(0, done - self._bar.n))

    def close(self) -> None:
        self._bar.close()
