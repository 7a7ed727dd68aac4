"""Which records apply, and which of them is best."""

from collections.abc import Callable, Iterable, Mapping

from autosched.logs.records import OK, WRONG, Device, Dispatch, Head, Record
from autosched.steps import fingerprint


def nearest_device(devices: Iterable[Device], device: Device) -> Device | None:
    """The most similar one of the same architecture."""

    def distance(each: Device) -> tuple[object, ...]:
        apart = abs(each.cores - device.cores)
        return each.is_imported, each.name != device.name, apart, each.name, -each.cores

    return min((each for each in devices if each[:2] == device[:2]), key=distance, default=None)


def records_for(
    records: Iterable[Record],
    workload: str,
    device: Device,
    approximate: bool = False,
) -> list[Record]:
    """Those of the most similar device of the same architecture that has a correct one."""
    allowed = [
        record
        for record in records
        if record.workload == workload and (approximate or not record.trial.approximate)
    ]
    nearest = nearest_device({each.device for each in allowed if each.trial.status == OK}, device)
    return [record for record in allowed if record.device == nearest]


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
    dispatches: Iterable[Dispatch], records: Iterable[Record], device: Device, approximate: bool
) -> Dispatch | None:
    """Of one workload's, the nearest device's last that has no schedule which was ever wrong."""
    allowed = [each for each in dispatches if approximate or not each.approximate]
    nearest = nearest_device({each.device for each in allowed}, device)
    refuted = refuted_by(record for record in records if record.device == nearest)
    sound = (
        each
        for each in reversed(allowed)
        if each.device == nearest
        and not any(fingerprint(variant["steps"]) in refuted for variant in each.variants)
    )
    return next(sound, None)
