"""Loading TVM's CUDA runtime."""

import ctypes
from functools import cache
from pathlib import Path

import tvm


@cache
def load_runtime() -> None:
    """TVM gives up on CUDA unless libcudart is on the system's path; pip's copy is not."""
    if tvm.get_global_func("ffi.Module.load_from_bytes.cuda", allow_missing=True) is None:
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
