"""A model's distinct kernels: counting, tuning and building them."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tvm import s_tir, tirx

from autosched.analysis import accept
from autosched.building.api import best_kernel
from autosched.building.shapes import Hint, ShapesLike, ShapesOfEach
from autosched.cost_model import Prior
from autosched.errors import (
    AutoschedWarning,
    LogError,
    ScheduleError,
    TargetError,
    TuningError,
    WorkloadError,
)
from autosched.hardware import Hardware, TargetLike, describe
from autosched.hardware.cpu import usable_processors
from autosched.intrinsics.catalog import IntrinsicsLike, for_a_key, select
from autosched.logs import (
    Device,
    Dispatch,
    LogPath,
    Record,
    Workload,
    best_dispatch,
    best_record,
    read_log,
)
from autosched.logs.files import state_of
from autosched.logs.notes import add_model
from autosched.lowering.cache import from_cache, to_cache
from autosched.lowering.cuda.nvrtc import require_compiler
from autosched.lowering.digest import Indescribable, digest
from autosched.measure.apart import Submit, is_worth_workers, workers_for_calls
from autosched.measure.workers import RemoteError, WorkerDied
from autosched.relax.effort import efforts
from autosched.relax.linking import named
from autosched.relax.settings import Settings
from autosched.relax.sizes import shapes_for
from autosched.runtime.kernel import Kernel
from autosched.search.transfer import Library
from autosched.tir import ir, symbolic
from autosched.tir.relaxations import STRICT, Relaxations
from autosched.tuning.api import OfOneModel, check_budget, tune
from autosched.tuning.progress import counted
from autosched.tuning.task import TuningResult

_EARLY_WORKERS = 16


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
    shapes: dict[str, tuple[int, int] | list[int]] = field(default_factory=dict)
    """What its symbolic sizes are tuned for, as `autosched.tune` takes it."""


class Kernels:
    def __init__(
        self,
        target: TargetLike,
        log: LogPath,
        settings: Settings | None = None,
        allowed: Relaxations = STRICT,
        hints: Mapping[str, Hint] | None = None,
    ) -> None:
        """`hints` are the user's, for some of the model's symbolic sizes."""
        self._hints = hints or {}
        self._settings, self._allowed, self._exact = settings or Settings(), allowed, set[str]()
        self._target, self._log, self.hardware = target, log, describe(target)
        self._by_key: dict[str, ModelKernel] = {}
        self._keys: dict[tirx.PrimFunc, str] = {}
        self._submit: Submit | None = None

    @property
    def listed(self) -> list[ModelKernel]:
        return list(self._by_key.values())

    def add(self, func: tirx.PrimFunc) -> str:
        """Count a launch, and name its kernel."""
        sizes = symbolic.model_sizes()
        with symbolic.suspended():
            if func not in self._keys:
                self._keys[func] = Workload.of(accept(func, symbolic=True)).key
            if (key := self._keys[func]) not in self._by_key:
                name, shapes = (
                    f"{func.attrs['global_symbol']}_{key[:8]}",
                    shapes_for(func, sizes, self._hints, self.hardware.is_gpu),
                )
                self._by_key[key] = ModelKernel(name, func, shapes=shapes)
        self._by_key[key].calls += 1
        return self._by_key[key].name

    @property
    def are_tuned(self) -> bool:
        return bool(self.listed) and not self._missing()

    def keep_exact(self, name: str) -> None:
        """This one gets no tf32, though the others may."""
        self._exact.add(name)

    def record_of(self, kernel: ModelKernel) -> Record | Dispatch | None:
        key = next(key for key, each in self._by_key.items() if each is kernel)
        best = best_dispatch if kernel.shapes else best_record
        return best(self._log, key, Device.of(self.hardware), self._allowed_for(kernel))

    def tune(self, time_limit: float | None, **options: Any) -> None:
        check_budget(time_limit, options.get("trials"))
        given = Settings(trials=options.pop("trials", None), search=options)
        for chosen in self._batches(self.listed):
            self._tune(chosen, **given.for_share(time_limit, len(chosen), len(self.listed)))

    def _batches(self, kernels: list[ModelKernel]) -> list[list[ModelKernel]]:
        """Those that one search can take together."""
        batches = defaultdict(list)
        for each in kernels:
            batches[self._allowed_for(each), bool(each.shapes)].append(each)
        return list(batches.values())

    def build(self) -> dict[str, Kernel]:
        """By name. Those that the log lacks get default schedules, and one warning."""
        built, errors = self._build(self.listed)
        for name, error in errors.items():
            if isinstance(error, ScheduleError | RemoteError | WorkerDied):
                raise ScheduleError(f"Kernel {name} does not build: {error}") from error
            raise error
        self._warn_of_untuned()
        return built

    @symbolic.suspended()
    def tune_and_build(
        self, time_limit: float | None
    ) -> tuple[dict[str, Kernel], dict[str, Exception]]:
        """By name, the kernels, and the errors of those that cannot be had. With a time limit,
        those that the log lacks are tuned first."""
        errors: dict[str, Exception] = {}
        if time_limit is not None or self._settings.trials is not None:
            wanted = self.listed if self._settings.resumes else self._missing()
            for chosen in self._batches(wanted):
                allowed = self._allowed_for(chosen[0])
                errors |= self._tune_all_but_failures(chosen, time_limit, len(wanted), allowed)
        library = Library(self._log, Device.of(self.hardware))
        logged = {x.workload for x in read_log(self._log, self._by_key).records}
        for kernel in (x for key, x in self._by_key.items() if key in logged):
            if not self.record_of(kernel) and library.refuted(accept(kernel.func, symbolic=True)):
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
        weighted = OfOneModel((kernel.func, kernel.calls) for kernel in chosen)
        if chosen[0].shapes:
            options["shapes"] = ShapesOfEach([kernel.shapes for kernel in chosen])
        results = tune(weighted, self._target, time_limit=time_limit, log=self._log, **options)
        for kernel, result in zip(chosen, results, strict=True):
            kernel.result, kernel.tuned = result, True
        launches = {key: kernel.calls for key, kernel in self._by_key.items()}
        add_model(self._log, Device.of(self.hardware), launches)

    def _build(self, kernels: list[ModelKernel]) -> tuple[dict[str, Kernel], dict[str, Exception]]:
        if self._settings.require_tuned:
            self._require_records(kernels)
        builder = _Builder(self.hardware, self._log, self._settings.intrinsics)
        keys = self._cache_keys(kernels)
        found = {name: from_cache(key) for name, key in keys.items()}
        missing, errors = [x for x in kernels if not found[x.name]], {}
        effort_of = self._efforts() if missing else {}
        # The longest start first.
        missing.sort(key=lambda x: (effort_of.get(x.name, 1), _depth(x.func)), reverse=True)
        is_worth = self._submit is None and is_worth_workers(len(missing))
        with workers_for_calls() if is_worth else nullcontext(self._submit) as submit:
            calls = [
                partial(
                    builder.build,
                    x.name,
                    x.func,
                    x.shapes,
                    self._allowed_for(x),
                    effort_of.get(x.name, 1),
                )
                for x in missing
            ]
            results = [submit(call).result if submit else call for call in calls]
            for kernel, result in zip(counted(missing, "kernels built"), results, strict=True):
                try:
                    found[kernel.name] = result()
                    to_cache(keys[kernel.name], found[kernel.name])
                except Exception as error:  # The others are still of use.
                    errors[kernel.name] = error
        for kernel in kernels:
            kernel.tuned = kernel.tuned if kernel.name in errors else found[kernel.name].tuned
        return {name: each for name, each in found.items() if name not in errors}, errors

    def _efforts(self) -> dict[str, float]:
        fixed = {x.name: (x.func, x.calls) for x in self.listed if not x.shapes}
        return efforts(fixed, self.hardware) if self.hardware.is_gpu else {}

    def _cache_keys(self, kernels: list[ModelKernel]) -> dict[str, list[Any]]:
        """An untuned kernel takes a search to choose, which learns from all that the log has."""
        state = state_of(self._log)
        intrinsics: Any = for_a_key(select(self._settings.intrinsics))
        with suppress(Indescribable):  # Nor is a key that holds them, then.
            intrinsics = digest(intrinsics)
        return {
            x.name: [
                self.hardware,
                x.name,
                x.func,
                x.shapes,
                self._allowed_for(x),
                intrinsics,
                repr(self.record_of(x) or state),
            ]
            for x in kernels
        }

    @contextmanager
    def workers_started(self) -> Iterator[None]:
        """Ahead of a build, so that they get ready while the model is being fused."""
        with workers_for_calls() if is_worth_workers(_EARLY_WORKERS) else nullcontext() as submit:
            if submit is not None:
                for _ in range(min(usable_processors(), _EARLY_WORKERS)):
                    submit(_get_ready, self.hardware)
            self._submit = submit
            try:
                yield
            finally:
                self._submit = None

    def _require_records(self, kernels: list[ModelKernel]) -> None:
        if missing := [each for each in kernels if not self.record_of(each)]:
            names = (f"{x.name}({Workload.of(x.func).signature.partition('(')[2]}" for x in missing)
            raise LogError(
                f"Tuned kernels are required, but the log {os.fspath(self._log)} has no record on "
                f"{self.hardware.name} for {len(missing)} of the model's {len(self._by_key)}: "
                f"{'; '.join(names)}. Tune the model first."
            )

    def _warn_of_untuned(self) -> None:
        warn_of_untuned(self._log, self.hardware, {x.name: x.tuned for x in self.listed})

    def _missing(self) -> list[ModelKernel]:
        return [each for each in self.listed if not self.record_of(each)]


def warn_of_untuned(log: LogPath, hardware: Hardware, is_tuned: Mapping[str, bool]) -> None:
    if missing := [name for name, tuned in is_tuned.items() if not tuned]:
        warnings.warn(
            f"The log {os.fspath(log)} has no record on {hardware.name} for "
            f"{len(missing)} of the model's {len(is_tuned)} kernels, so they are not "
            f"tuned: {', '.join(missing[:5])}{', ...' * (len(missing) > 5)}",
            AutoschedWarning,
            stacklevel=4,
        )


def _depth(func: tirx.PrimFunc) -> int:
    return sum(block.init is not None for block in ir.find(func.body, s_tir.SBlock))


def _get_ready(hardware: Hardware) -> None:
    # XGBoost imports these if it can, which takes seconds that a worker has no use for.
    unused: dict[str, Any] = dict.fromkeys({"pandas", "sklearn"} - sys.modules.keys())
    sys.modules.update(unused)
    Prior.shipped(hardware)
    for name in unused:
        del sys.modules[name]
    if hardware.kind == "cuda":
        require_compiler()


def _as_options(allowed: Relaxations) -> dict[str, Any]:
    return {"tf32": allowed.approximate, "deterministic": not allowed.nondeterministic}


@dataclass(frozen=True)
class _Builder:
    hardware: Any
    """As it was described here, which spares a worker the driver."""
    log: LogPath
    intrinsics: IntrinsicsLike

    def build(
        self,
        name: str,
        func: tirx.PrimFunc,
        shapes: ShapesLike,
        allowed: Relaxations,
        effort: float,
    ) -> Kernel:
        func = accept(named(func, name), symbolic=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The log .* has no record", AutoschedWarning)
            given = self.hardware, self.log, allowed, self.intrinsics, shapes
            return best_kernel(func, *given, effort=effort)
