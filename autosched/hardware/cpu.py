"""Describing a CPU."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil
from tvm.target import Target, codegen

from autosched.hardware.description import Hardware


def usable_processors() -> int:
    """Logical processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def kernel_threads() -> int:
    """Threads that a CPU kernel runs on: as the environment says, or one a physical core."""
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(variable, "")
        if setting.isdigit() and int(setting) > 0:
            return int(setting)
    return min(usable_processors(), psutil.cpu_count(logical=False) or usable_processors())


def available_memory() -> int:
    """Bytes, within the limit of a container if this is one."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def host_target() -> Target:
    triple, processor = codegen.llvm_get_system_triple(), codegen.llvm_get_system_cpu()
    return Target({"kind": "llvm", "mtriple": str(triple), "mcpu": str(processor)})


def describe_cpu(target: Target) -> Hardware:
    features = frozenset(str(name) for name in codegen.llvm_get_cpu_features(target))
    register_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if features & {"avx512f", "neon"} else 16
    arch = str(target.attrs.get("mcpu", "generic"))
    return Hardware(
        kind="cpu",
        name=arch,
        arch=arch,
        features=features | {"cpu"},
        cores=int(target.attrs.get("num-cores", 0)) or kernel_threads(),
        lanes=1,
        max_threads=1,
        threads_per_core=1,
        register_bytes=register_bytes,
        registers=registers,
        registers_per_core=registers,
        # Tiles may overflow the second-level cache somewhat; the search finds how far.
        tile_bytes=2 << 20,
        tile_bytes_per_core=2 << 20,
        vector_bytes=register_bytes,
        cache_bytes=32 << 20,
        bytes_per_cycle=8,
        target_json=json.dumps(json.loads(str(target))),
    )
