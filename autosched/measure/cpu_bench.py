"""Checking and timing on the CPU."""

import time

import numpy as np

from autosched.hardware import Hardware
from autosched.reference import Case
from autosched.runtime.arguments import as_tensor
from autosched.runtime.binary import Parameter
from autosched.runtime.kernel import Kernel


class CpuBench:
    """Caches stay warm, as they would be for a caller who has just made the inputs."""

    def __init__(self, cases: list[Case], names: list[str], hardware: Hardware) -> None:
        self._cases, self._names = cases, names
        self._arrays = [argument.copy() for argument in cases[0].arguments]
        self._tensors = [
            as_tensor(array, Parameter(name, array.shape, str(array.dtype), True))
            for name, array in zip(names, self._arrays, strict=True)
        ]

    def check(self, kernel: Kernel) -> str | None:
        # The first case goes last, since its data stays in place for timing.
        for case in reversed(self._cases):
            for array, fresh in zip(self._arrays, case.arguments, strict=True):
                np.copyto(array, fresh)
            kernel(*self._tensors)
            for position, bounds in case.bounds.items():
                got = self._arrays[position]
                if (miss := bounds.first_miss(got)) is not None:
                    return bounds.describe(self._names[position], miss, got.flat[miss])
        return None

    def time(self, kernel: Kernel, runs: int) -> list[float]:
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            kernel(*self._tensors)
            times.append(time.perf_counter() - start)
        return times
