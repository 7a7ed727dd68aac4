"""Describing a CPU."""

import ctypes
import json
import os
from functools import cache

import psutil
import tvm
from tvm.target import Target, codegen

from autosched.hardware import cgroups
from autosched.hardware.description import Hardware

REQUEST_TILES = (158, 0x1023, 18)
"""The system call with which a process asks Linux for AMX's registers: arch_prctl,
ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA."""
_EXTENSIONS = ("avx", "amx", "fma", "dotprod", "i8mm")
_FAMILIES = ("sse", "avx", "amx", "fma", "neon", "sve", "dotprod", "i8mm")
_TRIPLES = ("x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu")


def usable_processors() -> int:
    """Logical processors that this process may run on, and that a container's quota keeps busy."""
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([allowed, *cgroups.processor_limits()])


def kernel_threads() -> int:
    """Threads that a CPU kernel runs on: as the environment says, or one a physical core."""
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(variable, "")
        if setting.isdigit() and int(setting) > 0:
            return int(setting)
    return min(usable_processors(), psutil.cpu_count(logical=False) or usable_processors())


def available_memory() -> int:
    """Bytes, within the limit of a container if this is one."""
    return min([int(psutil.virtual_memory().available), *cgroups.memory_left()])


@cache
def host_target() -> Target:
    """The processor's model, corrected by what it reports: a virtual machine may hide an
    extension, the system may refuse one, and LLVM may not know the model."""
    triple, processor = codegen.llvm_get_system_triple(), codegen.llvm_get_system_cpu()
    model = {"kind": "llvm", "mtriple": str(triple), "mcpu": str(processor)}
    assumed = set(map(str, codegen.llvm_get_cpu_features(Target(model))))
    reported = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    usable = {str(name): bool(int(has)) for name, has in reported.items()}
    if usable.get("amx-tile") and ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST_TILES)):
        usable |= {name: False for name in usable if name.startswith("amx")}
    # Taking one away takes those that build on it, so the additions come first.
    changes = sorted(
        f"{'+' if has else '-'}{name}"
        for name, has in usable.items()
        if name.startswith(_EXTENSIONS) and has != (name in assumed)
    )
    return Target(model | {"mattr": changes} if changes else model)


def vector_extensions(hardware: Hardware) -> set[str]:
    """Those that its kernels may use. AMD's own additions are never generated."""
    return {name for name in hardware.features - {"sse4a"} if name.startswith(_FAMILIES)}


@cache
def describe_processor(arch: str, cores: int = 1) -> Hardware | None:
    """By LLVM's name for it."""
    for triple in _TRIPLES:
        family = {"kind": "llvm", "mtriple": triple, "num-cores": cores}
        if arch in codegen.llvm_get_cpu_archlist(Target(family)):
            return describe_cpu(Target(family | {"mcpu": arch}))
    return None


@cache
def takes_schedules_of(arch: str, other: str) -> bool:
    """Whether it has vectors as wide as the other's, and all the other's instructions on them."""
    own = describe_cpu(host_target())
    mine, theirs = own if arch == own.arch else describe_processor(arch), describe_processor(other)
    if mine is None or theirs is None or "generic" in (arch, other):
        return False
    return mine.vector_bytes == theirs.vector_bytes and vector_extensions(theirs) <= mine.features


def describe_cpu(target: Target) -> Hardware:
    features = frozenset(str(name) for name in codegen.llvm_get_cpu_features(target))
    register_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if features & {"avx512f", "neon"} else 16
    arch = str(target.attrs.get("mcpu", "generic"))
    second_level = 2 << 20 if "avx512fp16" in features else 1 << 20 if registers == 32 else 1 << 19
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
        tile_bytes_per_core=second_level,
        vector_bytes=register_bytes,
        cache_bytes=32 << 20,
        bytes_per_cycle=8,
        target_json=json.dumps(json.loads(str(target))),
    )
