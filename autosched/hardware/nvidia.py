"""Describing an NVIDIA GPU, from the device or from its architecture."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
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
    88: (12, 100, 1536),
    89: (128, 100, 1536),
    90: (132, 228, 2048),
    100: (148, 228, 2048),
    103: (148, 228, 2048),
    110: (20, 228, 1536),
    120: (128, 100, 1536),
    121: (48, 100, 1536),
}
# What only these have. Kernels for them are compiled for that very architecture, as in sm_90a.
_OWN_FEATURES = {
    90: (),
    100: ("tcgen05", "tcgen05.i8"),
    103: ("tcgen05",),
    110: ("tcgen05", "tcgen05.i8"),
    120: ("sm_120f",),
    121: ("sm_120f",),
}
# The multiprocessors of the parts that TVM has tags for, which do not say.
_TAGGED = {
    "geforce-rtx-2060": 30, "geforce-rtx-2070": 36, "geforce-rtx-2080": 46,
    "geforce-rtx-2080-ti": 68, "geforce-rtx-3060": 28, "geforce-rtx-3070": 46,
    "geforce-rtx-3070-ti": 48, "geforce-rtx-3080": 68, "geforce-rtx-3080-ti": 80,
    "geforce-rtx-3090": 82, "geforce-rtx-3090-ti": 84, "geforce-rtx-5060-ti": 36,
    "jetson-agx-orin-32gb": 14, "jetson-orin-nano": 8, "nvidia-a2": 10, "nvidia-a10g": 80,
    "nvidia-a16": 10, "nvidia-a30": 56, "nvidia-a40": 84, "nvidia-titan-rtx": 72,
    "quadro-rtx-4000": 36, "quadro-rtx-5000": 48, "quadro-rtx-6000": 72, "quadro-rtx-8000": 72,
    "rtx-3000": 30, "rtx-5000": 48, "rtx-a6000": 84, "t1000": 14, "t2000": 16,
}  # fmt: skip
# TVM's tags give the limit on static shared memory; kernels here use the dynamic kind.
_STATIC_SHARED_BYTES = 48 << 10
_OLDEST_DRIVER = 13000
# The parts that TVM has no tag for: the driver's name, architecture, multiprocessors, MiB of L2.
MODELS = {
    "nvidia/nvidia-h100-pcie": ("NVIDIA H100 PCIe", "sm_90a", 114, 50),
    "nvidia/nvidia-h200": ("NVIDIA H200", "sm_90a", 132, 50),
    "nvidia/nvidia-h20": ("NVIDIA H20", "sm_90a", 78, 60),
    "nvidia/nvidia-b200": ("NVIDIA B200", "sm_100a", 148, 126),
    "nvidia/geforce-rtx-5090": ("NVIDIA GeForce RTX 5090", "sm_120a", 170, 96),
}
_OTHER_TARGETS = (
    'Use target "cpu", or, to build without a GPU, name one, such as "nvidia/nvidia-h100".'
)


class NoGpu(TargetError):
    """There is none at all, as opposed to one that cannot be used."""


class Gpu(NamedTuple):
    hardware: Hardware
    identity: str
    memory: int

    @property
    def selector(self) -> str:
        """What CUDA_VISIBLE_DEVICES calls it, whatever the numbering."""
        return f"{'MIG' if ' MIG ' in self.hardware.name else 'GPU'}-{uuid.UUID(self.identity)}"


def driver(way_out: str = _OTHER_TARGETS) -> Any:
    """The CUDA driver's bindings, initialised. Without them, the error ends in `way_out`."""
    try:
        from cuda.bindings import driver as bindings

        (status,), (_, version) = bindings.cuInit(0), bindings.cuDriverGetVersion()
    except (ImportError, RuntimeError) as error:
        raise _no_gpu("the NVIDIA driver is not installed", way_out, NoGpu) from error
    if status != bindings.CUresult.CUDA_SUCCESS:
        kind = NoGpu if status == bindings.CUresult.CUDA_ERROR_NO_DEVICE else TargetError
        raise _no_gpu(f"the driver answers {status.name}", way_out, kind)
    if version < _OLDEST_DRIVER:
        raise _no_gpu(
            f"its driver is for CUDA {version // 1000}.{version % 1000 // 10}, and kernels are "
            "compiled with CUDA 13, which needs driver 580 or later",
            way_out,
        )
    return bindings


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, after its status."""
    status, *values = outcome
    if status != 0:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None


def has_gpu() -> bool:
    try:
        describe_device()
    except TargetError:
        return False
    return True


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount()))


def check_shareable(number: int = 0) -> None:
    """A search has several processes on its GPU."""
    modes = driver().CUcomputemode
    mode = attribute(number, "COMPUTE_MODE")
    if mode == modes.CU_COMPUTEMODE_DEFAULT or attribute(number, "MPS_ENABLED"):
        return
    is_exclusive = mode == modes.CU_COMPUTEMODE_EXCLUSIVE_PROCESS
    raise TargetError(
        f"GPU {number} is in {'exclusive-process' if is_exclusive else 'prohibited'} compute mode, "
        "but a search runs several processes on it. Switch it with `nvidia-smi -c DEFAULT`, start "
        "MPS, or tune on another machine and build from its log."
    )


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
    for number in range(device_count()):
        with suppress(TargetError, RuntimeError):
            described = describe_device(number)
            found.append(Gpu(described, device_identity(number), device_memory(number)))
    return found


def describe_device(number: int = 0) -> Hardware:
    """One of the visible GPUs."""
    cuda, read = driver(), partial(attribute, number)
    if number >= (count := device_count()):
        raise TargetError(f'There is no GPU "cuda:{number}": {count} can be seen, numbered from 0.')
    padded = checked(cuda.cuDeviceGetName(128, checked(cuda.cuDeviceGet(number))))
    name = padded.split(b"\0")[0].decode().strip()
    capability = read("COMPUTE_CAPABILITY_MAJOR") * 10 + read("COMPUTE_CAPABILITY_MINOR")
    if capability < OLDEST:
        raise _no_gpu(f"the {name} is sm_{capability}, and the oldest supported is sm_{OLDEST}")
    return replace(
        describe_gpu(Target({"kind": "cuda", "arch": f"sm_{capability}"})),
        name=name,
        cores=read("MULTIPROCESSOR_COUNT"),
        threads_per_core=read("MAX_THREADS_PER_MULTIPROCESSOR"),
        tile_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        tile_bytes_per_core=read("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        cache_bytes=read("L2_CACHE_SIZE"),
    )


def attribute(number: int, name: str) -> int:
    cuda = driver()
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cuda.cuDeviceGetAttribute(which, checked(cuda.cuDeviceGet(number)))))


def describe_model(tag: str) -> Hardware:
    name, arch, cores, cache_mib = MODELS[tag]
    described = describe_gpu(Target({"kind": "cuda", "arch": arch}))
    return replace(described, name=name, cores=cores, cache_bytes=cache_mib << 20)


def describe_gpu(target: Target, tag: str = "") -> Hardware:
    """A target does not remember the `tag` that it was made from."""
    arch, part = str(target.attrs["arch"]), tag.removeprefix("nvidia/")
    if arch in (f"sm_{capability}" for capability in _OWN_FEATURES):
        target = Target(json.loads(str(target)) | {"arch": (arch := f"{arch}a")})
    parsed = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not parsed or int(parsed[1]) < OLDEST:
        raise TargetError(f"GPU architecture {arch} is not supported: the oldest is sm_{OLDEST}.")
    capability = int(parsed[1])
    older = [generation for generation in _GENERATIONS if generation <= capability]
    cores, shared_kib, threads = _GENERATIONS[max(older)]
    # Code for a whole family, as in sm_100f, lacks what some of its members do.
    own = _OWN_FEATURES.get(capability, ())[: None if arch.endswith("a") else 1]
    # From Ampere on, the system keeps 1 KiB for each block.
    tile_bytes = (shared_kib - (capability >= 80)) << 10
    stated = int(target.attrs.get("max_shared_memory_per_block", _STATIC_SHARED_BYTES))
    return Hardware(
        kind="cuda",
        name=f"sm_{capability}",
        arch=f"sm_{capability}",
        features=frozenset({"cuda", arch, *own, *(f"sm_{generation}" for generation in older)}),
        cores=_TAGGED.get(part, cores),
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


def _no_gpu(
    cause: str, way_out: str = _OTHER_TARGETS, kind: type[TargetError] = TargetError
) -> TargetError:
    return kind(f"No NVIDIA GPU can be used here: {cause}. {way_out}")
