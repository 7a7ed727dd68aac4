"""Refusing tensors that are too large, before any time is spent on them."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from autosched.errors import WorkloadError
from autosched.hardware import Hardware, cpu, nvidia
from autosched.measure.cuda_device import CudaDevice
from autosched.reference import Host, Leeway
from autosched.reference.cases import device_for
from autosched.reference.evaluation import Evaluator
from autosched.runtime.binary import Parameter

_CONTEXT_BYTES = 1 << 30
_SPARE_BYTES = 4 << 30


class Room(NamedTuple):
    """The bytes of one device, those that are free on its machine, and the devices there."""

    device: int
    host: int
    devices: int = 1


def room_here(hardware: Hardware, gpus: Sequence[nvidia.Gpu] = ()) -> Room:
    host = cpu.available_memory()
    if gpus:
        return Room(min(gpu.memory for gpu in gpus), host, len(gpus))
    return Room(nvidia.device_memory() if hardware.is_gpu else host, host)


def is_short_of_memory() -> bool:
    return cpu.available_memory() < _SPARE_BYTES


def check_room(
    func: tirx.PrimFunc,
    parameters: Sequence[Parameter],
    hardware: Hardware,
    elsewhere: Room | None = None,
) -> None:
    """What it counts is the least that a search needs: two cases, and no workspace."""
    room, whose = elsewhere or room_here(hardware), "a node's" if elsewhere else "this machine's"
    arguments = sum(each.bytes for each in parameters)
    # A float has two bounds; an integer is usually exact.
    bounds = sum(each.bytes * (1 + ("float" in each.dtype)) for each in parameters if each.written)
    bench = 3 * arguments + 5 * bounds // 2
    device = device_for(func, CudaDevice(hardware) if hardware.is_gpu else Host())
    reference = 2 * (arguments + bounds) + Evaluator(func, Leeway(), device).peak_bytes()
    if hardware.is_gpu:
        on_device = max(bench, reference * device.is_gpu)
        _require(on_device, room.device, f"of the memory of the {hardware.name}", arguments)
    needed = 0 if device.is_gpu else max(reference, bench * (not hardware.is_gpu))
    _require(needed, room.host, f"of {whose} free memory", arguments)


def runners_that_fit(argument_bytes: int, room: Room) -> int:
    """In half the device's memory, each with its cases and a context of its own."""
    each = 10 * argument_bytes + _CONTEXT_BYTES
    return max(
        1, min(room.device // 2 // each, room.host // room.devices // 2 // _CONTEXT_BYTES, 24)
    )


def _require(needed: int, present: int, of_what: str, arguments: int) -> None:
    if needed > present:
        raise WorkloadError(
            f"The tensors are too large: the arguments take {arguments / 1e9:,.1f} GB, and "
            f"checking kernels takes {needed / 1e9:,.1f} GB {of_what}, which is "
            f"{present / 1e9:,.1f} GB. Tune a smaller slice, or use autosched.build, which "
            "allocates nothing."
        )
