"""The objects that workers hold."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tvm import tirx

from autosched.hardware import Hardware
from autosched.hardware.nvidia import Gpu
from autosched.intrinsics import Intrinsic
from autosched.lowering import compile_variant
from autosched.lowering.constants import compile_with_constants
from autosched.measure.bench import Bench
from autosched.measure.cpu_bench import CpuBench
from autosched.measure.cuda_bench import CudaBench, compare_cubin
from autosched.measure.cuda_device import CudaDevice
from autosched.measure.survey import SurveyPlan, survey
from autosched.reference import Case, Given, Host, Leeway, Reference
from autosched.runtime.binary import Binary
from autosched.runtime.kernel import Kernel
from autosched.runtime.prepared import kernel_of
from autosched.steps import Step
from autosched.steps.replay import replay_steps
from autosched.tir.relaxations import STRICT, Relaxations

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
    allowed: Relaxations = STRICT
    symbolic: tirx.PrimFunc | None = None
    sizes: Mapping[str, int] | None = None
    """At which `symbolic` is `func`. Candidates are then built for other sizes too."""
    in_a_row: bool = False
    """Whether it is timed among launches of itself."""


class Timing(NamedTuple):
    latency: float
    by_part: dict[int, float] | None = None


class Builder:
    def __init__(self, earlier: "Builder | None", job: Job) -> None:
        self._job = job
        if earlier is None:
            os.nice(10)  # The runner and the search must not queue behind compilers.

    def build(self, steps: Sequence[Step], parts: Mapping[str, int]) -> Binary:
        """`parts` numbers the stages, by handle, that are to be timed apart."""
        schedule, names = replay_steps(self._job.func, steps)
        stages = {name: handle.partition(".")[0] for handle, name in names.items()}
        by_block = {name: parts[stage] for name, stage in stages.items() if stage in parts}
        job = self._job
        if job.symbolic is not None and job.sizes:
            return compile_variant(
                job.symbolic, steps, job.sizes, job.hardware, job.intrinsics, by_block
            )
        return compile_with_constants(schedule.mod["main"], job.hardware, job.intrinsics, by_block)


class Cases:
    """On a GPU they are left to each runner, since a process that has used CUDA cannot fork."""

    def __init__(self, _: None, job: Job, given: Given) -> None:
        hardware = job.hardware
        self.device = CudaDevice(hardware) if hardware.is_gpu else Host()
        flushes = job.allowed.nondeterministic or not hardware.is_gpu
        leeway = Leeway(job.allowed.approximate, flushes_bfloat16=flushes, quick=hardware.is_gpu)
        self.reference = Reference(job.func, self.device, job.seed, leeway, given)
        self.names = [str(param.name) for param in job.func.params]
        self._answers: Mapping[int, Any] = {}
        self.reference.compile()
        self._own = None if self.reference.device.is_gpu else self.reference.cases()

    @property
    def cases(self) -> list[Case]:
        self._own = self._own or self.reference.cases()
        users = self.reference.held_to(self._own[0], self._answers) if self._answers else []
        return [*users, *self._own]

    def adopt(self, answers: Mapping[int, Any]) -> None:
        self._answers = answers


class Runner:
    """Forked from the process that holds the reference, so that losing one is cheap."""

    def __init__(self, held: Cases, job: Job, gpu: Gpu | None = None) -> None:
        if gpu is not None:  # No process that this one descends from has started CUDA.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu.selector
        self._held, self._job = held, job
        self._kernels: list[Kernel] = []
        if job.hardware.is_gpu:  # These take time, but need no turn on the device.
            held.device.empty([1], "uint8")
            compare_cubin(job.hardware.arch)

    def prepare(self) -> None:
        """Compute the cases, if they are on this device."""
        assert self._bench

    def question(self) -> tuple[dict[int, Any], list[int]]:
        timed, download = self._held.cases[0], self._held.reference.device.download
        outputs = timed.bounds.keys() - timed.in_place
        read = {n: download(each) for n, each in enumerate(timed.arguments) if n not in outputs}
        return read, list(timed.bounds)

    def check_answers(self, answers: Mapping[int, Any]) -> None:
        self._held.reference.check_answers(self._held.cases[0], answers)

    @cached_property
    def _bench(self) -> Bench:
        device, given = self._held.device, (self._held.cases, self._held.names, self._job.hardware)
        bench = CudaBench(*given, device) if isinstance(device, CudaDevice) else CpuBench(*given)
        bench.sizes = self._job.sizes or {}
        if self._job.in_a_row:
            bench.time_in_a_row()
        return bench

    def load(self, binaries: Sequence[Binary]) -> None:
        self._kernels = [kernel_of(binary) for binary in binaries]
        for kernel in self._kernels:
            kernel._load()

    def measure(self, best: float) -> Timing | str:
        """The times of the one loaded kernel, or what is wrong with its result."""
        (kernel,) = self._kernels
        if wrong := self._bench.check(kernel):
            return wrong
        if not self._job.allowed.nondeterministic:
            self._bench.keep_results()
        is_long = min(self._bench.checked_runs, default=0) > _LONG_SECONDS
        times = self._bench.checked_runs[-1:] if is_long else self._bench.time(kernel, 1)
        if kernel._binary.probes:
            # Hopeless as a whole, it may still hold the best of one part.
            runs = _runs_within(_TIMING_SECONDS, times[0], least=1)
            times += self._bench.time(kernel, runs if times[0] < _LONG_SECONDS else 0)
            timing = Timing(statistics.median(times), self._bench.time_parts(kernel, runs))
            return (not is_long and self._recheck(kernel)) or timing
        if times[0] > _LONG_SECONDS:
            return Timing(times[0])
        if times[0] > _HOPELESS * best:
            times += self._bench.time(kernel, 1 if times[0] < _TIMING_SECONDS else 0)
            if min(times) > _HOPELESS * best:
                return Timing(min(times))
        times += self._bench.time(kernel, _runs_within(_TIMING_SECONDS, times[0], least=2))
        # A race may show only now and then, so a contender is checked twice.
        return self._recheck(kernel) or Timing(statistics.median(times))

    def _recheck(self, kernel: Kernel) -> str | None:
        wrong = self._bench.check(kernel, every_case=False)
        return wrong or (None if self._job.allowed.nondeterministic else self._bench.changed())

    def compare(self, seconds: float) -> list[Timing | str]:
        """Time the loaded kernels in turns, so that drift affects them alike; then check them."""
        deadline = time.monotonic() + seconds
        times = [self._bench.time(kernel, 1) for kernel in self._kernels]
        share = seconds / len(self._kernels) / 8
        while time.monotonic() < deadline:
            for kernel, taken in zip(self._kernels, times, strict=True):
                taken += self._bench.time(kernel, _runs_within(share, taken[0], least=1))
        return [
            self._bench.check(kernel) or Timing(statistics.median(taken))
            for kernel, taken in zip(self._kernels, times, strict=True)
        ]

    def survey(self, binaries: Sequence[Binary], plan: SurveyPlan, seconds: float) -> Any:
        return survey(self._bench, list(map(kernel_of, binaries)), plan, seconds)


def _runs_within(seconds: float, latency: float, least: int) -> int:
    return max(least, min(20, int(seconds / latency)))
