"""Indexing an array, without a copy if the indices advance evenly, as a stencil's do."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from autosched.reference.estimates import Array

_WORTH_TRYING = 4096


def gather(array: Array, indices: list[Array]) -> Array:
    """The indices must be in bounds, and each of rank 0 or of the result's rank."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    if np.prod(shape) >= _WORTH_TRYING and array.dtype.isbuiltin == 1:
        steps = [_steps(index, len(shape)) for index in indices]
        if all(each is not None for each in steps):
            corner = array[tuple(slice(index.flat[0], None) for index in indices)]
            strides = np.array(array.strides) @ np.array(steps)
            return as_strided(corner, shape, strides.tolist(), writeable=False)
    return np.asarray(array[tuple(indices)])


def _steps(index: Array, rank: int) -> Array:
    """How far it moves along each axis, or None if that varies."""
    steps = np.zeros(rank, "int64")
    for axis, extent in enumerate(index.shape):
        if extent > 1:
            moves = np.diff(index, axis=axis)
            steps[axis] = moves.flat[0]
            if (moves != steps[axis]).any():
                return None
    return steps
