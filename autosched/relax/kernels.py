"""A model's distinct kernels: counting, tuning and building them."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tvm import tirx

from autosched.analysis import accept
from autosched.building.api import build
from autosched.errors import (
    AutoschedWarning,
    LogError,
    ScheduleError,
    TargetError,
    TuningError,
    WorkloadError,
)
from autosched.hardware import TargetLike, describe
from autosched.intrinsics.catalog import IntrinsicsLike
from autosched.logs import Device, LogPath, Record, Workload, best_record
from autosched.measure.apart import is_worth_workers, workers_for_calls
from autosched.measure.workers import RemoteError, WorkerDied
from autosched.relax.linking import named
from autosched.relax.settings import Settings
from autosched.runtime.kernel import Kernel
from autosched.search.transfer import Library
from autosched.tir.relaxations import STRICT, Relaxations
from autosched.tuning.api import tune
from autosched.tuning.progress import counted
from autosched.tuning.task import TuningResult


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
    def __init__(
        self,
        target: TargetLike,
        log: LogPath,
        settings: Settings | None = None,
        allowed: Relaxations = STRICT,
    ) -> None:
        self._settings, self._allowed, self._exact = settings or Settings(), allowed, set[str]()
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

    def keep_exact(self, name: str) -> None:
        """This one gets no tf32, though the others may."""
        self._exact.add(name)

    def record_of(self, kernel: ModelKernel) -> Record | None:
        key = next(key for key, each in self._by_key.items() if each is kernel)
        return best_record(self._log, key, Device.of(self.hardware), self._allowed_for(kernel))

    def tune(self, time_limit: float | None, **options: Any) -> None:
        self._tune(self.listed, time_limit, **options)

    def build(self) -> dict[str, Kernel]:
        """By name. Those that the log lacks get default schedules, and one warning."""
        built, errors = self._build(self.listed)
        for name, error in errors.items():
            if isinstance(error, ScheduleError | RemoteError | WorkerDied):
                raise ScheduleError(f"Kernel {name} does not build: {error}") from error
            raise error
        self._warn_of_untuned()
        return built

    def tune_and_build(
        self, time_limit: float | None
    ) -> tuple[dict[str, Kernel], dict[str, Exception]]:
        """By name, the kernels, and the errors of those that cannot be had. With a time limit,
        those that the log lacks are tuned first."""
        errors: dict[str, Exception] = {}
        if time_limit is not None or self._settings.trials is not None:
            wanted = self.listed if self._settings.resumes else self._missing()
            for allowed in dict.fromkeys(map(self._allowed_for, wanted)):
                chosen = [each for each in wanted if self._allowed_for(each) == allowed]
                errors |= self._tune_all_but_failures(chosen, time_limit, len(wanted), allowed)
        library = Library(self._log, Device.of(self.hardware))
        for kernel in self._missing():
            if library.refuted(accept(kernel.func)):
                errors.setdefault(
                    kernel.name, TuningError("The log has only wrong results for it.")
                )
        built, failed = self._build([x for x in self.listed if x.name not in errors])
        if faults := [x for x in failed.values() if isinstance(x, LogError | TargetError)]:
            raise faults[0]
        if not (errors or failed):
            self._warn_of_untuned()
        return built, errors | failed

    def _tune_all_but_failures(
        self, chosen: list[ModelKernel], time_limit: float | None, total: int, allowed: Relaxations
    ) -> dict[str, Exception]:
        errors: dict[str, Exception] = {}
        while chosen:
            options = self._settings.for_share(time_limit, len(chosen), total)
            try:
                self._tune(chosen, **_as_options(allowed), **options)
                break
            except (ScheduleError, TuningError, WorkloadError) as error:
                if not error.by_workload:
                    raise
                errors |= {chosen[number].name: each for number, each in error.by_workload.items()}
            chosen = [x for x in chosen if x.name not in errors and not self.record_of(x)]
        return errors

    def _allowed_for(self, kernel: ModelKernel) -> Relaxations:
        is_exact = kernel.name in self._exact
        return self._allowed._replace(approximate=False) if is_exact else self._allowed

    def _tune(self, chosen: list[ModelKernel], time_limit: float | None, **options: Any) -> None:
        weighted = [(kernel.func, kernel.calls) for kernel in chosen]
        results = tune(weighted, self._target, time_limit=time_limit, log=self._log, **options)
        for kernel, result in zip(chosen, results, strict=True):
            kernel.result, kernel.tuned = result, True

    def _build(self, kernels: list[ModelKernel]) -> tuple[dict[str, Kernel], dict[str, Exception]]:
        if self._settings.require_tuned:
            self._require_records(kernels)
        builder = _Builder(self._target, self._log, self._settings.intrinsics)
        built, errors = {}, {}
        with workers_for_calls() if is_worth_workers(len(kernels)) else nullcontext() as submit:
            calls = [partial(builder.build, x.name, x.func, self._allowed_for(x)) for x in kernels]
            results = [submit(call).result if submit else call for call in calls]
            for kernel, result in zip(counted(kernels, "kernels built"), results, strict=True):
                try:
                    built[kernel.name] = result()
                    kernel.tuned = built[kernel.name].tuned
                except Exception as error:  # The others are still of use.
                    errors[kernel.name] = error
        return built, errors

    def _require_records(self, kernels: list[ModelKernel]) -> None:
        if missing := [each for each in kernels if not self.record_of(each)]:
            names = (f"{x.name}({Workload.of(x.func).signature.partition('(')[2]}" for x in missing)
            raise LogError(
                f"Tuned kernels are required, but the log {os.fspath(self._log)} has no record on "
                f"{self.hardware.name} for {len(missing)} of the model's {len(self._by_key)}: "
                f"{'; '.join(names)}. Tune the model first."
            )

    def _warn_of_untuned(self) -> None:
        if missing := [kernel.name for kernel in self.listed if not kernel.tuned]:
            warnings.warn(
                f"The log {os.fspath(self._log)} has no record on {self.hardware.name} for "
                f"{len(missing)} of the model's {len(self._by_key)} kernels, so they are not "
                f"tuned: {', '.join(missing[:5])}{', ...' * (len(missing) > 5)}",
                AutoschedWarning,
                stacklevel=3,
            )

    def _missing(self) -> list[ModelKernel]:
        return [each for each in self.listed if not self.record_of(each)]


def _as_options(allowed: Relaxations) -> dict[str, Any]:
    return {"tf32": allowed.approximate, "deterministic": not allowed.nondeterministic}


@dataclass(frozen=True)
class _Builder:
    target: TargetLike
    log: LogPath
    intrinsics: IntrinsicsLike

    def build(self, name: str, func: tirx.PrimFunc, allowed: Relaxations) -> Kernel:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The log .* has no record", AutoschedWarning)
            options: Any = {"log": self.log, "intrinsics": self.intrinsics, **_as_options(allowed)}
            return build(named(func, name), self.target, **options)
