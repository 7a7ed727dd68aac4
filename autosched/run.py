"""One search: the loop in which proposing, building and measuring overlap."""

import math
import threading
import time
import uuid
from collections import Counter, deque
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from tvm import s_tir

from autosched import versions
from autosched.building import make_search
from autosched.errors import LogError, TuningError
from autosched.logs import Device, LogPath, LogWriter, Record, Trial, Workload, best_first, read_log
from autosched.logs.journal import Journal
from autosched.measure import Cancelled, Measurer, Outcome
from autosched.progress import Progress
from autosched.rules.sites import serial_blocks
from autosched.runtime.binary import Binary
from autosched.space import Space, Trace
from autosched.steps import apply_steps, fingerprint

_BATCHES_IN_FLIGHT = 3
_FINALISTS = 6
_FINAL_SECONDS = 1.0
_FAILURES_BEFORE_GIVING_UP = 32

_Batch = list[tuple[Trace, Future[Outcome]]]


@dataclass(frozen=True)
class TuningResult:
    latency: float
    """Seconds, of the best schedule that the log holds for this function and device."""
    schedule: s_tir.Schedule = field(repr=False)
    trials: list[Trial] = field(repr=False)
    """Those of this call, in the order in which they were proposed."""
    serial: dict[str, str] = field(default_factory=dict)
    """The blocks that could not safely be made parallel, each with the reason."""


