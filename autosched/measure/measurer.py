"""Taking candidates through a pool of builders and one runner."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from autosched.errors import AutoschedError, TuningError
from autosched.lowering.entry import parameters_of
from autosched.measure.bench import Inexact
from autosched.measure.holder import Holder
from autosched.measure.services import Builder, Job, Runner, Timing
from autosched.measure.turns import gpu_turn
from autosched.measure.workers import (
    Cancelled,
    RemoteError,
    Worker,
    WorkerDied,
    WorkerTimedOut,
    WorkerTree,
)
from autosched.reference import Given
from autosched.runtime.binary import Binary
from autosched.steps import Step

__all__ = ["Cancelled", "Measurer", "Outcome"]

BUILD_TIMEOUT = 60.0
FIRST_RUN_TIMEOUT = 20.0
LEAST_RUN_TIMEOUT = 3.0
_CHECKED_BYTES_A_SECOND = 1e8
"""Slower than any machine restores and compares the arguments."""
_GRACE_SECONDS = 0.3
"""For a trial that is running when the search ends, since a new runner takes time to start."""
_FAILURES = (RemoteError, WorkerDied, WorkerTimedOut, AutoschedError)


class Outcome(NamedTuple):
    status: str
    latency: float | None = None
    error: str | None = None
    binary: Binary | None = None
    by_part: dict[int, float] | None = None


class Measurer:
    """Each candidate has a thread here that sees it through; the threads mostly wait."""

    def __init__(self, job: Job, builders: int, given: Given | None = None) -> None:
        self._job = job
        self._tree = WorkerTree()
        self._threads = ThreadPoolExecutor(4 * builders + 1)
        self._build_slots = threading.Semaphore(builders)
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._device = threading.RLock()
        self._runner: Worker | None = None
        self._best = float("inf")
        self._cancelled_at: float | None = None
        self._checking_seconds = (
            sum(each.bytes for each in parameters_of(job.func)) / _CHECKED_BYTES_A_SECOND
        )
        self.holder = Holder(self._tree, job, given or Given())
        self._cases = self._threads.submit(self.holder.start)
        self.build_seconds = 0.0
        """How long the latest build took."""
        self._pending: list[Future[Any]] = []

    def wait_for_cases(self) -> None:
        """Raises whatever kept them from being made."""
        self._cases.result()

    def submit(
        self,
        steps: Sequence[Step],
        done: Callable[[Outcome], None],
        parts: Mapping[str, int] | None = None,
    ) -> Future[Outcome]:
        """`done` is called from another thread, at once. `parts` numbers the stages, by handle,
        whose times are wanted too."""

        def trial() -> Outcome:
            outcome = self._build(steps, parts)
            if outcome.binary is not None:
                outcome = self._run(outcome.binary)
            done(outcome)
            return outcome

        self._pending = [
            *(each for each in self._pending if not each.done()),
            self._threads.submit(trial),
        ]
        return self._pending[-1]

    def cancel(self) -> None:
        """Give up every candidate that has not finished."""
        self._cancelled_at = time.monotonic()
        for future in self._pending:
            future.exception()
        self._cancelled_at = None

    def compare(
        self, finalists: Sequence[Binary | Sequence[Step]], seconds: float
    ) -> list[Outcome] | None:
        """Time and check some candidates side by side. None if that could not be done."""

        def built(each: Binary | Sequence[Step]) -> Outcome:
            return Outcome("ok", binary=each) if isinstance(each, Binary) else self._build(each)

        outcomes = list(self._threads.map(built, finalists))
        binaries = [each.binary for each in outcomes if each.binary is not None]
        with self._device:
            self._ready_runner()
            try:
                runner = self._loaded(binaries)
                timeout = seconds + len(binaries) * self._run_timeout()
                with self._quiet():
                    timed = runner.call("compare", seconds, timeout=timeout) if binaries else []
                results = iter(timed)
            except _FAILURES:
                self._drop_runner()
                return None
        return [
            each if each.binary is None else _judged(next(results), each.binary)
            for each in outcomes
        ]

    def undisturbed(self) -> AbstractContextManager[Any]:
        """For work of the caller's that would slow a kernel that was being timed."""
        return nullcontext() if self._job.hardware.is_gpu else self._device

    def close(self) -> None:
        self._cancelled_at = float("-inf")
        self._tree.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in (*self._idle, self._runner, self.holder, self._tree):
            if worker is not None:
                worker.disconnect()

    def _is_cancelled(self, grace: float = 0) -> bool:
        since = self._cancelled_at
        return since is not None and time.monotonic() >= since + grace

    def _is_past_grace(self) -> bool:
        return self._is_cancelled(_GRACE_SECONDS)

    def _build(self, steps: Sequence[Step], parts: Mapping[str, int] | None = None) -> Outcome:
        with self._build_slots:
            self._check_cancelled()
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = self._start(self._tree.fork, Builder)
            outcome = self._build_on(worker, steps, parts)
            if outcome.status == "crash":
                # It may have been killed from outside, which is not the candidate's fault.
                outcome = self._build_on(self._start(self._tree.fork, Builder), steps, parts)
            return outcome

    def _build_on(
        self, worker: Worker, steps: Sequence[Step], parts: Mapping[str, int] | None
    ) -> Outcome:
        self._busy.add(worker)
        try:
            waiting = {"timeout": BUILD_TIMEOUT, "cancelled": self._is_cancelled}
            started = time.monotonic()
            outcome = Outcome("ok", binary=worker.call("build", steps, parts or {}, **waiting))
            self.build_seconds = time.monotonic() - started
        except _FAILURES as error:
            outcome = self._failed("build_error", error)
        finally:
            self._busy.discard(worker)
        if worker.is_connected:
            self._idle.append(worker)
        return outcome

    def _run(self, binary: Binary) -> Outcome:
        while not self._cases.done():
            self._check_cancelled()
            time.sleep(0.01)
        with self._device:
            self._check_cancelled()
            self._ready_runner()  # Outside the try: failing to start is no candidate's fault.
            try:
                runner = self._loaded([binary])
                waiting = {"timeout": self._run_timeout(), "cancelled": self._is_past_grace}
                with self._quiet():
                    outcome = _judged(runner.call("measure", self._best, **waiting), binary)
            except TuningError:
                raise
            except _FAILURES as error:
                outcome = self._failed("run_error", error)
            if outcome.status not in ("ok", "inexact"):
                # It may have written anywhere, or left the device's context unusable.
                self._drop_runner()
            self._best = min(self._best, outcome.latency or self._best)
            return outcome

    def _run_timeout(self) -> float:
        if self._best == float("inf"):
            return FIRST_RUN_TIMEOUT + self._checking_seconds
        return LEAST_RUN_TIMEOUT + 30 * self._best + self._checking_seconds

    def _loaded(self, binaries: Sequence[Binary]) -> Worker:
        """A runner that is ready to run them. The last may have been killed while it was idle."""
        waiting = {"timeout": BUILD_TIMEOUT, "cancelled": self._is_past_grace}
        with suppress(WorkerDied):
            (runner := self._ready_runner()).call("load", binaries, **waiting)
            return runner
        (runner := self._ready_runner()).call("load", binaries, **waiting)
        return runner

    def _ready_runner(self) -> Worker:
        if self._runner is None or not self._runner.is_connected:
            self.wait_for_cases()
            self._runner = self._start(lambda: self.holder.fork(self._is_past_grace), Runner)
        return self._runner

    def _start(self, fork: Callable[[], Worker], service: type) -> Worker:
        for _ in range(2):
            try:
                worker = fork()
                worker.hold(service, self._job)
                return worker
            except (RemoteError, WorkerDied) as error:
                self._check_cancelled()
                failure = error
        raise TuningError(f"A worker process could not start: {failure}") from failure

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

    def _quiet(self) -> AbstractContextManager[None]:
        return gpu_turn() if self._job.hardware.is_gpu else self._builders_paused()

    @contextmanager
    def _builders_paused(self) -> Iterator[None]:
        """A CPU kernel is timed on the cores that the builders use."""
        paused = list(self._busy)
        for worker in paused:
            worker.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for worker in paused:
                worker.signal(signal.SIGCONT)


def _judged(result: Timing | str, binary: Binary) -> Outcome:
    if isinstance(result, str):
        status = "inexact" if isinstance(result, Inexact) else "wrong_result"
        return Outcome(status, error=str(result))
    return Outcome("ok", result.latency, binary=binary, by_part=result.by_part)
