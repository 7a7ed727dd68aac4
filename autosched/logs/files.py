"""Reading logs in whatever state they are, and appending to them safely."""

import codecs
import fcntl
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autosched.errors import AutoschedWarning, LogError
from autosched.logs import records
from autosched.logs.records import FORMAT_VERSION, Damaged, Device, Record
from autosched.logs.workload import Workload

LogPath = str | os.PathLike[str]
DEFAULT_LOG = "tuning_logs/"

_TORN = "\t#torn"
"""Ends a line that an earlier writer did not finish."""
_RECORD_START = re.compile(r'(?=\{\s*"version"\s*:)')
_WARNINGS_PER_FILE = 10


@dataclass
class Log:
    records: list[Record] = field(default_factory=list)
    workloads: dict[str, Workload] = field(default_factory=dict)


def read_log(log: LogPath) -> Log:
    """A file, or every .jsonl file in a folder. One that does not exist is empty."""
    path, contents = _as_path(log), Log()
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path] * path.exists():
        for entry in _read_file(file):
            if isinstance(entry, Record):
                contents.records.append(entry)
            else:
                contents.workloads.setdefault(entry.key, entry)
    return contents


class LogWriter:
    """Each line is written whole, under a lock, as soon as it is known."""

    def __init__(self, log: LogPath, device: Device) -> None:
        path = _as_path(log)
        if path.is_dir() or os.fspath(log).endswith("/") or not (path.exists() or path.suffix):
            path /= re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-") + ".jsonl"
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                start = file.read(1 << 20)
        except OSError as error:
            raise LogError(f"Cannot write the log {path}: {error.strerror}.") from error
        text = start.removeprefix(codecs.BOM_UTF8).strip()
        if b'"version"' not in text and not b'{"version"'.startswith(text.partition(b"\t")[0]):
            raise LogError(f"{path} is not a tuning log in UTF-8, so nothing is added to it.")

    def append(self, *entries: Record | Workload) -> None:
        self.append_lines(as_lines(entries))

    def append_lines(self, lines: Sequence[str]) -> None:
        """All of them or none, so that a failed call can be repeated."""
        try:
            with self.path.open("a+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                size = os.fstat(file.fileno()).st_size
                torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                rest = memoryview("".join([f"{_TORN}\n" if torn else "", *lines]).encode())
                try:
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    with suppress(OSError):
                        file.truncate(size)
                    raise
        except OSError as error:
            raise LogError(f"Cannot write the log {self.path}: {error.strerror}.") from error


def as_lines(entries: Iterable[Record | Workload]) -> list[str]:
    objects = (
        records.record_to_json(each) if isinstance(each, Record) else records.workload_to_json(each)
        for each in entries
    )
    return [json.dumps(each, separators=(",", ":")) + "\n" for each in objects]


def _as_path(log: LogPath) -> Path:
    if not isinstance(log, str | os.PathLike) or not os.fspath(log):
        raise LogError(f"log must be the path of a file or a folder, not {log!r}.")
    return Path(log).expanduser()


def _read_file(path: Path) -> Iterator[Record | Workload]:
    damaged: list[str] = []
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                unfinished = not line.endswith("\n") or line.endswith(f"{_TORN}\n")
                for piece in _pieces(line.removesuffix(f"{_TORN}\n")):
                    try:
                        yield _parse(piece, path, number)
                    except Damaged as reason:
                        if not (unfinished and isinstance(piece, str)):
                            damaged.append(f"line {number} is damaged and was skipped: {reason}")
    except OSError as error:
        raise LogError(f"Cannot read the log {path}: {error.strerror}.") from error
    if rest := damaged[_WARNINGS_PER_FILE:]:
        damaged[_WARNINGS_PER_FILE:] = [f"{len(rest)} more lines are damaged and were skipped"]
    for message in damaged:
        warnings.warn(f"{path}: {message}.", AutoschedWarning, stacklevel=2)


def _pieces(line: str) -> Iterator[Any]:
    """The objects on a line, and as text whatever is not one. Joined logs can share a line."""
    whole = _decoded(line)
    if isinstance(whole, dict):
        yield whole
    else:
        yield from (each for each in map(_decoded, _RECORD_START.split(line)) if each != "")


def _decoded(text: str) -> Any:
    text = text.strip("\ufeff \t\r\n\x1a")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict) else text


def _parse(piece: Any, path: Path, number: int) -> Record | Workload:
    if isinstance(piece, str):
        raise Damaged("it is not a JSON object")
    version = piece.get("version")
    if type(version) is not int or version < 1:
        raise Damaged("it has no format version")
    if version > FORMAT_VERSION:
        raise LogError(
            f"{path}: line {number} has format version {version}, which is newer than this "
            f"release reads ({FORMAT_VERSION}). Upgrade autosched."
        )
    return records.from_json(piece)
