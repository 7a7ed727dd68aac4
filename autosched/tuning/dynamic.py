"""Tuning for symbolic sizes: searches at a few sizes, and a choice among what they find for all."""

import statistics
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from autosched.analysis.sizes import specialise
from autosched.building.from_record import dispatching_kernel
from autosched.building.shapes import Hint, Sizes, anchors_of, cells_of, distance, table_of
from autosched.errors import AutoschedError, AutoschedWarning
from autosched.logs import Device, Dispatch, Trial, Workload, best_dispatch
from autosched.measure import Measurer, WorkersLost
from autosched.runtime.binary import Binary
from autosched.search.cover import cover
from autosched.steps import fingerprint
from autosched.tir.relaxations import Relaxations
from autosched.tuning.scheduler import Budget
from autosched.tuning.session import Options, Session, Task
from autosched.tuning.task import TaskSearch, TuningResult

_MOST_ANCHORS, _MOST_VARIANTS = 20, 12
_SECONDS_AN_ANCHOR, _TRIALS_AN_ANCHOR = 6, 4
_CANDIDATES = 160
_SHARE_FOR_CHOOSING = 0.2
_SHARE_FOR_TIMING = 0.7
"""Of that; the rest is for the last checks."""
_FARTHEST = 2.5
"""A candidate is timed only so far from the sizes that it was made for."""


class _Candidate(NamedTuple):
    run: TaskSearch
    at: Sizes
    trial: Trial
    binary: Binary


