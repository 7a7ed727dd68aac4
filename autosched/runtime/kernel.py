"""The callable that a user gets."""

import ctypes
from typing import Any

import numpy as np
import tvm_ffi

from autosched.runtime import arguments, cuda
from autosched.runtime.binary import Binary


class Kernel:
    """A compiled function. Call it with the function's arguments in order, outputs included."""

    def __init__(self, binary: Binary, tuned: bool = False) -> None:
        self._binary, self._tuned = binary, tuned
        self._entry: Any = None
        self._direct: set[type] = set()
        """Types of array that TVM takes as they are, with the right stream."""

    @property
    def source(self) -> str:
        """CUDA C++ for a GPU, LLVM IR for a CPU."""
        return self._binary.source

    @property
    def tuned(self) -> bool:
        """Whether its schedule came from a log."""
        return self._tuned

    def __repr__(self) -> str:
        listed = (f"{p.name}: {p.dtype}{list(p.shape)}" for p in self._binary.parameters)
        return f"<Kernel({', '.join(listed)}) for {self._binary.hardware.name}>"

    def __call__(self, *arrays: Any) -> None:
        # The compiled code checks its arguments; Python looks only to explain a refusal.
        try:
            if arrays and self._direct.issuperset(map(type, arrays)):
                self._entry(*arrays)
            else:
                self._call_viewed(arrays)
        except (TypeError, ValueError, BufferError, RuntimeError):
            arguments.diagnose(self._binary.parameters, arrays, self._binary.hardware.kind)
            raise

    def _load(self) -> None:
        self._entry = self._binary.load()

    def _call_viewed(self, arrays: tuple[Any, ...]) -> None:
        binary = self._binary
        arguments.check_count(binary.parameters, arrays)
        tensors = list(map(arguments.as_tensor, arrays, binary.parameters))
        if self._entry is None:
            arguments.diagnose(binary.parameters, tensors, binary.hardware.kind)
            self._load()
        size, device = binary.workspace_bytes, tensors[0].device
        if not size:
            self._direct.update(filter(_is_native, map(type, arrays)))
        if device.type == "cpu":
            workspace = np.empty(size + _HOST_ALIGNMENT, np.uint8) if size else None
            self._entry(*tensors, *([] if workspace is None else [_aligned(workspace)]))
            return
        stream = arguments.current_stream(arrays, device)
        with tvm_ffi.use_raw_stream(device, stream):
            if not size:
                self._entry(*tensors)
                return
            with cuda.workspace(size, device.index, stream) as pointer:
                self._entry(*tensors, ctypes.c_void_p(pointer))


_HOST_ALIGNMENT = 256


def _aligned(memory: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(-(-memory.ctypes.data // _HOST_ALIGNMENT) * _HOST_ALIGNMENT)


def _is_native(kind: type) -> bool:
    return issubclass(kind, tvm_ffi.Tensor) or hasattr(kind, "__dlpack_c_exchange_api__")
