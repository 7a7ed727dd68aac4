"""A program that runs exported libraries, and never imports autosched.

It reads pickles of a path and arrays, and answers each with the arrays or an error's text.
"""

import ctypes
import pickle
import sys
from pathlib import Path

import tvm

sys.modules["autosched"] = None
device = tvm.device(sys.argv[1])
if sys.argv[1] == "cuda" and not tvm.runtime.enabled("cuda"):
    from cuda import pathfinder

    pathfinder.load_nvidia_dynamic_lib("cudart")
    ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))

while sys.stdin.buffer.peek(1):
    path, arrays = pickle.load(sys.stdin.buffer)
    try:
        tensors = [tvm.runtime.tensor(each, device) for each in arrays]
        (library := tvm.runtime.load_module(path))["main"](*tensors)
        answer = [each.numpy() for each in tensors]
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