def tune_for_sizes(
    listed: Sequence[Task],
    hints: Sequence[Mapping[str, Hint]],
    options: Options,
    budget: Budget,
    deliver: Callable[[list[Any]], Any],
) -> Any:
    """The functions share the budget. `deliver` is given each one's result, or else its error."""
    seconds, trials = budget.seconds, budget.trials
    if budget.until_converged and seconds:
        budget = budget._replace(seconds=(seconds := seconds * len(listed)))
    count = min(
        _MOST_ANCHORS,
        int(seconds / len(listed) / _SECONDS_AN_ANCHOR) + 1 if seconds else _MOST_ANCHORS,
        -(-trials // (len(listed) * _TRIALS_AN_ANCHOR)) if trials else _MOST_ANCHORS,
    )
    # A model's ranges are wide, and what suits their far end would do badly at the near one.
    count = max(count, 1 + (len(listed) > 1 and not trials))
    choices = [_Choice(x.func, own, options, count) for x, own in zip(listed, hints, strict=True)]
    tasks = [task for choice in choices for task in choice.tasks]
    searching = budget._replace(seconds=seconds and seconds * (1 - _SHARE_FOR_CHOOSING))
    session, errors = Session(tasks, options, searching), dict[_Choice, AutoschedError]()

    def results() -> Any:
        return deliver([errors.get(each) or _or_its_error(each.result) for each in choices])

    with session.started(salvage=results):
        runs = iter(session.runs)
        for choice in choices:
            choice.join(session, list(islice(runs, len(choice.tasks))))
        try:
            session.search(with_finalists=False)
            for n, choice in enumerate(choices):
                left = budget.started + seconds - time.monotonic() if seconds else np.inf
                if error := _or_its_error(partial(choice.settle, left / (len(choices) - n))):
                    errors[choice] = error
        except KeyboardInterrupt:
            if not all(any(run.leaders for run in each.runs) for each in choices):
                raise
            for choice in choices:
                choice.gather(None)
        for choice in (each for each in choices if each not in errors):
            session.journal.add(choice.dispatch)
    return results()


def _or_its_error(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except AutoschedError as error:
        return error


class _Choice:
    def __init__(
        self, func: tirx.PrimFunc, hints: Mapping[str, Hint], options: Options, count: int
    ) -> None:
        """It wants searches at `count` sizes."""
        self._func, self._hints, self._cells = func, hints, cells_of(func, hints)
        key, device = Workload.of(func).key, Device.of(options.hardware)
        self._new_dispatch = partial(Dispatch, key, device)
        # What the log would have used competes again, however small this budget is.
        earlier = best_dispatch(options.log, key, device, options.allowed)
        variants = earlier.variants if earlier else []
        self._used = {fingerprint(each["steps"]) for each in variants}
        self._anchors = anchors = anchors_of(self._cells, count)
        used_before = [x.at for x in self._cells if any(each["at"] == x.at for each in variants)]
        anchors += [at for at in used_before if at not in anchors]
        self.tasks = [Task(specialise(func, at), None, func, at) for at in anchors]
        self._candidates: list[_Candidate] = []
        self._times: Any = None
        """Of each candidate in each cell."""
        self._refuted: set[int] = set()

    def join(self, session: Session, runs: list[TaskSearch]) -> None:
        self._tuner, self.runs = session, runs

    def settle(self, seconds: float) -> None:
        self.gather(self._used)
        self.time(seconds)
        self.check()

    def gather(self, used: set[str] | None) -> None:
        """Once: this call's best of each shape, beside the log's best and those that it `used`.
        With None, only what is compiled already."""
        if self._times is not None:
            return
        candidates: list[_Candidate] = []
        for run, at in zip(self.runs, self._anchors, strict=True):
            leaders = run.varied_leaders(_CANDIDATES // len(self._anchors))
            found = {fingerprint(trial.steps): (trial, binary) for trial, binary in leaders}
            for rank, record in enumerate(run.ranking()):
                key = fingerprint(record.trial.steps)
                is_wanted = used is not None and key not in found and (rank == 0 or key in used)
                if is_wanted and (binary := run.measurer.build(record.trial.steps).binary):
                    found[key] = record.trial, binary
            candidates += (_Candidate(run, at, *pair) for pair in found.values())
        if not candidates:
            first = self.runs[0]
            raise self._tuner.errors.get(first) or first.failure()
        self._candidates = candidates
        self._times = self._guessed_times()

    def time(self, seconds: float) -> None:
        """On the largest sizes' memory. The guesses stay if that fails, as indices may."""
        if (largest := self.runs[0]) in self._tuner.errors:
            return
        guessed, binaries = self._times, [each.binary for each in self._candidates]
        plan = []
        for column, cell in zip(guessed.T, self._cells, strict=True):
            # The likeliest come first, since time may run out.
            serving = [n for n in np.argsort(column) if column[n] < np.inf]
            near = [n for n in serving if distance(self._candidates[n].at, cell.at) < _FARTHEST]
            order = near or serving[:1]
            plan += [
                (at, [n for n in order if binaries[n].serves(at)]) for at in (cell.at, cell.ragged)
            ]
        times = largest.measurer.survey(binaries, plan, max(seconds, 0) * _SHARE_FOR_TIMING)
        if times is not None:
            full, ragged = times[:, 0::2], times[:, 1::2]
            both = np.sqrt(full * ragged)
            both = np.where(np.isfinite(both).any(axis=0), both, full)
            self._times = np.where(np.isfinite(both).any(axis=0), both, guessed)

    def check(self) -> None:
        """Each variant once more, where its tiles are least likely to come out even."""
        checked: set[int] = set()
        while unchecked := set(chosen := self._chosen()) - checked - {None}:
            started = [self._start_check(n, chosen) for n in unchecked if n is not None]
            for number, at, measurer in started:
                checked.add(number)
                candidate = self._candidates[number]
                try:
                    outcome = measurer.run(candidate.binary)
                except WorkersLost:
                    raise
                except AutoschedError as error:  # The function may make no sense at those sizes.
                    warnings.warn(
                        f"A schedule was checked only at {candidate.at}, where it was tuned, since "
                        f"the function cannot be run at {at}: {error}",
                        AutoschedWarning,
                        stacklevel=4,
                    )
                else:
                    if outcome.status != "ok":
                        candidate.run.refute(candidate.trial, outcome, at)
                        self._refuted.add(number)
                measurer.rest(forget_cases=True)

    @cached_property
    def dispatch(self) -> Dispatch:
        chosen, used = self._final
        variants = [self._candidates[n] for n in used]
        return self._new_dispatch(
            uuid.uuid4().hex[:12],
            {name: hint._asdict() for name, hint in self._hints.items()},
            [{"at": each.at, "steps": each.trial.steps} for each in variants],
            table_of(self._cells, [None if n is None else used.index(n) for n in chosen]),
            *Relaxations.union(each.trial.needs for each in variants),
        )

    def result(self) -> TuningResult:
        (chosen, used), options = self._final, self._tuner.options
        if not used:
            raise self.runs[0].failure()
        largest = max((self._candidates[n] for n in used), key=lambda each: prod(each.at.values()))
        times = [self._times[n, cell] for cell, n in enumerate(chosen) if n is not None]
        return replace(
            largest.run.result(largest.run.space.func, largest.trial),
            latency=statistics.geometric_mean(times),
            trials=sorted((x for run in self.runs for x in run.trials), key=lambda x: x.elapsed),
            _build=partial(
                dispatching_kernel, self._func, self.dispatch, options.hardware, options.intrinsics
            ),
        )

    @cached_property
    def _final(self) -> tuple[list[int | None], list[int]]:
        """Each cell's candidate, and all of those in order."""
        chosen = self._chosen()
        return chosen, sorted({n for n in chosen if n is not None})

    def _chosen(self) -> list[int | None]:
        times = self._times.copy()
        times[list(self._refuted)] = np.inf
        return cover(times, _MOST_VARIANTS)

    def _guessed_times(self) -> Any:
        """As if time went with volume, and a schedule got worse the farther it is taken."""

        def guess(candidate: _Candidate, at: Sizes, nearest: _Candidate) -> float:
            if not candidate.binary.serves(at):
                return np.inf
            scaled = (nearest.trial.latency or 0) * prod(at.values()) / prod(nearest.at.values())
            behind = (candidate.trial.latency or 0) / fastest[candidate.run]
            return scaled * behind * (1 + distance(candidate.at, at) - distance(nearest.at, at))

        fastest = {x.run: x.run.ranking()[0].trial.latency or 0 for x in self._candidates}
        columns = []
        for _, at, _ in self._cells:
            nearest = min(self._candidates, key=lambda each: distance(each.at, at))
            columns.append([guess(each, at, nearest) for each in self._candidates])
        return np.array(columns).T

    def _start_check(self, number: int, chosen: list[int | None]) -> tuple[int, Sizes, Measurer]:
        cell = self._cells[chosen.index(number)]
        serves, at = self._candidates[number].binary.serves, dict(cell.at)
        for name, (low, high) in cell.box.items():
            starts = range(max(low, high // 2), high)[:64]
            at[name] = next((x for x in starts if serves(at | {name: x})), at[name])
        with suppress(AutoschedError):
            task = Task(specialise(self._func, at), None, self._func, at)
            (measurer := self._tuner.measurer_for(task)).wake()
            return number, at, measurer
        return number, self._candidates[number].at, self._candidates[number].run.measurer
