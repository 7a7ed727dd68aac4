"""A compiled function as plain data, which can go from process to process."""

import os
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import tvm

from autosched.errors import ArgumentError, TargetError
from autosched.hardware import Hardware, amd, nvidia
from autosched.hardware.targets import missing_here
from autosched.runtime import cuda, threads
from autosched.runtime.workspace import GIVE_BACK, TAKE, workspace_code
from autosched.tir import dtypes
from autosched.tir.symbolic import Coverage

ALIGNMENT = 16
"""Bytes that every argument must be aligned to."""
_HARMLESS_SPILL = 128
PROBE = "autosched.probe"
"""The packed function that a probed binary calls with a part's number as it comes to the part."""


Box = dict[str, tuple[int, int]]
"""The least and the greatest value of some sizes."""


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[Any, ...]
    """Numbers, or `Size`s."""
    dtype: str
    written: bool
    is_scalar: bool = False
    """Whether it is passed as a number."""
    is_size: bool = False
    """Whether that number is the size of its name."""
    updated: bool = field(default=False, compare=False)
    """Whether it is read before it is written."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{'' if self.is_scalar else list(self.shape)}"

    @property
    def bytes(self) -> int:
        return 0 if self.is_scalar else prod(self.shape) * dtypes.size(self.dtype)

    @property
    def is_empty(self) -> bool:
        """Whatever the sizes."""
        return 0 in self.shape

    @property
    def carrier(self) -> str:
        """A launch takes few types of scalar, so the others travel in a wider one."""
        carriers = ("float32", "float64") if dtypes.is_float(self.dtype) else ("int32", "int64")
        return carriers[not dtypes.holds(carriers[0], self.dtype)]


@dataclass(frozen=True)
class Binary:
    parameters: tuple[Parameter, ...]
    hardware: Hardware
    workspace_bytes: int
    """What a call takes while it runs; perhaps a `Size`. A linked binary's are its rows'."""
    host_code: str
    """LLVM IR."""
    source: str
    device_code: bytes = b""
    """A TVM CUDA module that holds a cubin."""
    registers: int = 0
    probes: tuple[int, ...] = ()
    """What it passes to `PROBE`, in order, if its last parameter, a switch, is not zero."""
    entry: str = "main"
    coverage: Coverage | None = None
    """The sizes that it serves, if it has any and is not linked."""
    rows: tuple[tuple[Box, "Binary"], ...] = ()
    """If it is linked: it calls the first of these that is in its box and serves."""
    spilled: int = 0
    """Bytes that its kernels store for want of registers."""

    @property
    def spills(self) -> bool:
        """Whether so many that it is likely to take twice the time of one that does not."""
        return self.spilled > _HARMLESS_SPILL

    @property
    def sizes(self) -> list[str]:
        last = self.rows[-1][1] if self.rows else self
        return list(last.coverage.ranges) if last.coverage else []

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return self.chosen(sizes) is not None

    def chosen(self, sizes: Mapping[str, int]) -> "Binary | None":
        """The binary, linked no further, whose kernels run for these sizes."""
        if missing := [name for name in self.sizes if name not in sizes]:
            raise ArgumentError(f"The size {missing[0]} has no value in {dict(sizes)}.")
        for box, each in self.rows or [({}, self)]:
            inside = all(low <= sizes[name] <= high for name, (low, high) in box.items())
            if inside and (each.coverage is None or each.coverage.holds(sizes)):
                return each
        return None

    def load(self) -> Any:
        """The entry function. This is the first point at which the device is needed."""
        amd.check_runnable(self.hardware)
        if self.hardware.is_gpu:
            nvidia.driver("Export the kernel, or build it again, to run it on a GPU's machine.")
            cuda.load_runtime()
        elif missing := missing_here(self.hardware):
            raise TargetError(f"The kernel is for {self.hardware.name}; this CPU lacks {missing}.")
        else:
            threads.configure()
        entry = self.module()[self.entry]
        return cuda.keeping_device(entry) if self.hardware.is_gpu else entry

    def module(self, for_export: bool = False) -> Any:
        """A TVM module that imports all that it calls. One `for_export` also runs once its
        `export_library` has made one library of it."""
        amd.check_runnable(self.hardware)
        called = {each.entry: each for _, each in self.rows}
        has_workspace = self.hardware.is_gpu and self.workspace_bytes != 0
        siblings = [*called, *(TAKE, GIVE_BACK) * has_workspace] if for_export else []
        module = load_llvm(calling_siblings(self.host_code, siblings))
        if self.device_code:
            load_device = tvm.get_global_func("ffi.Module.load_from_bytes.cuda")
            module.import_module(load_device(self.device_code))
        if has_workspace:
            module.import_module(_shared_module(workspace_code(self.host_code)))
        for each in called.values():
            module.import_module(each.module(for_export))
        return module


def calling_siblings(code: str, names: list[str]) -> str:
    """TVM looks a packed function up in a library's imports, but never in the library itself."""
    added = ["declare i32 @TVMFFIFunctionCreate(ptr, ptr, ptr, ptr)"] * bool(names)
    for name in names:
        finder = f"define internal i32 @__tvm_func_handle_init.{name}"
        code = code.replace(f"{finder}(", f"{finder}.apart(")
        added.append(
            f"declare extern_weak i32 @__tvm_ffi_{name}(ptr, ptr, i32, ptr)\n"
            f"{finder}(ptr %found) {{\n  %missing = icmp eq ptr @__tvm_ffi_{name}, null\n"
            "  br i1 %missing, label %apart, label %together\napart:\n"
            f"  %imported = call i32 @__tvm_func_handle_init.{name}.apart(ptr %found)\n"
            "  ret i32 %imported\ntogether:\n"
            f"  %status = call i32 @TVMFFIFunctionCreate(ptr null, ptr @__tvm_ffi_{name}, "
            "ptr null, ptr %found)\n  ret i32 %status\n}"
        )
    return "\n".join([code, *added])


def sized(content: bytes) -> bytes:
    """As TVM serialises a string."""
    return struct.pack("<Q", len(content)) + content


def load_llvm(code: str) -> Any:
    try:
        with scratch_file() as path:
            Path(path).write_text(code)
            return tvm.get_global_func("ffi.Module.load_from_file.ll")(path, "ll")
    except OSError as error:
        raise TargetError(
            f"The kernel cannot be loaded, as no temporary file can be written: {error}."
        ) from error


_shared_module = cache(load_llvm)


@contextmanager
def scratch_file() -> Iterator[str]:
    """TVM reads and writes code only at a path. One in memory works when the disk is full."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("host.ll")) as file:
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield os.path.join(folder, "host.ll")
