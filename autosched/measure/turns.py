"""Taking turns on a device: among a search's candidates, and with other searches on a GPU."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from autosched.hardware.nvidia import Gpu, device_identity

_FOLDER = "/tmp"
"""Not TMPDIR, of which each user or job may have its own."""
_PATIENCE_SECONDS = 2.0
"""A search that was suspended in its turn must not stop the others."""


class Queue:
    """Of those that wait, the lowest number goes first: a search cannot end before its first."""

    def __init__(self) -> None:
        self._changed, self._waiting = threading.Condition(), set[int]()

    @contextmanager
    def turn(self, number: int) -> Iterator[None]:
        with self._changed:
            self._waiting.add(number)
            self._changed.wait_for(lambda: number == min(self._waiting))
        try:
            yield
        finally:
            with self._changed:
                self._waiting.remove(number)
                self._changed.notify_all()


def gpu_turn(gpu: Gpu | None = None) -> AbstractContextManager[None]:
    return turn_on(gpu.identity if gpu else device_identity())


@contextmanager
def turn_on(device: str) -> Iterator[None]:
    """If the lock cannot be had, the work goes ahead without it."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
            descriptor = _open_for_all(os.path.join(folder, f"autosched-{device}.lock"))
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not _lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.001)
        yield


def _open_for_all(path: str) -> int:
    """Linux refuses O_CREAT on another user's file in /tmp, and a umask may keep them out."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with suppress(OSError):
        os.fchmod(descriptor, 0o644)
    return descriptor


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
