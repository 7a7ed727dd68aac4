"""Reading a binary's device code, which is serialised as TVM's CUDA module is."""

import struct
from io import BytesIO
from typing import NamedTuple

from autosched.errors import TargetError

_SIDES = {"blockIdx": "xyz", "threadIdx": "XYZ", "clusterCtaIdx": "abc"}
_LAUNCH_LETTERS = {"tirx.use_dyn_shared_memory": "s"} | {
    f"{kind}.{axis}": letter
    for kind, letters in _SIDES.items()
    for axis, letter in zip("xyz", letters, strict=True)
}
_DEPENDENT, _COOPERATIVE = "tirx.use_programtic_dependent_launch", "tirx.use_cooperative_launch"
_FLOAT = 2
"""DLPack's code."""


class GpuKernel(NamedTuple):
    """As native/library.h has it."""

    name: str
    arguments: str
    is_dependent: bool
    is_cooperative: bool


def read_device_code(content: bytes) -> tuple[bytes, list[GpuKernel]]:
    """The cubin, and how each of its kernels is launched."""
    stream = BytesIO(content)

    def count() -> int:
        return int(struct.unpack("<Q", stream.read(8))[0])

    def string() -> bytes:
        return stream.read(count())

    def kernel() -> GpuKernel:
        _key, name = string(), string().decode()
        types = list(struct.iter_unpack("<BBH", stream.read(4 * count())))
        tags = [string().decode() for _ in range(count())]
        are_maps = [each for (each,) in struct.iter_unpack("<i", stream.read(4 * count()))]
        if unknown := set(tags) - {*_LAUNCH_LETTERS, _DEPENDENT, _COOPERATIVE}:
            raise TargetError(f"A kernel that is launched with {min(unknown)} cannot be exported.")
        own = (
            "m" if is_map else "w" if bits == 64 else "f" if code == _FLOAT else "i"
            for (code, bits, _), is_map in zip(types, are_maps or [0] * len(types), strict=True)
        )
        letters = "".join([*own, *(_LAUNCH_LETTERS.get(tag, "") for tag in tags)])
        return GpuKernel(name, letters, _DEPENDENT in tags, _COOPERATIVE in tags)

    _format = string()
    kernels = [kernel() for _ in range(count())]
    return string(), kernels
