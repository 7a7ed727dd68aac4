"""The loop in which proposing, building and measuring overlap, for searches with one budget."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from typing import NamedTuple

from autosched.errors import AutoschedError
from autosched.measure import Measurer
from autosched.measure.room import is_short_of_memory, runners_that_fit
from autosched.tuning.task import TaskSearch

_BATCHES_IN_FLIGHT = 3
_ROUNDS_OF_FEW_TRIALS = 4
_SHARED_BATCH = 8
_POLL_SECONDS = 0.05


class Budget(NamedTuple):
    started: float
    seconds: float | None
    trials: int | None
    until_converged: bool = False


def weighted_bytes(weight: float | None, measurer: Measurer) -> float:
    """Orders searches by their likely share of the time, before anything is measured."""
    return (weight or 1) * measurer.argument_bytes


class TaskScheduler:
    """A search proposes each batch knowing exactly the batches some way before it, however fast
    the later ones finish. So, alone, the same measurements always give the same proposals."""

    def __init__(
        self, weights: Mapping[TaskSearch, float | None], budget: Budget, builders: int
    ) -> None:
        """Searches with no weight count alike, however long their kernels take."""
        self._weights, self._budget, self._runs = weights, budget, list(weights)
        self.errors: dict[TaskSearch, AutoschedError] = {}
        """What ended some searches early. The others go on."""
        self._batch = max(_SHARED_BATCH, builders) if len(weights) == 1 else _SHARED_BATCH
        self._most_awaited = _BATCHES_IN_FLIGHT * max(_SHARED_BATCH, builders)
        self._depth = _BATCHES_IN_FLIGHT
        if budget.trials:
            # Few trials are worth more when each round of them learns from the last.
            share = budget.trials // len(weights)
            is_one_batch = len(weights) == 1 and share <= _SHARED_BATCH
            each_round = share if is_one_batch else share // _ROUNDS_OF_FEW_TRIALS
            self._batch = max(1, min(self._batch, each_round))
            self._depth = max(1, min(self._depth, each_round // self._batch))
        largest = max(run.measurer.argument_bytes for run in weights)
        self._most_awake = runners_that_fit(largest, self._runs[0].measurer.pool.room())
        self._awake: list[TaskSearch] = []

    def run(self, with_finalists: bool) -> None:
        budget, count = self._budget, len(self._runs)
        limit = budget.seconds or math.inf
        for_finalists = min(limit / 8, 1.5 + count * with_finalists)
        deadline = budget.started + limit - for_finalists
        # A last trial is kept for the fastest of each part, together.
        with_parts = [run for run in self._runs if run.has_parts]
        self._explore(deadline, (budget.trials or math.inf) - len(with_parts))
        for run in with_parts:
            if run not in self.errors and self._proposed() < (budget.trials or math.inf):
                self._guarded(run, TaskSearch.combine_parts)
        futures = [future for run in with_parts for batch in run.in_flight for _, future in batch]
        left = deadline + for_finalists / 2 - time.monotonic()
        wait(futures, max(0, left) if budget.seconds else None)
        self._cancel()
        if with_parts and budget.trials:
            self._explore(deadline, budget.trials)
        if with_finalists:
            self._time_finalists(budget.started + limit, limit / 20 / count)

    def _explore(self, deadline: float, trials: float) -> None:
        while wanting := self._wanting(late := time.monotonic() > deadline - self._last_build()):
            for ended in self._runs if late else ():
                if ended.in_flight and ended not in wanting:
                    ended.measurer.give_up()
            if run := self._next(wanting, trials, late):
                self._wake(run)
                left = max(1, trials - self._proposed())
                count = 1 if late or run.is_new else min(self._batch, left)
                self._guarded(run, partial(TaskSearch.propose, count=int(count)))
            elif any(x.in_flight for x in self._runs) or not all(x.can_propose for x in wanting):
                self._learn()
            else:
                break
        self._cancel()

    def _last_build(self) -> float:
        return max((run.measurer.build_seconds for run in self._runs if run.has_parts), default=0)

    def _wanting(self, late: bool) -> list[TaskSearch]:
        """A search goes on past its time until it has something to return."""
        return [
            run
            for run in self._runs
            if run not in self.errors
            and not run.is_hopeless(late)
            and not (late and run.has_baseline and (run.leaders or run.ranking()))
            and not (self._budget.until_converged and run.leaders and run.curve.has_converged)
        ]

    def _next(self, wanting: list[TaskSearch], trials: float, late: bool) -> TaskSearch | None:
        awaited = sum(run.awaited for run in self._runs)
        new = [run for run in wanting if run.is_new]
        if awaited >= self._most_awaited:
            return None
        if self._proposed() >= trials:
            # An untuned build would try further too, and tuning must not do worse.
            return next((x for x in wanting if x.has_built_nothing and not x.is_used_up), None)
        busy = sum(bool(run.in_flight) for run in self._runs)
        open_ = [
            run
            for run in wanting
            if not run.is_used_up and (run.in_flight or busy < self._most_awake) and run.can_propose
        ]
        if late:
            open_ = [run for run in open_ if not run.in_flight]
        # Each gets its untuned kernel timed before any gets more, the likely heaviest first.
        if new:
            first = (run for run in new if run in open_)
            return max(
                first, key=lambda x: weighted_bytes(self._weights[x], x.measurer), default=None
            )
        if awaited + self._batch > self._most_awaited + len(self._runs):
            return None

        def gain(run: TaskSearch) -> float:
            return self._weight(run) * run.curve.expected_gain(run.awaited)

        def has_room(run: TaskSearch) -> bool:
            return run.batches_in_flight < self._depth

        # One that has no time yet waits for its first batch, unless there is nothing else to do.
        unknown = [run for run in open_ if run.curve.best == math.inf and not run.in_flight]
        if not unknown and self._awaits_first_times(wanting):
            return None
        best = next(iter(unknown), None) or max(open_, key=gain, default=None)
        if best is not None and not has_room(best) and self._budget.seconds:
            best = max(filter(has_room, open_), key=gain, default=None)
        if best is None or not has_room(best):
            return None
        # Only an idle search gives its runner up, so stop feeding one that a better one waits for.
        waiting = (run for run in wanting if not (run.is_used_up or run in open_))
        return best if unknown or 2 * gain(best) >= max(map(gain, waiting), default=0) else None

    def _awaits_first_times(self, wanting: list[TaskSearch]) -> bool:
        """They say where the budget should go, but one that hangs may hold up only a part of it."""
        started, seconds, *_ = self._budget
        is_early = not seconds or time.monotonic() < started + seconds / 3
        return is_early and len(self._runs) > 1 and any(run.awaits_first for run in wanting)

    def _learn(self) -> None:
        oldest = {run: [f for _, f in run.in_flight[0]] for run in self._runs if run.in_flight}
        unfinished = {run: [f for f in futures if not f.done()] for run, futures in oldest.items()}
        ended = [run for run, futures in unfinished.items() if not futures]
        # All of them: where proposing is the slow part, the first always has a batch that ended.
        for run in ended:
            self._guarded(run, TaskSearch.learn)
        if not unfinished:
            time.sleep(_POLL_SECONDS)
        elif not ended:
            wait(
                [f for futures in unfinished.values() for f in futures],
                _POLL_SECONDS,
                FIRST_COMPLETED,
            )

    def _cancel(self) -> None:
        for run in self._runs:
            run.measurer.give_up()
        for run in self._runs:
            run.measurer.settle()
            while run.in_flight:
                self._guarded(run, TaskSearch.learn)

    def _time_finalists(self, end: float, seconds: float) -> None:
        """Those that matter most come first, since time may run out."""
        timed = [run for run in self._runs if run.leaders and run not in self.errors]
        timed.sort(key=lambda run: -self._weight(run) * run.curve.best)
        for number, run in enumerate(timed):
            if number and time.monotonic() + seconds > end:
                break
            if run.measurer.delay and time.monotonic() + run.measurer.delay > end:
                continue
            for soon in timed[number : number + min(4, self._most_awake)]:
                self._wake(soon)
            self._guarded(run, partial(TaskSearch.time_finalists, seconds=seconds))

    def _wake(self, run: TaskSearch) -> None:
        self._awake = [*(each for each in self._awake if each is not run), run]
        idle = (each for each in self._awake[:-1] if not each.in_flight)
        if len(self._awake) > self._most_awake and (longest_idle := next(idle, None)):
            self._awake.remove(longest_idle)
            longest_idle.measurer.rest(forget_cases=is_short_of_memory())
        run.measurer.wake()

    def _weight(self, run: TaskSearch) -> float:
        return self._weights[run] or 1 / run.curve.best

    def _proposed(self) -> int:
        return sum(run.proposed for run in self._runs)

    def _guarded(self, run: TaskSearch, action: Callable[[TaskSearch], object]) -> None:
        try:
            action(run)
        except AutoschedError as error:
            self.errors.setdefault(run, error)
