"""A workload's records, grouped as `show` and `report` list and count them."""

from collections.abc import Iterator
from typing import NamedTuple

from autosched.logs.ranking import bearing_on, best_first, sizes_among
from autosched.logs.reading import Log
from autosched.logs.records import Device, Trial


class LoggedSearch(NamedTuple):
    """What was measured of one workload on one device, at one set of sizes."""

    sizes: dict[str, int]
    trials: list[Trial]
    finalists: list[Trial]
    """The best trials, timed again. A pruned log may have nothing else."""
    winner: Trial | None


def searches_on(device: Device, log: Log) -> Iterator[LoggedSearch]:
    """From the smallest sizes up. The `log` holds one workload."""
    own = [each for each in log.records if each.device == device]
    bearing = bearing_on(log.records, device)
    for sizes in sorted(sizes_among(own), key=lambda each: list(each.values())):
        records = [each for each in own if (each.trial.sizes or {}) == sizes]
        yield LoggedSearch(
            sizes,
            [each.trial for each in records if not each.supersedes],
            [each.trial for each in records if each.supersedes],
            next((each.trial for each in best_first(bearing, sizes)), None),
        )
