"""The backend for `torch.compile`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import make_fx

from autosched.errors import ArgumentError, AutoschedWarning
from autosched.logs import DEFAULT_LOG, LogPath
from autosched.relax.kernels import Kernels
from autosched.relax.operators import Legalizer
from autosched.torch.division import Division
from autosched.torch.nodes import ATTENTIONS
from autosched.torch.positions import spell_out_positions
from autosched.torch.running import RegionCall

_OPTIONS = ("log", "time_limit")


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """With the option `time_limit`, the kernels that `log` lacks are first tuned for so long."""
    options = dict(options or {})
    if unknown := [*(set(options) - set(_OPTIONS)), *([f"mode={mode!r}"] if mode else [])]:
        raise ArgumentError(f"The backend takes the options log and time_limit, not {unknown[0]}.")

    def for_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        facts = TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return make_boxed_func(_Compiled(graph, weights, **options))

    def for_training(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        warnings.warn(
            "autosched is for inference, so PyTorch runs a graph that needs gradients. "
            "Call the model under torch.no_grad().",
            AutoschedWarning,
            stacklevel=2,
        )
        return make_boxed_func(graph)

    table = core_aten_decompositions()
    compile_graph = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=for_training,
        bw_compiler=lambda graph, _: make_boxed_func(graph),
        decompositions={
            op: table[op] for op in table if op.__name__.split(".")[0] not in ATTENTIONS
        },
    )
    return compile_graph(module, examples)


class _Compiled:
    """A graph with symbolic sizes is traced again for each set of them that it meets."""

    def __init__(
        self,
        module: fx.GraphModule,
        weights: set[int],
        log: LogPath = DEFAULT_LOG,
        time_limit: float | None = None,
    ) -> None:
        self._module, self._weights, self._log, self._time_limit = module, weights, log, time_limit
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._symbols = [n for n, each in enumerate(examples) if _is_symbolic(each)]
        self._known: dict[Any, fx.GraphModule] = {}

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(_signature(inputs[n]) for n in self._symbols)
        if key not in self._known:
            self._known[key] = self._build(inputs)
        return self._known[key].forward(*inputs)

    def _build(self, inputs: Sequence[Any]) -> fx.GraphModule:
        module, legalizer = self._module, Legalizer()
        if self._symbols:
            module = make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
            module.graph.eliminate_dead_code()
            module.recompile()
        spell_out_positions(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        weights = {
            *(placeholders[n] for n in self._weights),
            *module.graph.find_nodes(op="get_attr"),
        }
        division = Division(module.graph, weights, legalizer)
        calls = {n: RegionCall(each, weights, legalizer) for n, each in division.regions.items()}
        if not calls:
            return module
        kernels = Kernels(division.device.type, self._log)
        names = {x: [kernels.add(each.func) for each in x.plan.launches] for x in calls.values()}
        if self._time_limit is not None:
            kernels.tune(self._time_limit, missing_only=True)
        built = kernels.build()
        for call, listed in names.items():
            call.kernels = [built[name] for name in listed]
        return fx.GraphModule(module, division.joined(dict(calls)))


def _is_symbolic(example: Any) -> bool:
    parts = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else [example]
    return any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in parts)


def _signature(given: Any) -> Any:
    return (given.shape, given.stride()) if isinstance(given, torch.Tensor) else given
