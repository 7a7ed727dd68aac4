"""One function's search: its batches in flight, its records and its finalists."""

import math
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from tvm import s_tir, tirx

from autosched import versions
from autosched.building.from_record import tuned_kernel
from autosched.building.packages import packages_in
from autosched.building.untuned import GUESSES
from autosched.errors import TuningError
from autosched.logs import Device, Record, Trial, best_first
from autosched.logs.journal import Journal
from autosched.measure import Cancelled, Measurer, Outcome
from autosched.measure.workers import RemoteError, WorkerDied
from autosched.rules.dividing import serial_blocks
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.search import Curve, PartSearch
from autosched.space import Space, Trace
from autosched.space.cliffs import find_cliffs
from autosched.steps import apply_steps, fingerprint

_FINALISTS = 6
_FINAL_SECONDS = 1.0
_FAILURES_BEFORE_GIVING_UP = 32

_Batch = list[tuple[Trace, Future[Outcome]]]


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    latency: float
    """Seconds, of the best schedule that the log holds for this function and device."""
    schedule: s_tir.Schedule = field(repr=False)
    trials: list[Trial] = field(repr=False)
    """Those of this call, in the order in which they were proposed."""
    serial: dict[str, str]
    """The blocks that could not safely be made parallel, each with the reason."""
    cliffs: dict[str, str]
    """The blocks whose large result goes through memory, or whose product misses the matrix cores,
    each with the reason and what to change."""
    device: str
    """The name of what it was timed on."""
    _build: Callable[[], Kernel] = field(repr=False, compare=False)

    @cached_property
    def kernel(self) -> Kernel:
        """Compiled when it is first asked for."""
        return self._build()


class Ledger(NamedTuple):
    """Where a call's records go."""

    journal: Journal
    device: Device
    started: float
    report: Callable[[Trial], None]
    lock: threading.Lock


class Subject(NamedTuple):
    """What a search is logged as, and what the log holds of it already."""

    key: str
    known: Sequence[Record]
    sizes: Mapping[str, int] | None = None
    seeds: Sequence[Trial] = ()
    """Imported schedules. They are no part of the space, and are only measured."""


