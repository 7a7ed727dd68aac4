"""The callable that a user gets."""

import os
from typing import Any, Self

import tvm
import tvm_ffi

from autosched.hardware import amd
from autosched.runtime import arguments, threads
from autosched.runtime.binary import Binary
from autosched.runtime.library import Unit, write_library

_PASSED_AS_THEY_ARE = ("float32", "float64", "int64")
"""Scalars that need neither rounding nor a check of their range."""


class Kernel:
    """A compiled function. Call it with the function's arguments in order, outputs included."""

    def __init__(self, binary: Binary, tuned: bool = False) -> None:
        self._binary, self._tuned = binary, tuned
        self._tuned_on: str | None = None
        self._entry: Any = None
        self._direct: set[type] = set()
        """Types of array that TVM takes as they are, with the right stream."""
        self._may_be_negated: set[type] = set()
        parameters = list(enumerate(binary.parameters))
        self._first_tensor = next(n for n, each in parameters if not each.is_scalar)
        self._empty = [n for n, each in parameters if each.is_empty]
        """TVM would refuse the strides that libraries give these, so they are checked here."""
        self._needs_no_help = not self._empty and all(
            each.dtype in _PASSED_AS_THEY_ARE or each.is_size
            for each in binary.parameters
            if each.is_scalar
        )

    @property
    def source(self) -> str:
        """CUDA C++ for an NVIDIA GPU, assembly for an AMD one, LLVM IR for a CPU."""
        return self._binary.source

    @property
    def tuned(self) -> bool:
        """Whether its schedule came from a log."""
        return self._tuned

    @property
    def tuned_on(self) -> str | None:
        """The device whose record `build` took, which may be a sibling of the target."""
        return self._tuned_on

    def _from(self, device: Any) -> Self:
        self._tuned_on = device.label
        return self

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a shared library whose function "main" runs this with tvm_ffi alone."""
        write_library({"main": self._unit()}, path)

    def _unit(self) -> Unit:
        return Unit.of(self._binary)

    def __repr__(self) -> str:
        listed = ", ".join(map(str, self._binary.parameters))
        return f"<Kernel({listed}) for {self._binary.hardware.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads its code anew."""
        return type(self), (self._binary, self._tuned), {"_tuned_on": self._tuned_on}

    def __call__(self, *arrays: Any) -> None:
        # The compiled code checks its arguments; Python looks only to explain a refusal.
        try:
            if arrays and self._direct.issuperset(map(type, arrays)):
                for each in arrays:
                    if type(each) in self._may_be_negated and each.is_neg():
                        arguments.diagnose(self._binary, arrays)
                self._entry(*arrays)
            else:
                self._call_viewed(arrays)
        except (TypeError, ValueError, BufferError, RuntimeError, OverflowError):
            amd.check_runnable(self._binary.hardware)
            arguments.diagnose(self._binary, arrays)
            if not (self._binary.sizes and any(0 in getattr(x, "shape", ()) for x in arrays)):
                raise
            self._call_viewed(arrays, replacing_empty=True)

    def _load(self) -> None:
        self._entry = self._binary.load()
        if not self._binary.hardware.is_gpu:
            threads.keep_callable(self, "_entry")

    def _call_viewed(self, arrays: tuple[Any, ...], replacing_empty: bool = False) -> None:
        binary = self._binary
        arguments.check_count(binary.parameters, arrays)
        tensors = list(map(arguments.as_argument, arrays, binary.parameters))
        if self._entry is None or self._empty:
            arguments.diagnose(binary, arrays)
        if self._entry is None:
            self._load()
        device = tensors[self._first_tensor].device
        for n, each in enumerate(tensors if replacing_empty else ()):
            if 0 in getattr(each, "shape", ()):
                tensors[n] = tvm.runtime.empty(each.shape, str(each.dtype), device)
        for position in self._empty:
            tensors[position] = None
        if self._needs_no_help:
            self._may_be_negated.update(type(x) for x in arrays if hasattr(x, "is_neg"))
            self._direct.update(filter(_is_native, map(type, arrays)))
        if device.type == "cpu":
            self._entry(*tensors)
            return
        with tvm_ffi.use_raw_stream(device, arguments.current_stream(arrays, device)):
            self._entry(*tensors)


def _is_native(kind: type) -> bool:
    is_tensor = issubclass(kind, tvm_ffi.Tensor) or hasattr(kind, "__dlpack_c_exchange_api__")
    return is_tensor or kind in (int, float)
