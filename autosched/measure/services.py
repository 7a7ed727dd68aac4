"""The objects that workers hold."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering import compile_function
from autosched.measure.cpu_bench import CpuBench
from autosched.measure.cuda_bench import CudaBench
from autosched.reference import Case, make_cases
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.steps import Step, apply_steps

_TIMING_SECONDS = 0.02
_LONG_SECONDS = 0.5
_HOPELESS = 1.5
"""A candidate this many times slower than the best is timed only briefly."""


@dataclass(frozen=True)
class Job:
    func: tirx.PrimFunc
    hardware: Hardware
    intrinsics: Mapping[str, Intrinsic]
    seed: int
    tf32: bool = False


class Bench(Protocol):
    """A device, with the cases loaded on it."""

    def check(self, kernel: Kernel) -> str | None:
        """Run every case from fresh arguments, and describe the first wrong element."""

    def time(self, kernel: Kernel, runs: int) -> list[float]: ...


class Builder:
    def __init__(self, _: None, job: Job) -> None:
        self._job = job
        os.nice(10)  # The runner and the search must not queue behind compilers.

    def build(self, steps: Sequence[Step]) -> Binary:
        func = apply_steps(self._job.func, steps).mod["main"]
        return compile_function(func, self._job.hardware, self._job.intrinsics)


def compute_cases(_: None, job: Job) -> list[Case]:
    return make_cases(job.func, job.seed, job.tf32)


class Runner:
    """Forked from the process that computed the cases, so that losing one is cheap."""

    def __init__(self, cases: list[Case], job: Job) -> None:
        names = [str(param.name) for param in job.func.params]
        self._bench: Bench = (CudaBench if job.hardware.is_gpu else CpuBench)(
            cases, names, job.hardware
        )
        self._kernels: list[Kernel] = []

    def load(self, binaries: Sequence[Binary]) -> None:
        self._kernels = [Kernel(binary) for binary in binaries]
        for kernel in self._kernels:
            kernel._load()

    def measure(self, best: float) -> float | str:
        """The latency of the one loaded kernel, or what is wrong with its result."""
        (kernel,) = self._kernels
        if wrong := self._bench.check(kernel):
            return wrong
        times = self._bench.time(kernel, 1)
        if times[0] > _LONG_SECONDS:
            return times[0]
        if times[0] > _HOPELESS * best:
            times += self._bench.time(kernel, 1 if times[0] < _TIMING_SECONDS else 0)
            if min(times) > _HOPELESS * best:
                return min(times)
        times += self._bench.time(kernel, _runs_within(_TIMING_SECONDS, times[0], least=2))
        # A race may show only now and then, so a contender is checked twice.
        return self._bench.check(kernel) or statistics.median(times)

    def compare(self, seconds: float) -> list[float | str]:
        """Time the loaded kernels in turns, so that drift affects them alike; then check them."""
        deadline = time.monotonic() + seconds
        times = [self._bench.time(kernel, 1) for kernel in self._kernels]
        share = seconds / len(self._kernels) / 8
        while time.monotonic() < deadline:
            for kernel, taken in zip(self._kernels, times, strict=True):
                taken += self._bench.time(kernel, _runs_within(share, taken[0], least=1))
        return [
            self._bench.check(kernel) or statistics.median(taken)
            for kernel, taken in zip(self._kernels, times, strict=True)
        ]


def _runs_within(seconds: float, latency: float, least: int) -> int:
    return max(least, min(20, int(seconds / latency)))
