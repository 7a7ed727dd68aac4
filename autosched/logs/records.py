"""One line of a log, to and from JSON."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from autosched.hardware import Hardware
from autosched.logs.workload import Workload

FORMAT_VERSION = 1
OK = "ok"


@dataclass(frozen=True)
class Trial:
    """One candidate, and what became of it."""

    status: str
    """"ok", "build_error", "run_error", "wrong_result", "inexact", "timeout" or "crash"."""
    latency: float | None
    """Seconds, if the status is "ok"."""
    decisions: dict[str, int | str | bool]
    steps: list[list[Any]] = field(repr=False)
    error: str | None = None
    elapsed: float = 0.0
    """Seconds from the start of its search."""
    approximate: bool = False
    """Whether it needs `tf32=True`."""
    parts: dict[str, float] | None = None
    """If the function has several parts, the seconds of each, by the number of its first block."""


class Device(NamedTuple):
    """Times are compared only between records whose devices are equal."""

    kind: str
    arch: str
    name: str
    cores: int

    @classmethod
    def of(cls, hardware: Hardware) -> "Device":
        return cls(hardware.kind, hardware.arch, hardware.name, hardware.cores)


@dataclass(frozen=True)
class Record:
    workload: str
    device: Device
    run: str
    """Tells one call of `tune` from another."""
    trial: Trial
    timed_with: dict[str, str]
    supersedes: tuple[str, ...] = ()
    """For a finalist that was timed again: the runs whose best it was timed beside."""


class Damaged(Exception):
    """The line is not a record."""


def record_to_json(record: Record) -> dict[str, Any]:
    trial = asdict(record.trial)
    steps = trial.pop("steps")
    return {
        "version": FORMAT_VERSION,
        "kind": "finalist" if record.supersedes else "trial",
        "workload": record.workload,
        "hardware": record.device._asdict(),
        "run": record.run,
        **({"supersedes": list(record.supersedes)} if record.supersedes else {}),
        **{
            name: value for name, value in trial.items() if value is not None and value is not False
        },
        "timed_with": record.timed_with,
        "steps": steps,
    }


def workload_to_json(workload: Workload) -> dict[str, Any]:
    optional = {"size_names": workload.size_names, "owners": workload.owners}
    return {
        "version": FORMAT_VERSION,
        "kind": "workload",
        "key": workload.key,
        "signature": workload.signature,
        **{name: value for name, value in optional.items() if value},
        "program": workload.program,
    }


def from_json(line: dict[str, Any]) -> Record | Workload:
    kind = _field(line, "kind", str)
    if kind == "workload":
        return Workload(
            _field(line, "key", str),
            _field(line, "signature", str),
            line.get("program"),
            tuple(map(str, _optional(line, "size_names", list) or ())),
            _optional(line, "owners", dict) or {},
        )
    if kind not in ("trial", "finalist"):
        raise Damaged(f"its kind is {kind!r}")
    hardware = _field(line, "hardware", dict)
    device = Device(*(_field(hardware, *each) for each in Device.__annotations__.items()))
    supersedes = _field(line, "supersedes", list) if kind == "finalist" else []
    return Record(
        _field(line, "workload", str),
        device,
        _field(line, "run", str),
        _trial(line),
        _field(line, "timed_with", dict),
        tuple(map(str, supersedes)),
    )


def _trial(line: dict[str, Any]) -> Trial:
    status, steps = _field(line, "status", str), _field(line, "steps", list)
    latency = float(_field(line, "latency", int | float)) if status == OK else None
    if latency is not None and not 0 < latency < math.inf:
        raise Damaged(f"its latency is {latency}")
    if not all(isinstance(step, list) and step and isinstance(step[0], str) for step in steps):
        raise Damaged("its steps are not a list of steps")
    decisions, elapsed = _field(line, "decisions", dict), _field(line, "elapsed", int | float)
    parts = _optional(line, "parts", dict)
    if not all(isinstance(s, int | float) and 0 < s < math.inf for s in (parts or {}).values()):
        raise Damaged("its parts are not times")
    approximate = bool(line.get("approximate"))
    return Trial(status, latency, decisions, steps, line.get("error"), elapsed, approximate, parts)


def _field(line: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(line.get(name), kind):
        raise Damaged(f"its {name} is missing or of the wrong type")
    return line[name]


def _optional(line: dict[str, Any], name: str, kind: Any) -> Any:
    return None if line.get(name) is None else _field(line, name, kind)
