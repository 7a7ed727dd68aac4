"""Where in a file each workload's lines are, found without parsing them.

The start of a trial's line has all that ranks it. A line that looks in any way unusual is parsed.
"""

import json
import math
import os
import re
import time
import zlib
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

from autosched.logs.lines import LineParser, in_utf8
from autosched.logs.records import OK, Dispatch, Entry, Head, Record
from autosched.logs.schema import Damaged, head_from_json
from autosched.logs.workload import Workload

Place = tuple[float, int, int, int, Record | None]
"""A trial's latency or 0, and its line's number, offset and length. One that shares its line has
its position there in place of the offset, and is kept parsed."""

_START = (b'{"version":1,', b'{"version": 1,')
_END = (b"}\n", b"}\r\n")
_WORKLOAD = re.compile(rb'\{"version": ?1, ?"kind": ?"workload", ?"key": ?"(\w+)"')
_APPROXIMATE = re.compile(rb'"elapsed": ?[\d.e+-]+, ?"approximate": ?true')
_CLOCK_TICK = 2.0
"""Seconds within which two changes to a file may get the same time."""


class FileIndex:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._clear()

    def _clear(self) -> None:
        self.parser = LineParser(self._path)
        self.trials: dict[str, dict[Head, list[Place]]] = defaultdict(dict)
        self.dispatches: dict[str, list[Dispatch]] = defaultdict(list)
        self.workloads: dict[str, list[Place | Workload]] = defaultdict(list)
        self._groups: dict[tuple[bytes, bool], tuple[list[Place], bool] | None] = {}
        """By the start of a line: the trials with that head, and whether they have a latency."""
        self._stamp: object = None
        self._lines = self._length = self._checksum = 0
        self._can_go_on = True

    def refresh(self, file: BinaryIO) -> BinaryIO:
        """Catch up with the open file, and give what its places refer to."""
        status, text = os.fstat(file.fileno()), in_utf8(file, self._path)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if stamp != self._stamp:
            settled = abs(time.time() - status.st_mtime) > _CLOCK_TICK
            if not self._only_grew(text):
                self._clear()
            try:
                self._scan(text)
            except BaseException:
                self._clear()
                raise
            self._stamp = stamp if settled else None
        return text

    def record(self, text: BinaryIO, head: Head, place: Place) -> Record | None:
        """None if the line turns out to be damaged."""
        entry = place[4] or self._parse(text, place)
        if isinstance(entry, Record) and Head.of(entry) == head:
            return entry
        self.parser.damaged.setdefault(place[1], "it contradicts itself")
        return None

    def workload(self, text: BinaryIO, key: str) -> Workload | None:
        """From the first sound line that has it."""
        lines = self.workloads.get(key, [])
        while lines and not isinstance(lines[0], Workload):
            entry = self._parse(text, lines[0])
            lines[:1] = [entry] if isinstance(entry, Workload) else []
        return lines[0] if lines and isinstance(lines[0], Workload) else None

    def _parse(self, text: BinaryIO, place: Place) -> Entry | None:
        _, number, offset, length, _ = place
        text.seek(offset)
        return next((entry for entry, _ in self.parser.parse(text.read(length), number)), None)

    def _only_grew(self, text: BinaryIO) -> bool:
        checksum, left = 0, self._length
        while left and (chunk := text.read(min(left, 1 << 20))):
            checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
        return not left and checksum == self._checksum and (self._can_go_on or not text.read(1))

    def _scan(self, text: BinaryIO) -> None:
        number, offset, checksum = self._lines, self._length, self._checksum
        text.seek(offset)
        for line in text:
            number += 1
            plain = line.startswith(_START) and line.endswith(_END) and line.find(b"version", 9) < 0
            if not (plain and self._skim(line, number, offset)):
                self._add_parsed(line, number, offset)
            offset, checksum = offset + len(line), zlib.crc32(line, checksum)
            if not line.endswith(b"\n"):
                self._can_go_on = False
                break
        self._lines, self._length, self._checksum = number, offset, checksum

    def _skim(self, line: bytes, number: int, offset: int) -> bool:
        cut = line.find(b'"decisions":')
        if cut < 0:
            if workload := _WORKLOAD.match(line):
                self.workloads[workload[1].decode()].append((0, number, offset, len(line), None))
            return bool(workload)
        approximate = line.find(b"approximate", cut) > 0
        is_misplaced = line.find(b'"sizes', cut) > 0 or line.find(b"nondeterministic", cut) > 0
        if is_misplaced or (approximate and not _APPROXIMATE.search(line, cut)):
            return False
        start, _, rest = line[:cut].partition(b'"latency":')
        if (start, approximate) not in self._groups:
            self._groups[start, approximate] = self._group(start, approximate)
        if (group := self._groups[start, approximate]) is None:
            return False
        places, timed = group
        try:
            latency = float(rest.rstrip(b", ")) if timed else 0
        except ValueError:
            return False
        if timed and not 0 < latency < math.inf:
            return False
        places.append((latency, number, offset, len(line), None))
        return True

    def _group(self, start: bytes, approximate: bool) -> tuple[list[Place], bool] | None:
        try:
            head = head_from_json(json.loads(start.rstrip(b", ").decode() + "}"))
        except (Damaged, ValueError, RecursionError):
            return None
        head = head._replace(needs=head.needs._replace(approximate=True)) if approximate else head
        return self.trials[head.workload].setdefault(head, []), head.status == OK

    def _add_parsed(self, line: bytes, number: int, offset: int) -> None:
        found = self.parser.parse(line, number)
        for position, (entry, _) in enumerate(found):
            if isinstance(entry, Workload):
                self.workloads[entry.key].append(entry)
            elif isinstance(entry, Dispatch):
                self.dispatches[entry.workload].append(entry)
            elif entry is not None:
                start, held = (position, entry) if len(found) > 1 else (offset, None)
                place = entry.trial.latency or 0, number, start, len(line), held
                self.trials[entry.workload].setdefault(Head.of(entry), []).append(place)
