"""Facts about element types, which are named as TVM names them."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np


@cache
def as_numpy(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def size(dtype: str) -> int:
    """Bytes an element."""
    return as_numpy(dtype).itemsize


@cache
def bits(dtype: str) -> int:
    """Of an element. Those of fewer than eight exist only as fields of a word."""
    if size(dtype) > 1 or dtype == "bool":
        return 8 * size(dtype)
    return int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(as_numpy(dtype)).bits)


def values_by_code(dtype: str) -> Any:
    """What each pattern of a dtype's bits stands for, if it has eight at most."""
    return np.arange(1 << bits(dtype), dtype="uint8").view(as_numpy(dtype)).astype("float64")


def is_float(dtype: str) -> bool:
    return "float" in dtype


def precision(dtype: str) -> int:
    """Bits in a float's significand, the hidden one included."""
    return int(ml_dtypes.finfo(as_numpy(dtype)).nmant) + 1


@cache
def limits(dtype: str) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype == "bool":
        return 0, 1
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(as_numpy(dtype)).max)
        return -largest, largest
    info = ml_dtypes.iinfo(as_numpy(dtype))
    return int(info.min), int(info.max)


@cache
def holds(wide: str, narrow: str) -> bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    (low, high), (narrow_low, narrow_high) = limits(wide), limits(narrow)
    if not low <= narrow_low <= narrow_high <= high:
        return False
    if not is_float(wide):
        return not is_float(narrow)
    if is_float(narrow):
        return precision(wide) >= precision(narrow)
    return max(narrow_high, -narrow_low) <= 2 ** precision(wide)


def is_small_float(dtype: str) -> bool:
    return is_float(dtype) and size(dtype) <= 2
