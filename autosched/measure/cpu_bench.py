"""Checking and timing on the CPU."""

import ctypes
import time
from typing import Any

import tvm

from autosched.hardware import Hardware
from autosched.lowering.host.workspace import MOST_KEPT
from autosched.measure.bench import Bench
from autosched.reference import Bounds, Case, Host
from autosched.runtime.kernel import Kernel
from autosched.tir.symbolic import evaluate


class CpuBench(Bench):
    """Caches stay warm, as they would be for a caller who has just made the inputs."""

    def __init__(self, cases: list[Case], names: list[str], hardware: Hardware) -> None:
        super().__init__(cases, names, Host(), tvm.cpu())

    def _spoil_workspace(self, kernel: Kernel) -> None:
        """The pool gives its blocks of one size in turns, so all of those become NaNs."""
        size = evaluate(kernel._binary.workspace_bytes, self.sizes)
        if not 0 < size <= MOST_KEPT:
            return
        runtime, device = ctypes.CDLL(None), (tvm.cpu().dlpack_device_type(), 0)
        runtime.TVMBackendAllocWorkspace.restype = ctypes.c_void_p
        blocks: list[int] = []
        while len(blocks) == len(set(blocks)):
            blocks.append(runtime.TVMBackendAllocWorkspace(*device, ctypes.c_uint64(size), 1, 8))
            ctypes.memset(blocks[-1], 0xFF, size)
            runtime.TVMBackendFreeWorkspace(*device, ctypes.c_void_p(blocks[-1]))

    def _first_miss(self, got: int, low: int, high: int, count: int, dtype: Any) -> int | None:
        values, *ends = (self._device.read(at, [count], str(dtype)) for at in (got, low, high))
        return Bounds(*ends).first_miss(values)

    def _prepare(self, probes: int) -> None:
        """Nothing is flushed."""

    def _mark(self) -> float:
        return time.perf_counter()

    def _finish(self) -> None:
        """Kernels have ended when they return."""

    def _between(self, start: float, end: float) -> float:
        return max(end - start, 1e-9)
