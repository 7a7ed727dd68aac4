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
from autosched.reference import Case
from autosched.runtime.cuda import load_runtime
from autosched.runtime.kernel import Kernel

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


class CudaBench:
    def __init__(self, cases: list[Case], names: list[str], hardware: Hardware) -> None:
        self._cuda = cuda = driver()
        load_runtime()
        checked(
            cuda.cuCtxSetCurrent(
                checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(0))))
            )
        )
        self._cases, self._names = cases, names
        self._flush_bytes = max(_LEAST_FLUSH_BYTES, 2 * hardware.cache_bytes)
        self._flush = self._allocate(self._flush_bytes)
        self._verdict = self._allocate(8)
        self._fresh = [[self._upload(each) for each in case.arguments] for case in cases]
        self._bounds = [
            {n: [self._upload(end) for end in bounds] for n, bounds in case.bounds.items()}
            for case in cases
        ]
        self._tensors = [
            tvm.runtime.empty(each.shape, str(each.dtype), tvm.cuda(0))
            for each in cases[0].arguments
        ]
        cubin = compile_cuda(COMPARE_SOURCE, hardware.arch).code
        module = checked(cuda.cuModuleLoadData(cubin))
        self._compare = checked(cuda.cuModuleGetFunction(module, b"first_miss"))
        self._events: list[tuple[Any, Any]] = []

    def check(self, kernel: Kernel) -> str | None:
        # The first case goes last, since its data stays in place for timing.
        for number, case in reversed(list(enumerate(self._cases))):
            for tensor, fresh, array in zip(
                self._tensors, self._fresh[number], case.arguments, strict=True
            ):
                checked(
                    self._cuda.cuMemcpyDtoDAsync(tensor.data_ptr() or 0, fresh, array.nbytes, 0)
                )
            kernel(*self._tensors)
            for position, bounds in case.bounds.items():
                got = self._tensors[position].data_ptr() or 0
                miss = self._first_miss(got, self._bounds[number][position], bounds.low)
                if miss != _NO_MISS:
                    value = self._download(got + miss * bounds.low.itemsize, bounds.low.dtype)
                    return bounds.describe(self._names[position], miss, value)
        return None

    def time(self, kernel: Kernel, runs: int) -> list[float]:
        cuda = self._cuda
        while len(self._events) < runs:
            self._events.append((checked(cuda.cuEventCreate(0)), checked(cuda.cuEventCreate(0))))
        for start, end in self._events[:runs]:
            checked(cuda.cuMemsetD32Async(self._flush, 0, self._flush_bytes // 4, 0))
            checked(cuda.cuEventRecord(start, 0))
            kernel(*self._tensors)
            checked(cuda.cuEventRecord(end, 0))
        checked(cuda.cuCtxSynchronize())
        milliseconds = (checked(cuda.cuEventElapsedTime(*pair)) for pair in self._events[:runs])
        return [max(each, 1e-6) / 1000 for each in milliseconds]

    def _first_miss(self, got: int, bounds: list[int], like: Any) -> int:
        cuda = self._cuda
        checked(cuda.cuMemsetD8Async(self._verdict, 0xFF, 8, 0))
        values = (got, *bounds, like.size, like.itemsize, *_ordering(like.dtype), self._verdict)
        arguments = values, (ctypes.c_uint64,) * len(values)
        checked(cuda.cuLaunchKernel(self._compare, 1024, 1, 1, 256, 1, 1, 0, 0, arguments, 0))
        return int(self._download(self._verdict, np.dtype("uint64")))

    def _allocate(self, size: int) -> int:
        status, pointer = self._cuda.cuMemAlloc(max(size, 1))
        if status == self._cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise WorkloadError("The arguments and their expected results do not fit on the GPU.")
        return int(checked((status, pointer)))

    def _upload(self, array: Any) -> int:
        pointer = self._allocate(array.nbytes)
        checked(self._cuda.cuMemcpyHtoD(pointer, array.ctypes.data, array.nbytes))
        return pointer

    def _download(self, pointer: int, dtype: Any) -> Any:
        element = np.empty(1, dtype)
        checked(self._cuda.cuMemcpyDtoH(element.ctypes.data, pointer, element.nbytes))
        return element[0]


def _ordering(dtype: Any) -> tuple[int, int]:
    """Whether it is a signed integer, and for a float the largest bits that are not NaN."""
    if not dtypes.is_float(str(dtype)):
        return int(dtype.kind == "i"), 0
    with np.errstate(all="ignore"):
        ends = np.array([dtypes.limits(str(dtype))[1], np.inf]).astype(dtype)
    return 0, int(ends[ends == ends].view(f"uint{8 * dtype.itemsize}").max())
