"""`tune`: the loop in which searching, building and measuring overlap."""

import math
import threading
import time
import uuid
from collections import Counter, deque
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from numbers import Integral, Real
from random import Random

from tvm import s_tir

from autosched import versions
from autosched.analysis import FunctionLike, accept
from autosched.building import RulesLike, check_seed, make_space
from autosched.cost_model import BoostedRanker
from autosched.errors import ArgumentError, TuningError
from autosched.hardware import TargetLike, describe_local
from autosched.hardware.cpu import usable_processors
from autosched.intrinsics.catalog import IntrinsicsLike, by_name, permitted, select
from autosched.logs import (
    DEFAULT_LOG,
    Device,
    LogPath,
    LogWriter,
    Record,
    Trial,
    Workload,
    best_first,
    read_log,
)
from autosched.lowering.nvrtc import require_compiler
from autosched.measure import Measurer, Outcome
from autosched.measure.services import Job
from autosched.progress import Progress
from autosched.runtime.binary import Binary
from autosched.search import Evolution
from autosched.space import Space, Trace
from autosched.steps import apply_steps, fingerprint

DEFAULT_TIME_LIMIT = 60.0
_BATCHES_IN_FLIGHT = 3
_FINALISTS = 6
_FINAL_SECONDS = 1.0
_FAILURES_BEFORE_GIVING_UP = 32


@dataclass(frozen=True)
class TuningResult:
    latency: float
    """Seconds, of the best schedule that the log holds for this function and device."""
    schedule: s_tir.Schedule = field(repr=False)
    trials: list[Trial] = field(repr=False)
    """Those of this call, in the order in which they were proposed."""


def tune(
    func: FunctionLike,
    target: TargetLike,
    *,
    time_limit: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    log: LogPath = DEFAULT_LOG,
    tf32: bool = False,
    rules: RulesLike = None,
    intrinsics: IntrinsicsLike = None,
    **pins: object,
) -> TuningResult:
    """Search for the fastest correct schedule of `func` on this machine's `target`.

    The search ends after `time_limit` seconds or `trials` new trials, whichever is given and
    comes first, after 60 s if neither is, or at Ctrl-C. It resumes from what `log` holds.
    Any other keyword pins a decision to a value or a list of them, as in `tma=False`.
    """
    started = time.monotonic()
    _check_budget(time_limit, trials)
    check_seed(seed)
    if time_limit is None and trials is None:
        time_limit = DEFAULT_TIME_LIMIT
    func, hardware = accept(func), describe_local(target)
    chosen = permitted(select(intrinsics), tf32)
    if hardware.is_gpu:
        require_compiler()
    builders = max(1, usable_processors() - hardware.is_gpu)
    job = Job(func, hardware, by_name(chosen), int(seed), tf32)
    with closing(Measurer(job, builders)) as measurer:
        space = make_space(func, hardware, rules, chosen, pins)
        run = _Run(space, measurer, log, int(seed), started)
        with closing(Progress(space.program, time_limit, trials)) as progress:
            try:
                run.search(time_limit, trials, batch_size=max(8, builders), progress=progress)
                run.time_finalists(time_limit)
            except KeyboardInterrupt:
                if not run.ranking():
                    raise
    return run.result()


def _check_budget(time_limit: object, trials: object) -> None:
    if time_limit is not None and not (
        isinstance(time_limit, Real) and 0 < float(time_limit) < math.inf
    ):
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    if trials is not None and not (isinstance(trials, Integral) and int(trials) > 0):
        raise ArgumentError(f"trials must be a positive whole number, not {trials!r}.")


class _Run:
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
        self._writer = LogWriter(log, self._device)
        self._writer.append(self._workload)
        self._evolution = Evolution(space, BoostedRanker(space.hardware, seed), seed)
        self._resume()
        self._lock = threading.Lock()
        self._trials: dict[int, Trial] = {}
        self._leaders: list[tuple[Trial, Binary]] = []

    def search(
        self, time_limit: float | None, trials: int | None, batch_size: int, progress: Progress
    ) -> None:
        """Each batch is proposed knowing exactly the batches some way before it, however fast the
        later ones finish. So the same measurements always give the same proposals."""
        for_finalists = min(time_limit / 8, 2.5) if time_limit else 0
        deadline = self._started + (time_limit or math.inf) - for_finalists
        in_flight: deque[tuple[list[Trace], list[Future[Outcome]]]] = deque()
        proposed, exhausted = 0, False
        while not self._is_over(deadline):
            wanted = min(batch_size, trials - proposed) if trials else batch_size
            if wanted and not exhausted and len(in_flight) < _BATCHES_IN_FLIGHT:
                with self._measurer.undisturbed():
                    traces = self._evolution.propose(wanted)
                futures = [
                    self._measurer.submit(
                        trace.steps, partial(self._finish, number, trace, progress)
                    )
                    for number, trace in enumerate(traces, proposed)
                ]
                in_flight.append((traces, futures))
                proposed, exhausted = proposed + len(traces), not traces
            elif not in_flight:
                break
            elif not wait(in_flight[0][1], timeout=0.05).not_done:
                traces, futures = in_flight.popleft()
                self._evolution.observe(traces, [each.result().latency for each in futures])
        self._measurer.cancel()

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
        self._writer.append(*retimed)
        self._records += retimed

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
        return TuningResult(best.latency, apply_steps(self._space.func, best.steps), trials)

    def _resume(self) -> None:
        earlier = {fingerprint(r.trial.steps): r.trial for r in self._records if not r.supersedes}
        self._evolution.exclude(earlier)
        for key, trial in earlier.items():
            trace = self._space.generate(trial.decisions, Random(0))
            # Under changed rules, the same decisions may no longer mean the same schedule.
            if trace is not None and trace.key == key:
                self._evolution.observe([trace], [trial.latency])

    def _is_over(self, deadline: float) -> bool:
        """A search goes on past its time until it has something to return."""
        late = time.monotonic() > deadline
        if self._leaders or (late and self.ranking()):
            return late
        return len(self._trials) >= _FAILURES_BEFORE_GIVING_UP // (8 if late else 1)

    def _finish(self, number: int, trace: Trace, progress: Progress, outcome: Outcome) -> None:
        record = self._record(trace, outcome)
        with self._lock:
            self._writer.append(record)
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
        )
        return Record(self._workload.key, self._device, self._name, trial, versions.timed_with())
