"""The worker that computes the cases, and from which runners are forked."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from autosched.errors import TuningError
from autosched.measure.services import Cases, Job
from autosched.measure.workers import Cancelled, RemoteError, Worker, WorkerDied, WorkerTree
from autosched.reference import Given

_ATTEMPTS = 2


class Holder:
    """If its worker is killed, the cases are computed again; the seed makes them the same."""

    def __init__(self, tree: WorkerTree, job: Job, given: Given) -> None:
        self._tree, self._job, self._given = tree, job, given
        self._answers: Mapping[int, Any] | None = None
        self._worker: Worker | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        self._use(lambda worker: None)

    def question(self) -> tuple[dict[int, Any], list[int]]:
        """The timed case's arguments that are read, and the positions of those written."""
        read, written = self._use(lambda worker: worker.call("question"))
        return read, written

    def adopt(self, answers: Mapping[int, Any]) -> None:
        self._use(lambda worker: worker.call("adopt", answers))
        self._answers = answers

    def fork(self, cancelled: Callable[[], bool]) -> Worker:
        forked: Worker = self._use(Worker.fork, cancelled)
        return forked

    def disconnect(self) -> None:
        if self._worker is not None:
            self._worker.disconnect()

    def _use(
        self, action: Callable[[Worker], Any], cancelled: Callable[[], bool] = lambda: False
    ) -> Any:
        with self._lock:
            for _ in range(_ATTEMPTS + (self._worker is not None)):
                try:
                    if self._worker is None or not self._worker.is_connected:
                        self._worker = self._tree.fork()
                        self._worker.hold(Cases, self._job, self._given, cancelled=cancelled)
                        if self._answers is not None:
                            self._worker.call("adopt", self._answers)
                    return action(self._worker)
                except WorkerDied:
                    if self._tree.is_killed:
                        raise Cancelled from None
                except RemoteError as error:
                    raise TuningError(f"The unscheduled function cannot be run: {error}") from error
        raise TuningError(
            "The process that computes the reference keeps dying. Either memory ran out, or the "
            "function crashes as it is written; then pass tensors that it is meant for as inputs=."
        )
