"""One line of a log, to and from JSON."""

import sys
from typing import Any

from autosched.logs.records import OK, Device, Dispatch, Entry, Head, Record, Trial
from autosched.logs.workload import Workload
from autosched.tir.relaxations import Relaxations

FORMAT_VERSION = 1
_DEVICE_FIELDS = tuple(Device.__annotations__.items())


class Damaged(Exception):
    """The line is not a record."""


def to_json(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, Workload):
        optional = {"size_names": entry.size_names or None, "owners": entry.owners or None}
        fields = {"kind": "workload", "key": entry.key, "signature": entry.signature}
        line = {**fields, **optional, "work": entry.work, "program": entry.program}
    else:
        line = {
            "kind": "dispatch",
            "workload": entry.workload,
            "hardware": entry.device._asdict(),
            "run": entry.run,
        }
        if isinstance(entry, Dispatch):
            line |= {"shapes": entry.shapes, **entry.needs._asdict()}
            line |= {"table": entry.table, "variants": entry.variants}
        else:
            # The index reads no further than the latency, so whatever ranks a trial comes first.
            trial = {"sizes": None, "nondeterministic": None, **vars(entry.trial)}
            trial["timed_with"] = entry.timed_with
            line["kind"] = "finalist" if entry.supersedes else "trial"
            line["supersedes"] = list(entry.supersedes) or None
            trial["steps"] = trial.pop("steps")
            line |= trial
    given = {
        name: value for name, value in line.items() if value is not None and value is not False
    }
    return {"version": FORMAT_VERSION, **given}


def from_json(line: dict[str, Any]) -> Entry:
    kind = _field(line, "kind", str)
    if kind == "workload":
        return Workload(
            _field(line, "key", str),
            _field(line, "signature", str),
            line.get("program"),
            tuple(map(str, _optional(line, "size_names", list) or ())),
            _optional(line, "owners", dict) or {},
            _work(line.get("work")),
        )
    if kind == "dispatch":
        return _dispatch(line)
    head = head_from_json(line)
    timed_with = _field(line, "timed_with", dict)
    return Record(head.workload, head.device, head.run, _trial(line), timed_with, head.supersedes)


def _work(given: Any) -> tuple[int, int] | None:
    """Only the report reads it, so a bad one is no reason to lose the line."""
    match given:
        case [int(flops), int(moved)] if 0 <= flops < 2**80 and 0 <= moved < 2**80:
            return flops, moved
    return None


def head_from_json(line: dict[str, Any]) -> Head:
    if (kind := line.get("kind")) not in ("trial", "finalist"):
        raise Damaged(f"its kind is {kind!r}")
    supersedes = _field(line, "supersedes", list) if kind == "finalist" else ()
    return Head(
        *_origin(line),
        tuple(map(str, supersedes)),
        _field(line, "status", str),
        frozenset(_sizes(_optional(line, "sizes", dict) or {}).items()),
        _needs(line),
    )


def _needs(line: dict[str, Any]) -> Relaxations:
    return Relaxations(*(bool(line.get(name)) for name in Relaxations._fields))


def device_from_json(line: dict[str, Any]) -> Device:
    hardware = _field(line, "hardware", dict)
    return Device(*[_field(hardware, name, kind) for name, kind in _DEVICE_FIELDS])


def _origin(line: dict[str, Any]) -> tuple[str, Device, str]:
    device = device_from_json(line)
    return _field(line, "workload", str), device, _field(line, "run", str)


def _trial(line: dict[str, Any]) -> Trial:
    latency = _field(line, "latency", int | float) if line["status"] == OK else None
    if latency is not None and not is_time(latency):
        raise Damaged(f"its latency is {latency}")
    parts = _optional(line, "parts", dict)
    if parts and not all(map(is_time, parts.values())):
        raise Damaged("its parts are not times")
    return Trial(
        line["status"],
        latency and float(latency),
        _field(line, "decisions", dict),
        _steps(line),
        line.get("error"),
        _field(line, "elapsed", int | float),
        parts=parts,
        sizes=line.get("sizes") or None,
        # A guess is no reason to lose a measurement.
        predicted=line["predicted"] if is_time(line.get("predicted")) else None,
        **_needs(line)._asdict(),
    )


def _dispatch(line: dict[str, Any]) -> Dispatch:
    variants, table = _field(line, "variants", list), _field(line, "table", list)
    if not variants or not all(isinstance(variant, dict) for variant in variants):
        raise Damaged("its variants are not a list of variants")
    for variant in variants:
        _steps(variant)
        _sizes(_field(variant, "at", dict))
    if not all(_is_row(row, len(variants)) for row in table):
        raise Damaged("its table is not rows of ranges and a variant")
    shapes = _field(line, "shapes", dict)
    return Dispatch(*_origin(line), shapes, variants, table, *_needs(line))


def _is_row(row: Any, variants: int) -> bool:
    match row:
        case [dict(ranges), int(variant)] if 0 <= variant < variants:
            return all(
                isinstance(each, list) and list(map(type, each)) == [int, int]
                for each in ranges.values()
            )
    return False


def is_time(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value <= sys.float_info.max


def _steps(line: dict[str, Any]) -> list[list[Any]]:
    steps = _field(line, "steps", list)
    if not all(isinstance(step, list) and step and isinstance(step[0], str) for step in steps):
        raise Damaged("its steps are not a list of steps")
    return steps


def _sizes(sizes: dict[str, Any]) -> dict[str, int]:
    if not all(type(size) is int and size >= 0 for size in sizes.values()):
        raise Damaged("its sizes are not whole numbers")
    return sizes


def _field(line: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(line.get(name), kind):
        raise Damaged(f"its {name} is missing or of the wrong type")
    return line[name]


def _optional(line: dict[str, Any], name: str, kind: Any) -> Any:
    return None if line.get(name) is None else _field(line, name, kind)
