"""Kernels that keep what they have made of their constant arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from autosched.errors import ArgumentError
from autosched.hardware import nvidia
from autosched.runtime import arguments, cuda
from autosched.runtime.binary import Binary, Parameter
from autosched.runtime.kernel import Kernel
from autosched.runtime.library import Unit
from autosched.tir import dtypes

_CACHE_LINE_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class PreparedBinary(Binary):
    """After the caller's arguments, it takes the tensors that `prepare` writes."""

    prepare: Binary
    """Takes the sources, then those tensors."""
    sources: tuple[int, ...]
    """The positions of the constant arguments that they are made from."""
    given: int
    """The caller's arguments."""
    join: Callable[["PreparedBinary"], list[Binary]]
    """Compiles an entry that prepares on every call, and gives it with the two that it calls."""


class _Prepared(NamedTuple):
    sources: list[Any]
    """Held, so that no other array can come to lie at their addresses."""
    addresses: list[int]
    tensors: list[Any]


class PreparedKernel(Kernel):
    """Prepares on the first call, and again whenever a constant argument is another array."""

    def __init__(self, binary: PreparedBinary, tuned: bool = False) -> None:
        super().__init__(binary, tuned)
        self._sources, self._given = binary.sources, binary.given
        self._prepare = Kernel(binary.prepare)
        self._made = binary.prepare.parameters[len(binary.sources) :]
        every = binary.parameters
        self._parameters = every[: binary.given] + every[binary.given + len(self._made) :]
        self._kept: dict[Any, _Prepared] = {}
        self._joined = partial(binary.join, binary)

    def _unit(self) -> Unit:
        """A library cannot keep its caller's arrays alive, so it prepares on every call."""
        whole, *halves = self._joined()
        return Unit.of(whole, halves)

    def __repr__(self) -> str:
        listed = ", ".join(map(str, self._parameters))
        return f"<Kernel({listed}) for {self._binary.hardware.name}>"

    def __call__(self, *arrays: Any) -> None:
        self._call_keeping(self._kept, arrays)

    def _call_keeping(
        self, kept: dict[Any, _Prepared], arrays: tuple[Any, ...], key: Any = None
    ) -> None:
        """A caller with several sets of constants keeps what is made of each under its own key."""
        arguments.check_count(self._parameters, arrays)
        sources = [arguments.as_tensor(arrays[n], self._parameters[n]) for n in self._sources]
        # Another thread may replace it meanwhile.
        prepared = kept.get(key)
        if prepared is None or prepared.addresses != [each.data_ptr() for each in sources]:
            prepared = kept[key] = self._prepare_from(arrays, sources)
        super().__call__(*arrays[: self._given], *prepared.tensors, *arrays[self._given :])

    def _load(self) -> None:
        super()._load()
        self._prepare._load()

    def _prepare_from(self, arrays: tuple[Any, ...], sources: list[Any]) -> _Prepared:
        hardware, device = self._binary.hardware, sources[0].device
        arguments.diagnose(replace(self._binary, parameters=self._parameters), arrays)
        stream = arguments.current_stream(arrays, device) if hardware.is_gpu else 0
        if stream and _is_captured(stream):
            raise ArgumentError(
                "Constant arguments cannot be packed while a CUDA graph is being captured. "
                "Call the kernel with them once before."
            )
        self._kept.clear()
        tensors = [_allocate(each, device) for each in self._made]
        if hardware.is_gpu:
            with tvm_ffi.use_raw_stream(device, stream):
                self._prepare(*sources, *tensors)
            # Later calls may come on other streams.
            cuda.keeping_device(device.sync)(stream)
        else:
            self._prepare(*sources, *tensors)
        return _Prepared(sources, [each.data_ptr() for each in sources], tensors)


def kernel_of(binary: Binary, tuned: bool = False) -> Kernel:
    return (
        PreparedKernel(binary, tuned)
        if isinstance(binary, PreparedBinary)
        else Kernel(binary, tuned)
    )


def forget_constants(kernel: Kernel) -> None:
    """For a caller that has changed them in place after all."""
    if isinstance(kernel, PreparedKernel):
        kernel._kept.clear()


def _is_captured(stream: int) -> bool:
    driver = nvidia.driver()
    status = nvidia.checked(driver.cuStreamIsCapturing(stream))
    return bool(status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def _allocate(parameter: Parameter, device: Any) -> Any:
    if device.type != "cpu":
        cuda.load_runtime()
        return cuda.keeping_device(tvm.runtime.empty)(parameter.shape, parameter.dtype, device)
    # NumPy asks for huge pages, which spare the TLB.
    memory = np.empty(parameter.bytes + _CACHE_LINE_BYTES, "uint8")
    aligned = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][: parameter.bytes]
    array = aligned.view(dtypes.as_numpy(parameter.dtype)).reshape(parameter.shape)
    return arguments.as_tensor(array, parameter)
