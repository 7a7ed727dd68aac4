"""Taking candidates through a pool of builders and one runner."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from autosched.errors import AutoschedError, TuningError
from autosched.measure.services import Builder, Job, Runner, compute_cases
from autosched.measure.turns import gpu_turn
from autosched.measure.workers import (
    Cancelled,
    RemoteError,
    Worker,
    WorkerDied,
    WorkerTimedOut,
    WorkerTree,
)
from autosched.runtime.binary import Binary
from autosched.steps import Step

__all__ = ["Cancelled", "Measurer", "Outcome"]

BUILD_TIMEOUT = 60.0
FIRST_RUN_TIMEOUT = 20.0
LEAST_RUN_TIMEOUT = 3.0
_GRACE_SECONDS = 0.3
"""For a trial that is running when the search ends, since a new runner takes time to start."""
_FAILURES = (RemoteError, WorkerDied, WorkerTimedOut, AutoschedError)


class Outcome(NamedTuple):
    status: str
    latency: float | None = None
    error: str | None = None
    binary: Binary | None = None


class Measurer:
    """Each candidate has a thread here that sees it through; the threads mostly wait."""

    def __init__(self, job: Job, builders: int) -> None:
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
        self._cases = self._threads.submit(self._start_cases)
        self._pending: list[Future[Any]] = []

    def submit(self, steps: Sequence[Step], done: Callable[[Outcome], None]) -> Future[Outcome]:
        """`done` is called from another thread, at once."""

        def trial() -> Outcome:
            outcome = self._build(steps)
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
            runner = self._ready_runner()
            try:
                runner.call("load", binaries, timeout=BUILD_TIMEOUT)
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
        for worker in (*self._idle, self._runner, self._tree.root):
            if worker is not None:
                worker.disconnect()

    def _is_cancelled(self, grace: float = 0) -> bool:
        since = self._cancelled_at
        return since is not None and time.monotonic() >= since + grace

    def _start_cases(self) -> Worker:
        worker = self._tree.root.fork()
        worker.hold(compute_cases, self._job)
        return worker

    def _build(self, steps: Sequence[Step]) -> Outcome:
        with self._build_slots:
            self._check_cancelled()
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = self._start(self._tree.root, Builder)
            self._busy.add(worker)
            try:
                waiting = {"timeout": BUILD_TIMEOUT, "cancelled": self._is_cancelled}
                outcome = Outcome("ok", binary=worker.call("build", steps, **waiting))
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
            runner = self._ready_runner()

            def call(method: str, argument: Any, timeout: float) -> Any:
                return runner.call(
                    method,
                    argument,
                    timeout=timeout,
                    cancelled=lambda: self._is_cancelled(_GRACE_SECONDS),
                )

            try:
                call("load", [binary], BUILD_TIMEOUT)
                with self._quiet():
                    outcome = _judged(call("measure", self._best, self._run_timeout()), binary)
            except _FAILURES as error:
                # After an error the device's context may be unusable.
                self._drop_runner()
                return self._failed("run_error", error)
            if outcome.latency is None and not self._job.hardware.is_gpu:
                self._drop_runner()  # A wrong kernel may have written anywhere.
            self._best = min(self._best, outcome.latency or self._best)
            return outcome

    def _run_timeout(self) -> float:
        if self._best == float("inf"):
            return FIRST_RUN_TIMEOUT
        return LEAST_RUN_TIMEOUT + 30 * self._best

    def _ready_runner(self) -> Worker:
        if self._runner is None or not self._runner.is_connected:
            try:
                cases = self._cases.result()
            except (RemoteError, WorkerDied) as error:
                self._check_cancelled()
                raise TuningError(
                    f"The unscheduled function fails on random inputs: {error}"
                ) from error
            self._runner = self._start(cases, Runner)
        return self._runner

    def _start(self, parent: Worker, service: type) -> Worker:
        try:
            worker = parent.fork()
            worker.hold(service, self._job)
        except (RemoteError, WorkerDied) as error:
            self._check_cancelled()
            raise TuningError(f"A worker process could not start: {error}") from error
        return worker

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


def _judged(result: float | str, binary: Binary) -> Outcome:
    if isinstance(result, str):
        return Outcome("wrong_result", error=result)
    return Outcome("ok", result, binary=binary)
