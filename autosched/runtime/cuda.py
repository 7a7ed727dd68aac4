"""Loading TVM's CUDA runtime, and undoing its switches of the current device."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from autosched.hardware import nvidia


@cache
def load_runtime() -> None:
    """TVM gives up on CUDA unless libcudart is on the system's path; pip's copy is not."""
    if tvm.get_global_func("ffi.Module.load_from_bytes.cuda", allow_missing=True) is None:
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))


def keeping_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """TVM makes the tensors' GPU the thread's current one. With one GPU, that changes nothing."""
    if nvidia.device_count() < 2:
        return function
    driver = nvidia.driver()

    def call(*given: Any) -> Any:
        _, former = driver.cuCtxGetCurrent()
        try:
            return function(*given)
        finally:
            driver.cuCtxSetCurrent(former)

    call.__wrapped__ = function  # type: ignore[attr-defined]
    return call
