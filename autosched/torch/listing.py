"""What became of a function: its kernels, their times, and what was left to PyTorch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any

from tvm import tirx

from autosched.errors import ArgumentError
from autosched.logs.comparisons import Comparison
from autosched.runtime.kernel import Kernel
from autosched.torch.comparing import Faster
from autosched.tuning.progress import format_time

_WIDTH = 100


@dataclass
class FusedKernel:
    """One of a function's distinct kernels. Its names are those of its first launch."""

    name: str
    func: tirx.PrimFunc = field(repr=False)
    kernel: Kernel = field(repr=False)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[str, ...]
    """The ATen operators that it fuses."""
    latency: float | None
    """Seconds, by the log."""
    calls: int = 1

    @property
    def arguments(self) -> tuple[str, ...]:
        """In the order of `func`'s parameters."""
        return self.inputs + self.outputs

    @property
    def source(self) -> str:
        return self.kernel.source

    @property
    def tuned(self) -> bool:
        return self.kernel.tuned


@dataclass
class GraphReport:
    regions: list[tuple[Faster, list[FusedKernel]]] = field(default_factory=list)
    """Each with a kernel for each of its launches."""
    left: dict[str, Counter[str]] = field(default_factory=dict)
    """By the reason, how often PyTorch runs each operator."""
    broken_by: str | None = None
    """Why Dynamo ended the graph before the function's end."""
    inputs_written: int = 0
    title: str | None = None
    """Which pass of a training step it is."""
    step: Comparison | None = None
    """The times of the whole step that it ends."""
    sizes: list[str] = field(default_factory=list)
    """A line for each of Dynamo's symbolic sizes that varies, or that had to be a number."""

    @property
    def is_idle(self) -> bool:
        """Whether no kernel of ours runs."""
        return all(each.times and each.times.pytorch_wins for each, _ in self.regions)


_ran: ContextVar[list[GraphReport] | None] = ContextVar("autosched_graphs", default=None)


def reported(results: Any, report: GraphReport) -> Any:
    """A graph's results, once `explain` has been told that it ran."""
    if (graphs := _ran.get()) is not None:
        graphs.append(report)
    return results


@contextmanager
def collecting() -> Iterator[list[GraphReport]]:
    """The reports of the graphs that run meanwhile."""
    token = _ran.set(graphs := list[GraphReport]())
    try:
        yield graphs
    finally:
        _ran.reset(token)


class Listing:
    """Print it. `kernels` are the distinct ones, in the order of their first launches."""

    def __init__(self, graphs: Sequence[GraphReport]) -> None:
        self._graphs = list({id(each): each for each in graphs}.values())
        self.kernels = _distinct(
            [each for graph in graphs for _, launches in graph.regions for each in launches]
        )

    def _obstacle(self) -> str | None:
        """Why the kernels are not all that the call runs."""
        if any(each.title for each in self._graphs):
            return "it was made for training. Build it with backward=False"
        if len(self._graphs) > 1 or any(each.broken_by for each in self._graphs):
            return "Dynamo breaks it into parts, with Python between them"
        if left := [name for x in self._graphs for names in x.left.values() for name in names]:
            return f"PyTorch runs {_listed(left)}"
        return None if self.kernels else "it has no kernel"

    def __str__(self) -> str:
        if not self._graphs:
            return "No graph reached autosched's backend, so PyTorch runs it all."
        lines = []
        for number, graph in enumerate(self._graphs, 1):
            if len(self._graphs) > 1:
                lines.append(graph.title or f"Graph {number} of {len(self._graphs)}")
            indent = "  " * (len(self._graphs) > 1)
            lines += (indent + line for line in _graph_lines(graph))
            lines += [f"Both passes: {_verdict(graph.step)}"] if graph.step else []
        return "\n".join(lines)

    __repr__ = __str__


def explain(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Listing:
    """Call what `torch.compile` gave with our backend, and list what that call ran."""
    if not callable(compiled):
        raise ArgumentError(
            f"explain takes what torch.compile returns, not a {type(compiled).__name__}."
        )
    with collecting() as graphs:
        compiled(*args, **kwargs)
    return Listing(graphs)


def _distinct(launches: Sequence[FusedKernel]) -> list[FusedKernel]:
    calls = Counter(each.name for each in launches)
    first = {each.name: each for each in reversed(launches)}
    return [replace(first[name], calls=count) for name, count in calls.items()]


def _graph_lines(graph: GraphReport) -> Iterator[str]:
    yield from graph.sizes
    for number, (region, launches) in enumerate(graph.regions, 1):
        count = f"{len(launches)} launch{'es' * (len(launches) != 1)}"
        yield f"Region {number}: {count}, {_verdict(region.times)}"
        for each in _distinct(launches):
            state = "tuned" if each.tuned else "untuned"
            facts = [state, *([format_time(each.latency)] if each.latency else [])]
            facts += [f"{each.calls} calls"] * (each.calls > 1)
            yield f"  {each.name}: {', '.join(facts)}"
            yield f"    fuses {_listed(each.operators)}"
            yield f"    ({_listed(each.inputs)}) -> {_listed(each.outputs)}"
    if graph.left:
        yield "Left to PyTorch:"
    for reason, counts in graph.left.items():
        names = [name + f" ×{count}" * (count > 1) for name, count in counts.items()]
        yield f"  {_listed(names)}: {reason}"
    if not (graph.regions or graph.left):
        yield "Nothing is computed."
    if graph.broken_by:
        yield f"Dynamo ends the graph here: {graph.broken_by}"


def _verdict(times: Comparison | None) -> str:
    if times is None:
        return "not timed beside PyTorch"
    ours = format_time(times.kernels)
    if times.pytorch is None:
        return f"{ours}, where PyTorch runs out of memory"
    both = f"{ours} beside PyTorch's {format_time(times.pytorch)}"
    ratio = f"({times.pytorch / times.kernels:.2f}×)"
    return f"{both} {ratio}{', so PyTorch runs it' * times.pytorch_wins}"


def _listed(names: Sequence[str]) -> str:
    return shorten(", ".join(names), _WIDTH, placeholder=" ...")
