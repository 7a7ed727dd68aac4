"""Checking and timing on the CPU."""

import ctypes
import time
from typing import Any

import numpy as np
import tvm

from autosched.hardware import Hardware
from autosched.measure.bench import Bench
from autosched.reference import Bounds, Case

_ALIGNMENT = 256


class CpuBench(Bench):
    """Caches stay warm, as they would be for a caller who has just made the inputs."""

    def __init__(self, cases: list[Case], names: list[str], hardware: Hardware) -> None:
        self._owned: list[Any] = []
        super().__init__(cases, names, tvm.cpu())

    def _allocate(self, size: int) -> int:
        return -(-self._hold(np.empty(size + _ALIGNMENT, "uint8")) // _ALIGNMENT) * _ALIGNMENT

    def _hold(self, array: Any) -> int:
        self._owned.append(array)
        return int(array.ctypes.data)

    def _copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def _read(self, address: int, dtype: Any) -> Any:
        return _array_at(address, 1, dtype)[0]

    def _first_miss(self, got: int, low: int, high: int, count: int, dtype: Any) -> int | None:
        values, *ends = (_array_at(address, count, dtype) for address in (got, low, high))
        return Bounds(*ends).first_miss(values)

    def _prepare(self, probes: int) -> None:
        """Nothing is flushed."""

    def _mark(self) -> float:
        return time.perf_counter()

    def _finish(self) -> None:
        """Kernels have ended when they return."""

    def _between(self, start: float, end: float) -> float:
        return max(end - start, 1e-9)


def _array_at(address: int, count: int, dtype: Any) -> Any:
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)
