"""From a graph's regions to their kernels."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import cache

from torch import fx

from autosched.garbage import without_collection
from autosched.logs import Device, Dispatch, Record
from autosched.relax.kernels import Kernels
from autosched.relax.settings import Settings
from autosched.runtime.kernel import Kernel
from autosched.steps import fingerprint
from autosched.tir.relaxations import Relaxations
from autosched.torch.comparing import Faster
from autosched.torch.division import Region
from autosched.torch.listing import FusedKernel
from autosched.torch.options import Options
from autosched.torch.planning import PlannedRegion, planned
from autosched.torch.precision import is_deterministic
from autosched.torch.running import on_pytorchs_threads
from autosched.torch.taking import Operators
from autosched.tuning.progress import counted

Failure = tuple[list[fx.Node], Exception]
_WORTH_WORKERS = 30
"""Operators. So many take about as long to fuse as the processes that build take to start."""


class RegionBuilder:
    def __init__(self, operators: Operators, options: Options, searches: bool) -> None:
        """Unless it `searches`, it only builds, whatever the options' budget."""
        self._operators, self._options = operators, options
        self._time_limit = options.time_limit if searches else None
        trials = options.trials if searches else None
        settings = Settings(
            options.intrinsics, options.require_tuned, trials, options.resumes, options.search
        )
        self.has_searched = False
        allowed = Relaxations(
            options.tf32 is not False, not is_deterministic(options.deterministic)
        )
        self._atomics = allowed.nondeterministic
        self._kernels = Kernels(str(operators.device), options.log, settings, allowed)
        self._planned: dict[int, tuple[Region, PlannedRegion, list[str]]] = {}
        """Each with the name of each launch's kernel."""
        self._built: dict[str, Kernel] = {}

    def fuse(
        self,
        regions: Mapping[int, Region],
        fixed: Collection[fx.Node],
        inputs: Mapping[fx.Node, str],
        on_missing: Callable[[], object] = lambda: None,
    ) -> list[Failure]:
        """Gives the operators that could not be made into kernels. `inputs` has their names."""
        failures, hardware = list[Failure](), self._kernels.hardware
        for number, region in counted(regions.items(), "regions fused"):
            try:
                with without_collection():
                    plan = planned(
                        region, fixed, self._operators, inputs, hardware, on_missing, self._atomics
                    )
                    self._planned[number] = region, plan, self._add(plan)
            except Exception as error:  # Whatever our fault, PyTorch can still run the region.
                failures.append((region.nodes, error))
        return failures

    @property
    def is_tuned(self) -> bool:
        """Whether the log has every kernel that it has fused."""
        return self._kernels.are_tuned

    def build(
        self,
        regions: Mapping[int, Region],
        fixed: Collection[fx.Node],
        inputs: Mapping[fx.Node, str],
    ) -> list[Failure]:
        """As `fuse`, and then on to machine code."""
        with ExitStack() as stack:
            is_large = sum(len(each.nodes) for each in regions.values()) >= _WORTH_WORKERS
            wanted = is_large and not self._options.measures
            start = cache(lambda: wanted and stack.enter_context(self._kernels.workers_started()))
            if failures := self.fuse(regions, fixed, inputs, start):
                return failures
            self.has_searched = True
            self._built, errors = self._kernels.tune_and_build(self._time_limit)
        adapted = self._options.watch or on_pytorchs_threads
        running = {name: adapted(kernel) for name, kernel in self._built.items()}
        for region, plan, names in self._planned.values():
            for launch, name in zip(plan.launches, names, strict=True):
                if name in errors:
                    failures.append(([region.nodes[n] for n in launch.operators], errors[name]))
            plan.runner.launcher.kernels = [running[name] for name in names if name in running]
        return failures

    def regions(self) -> dict[int, tuple[Faster, list[FusedKernel]]]:
        """After a build without failures, what runs each, and its launches."""
        listed = {each.name: each for each in self._kernels.listed}
        records = {name: self._kernels.record_of(each) for name, each in listed.items()}
        trials = {name: x.trial for name, x in records.items() if isinstance(x, Record)}
        latencies = {name: each.latency for name, each in trials.items()}
        steps = {name: fingerprint(each.steps) for name, each in trials.items()}
        steps |= {
            n: fingerprint([x.variants]) for n, x in records.items() if isinstance(x, Dispatch)
        }
        device, found = Device.of(self._kernels.hardware), {}
        for number, (region, plan, names) in self._planned.items():
            launches = [
                FusedKernel(
                    name, listed[name].func, self._built[name], *x.words, latencies.get(name)
                )
                for name, x in zip(names, plan.launches, strict=True)
            ]
            schedules = [name + steps.get(name, "") for name in names]
            found[number] = Faster(region, plan.runner, schedules, device, self._options), launches
        return found

    def written_in_place(self) -> set[fx.Node]:
        """The inputs that kernels write themselves, so that no copy of PyTorch's is needed."""
        return {
            region.inputs[n] for region, plan, _ in self._planned.values() for n in plan.written
        }

    def _add(self, plan: PlannedRegion) -> list[str]:
        names = []
        for launch in plan.launches:
            names.append(self._kernels.add(launch.func))
            if self._options.tf32 is None and not launch.may_use_tf32:
                self._kernels.keep_exact(names[-1])
        return names
