"""A model's distinct kernels: counting, tuning and building them."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from autosched import building, tuning
from autosched.analysis import accept
from autosched.errors import AutoschedWarning, ScheduleError
from autosched.hardware import TargetLike, describe
from autosched.hardware.cpu import usable_processors
from autosched.intrinsics.catalog import IntrinsicsLike
from autosched.logs import Device, LogPath, Workload, best_record
from autosched.measure.workers import RemoteError, WorkerDied, WorkerTree
from autosched.relax.linking import named
from autosched.run import TuningResult
from autosched.runtime.kernel import Kernel

_PROCESSORS_FOR_WORKERS = 3
"""With fewer, starting them costs more than they save."""


@dataclass
class ModelKernel:
    """One of a model's distinct kernels."""

    name: str
    func: tirx.PrimFunc = field(repr=False)
    calls: int = 0
    """How often one run of the model launches it."""
    tuned: bool = False
    """Whether its schedule comes from the log."""
    result: TuningResult | None = None
    """After a search."""


class Kernels:
    def __init__(self, target: TargetLike, log: LogPath) -> None:
        self._target, self._log, self.hardware = target, log, describe(target)
        self._by_key: dict[str, ModelKernel] = {}

    @property
    def listed(self) -> list[ModelKernel]:
        return list(self._by_key.values())

    def add(self, func: tirx.PrimFunc) -> str:
        """Count a launch, and name its kernel."""
        key = Workload.of(accept(func)).key
        if key not in self._by_key:
            self._by_key[key] = ModelKernel(f"{func.attrs['global_symbol']}_{key[:8]}", func)
        self._by_key[key].calls += 1
        return self._by_key[key].name

    def tune(self, time_limit: float | None, missing_only: bool = False, **options: Any) -> None:
        chosen = self._missing() if missing_only else self.listed
        if not chosen:
            return
        weighted = [(kernel.func, kernel.calls) for kernel in chosen]
        results = tuning.tune(
            weighted, self._target, time_limit=time_limit, log=self._log, **options
        )
        for kernel, result in zip(chosen, results, strict=True):
            kernel.result, kernel.tuned = result, True

    def build(self, tf32: bool = False, intrinsics: IntrinsicsLike = None) -> dict[str, Kernel]:
        """By name. Those that the log lacks get default schedules, and one warning."""
        kernels = self.listed
        processes = min(usable_processors(), len(kernels))
        builder = _Builder(self._target, self._log, tf32, intrinsics)
        if processes < _PROCESSORS_FOR_WORKERS:
            built = [builder.build(kernel.name, kernel.func) for kernel in kernels]
        else:
            built = self._build_apart(builder, processes)
        for kernel, each in zip(kernels, built, strict=True):
            kernel.tuned = each.tuned
        if missing := [kernel.name for kernel in kernels if not kernel.tuned]:
            warnings.warn(
                f"The log {os.fspath(self._log)} has no record on {self.hardware.name} for "
                f"{len(missing)} of the model's {len(kernels)} kernels, so they are not tuned: "
                f"{', '.join(missing[:5])}{', ...' * (len(missing) > 5)}",
                AutoschedWarning,
                stacklevel=2,
            )
        return {kernel.name: each for kernel, each in zip(kernels, built, strict=True)}

    def _build_apart(self, builder: "_Builder", processes: int) -> list[Kernel]:
        """Lowering is Python, so threads would not do."""

        def build(kernel: ModelKernel) -> Kernel:
            try:
                if not hasattr(own, "worker"):
                    own.worker = tree.fork()
                    own.worker.hold(lambda _: builder)
                built: Kernel = own.worker.call("build", kernel.name, kernel.func)
            except (RemoteError, WorkerDied) as error:
                raise ScheduleError(f"Kernel {kernel.name} does not build: {error}") from error
            return built

        own = threading.local()
        with ExitStack() as stack:
            threads, tree = stack.enter_context(ThreadPoolExecutor(processes)), WorkerTree()
            stack.callback(tree.disconnect)
            stack.callback(tree.kill)
            return list(threads.map(build, self.listed))

    def _missing(self) -> list[ModelKernel]:
        device = Device.of(self.hardware)
        return [x for key, x in self._by_key.items() if not best_record(self._log, key, device)]


@dataclass(frozen=True)
class _Builder:
    target: TargetLike
    log: LogPath
    tf32: bool
    intrinsics: IntrinsicsLike

    def build(self, name: str, func: tirx.PrimFunc) -> Kernel:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The log .* has no record", AutoschedWarning)
            try:
                return building.build(
                    named(func, name),
                    self.target,
                    log=self.log,
                    tf32=self.tf32,
                    intrinsics=self.intrinsics,
                )
            except ScheduleError as error:
                raise ScheduleError(f"Kernel {name}: {error}") from error
