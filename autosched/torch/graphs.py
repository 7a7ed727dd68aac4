"""A graph of ATen operators as our kernels and what is left to PyTorch."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from autosched.errors import AutoschedWarning, summary
from autosched.torch.building import RegionBuilder
from autosched.torch.describing import left_to_pytorch
from autosched.torch.division import Division, device_of
from autosched.torch.listing import GraphReport, reported
from autosched.torch.nodes import name_of
from autosched.torch.options import Options
from autosched.torch.pieces import traced_whole
from autosched.torch.positions import spell_out_positions
from autosched.torch.precision import has_float32_convolution, tf32_switches
from autosched.torch.taking import Kind, Operators
from autosched.tuning.progress import counted


class CompiledGraph:
    """A graph with symbolic sizes is traced again for each set of them that it meets."""

    def __init__(
        self,
        module: fx.GraphModule,
        weights: set[int],
        options: Options,
        names: Sequence[str],
        broken_by: str | None,
    ) -> None:
        self._module, self._weights, self._options = module, weights, options
        self._names, self._broken_by = names, broken_by
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._symbols = [n for n, each in enumerate(examples) if _is_symbolic(each)]
        # Dynamo does not watch cuDNN's switch.
        self._watches_tf32 = options.tf32 is None and has_float32_convolution(module.graph)
        self._known: dict[Any, tuple[fx.GraphModule, GraphReport]] = {}
        self.idle: GraphReport | None = None
        """Its report, once it has turned out to run no kernel of ours."""

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(_signature(inputs[n]) for n in self._symbols)
        key += tf32_switches() if self._watches_tf32 else ()
        if is_new := key not in self._known:
            self._known[key] = self._build(inputs)
        module, report = self._known[key]
        results = module.forward(*inputs)
        if is_new and not key and report.is_idle:
            self.idle = report
        return reported(results, report)

    def _build(self, inputs: Sequence[Any]) -> tuple[fx.GraphModule, GraphReport]:
        module = self._module
        if self._symbols:
            with traced_whole():
                module = make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
            module.graph.eliminate_dead_code()
        spell_out_positions(graph := module.graph)
        placeholders, constants = (graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
        weights = {*(placeholders[n] for n in self._weights), *constants}
        fixed = weights if self._options.frozen else set(constants)
        operators, refused = Operators(device_of(graph)), dict[fx.Node, str]()
        # PyTorch merges arguments that share memory, and then which is which is not known.
        is_aligned = len(placeholders) == len(self._names)
        names = dict(zip(placeholders, self._names, strict=True)) if is_aligned else {}
        for node in counted(list(graph.nodes), "operators read"):
            operators.kind_of(node)
        searches = True
        while (division := Division(graph, weights, operators, refused)).regions:
            builder = RegionBuilder(operators, self._options, searches)
            if not (failures := builder.build(division.regions, fixed)):
                regions, written = builder.regions(names), builder.written_in_place()
                joined = division.joined({number: each[0] for number, each in regions.items()})
                module = fx.GraphModule(module, joined)
                break
            for nodes, error in failures:
                _warn_of(nodes, error, operators)
                refused |= dict.fromkeys(nodes, f"its kernel failed. {summary(error)}")
            searches &= not builder.has_searched
        else:
            regions, written = {}, set()
            module.recompile()
        taken = {node for each in division.regions.values() for node in each.nodes}
        taken |= {x for given in written for x in given.users if name_of(x) == "copy_.default"}
        left = left_to_pytorch(graph, taken, operators, refused)
        return module, GraphReport(list(regions.values()), left, self._broken_by, len(written))


def _warn_of(nodes: Sequence[fx.Node], error: Exception, operators: Operators) -> None:
    working = [node for node in nodes if operators.kind_of(node) not in (None, Kind.VIEW)]
    names = dict.fromkeys(name_of(node).partition(".")[0] for node in working or nodes)
    warnings.warn(
        f"The kernel for {', '.join(names)} failed, so PyTorch runs those operators. "
        f"{summary(error)}",
        AutoschedWarning,
        stacklevel=2,
    )


def _is_symbolic(example: Any) -> bool:
    parts = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else [example]
    return any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in parts)


def _signature(given: Any) -> Any:
    return (given.shape, given.stride()) if isinstance(given, torch.Tensor) else given
