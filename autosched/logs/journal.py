"""Writing a search's records so that none is lost when the disk is full."""

import os
import tempfile
from contextlib import suppress

from autosched.errors import LogError
from autosched.logs.files import LogWriter, as_lines
from autosched.logs.records import Entry


class Journal:
    """Records that cannot be written wait in memory, and are tried again with each new one."""

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer
        self._waiting: list[str] = []

    def add(self, *records: Entry) -> None:
        self._waiting += as_lines(records)
        with suppress(LogError):
            self._flush()

    def close(self) -> None:
        """Raises a LogError that holds whatever still cannot be written."""
        try:
            self._flush()
        except LogError as cause:
            text = "".join(self._waiting)
            copy = _save_elsewhere(text)
            error = LogError(
                f"{cause} {len(self._waiting)} records are missing from it. They are in this "
                f"error's `unwritten`{f' and in {copy}' if copy else ''}; append them to a log."
            )
            error.unwritten = text
            raise error from cause

    def _flush(self) -> None:
        if self._waiting:
            self._writer.append_lines(self._waiting)
            self._waiting.clear()


def _save_elsewhere(text: str) -> str | None:
    with suppress(OSError):
        descriptor, path = tempfile.mkstemp(".jsonl", "autosched-")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(text)
            return path
        except OSError:
            os.unlink(path)
    return None
