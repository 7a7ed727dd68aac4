"""A graph of ATen operators as our kernels and what is left to PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from torch import fx

from autosched.errors import AutoschedWarning, summary
from autosched.garbage import without_collection
from autosched.logs import tuned_workloads
from autosched.torch.building import RegionBuilder
from autosched.torch.describing import left_to_pytorch
from autosched.torch.division import Division
from autosched.torch.listing import GraphReport, reported
from autosched.torch.nodes import name_of
from autosched.torch.options import Options
from autosched.torch.precision import has_float32_convolution, tf32_switches
from autosched.torch.sizes import SizedGraph, Symbol, Symbols
from autosched.torch.taking import Kind, Operators
from autosched.tuning.progress import counted


class _Variant(NamedTuple):
    switches: tuple[bool, ...]
    sizes_from: Callable[..., list[int] | None]
    """Given the symbols' values. None if it does not serve those."""
    forward: Callable[..., Any]
    report: GraphReport
    sizes: list[int]
    """Of the call that it was made for."""


class _NeedsNumbers(Exception):
    """Its arguments are some of Dynamo's symbols, and why they cannot stay symbolic."""


class CompiledGraph:
    """Symbolic sizes stay so in the kernels. One that cannot is compiled for each value."""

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
        self._symbols = Symbols(module.graph)
        self._fixed: dict[Symbol, str] = {}
        """Those that cannot stay symbolic, and why."""
        # Dynamo does not watch cuDNN's switch.
        self._watches_tf32 = options.tf32 is None and has_float32_convolution(module.graph)
        self._variants: list[_Variant] = []
        self.idle: GraphReport | None = None
        """Its report, once it has turned out to run no kernel of ours."""
        self.settled: tuple[fx.GraphModule, GraphReport, str] | None = None
        """What it has become, and its device, if that serves every call and no kernel failed."""

    def __call__(self, *inputs: Any) -> Any:
        if self._symbols.floats.have_changed(inputs):
            self._variants = []
        values, switches = self._symbols.values(inputs), self._switches()
        for variant in self._variants:
            if variant.switches == switches and (sizes := variant.sizes_from(*values)) is not None:
                return reported(variant.forward(*inputs, *sizes), variant.report)
        self._variants.append(variant := self._variant_for(values))
        results = variant.forward(*inputs, *variant.sizes)
        if not (values or switches) and variant.report.is_idle:
            self.idle = variant.report
        return reported(results, variant.report)

    def _switches(self) -> tuple[bool, ...]:
        return tf32_switches() if self._watches_tf32 else ()

    def _variant_for(self, values: Sequence[Any]) -> _Variant:
        numbers = self._symbols.listed if values and self._is_tuned_for(values) else []
        while True:
            sized = SizedGraph(self._module.graph, self._symbols, values, {*self._fixed, *numbers})
            try:
                with sized.assumed():
                    module, report = self._build(sized, values)
            except _NeedsNumbers as need:
                symbols, reason = need.args
                self._fixed |= dict.fromkeys(symbols, reason)
                continue
            reasons = dict.fromkeys(numbers, "the log has kernels for just that") | self._fixed
            report.sizes = sized.described(reasons, self._input_names(self._module.graph))
            sizes = [each.sample for each in sized.domain.sizes.values()]
            return _Variant(self._switches(), sized.reader(), module.forward, report, sizes)

    def _is_tuned_for(self, values: Sequence[Any]) -> bool:
        """Whether the log has all the kernels for these very sizes, which none would beat."""
        options = self._options
        if (options.resumes and options.measures) or all(
            x.size_names for x in tuned_workloads(options.log)
        ):
            return False
        sized = SizedGraph(self._module.graph, self._symbols, values, self._symbols.listed)
        (weights, fixed), operators = self._weights_in(sized.graph), Operators(sized.device)
        regions = Division(sized.graph, weights, operators).regions
        builder = RegionBuilder(operators, options, searches=False)
        return not builder.fuse(regions, fixed, self._input_names(sized.graph)) and builder.is_tuned

    def _weights_in(self, graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
        """Also those of them that never change."""
        placeholders, constants = (graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
        weights = {*(placeholders[n] for n in self._weights), *constants}
        return weights, weights if self._options.frozen else set(constants)

    def _input_names(self, graph: fx.Graph) -> dict[fx.Node, str]:
        placeholders = graph.find_nodes(op="placeholder")
        # PyTorch merges arguments that share memory, and then which is which is not known.
        is_aligned = len(placeholders) == len(self._names)
        return dict(zip(placeholders, self._names, strict=True)) if is_aligned else {}

    def _build(
        self, sized: SizedGraph, values: Sequence[Any]
    ) -> tuple[fx.GraphModule, GraphReport]:
        weights, fixed = self._weights_in(graph := sized.graph)
        operators, refused = Operators(sized.device), dict[fx.Node, str]()
        with without_collection(), nullcontext() if values else operators.remembered(graph.nodes):
            self._read_operators(operators, sized, values)
        regions, written, searches = {}, set(), True
        while (division := Division(graph, weights, operators, refused, sized.sizes)).regions:
            builder = RegionBuilder(operators, self._options, searches)
            if not (failures := builder.build(division.regions, fixed, self._input_names(graph))):
                regions, written = builder.regions(), builder.written_in_place()
                break
            for nodes, error in failures:
                if symbols := sized.symbols_of(nodes):
                    raise _NeedsNumbers(set().union(*symbols), f"a kernel failed. {summary(error)}")
                _warn_of(nodes, error, operators)
                refused |= dict.fromkeys(nodes, f"its kernel failed. {summary(error)}")
            searches &= not builder.has_searched
        joined = division.joined({number: each[0] for number, each in regions.items()})
        taken = {node for each in division.regions.values() for node in each.nodes}
        taken |= {x for given in written for x in given.users if name_of(x) == "copy_.default"}
        left = left_to_pytorch(graph, taken, operators, refused)
        report = GraphReport(list(regions.values()), left, self._broken_by, len(written))
        module = fx.GraphModule(self._module, joined)
        may_change = self._symbols.has_any or self._symbols.floats.places or self._watches_tf32
        if not (refused or may_change):
            self.settled = module, report, str(sized.device)
        return module, report

    def _read_operators(
        self, operators: Operators, sized: SizedGraph, values: Sequence[Any]
    ) -> None:
        """One that we take only with numbers gets as few as will do."""

        @cache
        def with_numbers(symbols: frozenset[Symbol]) -> Any:
            other = SizedGraph(self._module.graph, self._symbols, values, {*self._fixed, *symbols})
            nodes = {each.name: each for each in other.graph.nodes}
            return other, nodes, Operators(operators.device)

        def is_taken(node: fx.Node, numbers: Sequence[set[Symbol]]) -> bool:
            other, nodes, own = with_numbers(frozenset().union(*numbers))
            with other.assumed():
                return node.name in nodes and own.kind_of(nodes[node.name]) is not None

        for node in counted(list(sized.graph.nodes), "operators read"):
            kind, reason = operators.kind_of(node), f"{name_of(node).partition('.')[0]} needs it"
            if pinned := sized.pinned():
                raise _NeedsNumbers(pinned, reason)
            numbers = [] if kind or not operators.may_take(node) else sized.symbols_of([node])
            if numbers and is_taken(node, numbers):
                for each in list(numbers):
                    fewer = [x for x in numbers if x is not each]
                    numbers = fewer if fewer and is_taken(node, fewer) else numbers
                raise _NeedsNumbers(set().union(*numbers), reason)


def _warn_of(nodes: Sequence[fx.Node], error: Exception, operators: Operators) -> None:
    working = [node for node in nodes if operators.kind_of(node) not in (None, Kind.VIEW)]
    names = dict.fromkeys(name_of(node).partition(".")[0] for node in working or nodes)
    warnings.warn(
        f"The kernel for {', '.join(names)} failed, so PyTorch runs those operators. "
        f"{summary(error)}",
        AutoschedWarning,
        stacklevel=2,
    )
