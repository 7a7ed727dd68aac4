"""Kernels that were compiled apart, as modules that a Relax build imports."""

from typing import Any

from tvm import tirx

from autosched.hardware import Hardware, nvidia
from autosched.lowering.binary import ENTRY
from autosched.runtime import cuda, threads
from autosched.runtime.kernel import Kernel


def named(func: tirx.PrimFunc, symbol: str) -> tirx.PrimFunc:
    """An exported model is one library, in which each kernel needs symbols of its own."""
    return func.with_attr(ENTRY, symbol)


def prepare(hardware: Hardware) -> None:
    """TVM holds a cubin only in its CUDA runtime, which needs the driver."""
    if hardware.is_gpu:
        nvidia.driver("ApplyLog needs one even for a named target, so run it on a GPU's machine.")
        cuda.load_runtime()
    else:
        threads.configure()


def as_module(kernel: Kernel) -> Any:
    return kernel._binary.module(for_export=True)
