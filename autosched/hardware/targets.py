"""From what a user calls a target to its description."""

import re
from dataclasses import replace
from typing import TypeAlias

from tvm.target import Target

from autosched.errors import TargetError
from autosched.hardware import amd, cpu, nvidia
from autosched.hardware.description import Hardware

TargetLike: TypeAlias = str | Target

_CHOICES = (
    '"cpu", "cuda", "cuda:1", a TVM tag such as "nvidia/nvidia-a100", an architecture such as '
    '"sm_90", "sm_90,sms=114" or "gfx942", or a tvm.target.Target'
)


def describe(target: TargetLike) -> Hardware:
    """Needs a device only for "cuda"."""
    if not isinstance(target, str | Target):
        raise TargetError(f"A target is {_CHOICES}; this one is a {type(target).__name__}.")
    tag = target if isinstance(target, str) else ""
    if isinstance(target, str):
        if target in ("cpu", "llvm"):
            return cpu.describe_cpu(cpu.host_target())
        if (number := _gpu_number(target)) is not None:
            return nvidia.describe_device(number)
        if counted := re.fullmatch(r"(.+),\s*sms=([1-9]\d*)", target):
            if not (described := describe(counted[1])).is_gpu:
                raise TargetError(f"Only a GPU has SMs, so {target!r} is no target.")
            return replace(described, cores=int(counted[2]))
        if target in nvidia.MODELS:
            return nvidia.describe_model(target)
        if re.fullmatch(r"sm_\d+[af]?", target):
            return nvidia.describe_gpu(Target({"kind": "cuda", "arch": target}))
        if target == "rocm" or target.startswith("gfx"):
            return amd.describe_named(target)
        try:
            target = Target(target)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TargetError(f"Unknown target {target!r}. Use {_CHOICES}.") from error
    if target.kind.name == "llvm":
        return cpu.describe_cpu(target)
    if target.kind.name == "cuda":
        return nvidia.describe_gpu(target, tag)
    if target.kind.name == "rocm":
        return amd.describe_gpu(target)
    raise TargetError(f"Targets of kind {target.kind.name!r} are not supported. Use {_CHOICES}.")


def describe_local(target: TargetLike) -> Hardware:
    """The device in this machine that `target` stands for, to measure on."""
    wanted = describe(target)
    if not wanted.is_gpu:
        if missing := missing_here(wanted):
            raise TargetError(f'This processor lacks {missing}, so use target "cpu" to tune here.')
        return wanted
    amd.check_runnable(wanted)
    present = nvidia.describe_device(number := _gpu_number(target) or 0)
    if present.arch != wanted.arch:
        raise TargetError(
            f"The target is {wanted.arch}, but the GPU here is {present.name} ({present.arch}). "
            'Use target "cuda" to tune for it.'
        )
    nvidia.check_shareable(number)
    return present


def _gpu_number(target: TargetLike) -> int | None:
    found = re.fullmatch(r"cuda(?::(\d+))?", target) if isinstance(target, str) else None
    return int(found[1] or 0) if found else None


def missing_here(hardware: Hardware) -> str:
    """The instruction sets of a CPU target that this machine's processor lacks."""
    return ", ".join(sorted(cpu.vector_extensions(hardware) - describe("cpu").features))
