"""Merging and pruning logs. Lines are copied as they are, with any fields that are unknown here."""

import hashlib
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from autosched.errors import LogError
from autosched.logs.files import (
    LogPath,
    LogWriter,
    existing_files,
    files_of,
    is_folder,
    locked,
    refuse_compressed,
)
from autosched.logs.lines import Line, lines_of
from autosched.logs.notes import noted_on
from autosched.logs.ranking import bearing_on, best_first, dispatch_for
from autosched.logs.reading import Log
from autosched.logs.records import OK, WRONG, Device, Dispatch, Record
from autosched.logs.workload import Workload
from autosched.steps import fingerprint
from autosched.tir.relaxations import Relaxations

_ANY_DEVICE = Device("", "", "", 0)


def merge(sources: Sequence[LogPath], log: LogPath) -> int:
    """Append to a log the records that it lacks, and give their number. Sources are only read."""
    paths = [path for source in sources for path in existing_files(source)]
    return add_missing((line for path in paths for line in lines_of(path)), log)


def add_missing(lines: Iterable[Line], log: LogPath) -> int:
    workloads: dict[str, dict[bytes, str]] = defaultdict(dict)
    held = {
        path: {_identity(line.text) for line in lines_of(path) if line.entry}
        for path in files_of(log)
    }
    known = {identity for identities in held.values() for identity in identities}
    wanted: dict[Device, list[tuple[str, str]]] = defaultdict(list)
    by_device = is_folder(log)
    for entry, text in lines:
        if entry is None:
            continue
        key = entry.key if isinstance(entry, Workload) else entry.workload
        if (place := noted_on(entry) if isinstance(entry, Workload) else entry.device) is None:
            workloads[key].setdefault(_identity(text), text)
        elif (identity := _identity(text)) not in known:
            known.add(identity)
            wanted[place if by_device else _ANY_DEVICE].append((key, text))
    writers = {
        device: LogWriter(log, device) for device in (wanted if by_device else [_ANY_DEVICE])
    }
    for device, writer in writers.items():
        # Each file of a folder gets the workloads of its records, so that it can go alone.
        keys = dict.fromkeys(key for key, _ in wanted[device]) if by_device else workloads
        here = held.setdefault(writer.path, set())
        described = {i: text for key in keys for i, text in workloads[key].items() if i not in here}
        here.update(described)
        texts = [*described.values(), *(text for _, text in wanted[device])]
        writer.append_lines([f"{text.rstrip()}\n" for text in texts])
    return sum(map(len, wanted.values()))


def prune(log: LogPath, keep: int = 1, dry_run: bool = False) -> tuple[int, int]:
    """Drop the records that have no say in the `keep` best. Gives how many there were, and are."""
    try:
        paths = {(p.stat().st_dev, p.stat().st_ino): p.resolve() for p in existing_files(log)}
        for path in [] if dry_run else paths.values():
            refuse_compressed(path)
        with ExitStack() as stack:
            # A search that is running waits for these, and then appends to the new file.
            for path in [] if dry_run else sorted(paths.values()):
                stack.enter_context(locked(path))
            files = {path: list(map(_slimmed, lines_of(path))) for path in paths.values()}
            entries = [entry for lines in files.values() for entry, _ in lines]
            results = [each for each in entries if isinstance(each, Record | Dispatch)]
            needed = set(map(id, _needed(results, keep)))
            if not dry_run:
                _rewrite(files, needed)
    except OSError as error:
        raise LogError(f"Cannot prune the log {os.fspath(log)}: {error.strerror}.") from error
    return len(results), len(needed)


def _identity(text: str) -> bytes:
    return hashlib.sha256(json.dumps(json.loads(text), sort_keys=True).encode()).digest()


def _slimmed(line: Line) -> Line:
    """With only what ranks it, so that a large log fits in memory."""
    entry = line.entry
    if isinstance(entry, Record):
        trial = replace(entry.trial, steps=[[fingerprint(entry.trial.steps)]], decisions={})
        entry = replace(entry, trial=trial, timed_with={})
    elif isinstance(entry, Dispatch):
        variants = [{"steps": [[fingerprint(each["steps"])]]} for each in entry.variants]
        entry = replace(entry, variants=variants)
    elif entry is not None:
        entry = replace(entry, program=None)
    return Line(entry, line.text)


def _needed(results: list[Record | Dispatch], keep: int) -> Iterator[Record | Dispatch]:
    workloads: dict[str, Log] = defaultdict(Log)
    for each in results:
        workloads[each.workload].add(each)
    for log, device in ((each, device) for each in workloads.values() for device in each.devices):
        records = bearing_on(log.records, device)
        dispatches = [each for each in log.dispatches if each.device == device]
        for allowed in Relaxations.combinations():
            yield from _deciding([r for r in records if allowed.covers(r.trial.needs)], keep)
            usable = [each for each in dispatches if allowed.covers(each.needs)]
            winner = dispatch_for(usable, records, device, allowed)
            yield from [winner] if winner else usable[-1:]


def _deciding(records: list[Record], keep: int) -> Iterator[Record]:
    """Those that rank as they do among all, even if any of the others come back."""
    wrong = {each.trial.steps[0][0]: each for each in records if each.trial.status == WRONG}
    yield from wrong.values()
    by_sizes: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        if record.trial.status == OK:
            by_sizes[frozenset((record.trial.sizes or {}).items())].append(record)
    for correct in by_sizes.values():
        schedules: dict[str, Record] = {}
        for record in best_first([*correct, *wrong.values()], correct[0].trial.sizes):
            schedules.setdefault(record.trial.steps[0][0], record)
        # With no record left, a less similar device would take this one's place.
        best = list(schedules.values())[:keep] or correct[:1]
        yield from best
        said: set[tuple[str, bool]] = set()
        for record in [*best, *reversed(correct)]:
            says = {(run, False) for run in record.supersedes}
            says |= {(run, True) for run in record.supersedes if run != record.run}
            if not says <= said:
                said |= says
                yield record


def _rewrite(files: dict[Path, list[Line]], needed: set[int]) -> None:
    """Every new file is whole and on the disk before any takes an old one's place."""
    with ExitStack() as cleanup:
        replacements = {}
        for path, lines in files.items():
            kept = dict.fromkeys(
                text
                for entry, text in lines
                if not isinstance(entry, Record | Dispatch) or id(entry) in needed
            )
            if all(entry is None for entry, _ in lines) or len(kept) == len(lines):
                continue
            descriptor, temporary = tempfile.mkstemp(".pruned", dir=path.parent)
            cleanup.callback(Path(temporary).unlink, missing_ok=True)
            with open(descriptor, "w", encoding="utf-8") as file:
                file.writelines(f"{text}\n" for text in kept)
                file.flush()
                os.fsync(descriptor)
            shutil.copymode(path, temporary)
            for owner in (path.stat().st_uid, -1):
                with suppress(OSError):
                    os.chown(temporary, owner, path.stat().st_gid)
            replacements[path] = temporary
        for path, temporary in replacements.items():
            os.replace(temporary, path)
