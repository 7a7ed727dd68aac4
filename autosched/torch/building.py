"""From a graph's regions to their kernels."""

from collections.abc import Collection, Mapping

from torch import fx

from autosched.logs import Device
from autosched.relax.kernels import Kernels
from autosched.relax.settings import Settings
from autosched.runtime.kernel import Kernel
from autosched.steps import fingerprint
from autosched.tir.relaxations import Relaxations
from autosched.torch.comparing import Faster
from autosched.torch.describing import launch_names
from autosched.torch.division import Region
from autosched.torch.listing import FusedKernel
from autosched.torch.options import Options
from autosched.torch.precision import is_deterministic, launch_may_use_tf32
from autosched.torch.running import RegionCall, on_pytorchs_threads
from autosched.torch.taking import Operators
from autosched.tuning.progress import counted

Failure = tuple[list[fx.Node], Exception]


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
        self._kernels = Kernels(str(operators.device), options.log, settings, allowed)
        self._calls: dict[int, tuple[Region, RegionCall, list[str]]] = {}
        """Each with the name of each launch's kernel."""
        self._built: dict[str, Kernel] = {}

    def build(self, regions: Mapping[int, Region], fixed: Collection[fx.Node]) -> list[Failure]:
        """Gives the operators that could not be made into kernels."""
        failures: list[Failure] = []
        for number, region in counted(regions.items(), "regions fused"):
            try:
                call = RegionCall(region, fixed, self._operators)
                self._calls[number] = region, call, self._add(call)
            except Exception as error:  # Whatever our fault, PyTorch can still run the region.
                failures.append((region.nodes, error))
        if failures:
            return failures
        self.has_searched = True
        self._built, errors = self._kernels.tune_and_build(self._time_limit)
        adapted = self._options.watch or on_pytorchs_threads
        running = {name: adapted(kernel) for name, kernel in self._built.items()}
        for _, call, names in self._calls.values():
            for launch, name in zip(call.plan.launches, names, strict=True):
                failures += [(call.operators_of(launch), errors[name])] if name in errors else []
            call.kernels = [running[name] for name in names if name in running]
        return failures

    def regions(self, inputs: Mapping[fx.Node, str]) -> dict[int, tuple[Faster, list[FusedKernel]]]:
        """After a build without failures, what runs each, and its launches, by `inputs`' names."""
        listed = {each.name: each for each in self._kernels.listed}
        records = {name: self._kernels.record_of(each) for name, each in listed.items()}
        latencies = {name: x.trial.latency for name, x in records.items() if x}
        steps = {name: fingerprint(x.trial.steps) for name, x in records.items() if x}
        device, found = Device.of(self._kernels.hardware), {}
        for number, (region, call, names) in self._calls.items():
            launches = [
                FusedKernel(name, listed[name].func, self._built[name], *words, latencies.get(name))
                for name, words in zip(names, launch_names(call, inputs), strict=True)
            ]
            schedules = [name + steps.get(name, "") for name in names]
            found[number] = Faster(region, call, schedules, device, self._options), launches
        return found

    def written_in_place(self) -> set[fx.Node]:
        """The inputs that kernels write themselves, so that no copy of PyTorch's is needed."""
        olds = (
            (call, x) for _, call, _ in self._calls.values() for x in call.plan.in_place.values()
        )
        return {given for call, old in olds if (given := call.input_for(old)) is not None}

    def _add(self, call: RegionCall) -> list[str]:
        names = []
        for launch in call.plan.launches:
            names.append(self._kernels.add(call.function_of(launch)))
            if self._options.tf32 is None and not launch_may_use_tf32(call, launch):
                self._kernels.keep_exact(names[-1])
        return names
