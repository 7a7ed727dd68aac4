"""Refusing tensors that are too large, before any time is spent on them."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from autosched.errors import WorkloadError
from autosched.hardware import Hardware, cpu, nvidia
from autosched.reference.evaluation import Evaluator
from autosched.reference.sliced import sliced_evaluator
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
    """What it counts is the least that a search needs: one case, and no workspace."""
    room, whose = elsewhere or room_here(hardware), "a node's" if elsewhere else "this machine's"
    arguments = sum(each.bytes for each in parameters)
    # A float has two bounds; an integer is usually exact.
    bounds = sum(each.bytes * (1 + ("float" in each.dtype)) for each in parameters if each.written)
    bench = 2 * arguments + bounds
    whole = Evaluator(func, tf32=False)
    reference = arguments + (sliced_evaluator(whole) or whole).peak_bytes()
    if hardware.is_gpu:
        _require(bench, room.device, f"of the memory of the {hardware.name}", arguments)
    needed = reference if hardware.is_gpu else max(reference, bench)
    _require(needed, room.host, f"of {whose} free memory", arguments)


def runners_that_fit(argument_bytes: int, room: Room) -> int:
    """In half the device's memory, each with two cases and a context of its own."""
    each = 6 * argument_bytes + _CONTEXT_BYTES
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
