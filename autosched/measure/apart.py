"""Calling functions in worker processes, for Python that threads would not speed up."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from autosched.hardware.cpu import usable_processors
from autosched.measure.workers import Worker, WorkerTree

_PROCESSORS_FOR_WORKERS = 3
"""With fewer, starting them costs more than they save."""
Submit = Callable[..., Future[Any]]


_early: list[WorkerTree] = []


def is_worth_workers(calls: int) -> bool:
    return min(usable_processors(), calls) >= _PROCESSORS_FOR_WORKERS


@contextmanager
def tree_started_early() -> Iterator[None]:
    """For the next `workers_for_calls` within, so that its imports overlap the caller's work."""
    _early.append(tree := WorkerTree())
    try:
        yield
    finally:
        with suppress(ValueError):  # It was taken.
            _early.remove(tree)
            tree.kill()
            tree.disconnect()


def _new_tree() -> WorkerTree:
    with suppress(IndexError):
        return _early.pop()
    return WorkerTree()


@contextmanager
def workers_for_calls(tree: WorkerTree | None = None) -> Iterator[Submit]:
    """Gives `submit(function, *arguments)`. Without a tree to fork them from, it starts one."""
    own, workers = threading.local(), list[Worker]()

    def call(*given: Any) -> Any:
        if not (hasattr(own, "worker") and own.worker.is_connected):
            own.worker = root.fork()
            workers.append(own.worker)
            own.worker.hold(_Caller)
        return own.worker.call("call", *given)

    def kill_workers() -> None:
        for worker in workers:
            worker.kill()

    with ExitStack() as stack:
        threads, root = ThreadPoolExecutor(usable_processors()), tree or _new_tree()
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(kill_workers)
        if tree is None:
            stack.callback(root.disconnect)
            stack.callback(root.kill)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        yield lambda *given: threads.submit(call, *given)


class _Caller:
    def __init__(self, _: None) -> None:
        pass

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
