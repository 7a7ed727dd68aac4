"""Where a log's files are, and appending to them safely."""

import codecs
import errno
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from autosched.errors import LogError
from autosched.logs.lines import COMPRESSIONS, TORN, refuse_pointer
from autosched.logs.records import Device, Entry
from autosched.logs.schema import to_json

LogPath = str | os.PathLike[str]
DEFAULT_LOG = "tuning_logs/"


class LogWriter:
    """Each line is written whole, under a lock, as soon as it is known."""

    def __init__(self, log: LogPath, device: Device) -> None:
        path = as_path(log)
        if is_folder(log):
            name = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")
            path /= f"{name[:200] or 'device'}.jsonl"
        self.path = path
        refuse_compressed(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                start = file.read(1 << 20)
        except OSError as error:
            raise LogError(f"Cannot write the log {path}: {error.strerror}.") from error
        refuse_pointer(start, path)
        text = start.removeprefix(codecs.BOM_UTF8).strip()
        if b'"version"' not in text and not b'{"version"'.startswith(text.partition(b"\t")[0]):
            raise LogError(f"{path} is not a tuning log in UTF-8, so nothing is added to it.")

    def append(self, *entries: Entry) -> None:
        self.append_lines(as_lines(entries))

    def append_lines(self, lines: Sequence[str]) -> None:
        """All of them or none, so that a failed call can be repeated."""
        try:
            with locked(self.path) as file:
                size = os.fstat(file.fileno()).st_size
                torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                rest = memoryview("".join([f"{TORN}\n" if torn else "", *lines]).encode())
                try:
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    with suppress(OSError):
                        file.truncate(size)
                    raise
        except OSError as error:
            raise LogError(f"Cannot write the log {self.path}: {error.strerror}.") from error


@contextmanager
def locked(path: Path) -> Iterator[FileIO]:
    """Open for appending. While this waits for the lock, pruning may replace the file."""
    while True:
        with path.open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                # Some network file systems have no locks. An append is then still one write.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def refuse_compressed(path: Path) -> None:
    if path.suffix in COMPRESSIONS:
        raise LogError(
            f"{path} is compressed, so it can only be read. Decompress it, or use its folder."
        )


def as_lines(entries: Iterable[Entry]) -> list[str]:
    return [json.dumps(to_json(each), separators=(",", ":")) + "\n" for each in entries]


def as_path(log: LogPath) -> Path:
    if not isinstance(log, str | os.PathLike) or not os.fspath(log):
        raise LogError(f"log must be the path of a file or a folder, not {log!r}.")
    return Path(log).expanduser()


def is_folder(log: LogPath) -> bool:
    path = as_path(log)
    return path.is_dir() or os.fspath(log).endswith("/") or not (path.exists() or path.suffix)


def existing_files(log: LogPath) -> list[Path]:
    if not as_path(log).exists():
        raise LogError(f"There is no log at {os.fspath(log)}.")
    return files_of(log)


def state_of(log: LogPath) -> list[tuple[int, int, int]]:
    """It changes whenever one of the log's files does."""
    found = []
    for path in files_of(log):
        with suppress(OSError):
            facts = path.stat()
            found.append((facts.st_ino, facts.st_size, facts.st_mtime_ns))
    return found


def files_of(log: LogPath) -> list[Path]:
    """A file, or a folder's logs. Its hidden files are those of editors and file managers."""
    if not (path := as_path(log)).is_dir():
        return [path] * path.exists()
    found = (each for suffix in ("", *COMPRESSIONS) for each in path.glob(f"[!.]*.jsonl{suffix}"))
    return sorted(each for each in found if not each.is_dir())
