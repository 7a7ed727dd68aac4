"""Keeping warnings that say nothing new off the terminal."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ABOUT_NO_ROCM = re.compile(rb".*Warning: (Unable to detect ROCm|Cannot get maximum number).*\n")
_stderr_lock = threading.RLock()


@contextmanager
def without_rocm_warnings() -> Iterator[None]:
    """TVM's C++ says that ROCm is missing for each target and kernel. All else is passed on."""
    with _stderr_lock, tempfile.TemporaryFile() as caught:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            caught.seek(0)
            os.write(2, _ABOUT_NO_ROCM.sub(b"", caught.read()))
