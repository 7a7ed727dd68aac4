"""Describing an NVIDIA GPU, from the device or from its architecture."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from tvm.target import Target

from autosched.errors import TargetError
from autosched.hardware.description import Hardware

OLDEST = 75
# Capability: multiprocessors of a typical part, KiB of shared memory in one, its threads.
_GENERATIONS = {
    75: (40, 64, 1024),
    80: (108, 164, 2048),
    86: (72, 100, 1536),
    87: (16, 164, 1536),
    89: (128, 100, 1536),
    90: (132, 228, 2048),
    100: (148, 228, 2048),
    120: (128, 100, 1536),
}
# TVM's tags give the limit on static shared memory; kernels here use the dynamic kind.
_STATIC_SHARED_BYTES = 48 << 10


class Gpu(NamedTuple):
    hardware: Hardware
    identity: str
    memory: int

    @property
    def selector(self) -> str:
        """What CUDA_VISIBLE_DEVICES calls it, whatever the numbering."""
        return f"{'MIG' if ' MIG ' in self.hardware.name else 'GPU'}-{uuid.UUID(self.identity)}"


def driver() -> Any:
    """The CUDA driver's bindings, initialised."""
    try:
        from cuda.bindings import driver as bindings

        (status,) = bindings.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise _no_gpu("the NVIDIA driver is not installed") from error
    if status != bindings.CUresult.CUDA_SUCCESS:
        raise _no_gpu(f"the driver answers {status.name}")
    return bindings


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, after its status."""
    status, *values = outcome
    if status != 0:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None


def has_gpu() -> bool:
    try:
        driver()
    except TargetError:
        return False
    return True


@cache
def device_identity(number: int = 0) -> str:
    """The same for a GPU in every process, however they number it."""
    cuda = driver()
    return bytes(checked(cuda.cuDeviceGetUuid(checked(cuda.cuDeviceGet(number)))).bytes).hex()


def device_memory(number: int = 0) -> int:
    """In bytes."""
    cuda = driver()
    return int(checked(cuda.cuDeviceTotalMem(checked(cuda.cuDeviceGet(number)))))


def visible_gpus() -> list[Gpu]:
    """Except those that are too old, or do not answer."""
    found = []
    for number in range(checked(driver().cuDeviceGetCount())):
        with suppress(TargetError, RuntimeError):
            described = describe_device(number)
            found.append(Gpu(described, device_identity(number), device_memory(number)))
    return found


def describe_device(number: int = 0) -> Hardware:
    """One of the visible GPUs."""
    cuda = driver()
    device = checked(cuda.cuDeviceGet(number))

    def read(name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cuda.cuDeviceGetAttribute(attribute, device)))

    capability = read("COMPUTE_CAPABILITY_MAJOR") * 10 + read("COMPUTE_CAPABILITY_MINOR")
    arch = f"sm_{capability}a" if capability == 90 else f"sm_{capability}"
    return replace(
        describe_gpu(Target({"kind": "cuda", "arch": arch})),
        name=checked(cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode().strip(),
        cores=read("MULTIPROCESSOR_COUNT"),
        threads_per_core=read("MAX_THREADS_PER_MULTIPROCESSOR"),
        tile_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        tile_bytes_per_core=read("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        cache_bytes=read("L2_CACHE_SIZE"),
    )


def describe_gpu(target: Target) -> Hardware:
    arch = str(target.attrs["arch"])
    parsed = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not parsed or int(parsed[1]) < OLDEST:
        raise TargetError(f"GPU architecture {arch} is not supported: the oldest is sm_{OLDEST}.")
    capability = int(parsed[1])
    older = [generation for generation in _GENERATIONS if generation <= capability]
    cores, shared_kib, threads = _GENERATIONS[max(older)]
    # From Ampere on, the system keeps 1 KiB for each block.
    tile_bytes = (shared_kib - (capability >= 80)) << 10
    stated = int(target.attrs.get("max_shared_memory_per_block", _STATIC_SHARED_BYTES))
    return Hardware(
        kind="cuda",
        name=f"sm_{capability}",
        arch=f"sm_{capability}",
        features=frozenset({"cuda", arch, *(f"sm_{generation}" for generation in older)}),
        cores=cores,
        lanes=32,
        max_threads=int(target.attrs.get("max_threads_per_block", 1024)),
        threads_per_core=threads,
        register_bytes=4,
        registers=255,
        registers_per_core=65536,
        tile_bytes=tile_bytes if stated == _STATIC_SHARED_BYTES else min(stated, tile_bytes),
        tile_bytes_per_core=shared_kib << 10,
        vector_bytes=16,
        cache_bytes=int(target.attrs.get("l2_cache_size_bytes", 4 << 20)),
        bytes_per_cycle=48,
        target_json=json.dumps(json.loads(str(target))),
    )


def _no_gpu(cause: str) -> TargetError:
    return TargetError(
        f'No NVIDIA GPU can be used here: {cause}. Use target "cpu", or, to build without a GPU, '
        'name one, such as "nvidia/nvidia-h100".'
    )
