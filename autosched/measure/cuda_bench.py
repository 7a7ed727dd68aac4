"""Checking and timing on a GPU. Results are compared there, so only a verdict comes back."""

from functools import cache
from typing import Any

import numpy as np
import tvm

from autosched.hardware import Hardware
from autosched.hardware.nvidia import checked
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.measure.bench import Bench
from autosched.measure.cuda_device import CudaDevice
from autosched.reference import Case
from autosched.runtime.kernel import Kernel
from autosched.tir import dtypes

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
  auto is_nan = [=](bits x) { return largest_float && (x & ~sign) > largest_float; };
  for (bits at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    bits least = read(low, at, size), most = read(high, at, size), value = read(got, at, size);
    if (is_nan(least) || (is_nan(value) && ordered(least) > ordered(most))) continue;
    if (ordered(value) < ordered(least) || ordered(value) > ordered(most)) {
      atomicMin(first, at);
      return;
    }
  }
}
"""
_NO_MISS = 2**64 - 1
_LEAST_FLUSH_BYTES = 256 << 20
"""Clearing this much also keeps the GPU busy until the kernel's launch has been queued."""


@cache
def compare_cubin(arch: str) -> bytes:
    return compile_cuda(COMPARE_SOURCE, arch).code


class CudaBench(Bench):
    def __init__(
        self,
        cases: list[Case],
        names: list[str],
        hardware: Hardware,
        device: CudaDevice | None = None,
    ) -> None:
        self._gpu = device = device or CudaDevice(hardware)
        self._cuda = device.cuda
        self._flush = device.empty([max(_LEAST_FLUSH_BYTES, 2 * hardware.cache_bytes)], "uint8")
        self._verdict = device.empty([1], "uint64")
        self._compare = device.function(compare_cubin(hardware.arch), "first_miss")
        self._events: list[Any] = []
        self._recorded = 0
        super().__init__(cases, names, device, tvm.cuda(0))

    def _spoil_workspace(self, kernel: Kernel) -> None:
        """A stream's memory is the kernel's own to take, so it stays as it is."""

    def _first_miss(self, got: int, low: int, high: int, count: int, dtype: Any) -> int | None:
        checked(self._cuda.cuMemsetD8Async(self._verdict.address, 0xFF, 8, 0))
        self._compare_all(got, low, high, count, dtype)
        (miss,) = self._gpu.download(self._verdict).tolist()
        return None if miss == _NO_MISS else int(miss)

    def _compare_all(self, got: int, low: int, high: int, count: int, dtype: Any) -> None:
        values = got, low, high, count, dtype.itemsize, *_ordering(dtype), self._verdict.address
        self._gpu.start(self._compare, 1024, 256, *values)

    def _prepare(self, probes: int) -> None:
        while len(self._events) < self._recorded + probes + 2:
            self._events.append(checked(self._cuda.cuEventCreate(0)))
        # The host must stay ahead of the GPU, and each probe holds it up.
        for _ in range(1 + probes):
            checked(self._cuda.cuMemsetD32Async(self._flush.address, 0, self._flush.size // 4, 0))
        if len(self._stand_ins) > 1:
            # Reading leaves the cache clean, as a model's weights do. A dirty line costs a write.
            flush = self._flush.address
            self._compare_all(flush, flush, flush, self._flush.size // 8, np.dtype("uint64"))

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
