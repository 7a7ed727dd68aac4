"""A graph that needs gradients, as a forward and a backward pass, or as PyTorch's own if that is
faster."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext

from autosched.hardware import describe
from autosched.logs import Device
from autosched.logs.comparisons import Comparison, add_comparison, comparison_key, logged_comparison
from autosched.torch.graphs import CompiledGraph
from autosched.torch.listing import GraphReport, collecting, reported
from autosched.torch.options import Options
from autosched.torch.precision import is_deterministic, tf32_switches
from autosched.torch.timing import time_side_by_side

_SHARES = {"forward": 0.4, "backward": 0.6}
"""Of the budget. A backward pass has about twice the products."""
_CPU = torch.device("cpu")


class _Pass:
    def __init__(
        self,
        name: str,
        graph: fx.GraphModule,
        options: Options,
        names: Sequence[str],
        broken_by: str | None,
    ) -> None:
        self._boxed_call = True
        self._name, self._whole, self._own = name, options, replace(options, frozen=False)
        self._compiled = CompiledGraph(graph, set(), self._own, names, broken_by)
        self.report: GraphReport | None = None
        """Of its last call."""

    def __call__(self, inputs: list[Any]) -> Any:
        whole, share = self._whole, _SHARES[self._name]
        self._own.time_limit = whole.time_limit and whole.time_limit * share
        self._own.trials = whole.trials and math.ceil(whole.trials * share)
        with collecting() as reports:
            results = self._compiled(*inputs)
        (self.report,) = reports
        self.report.title = f"The {self._name} pass"
        return results


class TrainingStep:
    """The first call also runs the backward pass, on made-up gradients. So both are ready after it,
    and can be listed, and timed beside PyTorch's."""

    def __init__(
        self, module: fx.GraphModule, options: Options, names: Sequence[str], broken_by: str | None
    ) -> None:
        self._module, self._options = module, options
        self._names, self._broken_by = names, broken_by
        self._passes: list[_Pass] = []
        self._changed: set[int] | None = None
        """The inputs that a call changes. None if a call has effects that cannot be undone."""
        self._is_ready = False
        self._times: Comparison | None = None
        """At the first call's sizes."""

    @property
    def is_traced(self) -> bool:
        return bool(self._passes)

    def compile_forward(self, graph: fx.GraphModule, _: Sequence[Any]) -> _Pass:
        facts = TracingContext.get().fw_metadata
        facts.bw_donated_idxs = []  # No kernel writes over a saved tensor, so retain_graph is safe.
        changed = {
            n for n, x in enumerate(facts.input_info) if x.mutates_data or x.mutates_metadata
        }
        is_aligned = len(facts.input_info) == len(self._names) or not changed
        calls = (str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        if is_aligned and not any("c10d" in each or "with_effects" in each for each in calls):
            self._changed = changed
        self._passes = [_Pass("forward", graph, self._options, self._names, self._broken_by)]
        return self._passes[0]

    def compile_backward(self, graph: fx.GraphModule, _: Sequence[Any]) -> _Pass:
        self._passes[1:] = [_Pass("backward", graph, self._options, (), None)]
        return self._passes[1]

    def __call__(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        if not self._is_ready and self._changed is not None:
            self._prepare(compiled, inputs)
        is_theirs = self._times is not None and self._times.pytorch_wins
        results = (self._module.forward if is_theirs else compiled)(*inputs)
        reports = self._reports()
        reports[-1].step = self._times
        for report in reports:
            reported(None, report)
        return results

    def _reports(self) -> list[GraphReport]:
        return [each.report for each in self._passes if each.report]

    def _prepare(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> None:
        devices = [each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda]
        if devices and torch.cuda.is_current_stream_capturing():
            return
        ours, theirs = (
            partial(self._rehearse, x, inputs) for x in (compiled, self._module.forward)
        )
        # Autograd's own threads would not see an interrupt, and a caller's hooks must not see this.
        with (
            torch.random.fork_rng({each.index for each in devices}),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            ours()
            gc.collect()  # Compiling leaves cycles through frames, which hold all that was saved.
            self._times = self._compared([ours, theirs], inputs, devices[0] if devices else _CPU)
        self._is_ready = True

    def _rehearse(self, call: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """Both passes, with no effect on the inputs or on their gradients."""
        given = [x.detach().requires_grad_(x.requires_grad) if _is_tensor(x) else x for x in inputs]
        leaves = [each for each in given if _is_tensor(each) and each.requires_grad]
        results = call(
            *(x.clone() if n in (self._changed or ()) else x for n, x in enumerate(given))
        )
        if results := [each for each in results if _is_tensor(each) and each.requires_grad]:
            gradients = list(map(torch.ones_like, results))
            torch.autograd.grad(results, leaves, gradients, allow_unused=True)

    def _compared(
        self, calls: Sequence[Callable[[], None]], inputs: Sequence[Any], place: torch.device
    ) -> Comparison | None:
        """To compare regions is not enough, as their operators recompute what eager saves."""
        options, switches = self._options, tf32_switches()
        varies = place.type != "cpu" and not is_deterministic(None)
        has_tf32 = place.type != "cpu" and any(switches)
        if (has_tf32 and options.tf32 is False) or (varies and options.deterministic):
            return None
        # Run as it stands, Dynamo's graph would not keep a checkpoint's promises.
        modules = (x for x in self._module.modules() if isinstance(x, fx.GraphModule))
        calls_made = (x for each in modules for x in each.graph.nodes if x.op == "call_function")
        if not options.compare or any("checkpoint" in str(x.target) for x in calls_made):
            return None
        regions = (region for report in self._reports() for region in report.regions)
        kernels = [[x.name, x.latency] for _, launches in regions for x in launches]
        threads = torch.get_num_threads() if place.type == "cpu" else 0
        facts = [self._module.code, *_layouts(inputs), kernels, list(switches), varies, threads]
        key = comparison_key(facts, device := Device.of(describe(str(place))))
        if (times := logged_comparison(options.log, key)) or not options.measures:
            return times
        ours, theirs = time_side_by_side(calls, place)
        if ours == math.inf:
            return None
        times = Comparison(ours, theirs if theirs < math.inf else None)
        add_comparison(options.log, key, "comparison(a training step)", device, times)
        return times


def _is_tensor(given: Any) -> bool:
    return isinstance(given, Tensor)


def _layouts(inputs: Sequence[Any]) -> list[str]:
    return [f"{x.dtype}{x.shape}{x.stride()}" if _is_tensor(x) else str(x) for x in inputs]
