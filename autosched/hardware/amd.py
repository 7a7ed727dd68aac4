"""Describing an AMD GPU from its architecture. Kernels for one are compiled, but never run."""

import json
from typing import NamedTuple

from tvm.target import Target

from autosched.errors import TargetError
from autosched.hardware.description import Hardware
from autosched.hardware.noise import without_rocm_warnings


class _Architecture(NamedTuple):
    matrix_cores: str
    cores: int
    """Of a typical part: compute units, which RDNA3 counts in pairs."""
    lanes: int
    registers: int
    """That a schedule may plan for. LLVM needs some more than the rules reckon."""
    registers_in_lane: int
    """Of each of a core's four schedulers."""
    tile_kib_per_core: int
    cache_mib: int


ARCHITECTURES = {
    "gfx90a": _Architecture("mfma", 104, 64, 256, 512, 64, 8),
    "gfx942": _Architecture("mfma", 304, 64, 256, 512, 64, 256),
    "gfx1100": _Architecture("rdna3", 48, 32, 176, 1536, 128, 96),
    "gfx1101": _Architecture("rdna3", 30, 32, 176, 1536, 128, 64),
    "gfx1102": _Architecture("rdna3", 16, 32, 176, 1024, 128, 32),
}
_MAX_THREADS = 256
"""Without a device to ask, TVM compiles every kernel for blocks of at most this many."""
_TILE_BYTES = 64 << 10


def describe_named(arch: str) -> Hardware:
    with without_rocm_warnings():
        return describe_gpu(Target({"kind": "rocm", "mcpu": _known(arch)}))


def describe_gpu(target: Target) -> Hardware:
    arch = _known(str(target.attrs["mcpu"]))
    about = ARCHITECTURES[arch]
    threads = min(_MAX_THREADS, int(target.attrs["max_threads_per_block"]))
    return Hardware(
        kind="rocm",
        name=arch,
        arch=arch,
        features=frozenset({"rocm", arch, about.matrix_cores}),
        cores=about.cores,
        lanes=about.lanes,
        max_threads=threads,
        threads_per_core=2048,
        register_bytes=4,
        registers=about.registers,
        registers_per_core=4 * about.lanes * about.registers_in_lane,
        tile_bytes=min(_TILE_BYTES, int(target.attrs["max_shared_memory_per_block"])),
        tile_bytes_per_core=about.tile_kib_per_core << 10,
        vector_bytes=16,
        cache_bytes=about.cache_mib << 20,
        bytes_per_cycle=32,
        target_json=json.dumps(json.loads(str(target)) | {"thread_warp_size": about.lanes}),
    )


def check_runnable(hardware: Hardware) -> None:
    if hardware.kind == "rocm":
        raise TargetError(
            f"Kernels for {hardware.name} cannot be run, tuned or exported, since TVM's wheel has "
            "no ROCm runtime. sample, compile and build work, and kernel.source is the assembly."
        ) from None


def _known(arch: str) -> str:
    if arch not in ARCHITECTURES:
        raise TargetError(
            f"{arch} is no AMD architecture that is supported. Use {', '.join(ARCHITECTURES)}."
        )
    return arch