class TaskSearch:
    def __init__(
        self,
        space: Space,
        search: PartSearch,
        measurer: Measurer,
        subject: Subject,
        ledger: Ledger,
        guessing: "Future[list[Trace]] | Callable[[], list[Trace]] | None" = None,
    ) -> None:
        """`guessing` gives what `build` would try, unless those are the search's first picks."""
        self.space, self.measurer, self.curve = space, measurer, Curve()
        self._search, self._subject, self._ledger = search, subject, ledger
        self._name = uuid.uuid4().hex[:12]
        admitted = [(r, space.admits(r.trial.decisions, r.trial.needs)) for r in subject.known]
        self._records = [record for record, is_admitted in admitted if is_admitted]
        self._partly_seen = {record.run for record, is_admitted in admitted if not is_admitted}
        """Runs that may hold something better than this one can compare itself with."""
        stages = space.stage_parts()
        self._parts = list(dict.fromkeys(stages.values()))
        numbers = {part: number for number, part in enumerate(self._parts)}
        self._probed = {s: numbers[part] for s, part in stages.items()} if len(numbers) > 1 else {}
        """The number of each stage's part, if there are several."""
        self._resume()
        self._queued = [Trace({}, {}, seed.steps, {}) for seed in subject.seeds]
        """What comes before the search's own proposals."""
        self._guessing = guessing
        self._guesses: int | None = 0 if self._records or self._queued else None
        """How many of the first trials are guesses, once that is known."""
        self.proposed = 0
        self.is_used_up = False
        self.in_flight: deque[_Batch] = deque()
        self._trials: dict[int, Trial] = {}
        self._passed_over: set[int] = set()
        """The trials that an untuned build would not settle for."""
        self.leaders: list[tuple[Trial, Binary]] = []
        self._by_shape: dict[Hashable, tuple[Trial, Binary]] = {}

    @property
    def has_parts(self) -> bool:
        return bool(self._probed)

    @property
    def awaited(self) -> int:
        return sum(map(len, self.in_flight))

    @property
    def awaits_first(self) -> bool:
        """Whether its first guess is still in flight."""
        return bool(self._guesses) and self.awaited == self.proposed > 0

    @property
    def batches_in_flight(self) -> int:
        """The first guess goes ahead alone, and does not count."""
        return len(self.in_flight) - self.awaits_first

    @property
    def trials(self) -> list[Trial]:
        return [trial for _, trial in sorted(self._trials.items())]

    @property
    def is_new(self) -> bool:
        """Whether the log has nothing of it, and nothing has been proposed."""
        return self._guesses is None

    @property
    def can_propose(self) -> bool:
        return not (
            self.is_new and isinstance(self._guessing, Future) and not self._guessing.done()
        )

    @property
    def has_baseline(self) -> bool:
        """Whether the untuned kernel has been tried, so that the result cannot be slower."""
        for number in range(1 if self._guesses is None else self._guesses):
            if number not in self._passed_over:
                return number in self._trials
        return True

    @property
    def has_built_nothing(self) -> bool:
        """Whether the compiler has refused all its trials, and there is nothing else to return."""
        statuses = {trial.status for trial in self.trials}
        return statuses == {"build_error"} and not (self.in_flight or self.ranking())

    def is_hopeless(self, late: bool) -> bool:
        enough = _FAILURES_BEFORE_GIVING_UP // (8 if late else 1)
        return not self.leaders and len(self._trials) >= enough

    def propose(self, count: int) -> None:
        with self.measurer.pool.undisturbed():
            if self.is_new:
                self._queued = self._guessed()
                self._guesses = len(self._queued)
            traces, self._queued = self._queued[:count], self._queued[count:]
            traces += self._search.propose(count - len(traces)) if count > len(traces) else []
        self.is_used_up = not traces
        self._submit(traces)

    def combine_parts(self) -> bool:
        """Try the fastest of each part together, unless that has been done."""
        combined = self._search.best_combination() if self._probed else None
        self._submit([combined] if combined else [])
        return combined is not None

    def learn(self) -> None:
        """From the oldest batch in flight, once it has ended."""
        for trace, future in self.in_flight.popleft():
            with suppress(Cancelled):
                outcome = future.result()
                if trace.usages:
                    self._search.observe(trace, outcome.latency, self._named(outcome))
                self.curve.add(outcome.latency)
        self.is_used_up = False  # A failure may have left something to try again.

    def time_finalists(self, seconds: float) -> None:
        # Each is run twice at least, which slow kernels leave no time for.
        spent = accumulate(trial.latency or 0 for trial, _ in self.leaders)
        finalists: dict[str, tuple[Trial, Binary | None]] = {
            fingerprint(trial.steps): (trial, binary)
            for (trial, binary), total in zip(self.leaders, spent, strict=True)
            if total < _FINAL_SECONDS / 2
        }
        if not finalists:
            return
        for record in best_first(r for r in self._records if r.run != self._name)[:1]:
            finalists[fingerprint(record.trial.steps)] = record.trial, None
        candidates = [binary or trial.steps for trial, binary in finalists.values()]
        if (outcomes := self.measurer.compare(candidates, min(_FINAL_SECONDS, seconds))) is None:
            return
        runs = tuple(sorted({record.run for record in self._records} - self._partly_seen))
        retimed = [
            replace(self._record(trial, outcome, trial.predicted), supersedes=runs)
            for (trial, _), outcome in zip(finalists.values(), outcomes, strict=True)
            if outcome.status in ("ok", "wrong_result")
        ]
        with self._ledger.lock:
            self._ledger.journal.add(*retimed)
        self._records += retimed

    def varied_leaders(self, count: int) -> list[tuple[Trial, Binary]]:
        """At symbolic sizes: the fastest, and the fastest of each way of cutting the work up."""
        return [*self.leaders[:2], *sorted(self._by_shape.values(), key=_latency)[1 : count - 1]]

    def refute(self, trial: Trial, outcome: Outcome, sizes: Mapping[str, int]) -> None:
        """Log that a candidate failed at other sizes."""
        record = self._record(trial, outcome, None)
        with self._ledger.lock:
            self._ledger.journal.add(
                replace(record, trial=replace(record.trial, sizes=dict(sizes)))
            )

    def ranking(self) -> list[Record]:
        return best_first(self._records, self._subject.sizes)

    def result(self, func: tirx.PrimFunc, best: Trial | None = None) -> TuningResult:
        """`func` may differ from the search's own in its names."""
        if (best := best or next((record.trial for record in self.ranking()), None)) is None:
            raise self.failure()
        space, own = self.space, apply_steps(self.space.func, best.steps).mod["main"]
        return TuningResult(
            latency=best.latency or 0,
            schedule=apply_steps(func, best.steps),
            trials=self.trials,
            serial=serial_blocks(space.program, space.hardware, space.intrinsics),
            cliffs=find_cliffs(space, own),
            device=space.hardware.name,
            _build=partial(tuned_kernel, func, best.steps, space.hardware, space.intrinsics),
        )

    def failure(self) -> TuningError:
        failed = self.trials or [record.trial for record in self._records]
        counts = ", ".join(f"{n} {s}" for s, n in Counter(t.status for t in failed).items())
        first = next((trial.error for trial in failed if trial.error), None)
        return TuningError(f"No candidate was correct ({counts}). The first: {first}")

    def _guessed(self) -> list[Trace]:
        found: list[Trace] = []
        if (guessing := self._guessing) is not None:
            with suppress(RemoteError, WorkerDied):
                found = guessing.result() if isinstance(guessing, Future) else guessing()
        recalled = [x for each in found if (x := self._search.recall(each.key, each.decisions))]
        self._search.exclude(each.key for each in recalled)
        return recalled or self._search.propose(GUESSES)

    def _submit(self, traces: list[Trace]) -> None:
        batch = []
        for number, trace in enumerate(traces, self.proposed):
            expected = self._search.expected_seconds(trace) if trace.usages else math.inf
            done = partial(self._finish, number, trace, expected)
            probed = self._probed if trace.usages else {}
            batch.append((trace, self.measurer.submit(trace.steps, done, probed)))
        self.proposed += len(traces)
        self.in_flight += [batch] if batch else []

    def _named(self, outcome: Outcome) -> dict[str, float] | None:
        times = outcome.by_part or {}
        named = {name: times[n] for n, name in enumerate(self._parts) if n in times}
        return {name: float(f"{seconds:.5g}") for name, seconds in named.items()} or None

    def _resume(self) -> None:
        earlier = {fingerprint(r.trial.steps): r.trial for r in self._records if not r.supersedes}
        self._search.exclude(earlier)
        for key, trial in earlier.items():
            self.curve.add(trial.latency)
            if (trace := self._search.recall(key, trial.decisions)) is not None:
                self._search.observe(trace, trial.latency, trial.parts)

    def _finish(self, number: int, trace: Trace, predicted: float, outcome: Outcome) -> None:
        record = self._record(trace, outcome, predicted)
        with self._ledger.lock:
            self._ledger.journal.add(record)
            self._records.append(record)
            if outcome.status == "build_error" or (outcome.binary and outcome.binary.spills):
                self._passed_over.add(number)
            self._trials[number] = record.trial
            if outcome.binary is not None:
                leaders = [*self.leaders, (record.trial, outcome.binary)]
                self.leaders = sorted(leaders, key=_latency)[:_FINALISTS]
                if self._subject.sizes:
                    rival = self._by_shape.get(trace.shape, leaders[-1])
                    self._by_shape[trace.shape] = min(rival, leaders[-1], key=_latency)
            with suppress(OSError):
                self._ledger.report(record.trial)

    def _record(self, tried: Trace | Trial, outcome: Outcome, predicted: float | None) -> Record:
        trial = Trial(
            outcome.status,
            outcome.latency and float(f"{outcome.latency:.5g}"),
            tried.decisions,
            tried.steps,
            outcome.error,
            round(time.monotonic() - self._ledger.started, 2),
            parts=self._named(outcome),
            predicted=float(f"{predicted:.3g}") if predicted and predicted < math.inf else None,
            sizes=dict(self._subject.sizes) if self._subject.sizes else None,
            **tried.needs._asdict(),
        )
        device = self._ledger.device
        timed_with = versions.timed_with() | packages_in(trial.steps)
        return Record(self._subject.key, device, self._name, trial, timed_with)


def _latency(leader: tuple[Trial, Binary]) -> float:
    return leader[0].latency or 0
