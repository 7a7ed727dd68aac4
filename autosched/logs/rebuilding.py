"""From a record back to its function and target, with nothing at hand but the log."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tvm import tirx

from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.errors import TargetError
from autosched.hardware import Hardware, describe
from autosched.hardware.cpu import describe_processor
from autosched.logs.records import ANY_CPU, Device
from autosched.logs.workload import Workload


def hardware_for(device: Device) -> Hardware:
    """This machine's if it is of that architecture, or else a description to compile for."""
    with suppress(TargetError):
        here = describe("cpu" if device.kind == "cpu" else "cuda")
        if here.kind == device.kind and device.arch in (here.arch, ANY_CPU):
            return here
    if device.kind == "cuda" and re.fullmatch(r"sm_\d+", device.arch):
        return replace(describe(device.arch), cores=max(1, device.cores))
    if device.kind == "cpu" and (named := describe_processor(device.arch, max(1, device.cores))):
        return named
    raise TargetError(f"No target is known for {device.kind} {device.arch}.")


def function_at(workload: Workload, sizes: Mapping[str, int]) -> tirx.PrimFunc:
    func = accept(workload.function(), symbolic=bool(sizes))
    return specialise(func, named(workload, sizes))


def named(workload: Workload, sizes: Mapping[str, int]) -> dict[str, int]:
    """Under the workload's names. One of the same key may have had others, in the same order."""
    if set(sizes) == set(workload.size_names):
        return dict(sizes)
    return dict(zip(workload.size_names, sizes.values(), strict=False))
