"""A compiled function as plain data, which can go from process to process."""

import tempfile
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


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str
    written: bool

    @property
    def bytes(self) -> int:
        return prod(self.shape) * dtypes.size(self.dtype)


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

    def load(self) -> Any:
        """The entry function. This is the first point at which the device is needed."""
        if self.hardware.is_gpu:
            nvidia.driver()
            cuda.load_runtime()
        elif missing := missing_here(self.hardware):
            raise TargetError(f"The kernel is for {self.hardware.name}; this CPU lacks {missing}.")
        else:
            threads.configure()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.ll")
            path.write_text(self.host_code)
            module = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll")
        if self.device_code:
            load_device = tvm.get_global_func("ffi.Module.load_from_bytes.cuda")
            module.import_module(load_device(self.device_code))
        return module["main"]
