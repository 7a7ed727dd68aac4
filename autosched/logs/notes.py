"""Lines beside the trials, such as a model's launches or a comparison with PyTorch.

Format 1 has no kind of line for them, and its readers call an unknown kind damaged. So each is the
`program` of a workload that has no trials, which they pass over and keep.
"""

from collections.abc import Iterator, Mapping

from autosched.logs.encoding import key_of
from autosched.logs.files import LogPath, LogWriter
from autosched.logs.reading import read_log, tuned_workloads
from autosched.logs.records import Device
from autosched.logs.schema import Damaged, device_from_json
from autosched.logs.workload import Workload


def add_model(log: LogPath, device: Device, launches: Mapping[str, int]) -> None:
    """How often one run launches each workload, by key. A log that knows is left alone."""
    program = {"launches": dict(launches), "hardware": device._asdict()}
    key = key_of(["model", sorted(launches.items()), list(device)])
    if key not in read_log(log, [key]).workloads:
        LogWriter(log, device).append(Workload(key, "model", program))


def models_in(log: LogPath) -> Iterator[tuple[Device, dict[str, int]]]:
    for workload in tuned_workloads(log):
        launches = (device := noted_on(workload)) and workload.program.get("launches")
        counts = launches.values() if isinstance(launches, dict) else ()
        if device and counts and all(type(n) is int and 0 < n < 2**63 for n in counts):
            yield device, workload.program["launches"]


def noted_on(workload: Workload) -> Device | None:
    """None unless its line is a note."""
    try:
        return device_from_json(workload.program) if isinstance(workload.program, dict) else None
    except Damaged:
        return None
