"""The threads that CPU kernels run on."""

import os

from autosched.hardware.cpu import kernel_threads


def configure() -> None:
    """TVM's pool would take half the processors, whether or not they share cores, and pin its
    threads without regard to the process's affinity. It reads these when it first starts."""
    os.environ.setdefault("TVM_NUM_THREADS", str(kernel_threads()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
