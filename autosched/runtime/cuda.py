"""What a GPU kernel needs around its launch: TVM's CUDA runtime, and workspace."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from autosched.hardware.nvidia import checked, driver


@cache
def load_runtime() -> None:
    """TVM gives up on CUDA unless libcudart is on the system's path; pip's copy is not."""
    if tvm.get_global_func("ffi.Module.load_from_bytes.cuda", allow_missing=True) is None:
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))


@cache
def _context_and_pool(index: int) -> tuple[Any, Any, Any]:
    cuda = driver()
    context = checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index))))
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    pool = checked(cuda.cuMemPoolCreate(properties))
    # By default a pool hands its memory back at every synchronisation.
    keep = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    checked(cuda.cuMemPoolSetAttribute(pool, keep, cuda.cuuint64_t(2**64 - 1)))
    return cuda, context, pool


@contextmanager
def workspace(size: int, index: int, stream: int) -> Iterator[int]:
    """Memory that belongs to the work put on a stream meanwhile, so calls never share any."""
    cuda, context, pool = _context_and_pool(index)
    checked(cuda.cuCtxPushCurrent(context))
    try:
        pointer = checked(cuda.cuMemAllocFromPoolAsync(size, pool, stream))
        try:
            yield int(pointer)
        finally:
            cuda.cuMemFreeAsync(pointer, stream)
    finally:
        cuda.cuCtxPopCurrent()
