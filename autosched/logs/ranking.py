"""Which records apply, and which of them is best."""

from collections.abc import Iterable

from autosched.logs.records import OK, Device, Record
from autosched.steps import fingerprint


def records_for(
    records: Iterable[Record],
    workload: str,
    device: Device,
    approximate: bool = False,
) -> list[Record]:
    """Those of the most similar device of the same architecture that has a correct one."""
    groups: dict[Device, list[Record]] = {}
    for record in records:
        allowed = approximate or not record.trial.approximate
        if record.workload == workload and record.device[:2] == device[:2] and allowed:
            groups.setdefault(record.device, []).append(record)
    usable = [each for each, group in groups.items() if any(r.trial.status == OK for r in group)]
    nearest = min(
        usable,
        key=lambda each: (each.name != device.name, abs(each.cores - device.cores), each.name),
        default=None,
    )
    return [] if nearest is None else groups[nearest]


def best_first(records: Iterable[Record]) -> list[Record]:
    """The correct records of one workload on one device.

    Times taken side by side count for more than the ones that they were taken to confirm.
    """
    records = list(records)
    confirmed: set[str] = set()
    replaced: set[str] = set()
    for record in records:
        if record.trial.status == OK:
            confirmed.update(record.supersedes)
            replaced.update(set(record.supersedes) - {record.run})
    refuted = {fingerprint(r.trial.steps) for r in records if r.trial.status == "wrong_result"}

    def rank(record: Record) -> tuple[bool, float]:
        outdated = record.run in (replaced if record.supersedes else confirmed)
        return outdated, record.trial.latency or 0

    correct = (record for record in records if record.trial.status == OK)
    return sorted(
        (r for r in correct if not (refuted and fingerprint(r.trial.steps) in refuted)), key=rank
    )
