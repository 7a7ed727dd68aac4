"""Which records apply, and which of them is best."""

from collections.abc import Callable, Iterable, Mapping

from autosched.hardware.cpu import takes_schedules_of
from autosched.logs.records import (
    ANY_CPU,
    IMPORTED,
    OK,
    WRONG,
    Device,
    Dispatch,
    Head,
    Record,
    Trial,
)
from autosched.steps import fingerprint
from autosched.tir.relaxations import STRICT, Relaxations


def nearest_device(devices: Iterable[Device], device: Device) -> Device | None:
    """The most similar one whose schedules suit it. Our own times come before imported ones."""

    def distance(each: Device) -> tuple[object, ...]:
        unlike = each.arch != device.arch, each.name.removeprefix(IMPORTED) != device.name
        return each.is_imported, *unlike, abs(each.cores - device.cores), each.name, -each.cores

    return min((each for each in devices if _suits(each, device)), key=distance, default=None)


def _suits(logged: Device, device: Device) -> bool:
    if logged.kind != device.kind:
        return False
    if logged.arch == device.arch or (logged.is_imported and logged.arch == ANY_CPU):
        return True
    return device.kind == "cpu" and takes_schedules_of(device.arch, logged.arch)


def imported_seeds(
    records: Iterable[Record], workload: str, device: Device, count: int = 3
) -> list[Trial]:
    """Each imported device's best, unless this one has timed them itself."""
    records = [each for each in records if each.workload == workload]
    tried = {
        fingerprint(each.trial.steps)
        for each in records
        if each.device == device and not each.trial.decisions
    }
    others = dict.fromkeys(r.device for r in records if r.device.is_imported)
    rankings = (
        best_first(r for r in records if r.device == d) for d in others if _suits(d, device)
    )
    best = {fingerprint(r.trial.steps): r.trial for ranking in rankings for r in ranking[:count]}
    return [trial for key, trial in best.items() if key not in tried]


def records_for(
    records: Iterable[Record],
    workload: str,
    device: Device,
    allowed: Relaxations = STRICT,
) -> list[Record]:
    """Those of the most similar device of the same architecture that has a correct one."""
    usable = [
        record
        for record in records
        if record.workload == workload and allowed.covers(record.trial.needs)
    ]
    nearest = nearest_device({each.device for each in usable if each.trial.status == OK}, device)
    return [] if nearest is None else bearing_on(usable, nearest)


def bearing_on(records: Iterable[Record], device: Device) -> list[Record]:
    return [each for each in records if has_a_say(each.device, each.trial.status, device)]


def has_a_say(tried_on: Device, status: str, device: Device) -> bool:
    """An imported schedule was never checked where it was timed, so any device can refute it."""
    return tried_on == device or (device.is_imported and status == WRONG)


def best_first(records: Iterable[Record], sizes: Mapping[str, int] | None = None) -> list[Record]:
    """The correct records of one workload on one device, at these symbolic sizes if it has any."""
    records = list(records)
    refuted = refuted_by(records)
    correct = [
        record
        for record in records
        if record.trial.status == OK and (record.trial.sizes or {}) == (sizes or {})
    ]
    is_outdated = outdated_among(correct)
    return sorted(
        (r for r in correct if not (refuted and fingerprint(r.trial.steps) in refuted)),
        key=lambda record: (is_outdated(record), record.trial.latency or 0),
    )


def sizes_among(records: Iterable[Record]) -> list[dict[str, int]]:
    """Each set of symbolic sizes that was tried; for a function that has none, an empty one."""
    found = {frozenset((r.trial.sizes or {}).items()): r.trial.sizes or {} for r in records}
    return list(found.values())


def outdated_among(correct: Iterable[Record | Head]) -> Callable[[Record | Head], bool]:
    """Times taken side by side count for more than the ones that they were taken to confirm."""
    confirmed: set[str] = set()
    replaced: set[str] = set()
    for run, supersedes in {(each.run, each.supersedes) for each in correct if each.supersedes}:
        confirmed.update(supersedes)
        replaced.update(set(supersedes) - {run})
    return lambda each: each.run in (replaced if each.supersedes else confirmed)


def refuted_by(records: Iterable[Record]) -> set[str]:
    """The fingerprints of the schedules that were wrong, at whatever sizes."""
    return {fingerprint(each.trial.steps) for each in records if each.trial.status == WRONG}


def dispatch_for(
    dispatches: Iterable[Dispatch], records: Iterable[Record], device: Device, allowed: Relaxations
) -> Dispatch | None:
    """Of one workload's, the nearest device's last that has no schedule which was ever wrong."""
    usable = [each for each in dispatches if allowed.covers(each.needs)]
    nearest = nearest_device({each.device for each in usable}, device)
    refuted = refuted_by(record for record in records if record.device == nearest)
    sound = (
        each
        for each in reversed(usable)
        if each.device == nearest
        and not any(fingerprint(variant["steps"]) in refuted for variant in each.variants)
    )
    return next(sound, None)
