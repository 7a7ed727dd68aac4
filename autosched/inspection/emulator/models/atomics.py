"""What CUDA's atomics do. Lanes take their turns from the last to the first."""

import numpy as np

from autosched.inspection.emulator.machine import Array, Pointer, Warp
from autosched.inspection.emulator.models import Models
from autosched.tir import dtypes

_OPERATIONS = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def combine(operation: str, dtype: str, warp: Warp, place: Pointer, *values: Array) -> None:
    place.read(dtype, len(values), warp.active, min(16, len(values) * dtypes.size(dtype)))
    memory = place.memory[: place.memory.size // dtypes.size(dtype) * dtypes.size(dtype)]
    first = np.broadcast_to(place.offset, warp.lanes)[warp.active][::-1] // dtypes.size(dtype)
    for number, value in enumerate(values):
        terms = np.broadcast_to(value, warp.lanes)[warp.active][::-1].astype(dtype)
        _OPERATIONS[operation].at(memory.view(dtype), first + number, terms)


def ticket(warp: Warp, counter: Pointer) -> Array:
    before = counter.read("int32")[:, 0]
    combine("add", "int32", warp, counter, 1)
    return before + (np.cumsum(warp.active[::-1])[::-1] - 1).astype("int32")


INSTRUCTIONS: Models = {r"atomic_([a-z]+)_(\w+)x\d+(?:_shared)?": combine, r"atomic_ticket": ticket}
