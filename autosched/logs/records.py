"""What the lines of a log stand for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autosched.hardware import Hardware
from autosched.logs.workload import Workload
from autosched.tir.relaxations import Relaxations

OK = "ok"
WRONG = "wrong_result"
IMPORTED = "MetaSchedule on "
"""Begins the name of the device of imported records, whose timer is not ours."""
ANY_CPU = "generic"
"""The architecture of a target that names no processor."""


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
    sizes: dict[str, int] | None = None
    """If the function has symbolic sizes, those at which it was tried."""
    predicted: float | None = None
    """Seconds, as the cost model expected before the trial."""
    nondeterministic: bool = False
    """Whether it needs `deterministic=False`."""

    @property
    def needs(self) -> Relaxations:
        return Relaxations(self.approximate, self.nondeterministic)


class Device(NamedTuple):
    """Times are compared only between records whose devices are equal."""

    kind: str
    arch: str
    name: str
    cores: int

    @classmethod
    def of(cls, hardware: Hardware) -> "Device":
        return cls(hardware.kind, hardware.arch, hardware.name, hardware.cores)

    @property
    def is_imported(self) -> bool:
        return self.name.startswith(IMPORTED)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.cores} {'SMs' if self.kind == 'cuda' else 'cores'}"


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


@dataclass(frozen=True)
class Dispatch:
    """Which schedule serves which sizes, for a function whose sizes are symbolic."""

    workload: str
    device: Device
    run: str
    shapes: dict[str, Any]
    """What each size was tuned for."""
    variants: list[dict[str, Any]] = field(repr=False)
    """Each has its `steps`, and the sizes `at` which they were tuned."""
    table: list[list[Any]]
    """Each row is the lowest and highest value of some sizes, and the number of a variant."""
    approximate: bool = False
    """Whether it needs `tf32=True`."""
    nondeterministic: bool = False
    """Whether it needs `deterministic=False`."""

    @property
    def needs(self) -> Relaxations:
        return Relaxations(self.approximate, self.nondeterministic)


Entry = Record | Workload | Dispatch


class Head(NamedTuple):
    """All that ranks a trial but its latency and steps. Most trials of a run share one."""

    workload: str
    device: Device
    run: str
    supersedes: tuple[str, ...]
    status: str
    sizes: frozenset[tuple[str, int]]
    needs: Relaxations

    @classmethod
    def of(cls, record: Record) -> "Head":
        trial, origin = record.trial, (record.workload, record.device, record.run)
        sizes = frozenset((trial.sizes or {}).items())
        return cls(*origin, record.supersedes, trial.status, sizes, trial.needs)
