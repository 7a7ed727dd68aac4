"""The time of a region's kernels beside that of PyTorch's own operators, logged as a note."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autosched.logs.encoding import key_of
from autosched.logs.files import LogPath, LogWriter
from autosched.logs.reading import read_log
from autosched.logs.records import Device
from autosched.logs.schema import is_time
from autosched.logs.workload import Workload


class Comparison(NamedTuple):
    """In seconds."""

    kernels: float
    pytorch: float | None
    """None if it ran out of memory."""

    @property
    def pytorch_wins(self) -> bool:
        return self.pytorch is not None and self.pytorch < self.kernels


def comparison_key(region: Sequence[Any], device: Device) -> str:
    """`region` is JSON that holds all on which the times depend."""
    return key_of(["comparison", list(region), list(device)])


def add_comparison(log: LogPath, key: str, name: str, device: Device, times: Comparison) -> None:
    program = {"comparison": times._asdict(), "hardware": device._asdict()}
    LogWriter(log, device).append(Workload(key, name, program))


def logged_comparison(log: LogPath, key: str) -> Comparison | None:
    workload = read_log(log, [key]).workloads.get(key)
    match workload and workload.program:
        case {"comparison": {"kernels": kernels, "pytorch": pytorch}}:
            if is_time(kernels) and (pytorch is None or is_time(pytorch)):
                return Comparison(kernels, pytorch)
    return None
