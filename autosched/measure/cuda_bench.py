"""Checking and timing on a GPU. Results are compared there, so only a verdict comes back."""

import ctypes
from typing import Any

import numpy as np
import tvm

from autosched import dtypes
from autosched.errors import WorkloadError
from autosched.hardware import Hardware
from autosched.hardware.nvidia import checked, driver
from autosched.lowering.nvrtc import compile_cuda
from autosched.measure.bench import Bench
from autosched.reference import Case
from autosched.runtime.cuda import load_runtime

# Elements are compared as integers that are ordered as their values are, whatever their dtype.
COMPARE_SOURCE = """
typedef unsigned long long bits;
__device__ bits read(const void* array, bits at, int size) {
  if (size == 1) return ((const unsigned char*)array)[at];
  if (size == 2) return ((const unsigned short*)array)[at];
  return size == 4 ? ((const unsigned*)array)[at] : ((const bits*)array)[at];
}
extern "C" __global__ void first_miss(const void* got, const void* low, const void* high,
    bits count, bits size, bits is_signed, bits largest_float, bits* first) {
  bits sign = 1ull << (8 * size - 1);
  auto ordered = [=](bits x) {
    if (largest_float) return x & sign ? sign - (x ^ sign) : sign + x;
    return is_signed ? x ^ sign : x;
  };
  for (bits at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    bits least = read(low, at, size), value = ordered(read(got, at, size));
    if (largest_float && (least & ~sign) > largest_float) continue;
    if (value < ordered(least) || value > ordered(read(high, at, size))) {
      atomicMin(first, at);
      return;
    }
  }
}
"""
_NO_MISS = 2**64 - 1
_LEAST_FLUSH_BYTES = 256 << 20
"""Clearing this much also keeps the GPU busy until the kernel's launch has been queued."""


class CudaBench(Bench):
    def __init__(self, cases: list[Case], names: list[str], hardware: Hardware) -> None:
        self._cuda = cuda = driver()
        load_runtime()
        checked(
            cuda.cuCtxSetCurrent(
                checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(0))))
            )
        )
        self._flush_bytes = max(_LEAST_FLUSH_BYTES, 2 * hardware.cache_bytes)
        self._flush = self._allocate(self._flush_bytes)
        self._verdict = self._allocate(8)
        cubin = compile_cuda(COMPARE_SOURCE, hardware.arch).code
        module = checked(cuda.cuModuleLoadData(cubin))
        self._compare = checked(cuda.cuModuleGetFunction(module, b"first_miss"))
        self._events: list[Any] = []
        self._recorded = 0
        super().__init__(cases, names, tvm.cuda(0))

    def _allocate(self, size: int) -> int:
        status, pointer = self._cuda.cuMemAlloc(max(size, 1))
        if status == self._cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise WorkloadError(
                "The arguments and their expected results do not fit in the GPU's free memory. "
                "Free some, or tune a smaller slice."
            )
        return int(checked((status, pointer)))

    def _hold(self, array: Any) -> int:
        pointer = self._allocate(array.nbytes)
        if array.nbytes:
            checked(self._cuda.cuMemcpyHtoD(pointer, array.ctypes.data, array.nbytes))
        return pointer

    def _copy(self, to: int, source: int, size: int) -> None:
        checked(self._cuda.cuMemcpyDtoDAsync(to, source, size, 0))

    def _read(self, address: int, dtype: Any) -> Any:
        element = np.empty(1, dtype)
        checked(self._cuda.cuMemcpyDtoH(element.ctypes.data, address, element.nbytes))
        return element[0]

    def _first_miss(self, got: int, low: int, high: int, count: int, dtype: Any) -> int | None:
        cuda = self._cuda
        checked(cuda.cuMemsetD8Async(self._verdict, 0xFF, 8, 0))
        values = (got, low, high, count, dtype.itemsize, *_ordering(dtype), self._verdict)
        arguments = values, (ctypes.c_uint64,) * len(values)
        checked(cuda.cuLaunchKernel(self._compare, 1024, 1, 1, 256, 1, 1, 0, 0, arguments, 0))
        miss = int(self._read(self._verdict, np.dtype("uint64")))
        return None if miss == _NO_MISS else miss

    def _prepare(self, probes: int) -> None:
        while len(self._events) < self._recorded + probes + 2:
            self._events.append(checked(self._cuda.cuEventCreate(0)))
        # The host must stay ahead of the GPU, and each probe holds it up.
        for _ in range(1 + probes):
            checked(self._cuda.cuMemsetD32Async(self._flush, 0, self._flush_bytes // 4, 0))

    def _mark(self) -> Any:
        event = self._events[self._recorded]
        self._recorded += 1
        checked(self._cuda.cuEventRecord(event, 0))
        return event

    def _finish(self) -> None:
        self._recorded = 0
        checked(self._cuda.cuCtxSynchronize())

    def _between(self, start: Any, end: Any) -> float:
        return max(float(checked(self._cuda.cuEventElapsedTime(start, end))), 1e-6) / 1000


def _ordering(dtype: Any) -> tuple[int, int]:
    """Whether it is a signed integer, and for a float the largest bits that are not NaN."""
    if not dtypes.is_float(str(dtype)):
        return int(dtype.kind == "i"), 0
    with np.errstate(all="ignore"):
        ends = np.array([dtypes.limits(str(dtype))[1], np.inf]).astype(dtype)
    return 0, int(ends[ends == ends].view(f"uint{8 * dtype.itemsize}").max())
