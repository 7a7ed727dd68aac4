"""Arrays beside memory that must not be touched."""

import ctypes
import mmap

import numpy as np

from autosched.runtime.binary import ALIGNMENT

_FENCE = 1 << 20


def fenced(array, at_the_end=True):
    """A copy that ends, or else starts, where memory does, as nearly as its alignment allows."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * _FENCE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + _FENCE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), _FENCE, 0) == 0
    offset = _FENCE + (size - array.nbytes) // ALIGNMENT * ALIGNMENT * at_the_end
    copy = np.frombuffer(memory, array.dtype, array.size, offset)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)
