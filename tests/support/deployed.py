"""A program that runs exported libraries. It never imports autosched, nor TVM unless told to.

It reads pickles of a path, a name and arrays, and answers each with the arrays or an error's text.
"""

import ctypes
import pickle
import sys

import numpy as np
import tvm_ffi

sys.modules["autosched"] = None
if "tvm" in sys.argv:
    import tvm  # noqa: F401
else:
    sys.modules["tvm"] = None


def as_tensor(array):
    """NumPy cannot export bfloat16, so that type's code is written into the capsule."""
    if array.dtype.name != "bfloat16":
        return tvm_ffi.from_dlpack(array)
    capsule = array.view(np.uint16).__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    ctypes.c_uint8.from_address(pointer(capsule, b"dltensor") + 20).value = 4
    return tvm_ffi.from_dlpack(capsule)


def on_the_cpu(function, arrays):
    function(*map(as_tensor, arrays))
    return arrays


def on_a_gpu(function, arrays):
    import torch

    tensors = [torch.from_numpy(each).cuda() for each in arrays]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        function(*tensors)
        return [each.cpu().numpy() for each in tensors]


run = on_the_cpu if sys.argv[1] == "cpu" else on_a_gpu
while sys.stdin.buffer.peek(1):
    path, name, arrays = pickle.load(sys.stdin.buffer)
    try:
        answer = run(tvm_ffi.load_module(path)[name], [np.array(each) for each in arrays])
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
