"""A compiled function as plain data, which can go from process to process."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import tvm

from autosched import dtypes
from autosched.errors import TargetError
from autosched.hardware import Hardware, nvidia
from autosched.hardware.targets import missing_here
from autosched.runtime import cuda, threads

ALIGNMENT = 16
"""Bytes that every argument must be aligned to."""
PROBE = "autosched.probe"
"""The packed function that a probed binary calls with a part's number as it comes to the part."""


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str
    written: bool
    is_scalar: bool = False
    """Whether it is passed as a number."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{'' if self.is_scalar else list(self.shape)}"

    @property
    def bytes(self) -> int:
        return 0 if self.is_scalar else prod(self.shape) * dtypes.size(self.dtype)


@dataclass(frozen=True)
class Binary:
    parameters: tuple[Parameter, ...]
    hardware: Hardware
    workspace_bytes: int
    """If not zero, the function takes a pointer to so much memory after its parameters."""
    host_code: str
    """LLVM IR."""
    source: str
    device_code: bytes = b""
    """A TVM CUDA module that holds a cubin."""
    registers: int = 0
    probes: tuple[int, ...] = ()
    """What it passes to `PROBE`, in order, if its last parameter, a switch, is not zero."""

    def load(self) -> Any:
        """The entry function. This is the first point at which the device is needed."""
        if self.hardware.is_gpu:
            nvidia.driver()
            cuda.load_runtime()
        elif missing := missing_here(self.hardware):
            raise TargetError(f"The kernel is for {self.hardware.name}; this CPU lacks {missing}.")
        else:
            threads.configure()
        try:
            with _scratch_file() as path:
                Path(path).write_text(self.host_code)
                module = tvm.get_global_func("ffi.Module.load_from_file.ll")(path, "ll")
        except OSError as error:
            raise TargetError(
                f"The kernel cannot be loaded, as no temporary file can be written: {error}."
            ) from error
        if self.device_code:
            load_device = tvm.get_global_func("ffi.Module.load_from_bytes.cuda")
            module.import_module(load_device(self.device_code))
        return module["main"]


@contextmanager
def _scratch_file() -> Iterator[str]:
    """TVM reads LLVM IR only from a path. One in memory works when the disk is full."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("host.ll")) as file:
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield os.path.join(folder, "host.ll")