class Run:
    def __init__(
        self, space: Space, measurer: Measurer, log: LogPath, seed: int, started: float
    ) -> None:
        self._space, self._measurer, self._started = space, measurer, started
        self._workload, self._device = Workload.of(space.func), Device.of(space.hardware)
        self._name = uuid.uuid4().hex[:12]
        mine = self._workload.key, self._device
        known = [each for each in read_log(log).records if (each.workload, each.device) == mine]
        self._records = [record for record in known if space.admits(record.trial.decisions)]
        self._partly_seen = {
            record.run for record in known if not space.admits(record.trial.decisions)
        }
        """Runs that may hold something better than this one can compare itself with."""
        writer = LogWriter(log, self._device)
        writer.append(self._workload)
        self._journal = Journal(writer)
        self._search = make_search(space, seed)
        stages = space.stage_parts()
        self._parts = list(dict.fromkeys(stages.values()))
        numbers = {part: number for number, part in enumerate(self._parts)}
        self._probed = {s: numbers[part] for s, part in stages.items()} if len(numbers) > 1 else {}
        """The number of each stage's part, if there are several."""
        self._resume()
        self._lock = threading.Lock()
        self._proposed = 0
        self._trials: dict[int, Trial] = {}
        self._leaders: list[tuple[Trial, Binary]] = []

    def search(
        self, time_limit: float | None, trials: int | None, batch_size: int, progress: Progress
    ) -> None:
        """Each batch is proposed knowing exactly the batches some way before it, however fast the
        later ones finish. So the same measurements always give the same proposals."""
        for_finalists = min(time_limit / 8, 2.5) if time_limit else 0
        deadline = self._started + (time_limit or math.inf) - for_finalists
        self._explore(deadline, trials and trials - bool(self._probed), batch_size, progress)
        if not self._probed:
            return
        # The last trial is kept for the fastest of each part, together.
        combined = self._search.best_combination()
        if combined is not None:
            batch = self._submit([combined], progress)
            left = deadline + for_finalists / 2 - time.monotonic()
            wait([future for _, future in batch], max(0, left) if time_limit else None)
            self._measurer.cancel()
            self._observe(batch)
        elif trials:
            self._explore(deadline, trials, batch_size, progress)

    def _explore(
        self, deadline: float, trials: int | None, batch_size: int, progress: Progress
    ) -> None:
        in_flight: deque[_Batch] = deque()
        exhausted = False
        while not self._is_over(deadline - self._measurer.build_seconds * bool(self._probed)):
            wanted = batch_size if trials is None else min(batch_size, trials - self._proposed)
            if wanted and not exhausted and len(in_flight) < _BATCHES_IN_FLIGHT:
                with self._measurer.undisturbed():
                    traces = self._search.propose(wanted)
                exhausted = not traces
                in_flight += [self._submit(traces, progress)] if traces else []
            elif not in_flight:
                break
            elif not wait([future for _, future in in_flight[0]], timeout=0.05).not_done:
                self._observe(in_flight.popleft())
                exhausted = False  # A failure may have left something to try again.
        self._measurer.cancel()
        for batch in in_flight:
            self._observe(batch)

    def _submit(self, traces: list[Trace], progress: Progress) -> _Batch:
        batch = []
        for number, trace in enumerate(traces, self._proposed):
            done = partial(self._finish, number, trace, progress)
            batch.append((trace, self._measurer.submit(trace.steps, done, self._probed)))
        self._proposed += len(traces)
        return batch

    def _observe(self, batch: _Batch) -> None:
        for trace, future in batch:
            with suppress(Cancelled):
                outcome = future.result()
                self._search.observe(trace, outcome.latency, self._named(outcome))

    def _named(self, outcome: Outcome) -> dict[str, float] | None:
        times = outcome.by_part or {}
        named = {name: times[n] for n, name in enumerate(self._parts) if n in times}
        return {name: float(f"{seconds:.5g}") for name, seconds in named.items()} or None

    def time_finalists(self, time_limit: float | None) -> None:
        # Each is run twice at least, which slow kernels leave no time for.
        spent = accumulate(trial.latency or 0 for trial, _ in self._leaders)
        finalists: dict[str, tuple[Trial, Binary | None]] = {
            fingerprint(trial.steps): (trial, binary)
            for (trial, binary), total in zip(self._leaders, spent, strict=True)
            if total < _FINAL_SECONDS / 2
        }
        if not finalists:
            return
        for record in best_first(r for r in self._records if r.run != self._name)[:1]:
            finalists[fingerprint(record.trial.steps)] = record.trial, None
        seconds = min(_FINAL_SECONDS, (time_limit or math.inf) / 20)
        outcomes = self._measurer.compare([b or t.steps for t, b in finalists.values()], seconds)
        if outcomes is None:
            return
        runs = tuple(sorted({record.run for record in self._records} - self._partly_seen))
        retimed = [
            replace(self._record(trial, outcome), supersedes=runs)
            for (trial, _), outcome in zip(finalists.values(), outcomes, strict=True)
            if outcome.status in ("ok", "wrong_result")
        ]
        self._journal.add(*retimed)
        self._records += retimed

    def close(self) -> None:
        """Raises a LogError, which carries the result, if some records could not be written."""
        try:
            self._journal.close()
        except LogError as error:
            error.result = self.result() if self.ranking() else None
            raise

    def ranking(self) -> list[Record]:
        return best_first(self._records)

    def result(self) -> TuningResult:
        trials = [trial for _, trial in sorted(self._trials.items())]
        if not (ranking := self.ranking()):
            failed = trials or [record.trial for record in self._records]
            counts = ", ".join(f"{n} {s}" for s, n in Counter(t.status for t in failed).items())
            first = next((trial.error for trial in failed if trial.error), None)
            raise TuningError(f"No candidate was correct ({counts}). The first: {first}")
        best = ranking[0].trial
        assert best.latency is not None
        serial = serial_blocks(self._space.program, self._space.hardware)
        return TuningResult(best.latency, apply_steps(self._space.func, best.steps), trials, serial)

    def _resume(self) -> None:
        earlier = {fingerprint(r.trial.steps): r.trial for r in self._records if not r.supersedes}
        self._search.exclude(earlier)
        for key, trial in earlier.items():
            if (trace := self._search.recall(key, trial.decisions)) is not None:
                self._search.observe(trace, trial.latency, trial.parts)

    def _is_over(self, deadline: float) -> bool:
        """A search goes on past its time until it has something to return."""
        late = time.monotonic() > deadline
        if self._leaders or (late and self.ranking()):
            return late
        return len(self._trials) >= _FAILURES_BEFORE_GIVING_UP // (8 if late else 1)

    def _finish(self, number: int, trace: Trace, progress: Progress, outcome: Outcome) -> None:
        record = self._record(trace, outcome)
        with self._lock:
            self._journal.add(record)
            self._records.append(record)
            self._trials[number] = record.trial
            if outcome.binary is not None:
                leaders = [*self._leaders, (record.trial, outcome.binary)]
                self._leaders = sorted(leaders, key=lambda pair: pair[0].latency or 0)[:_FINALISTS]
            with suppress(OSError):
                progress.add(record.trial)

    def _record(self, candidate: Trace | Trial, outcome: Outcome) -> Record:
        latency = outcome.latency and float(f"{outcome.latency:.5g}")
        elapsed = round(time.monotonic() - self._started, 2)
        trial = Trial(
            outcome.status,
            latency,
            candidate.decisions,
            candidate.steps,
            outcome.error,
            elapsed,
            candidate.approximate,
            self._named(outcome),
        )
        return Record(self._workload.key, self._device, self._name, trial, versions.timed_with())
