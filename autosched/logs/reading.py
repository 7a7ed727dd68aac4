"""Asking a log for what it holds. A process reads each file once, and then only what is added."""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from heapq import heapify, heappop
from typing import BinaryIO

from autosched.garbage import without_collection
from autosched.logs.files import LogPath, as_path, files_of
from autosched.logs.index import FileIndex
from autosched.logs.lines import lines_of, opened
from autosched.logs.ranking import (
    dispatch_for,
    has_a_say,
    nearest_device,
    outdated_among,
    refuted_by,
)
from autosched.logs.records import OK, WRONG, Device, Dispatch, Entry, Head, Record
from autosched.logs.workload import Workload
from autosched.steps import fingerprint
from autosched.tir.relaxations import STRICT, Relaxations

_Indexed = tuple[FileIndex, BinaryIO]
_LOGS_REMEMBERED = 4
_WORKLOADS_AT_ONCE = 32
_indexes: dict[str, dict[str, FileIndex]] = {}
"""For each log, the least recently used first, the index of each of its files."""
_lock = threading.RLock()


@dataclass
class Log:
    records: list[Record] = field(default_factory=list)
    workloads: dict[str, Workload] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)

    @property
    def devices(self) -> list[Device]:
        timed = [each.device for each in self.records]
        return list(dict.fromkeys(timed + [each.device for each in self.dispatches]))

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Record):
            self.records.append(entry)
        elif isinstance(entry, Dispatch):
            self.dispatches.append(entry)
        else:
            self.workloads.setdefault(entry.key, entry)


def read_log(log: LogPath, workloads: Iterable[str] | None = None) -> Log:
    """All of it, or the lines of the workloads with these keys. One that is missing is empty."""
    contents = Log()
    with without_collection():
        for entry in _everything(log) if workloads is None else _some(log, list(workloads)):
            contents.add(entry)
    return contents


def by_workload(log: LogPath) -> Iterator[tuple[str, Log]]:
    """What it holds of each workload that has any record, without holding them all at once."""
    keys: dict[str, None] = {}
    with _reading(log) as indexes:
        for index in indexes:
            with _open(index):
                keys |= dict.fromkeys([*index.trials, *index.dispatches])
    listed = list(keys)
    for start in range(0, len(listed), _WORKLOADS_AT_ONCE):
        parts = {key: Log() for key in listed[start : start + _WORKLOADS_AT_ONCE]}
        for entry in _some(log, parts):
            parts[entry.key if isinstance(entry, Workload) else entry.workload].add(entry)
        yield from ((key, part) for key, part in parts.items() if part.records or part.dispatches)


def tuned_workloads(log: LogPath) -> dict[Workload, set[Device]]:
    """Every workload that has a line, with the devices that have a correct trial of it."""
    workloads: dict[str, Workload] = {}
    devices: dict[str, set[Device]] = defaultdict(set)
    with _reading(log) as indexes:
        for index in indexes:
            with _open(index) as text:
                for key in index.workloads:
                    if key not in workloads and (workload := index.workload(text, key)):
                        workloads[key] = workload
                for key in index.trials:
                    devices[key].update(h.device for h in _heads(index, key) if h.status == OK)
    return {workload: devices[key] for key, workload in workloads.items()}


def best_record(
    log: LogPath,
    workload: str,
    device: Device,
    allowed: Relaxations = STRICT,
    sizes: Mapping[str, int] | None = None,
) -> Record | None:
    """The first that `best_first` gives of `records_for`, with hardly any line parsed."""
    wanted = frozenset((sizes or {}).items())
    with _holding(log, workload) as files:
        heads = {head for index, _ in files for head in _heads(index, workload)}
        heads = {head for head in heads if allowed.covers(head.needs)}
        nearest = nearest_device({head.device for head in heads if head.status == OK}, device)
        heads = {each for each in heads if nearest and has_a_say(each.device, each.status, nearest)}
        refuted = refuted_by(_records(files, [head for head in heads if head.status == WRONG]))
        correct = {head for head in heads if head.status == OK and head.sizes == wanted}
        is_outdated = outdated_among(correct)
        queue = [
            (is_outdated(head), place[0], number, place, head)
            for number, (index, _) in enumerate(files)
            for head, places in index.trials.get(workload, {}).items()
            if head in correct
            for place in places
        ]
        heapify(queue)
        while queue:
            _, _, number, place, head = heappop(queue)
            index, text = files[number]
            record = index.record(text, head, place)
            if record is not None and fingerprint(record.trial.steps) not in refuted:
                return record
    return None


def best_dispatch(
    log: LogPath, workload: str, device: Device, allowed: Relaxations = STRICT
) -> Dispatch | None:
    with _holding(log, workload) as files:
        wrong = {h for index, _ in files for h in _heads(index, workload) if h.status == WRONG}
        dispatches = [each for index, _ in files for each in index.dispatches.get(workload, ())]
        return dispatch_for(dispatches, _records(files, wrong), device, allowed)


def _everything(log: LogPath) -> Iterator[Entry]:
    return (entry for path in files_of(log) for entry, _ in lines_of(path) if entry is not None)


def _some(log: LogPath, keys: Collection[str]) -> list[Entry]:
    entries: list[Entry | None] = []
    with _reading(log) as indexes:
        for index in indexes:
            with _open(index) as text:
                places = []
                for key in dict.fromkeys(keys):
                    entries += [index.workload(text, key), *index.dispatches.get(key, ())]
                    groups = index.trials.get(key, {}).items()
                    places += [(head, place) for head, group in groups for place in group]
                places.sort(key=lambda each: each[1][1:3])
                entries += (index.record(text, *each) for each in places)
    return [entry for entry in entries if entry is not None]


def _heads(index: FileIndex, workload: str) -> list[Head]:
    return [head for head, places in index.trials.get(workload, {}).items() if places]


def _records(files: list[_Indexed], heads: Collection[Head]) -> Iterator[Record]:
    for index, text in files:
        for head in heads:
            places = index.trials.get(head.workload, {}).get(head, ())
            yield from filter(None, (index.record(text, head, place) for place in places))


@contextmanager
def _holding(log: LogPath, workload: str) -> Iterator[list[_Indexed]]:
    """The files that have the workload, kept open so that pruning cannot swap them meanwhile."""
    with _reading(log) as indexes, ExitStack() as kept:
        files = []
        for index in indexes:
            with ExitStack() as this:
                text = this.enter_context(_open(index))
                if workload in index.trials or workload in index.dispatches:
                    files.append((index, text))
                    kept.push(this.pop_all())
        yield files


@contextmanager
def _open(index: FileIndex) -> Iterator[BinaryIO]:
    with opened(index.parser.path) as file:
        yield index.refresh(file)


@contextmanager
def _reading(log: LogPath) -> Iterator[list[FileIndex]]:
    name = os.path.abspath(as_path(log))
    with _lock, without_collection():
        known = _indexes.pop(name, {})
        _indexes[name] = {
            path.name: known.get(path.name) or FileIndex(path) for path in files_of(name)
        }
        while len(_indexes) > _LOGS_REMEMBERED:
            del _indexes[next(iter(_indexes))]
        indexes = list(_indexes[name].values())
        yield indexes
        for index in indexes:
            index.parser.warn()
