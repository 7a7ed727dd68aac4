"""Taking one function's candidates through the builders and its runner."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from typing import Any

from autosched.errors import AutoschedError, TuningError
from autosched.lowering.host.entry import parameters_of
from autosched.measure.bench import Inexact
from autosched.measure.pool import Pool
from autosched.measure.protocol import Outcome
from autosched.measure.reference_worker import ReferenceWorker
from autosched.measure.services import Job, Runner, Timing
from autosched.measure.survey import SurveyPlan
from autosched.measure.turns import Queue
from autosched.measure.workers import Cancelled, RemoteError, Worker, WorkerDied, WorkerTimedOut
from autosched.reference import Given
from autosched.runtime.binary import Binary
from autosched.steps import Step

BUILD_TIMEOUT = 60.0
FIRST_RUN_TIMEOUT = 40.0
LEAST_RUN_TIMEOUT = 3.0
_CHECKED_BYTES_A_SECOND = 1e8
"""Slower than any machine restores and compares the arguments."""
_LONGEST_SURVEY = 30.0
_CONTEXT_SECONDS = 1.0
_GRACE_SECONDS = 0.3
"""For a trial that is running when the search ends, since a new runner takes time to start."""
_FAILURES = (RemoteError, WorkerDied, WorkerTimedOut, AutoschedError)


class LocalMeasurer:
    def __init__(
        self, job: Job, builders: int | Pool, given: Given | ReferenceWorker | None = None
    ) -> None:
        """With a number of builders it has a pool of its own, and starts on the cases at once.
        Given another's reference worker, it shares those cases."""
        self._job, self._owns_pool = job, isinstance(builders, int)
        self.pool = Pool(job.hardware, builders) if isinstance(builders, int) else builders
        self._starting, self._using_runner = threading.RLock(), threading.Lock()
        self._runner: Worker | None = None
        self._prepared: Worker | None = None
        self._start_seconds = 0.0
        self.best = float("inf")
        self._cancelled_at: float | None = None
        self.argument_bytes = sum(each.bytes for each in parameters_of(job.func))
        self.reference = (
            given
            if isinstance(given, ReferenceWorker)
            else ReferenceWorker(self.pool, job, given or Given())
        )
        self._ready: Future[Any] | None = None
        self.build_seconds = 0.0
        self._pending: list[Future[Any]] = []
        self._queue, self._numbers = Queue(), count()
        if self._owns_pool:
            self.wake()

    def wake(self) -> Future[Any]:
        self._ready = self._ready or self.pool.threads.submit(self._ready_runner)
        return self._ready

    @property
    def delay(self) -> float:
        return 0 if self._runner is None or self._runner.is_connected else self._start_seconds

    def question(self) -> tuple[dict[int, Any], list[int]]:
        return self.reference.question()

    def adopt(self, answers: Mapping[int, Any]) -> None:
        self.reference.adopt(answers)

    def rest(self, forget_cases: bool) -> None:
        self._ready = None
        self._drop_runner()
        if forget_cases:
            self.reference.forget()

    def submit(
        self,
        steps: Sequence[Step],
        done: Callable[[Outcome], None],
        parts: Mapping[str, int] | None = None,
    ) -> Future[Outcome]:
        def trial(number: int) -> Outcome:
            outcome = self.build(steps, parts)
            if outcome.binary is not None:
                with self._queue.turn(number):
                    outcome = self.run(outcome.binary)
            done(outcome)
            return outcome

        self.wake()
        self._pending = [
            *(each for each in self._pending if not each.done()),
            self.pool.threads.submit(trial, next(self._numbers)),
        ]
        return self._pending[-1]

    def give_up(self) -> None:
        self._cancelled_at = time.monotonic()

    def settle(self) -> None:
        wait(self._pending)
        self._cancelled_at = None

    def compare(
        self, finalists: Sequence[Binary | Sequence[Step]], seconds: float
    ) -> list[Outcome] | None:
        def built(each: Binary | Sequence[Step]) -> Outcome:
            return Outcome("ok", binary=each) if isinstance(each, Binary) else self.build(each)

        ready = self.wake()
        outcomes = list(self.pool.threads.map(built, finalists))
        binaries = [each.binary for each in outcomes if each.binary is not None]
        ready.result()
        self._ready_runner()
        with self._using_runner, self.pool.device:
            try:
                runner = self._loaded(binaries)
                timeout = seconds + len(binaries) * self._run_timeout()
                with self.pool.quiet():
                    timed = runner.call("compare", seconds, timeout=timeout) if binaries else []
                results = iter(timed)
            except _FAILURES:
                self._drop_runner()
                return None
        return [
            each if each.binary is None else _judged(next(results), each.binary)
            for each in outcomes
        ]

    def survey(
        self,
        binaries: Sequence[Binary],
        plan: SurveyPlan,
        seconds: float,
    ) -> Any:
        started = time.monotonic()
        with self._using_runner, self.pool.device:
            try:
                runner = self._loaded([])
                seconds = min(seconds - (time.monotonic() - started), _LONGEST_SURVEY)
                timeout = BUILD_TIMEOUT + max(seconds, 0) + len(plan) * self._run_timeout()
                with self.pool.quiet():
                    return runner.call("survey", binaries, plan, seconds, timeout=timeout)
            except _FAILURES:
                return None
            finally:
                self._drop_runner()

    def close(self) -> None:
        """A shared pool must be closed first."""
        if self._owns_pool:
            self.pool.close()
        for worker in (self._runner, self.reference):
            if worker is not None:
                worker.disconnect()

    def _is_cancelled(self, grace: float = 0) -> bool:
        since = self._cancelled_at
        return self.pool.tree.is_killed or (since is not None and time.monotonic() >= since + grace)

    def _is_past_grace(self) -> bool:
        return self._is_cancelled(_GRACE_SECONDS)

    def build(self, steps: Sequence[Step], parts: Mapping[str, int] | None = None) -> Outcome:
        with self.pool.build_slots:
            self._check_cancelled()
            outcome = self._build_once(steps, parts, fresh=False)
            if outcome.status == "crash":
                # It may have been killed from outside, which is not the candidate's fault.
                outcome = self._build_once(steps, parts, fresh=True)
            return outcome

    def _build_once(
        self, steps: Sequence[Step], parts: Mapping[str, int] | None, fresh: bool
    ) -> Outcome:
        with self.pool.builder(self._job, fresh) as worker:
            waiting = {"timeout": BUILD_TIMEOUT, "cancelled": self._is_cancelled}
            started = time.monotonic()
            try:
                binary = worker.call("build", steps, parts or {}, **waiting)
            except _FAILURES as error:
                return self._failed("build_error", error)
            self.build_seconds = time.monotonic() - started
            return Outcome("ok", binary=binary)

    def run(self, binary: Binary) -> Outcome:
        while wait([ready := self.wake()], timeout=0.02).not_done:
            self._check_cancelled()
        ready.result()
        # While a GPU's kernel loads, another runner can have the device.
        with self._using_runner, self.pool.undisturbed():
            self._check_cancelled()
            self._ready_runner()  # Outside the try: failing to start is no candidate's fault.
            try:
                runner = self._loaded([binary])
                waiting = {"timeout": self._run_timeout(), "cancelled": self._is_past_grace}
                with self.pool.device, self.pool.quiet():
                    self._check_cancelled()
                    outcome = _judged(runner.call("measure", self.best, **waiting), binary)
            except TuningError:
                raise
            except _FAILURES as error:
                outcome = self._failed("run_error", error)
            if outcome.status not in ("ok", "inexact"):
                # It may have written anywhere, or left the device's context unusable.
                self._drop_runner()
            self.best = min(self.best, outcome.latency or self.best)
            return outcome

    def _run_timeout(self) -> float:
        checking = self.argument_bytes / _CHECKED_BYTES_A_SECOND
        if self.best == float("inf"):
            return FIRST_RUN_TIMEOUT + checking
        return LEAST_RUN_TIMEOUT + 30 * self.best + checking

    def _loaded(self, binaries: Sequence[Binary]) -> Worker:
        """A runner that is ready to run them. The last may have been killed while it was idle."""
        waiting = {"timeout": BUILD_TIMEOUT, "cancelled": self._is_past_grace}
        with suppress(WorkerDied):
            (runner := self._ready_runner()).call("load", binaries, **waiting)
            return runner
        (runner := self._ready_runner()).call("load", binaries, **waiting)
        return runner

    def _ready_runner(self, may_die: bool = True) -> Worker:
        with self._starting:
            if self._runner is None or not self._runner.is_connected:
                self._runner = self.pool.start(
                    self.reference.fork, Runner, self._job, self.pool.gpu
                )
            runner = self._runner
        if runner is self._prepared:
            return runner
        # Computing the cases on a GPU would skew the time of any other kernel there.
        with self.pool.gpu_to_itself():
            started = time.monotonic()
            try:
                runner.call("prepare")
            except (RemoteError, WorkerDied) as error:
                runner.kill()
                if self.pool.tree.is_killed:
                    raise Cancelled from None
                if not may_die or isinstance(error, RemoteError):
                    raise TuningError(f"The unscheduled function cannot be run: {error}") from error
            else:
                self._prepared = runner
                self._start_seconds = (
                    time.monotonic() - started + _CONTEXT_SECONDS * self._job.hardware.is_gpu
                )
                return runner
        return self._ready_runner(may_die=False)

    def _drop_runner(self) -> None:
        if self._runner is not None:
            self._runner.kill()

    def _check_cancelled(self) -> None:
        if self._is_cancelled():
            raise Cancelled

    def _failed(self, status: str, error: Exception) -> Outcome:
        if isinstance(error, WorkerDied):
            self._check_cancelled()
        special = {WorkerDied: "crash", WorkerTimedOut: "timeout"}
        return Outcome(special.get(type(error), status), error=str(error))


def _judged(result: Timing | str, binary: Binary) -> Outcome:
    if isinstance(result, str):
        status = "inexact" if isinstance(result, Inexact) else "wrong_result"
        return Outcome(status, error=str(result))
    return Outcome("ok", result.latency, binary=binary, by_part=result.by_part)
