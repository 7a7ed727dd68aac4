"""A graph's kernels and leftover operators, in the words of the function that it came from."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import fx

from autosched.graph import Node
from autosched.torch.nodes import name_of
from autosched.torch.running import RegionCall
from autosched.torch.taking import Operators

Names = tuple[str, ...]

_SCOPE = re.compile(r"^[LG]\['(\w+)'\]")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_WRAPPED = re.compile(r"^(self|fn|function)\.")


def input_names(module: fx.GraphModule, arguments: Sequence[str]) -> list[str]:
    """Of Dynamo's graph, such as `x` and `layers.0.weight`."""

    def spelt(node: fx.Node) -> str:
        source = getattr(node.meta.get("grapharg"), "source", None)
        if source is None:
            return str(node.name)
        text = source.name() if callable(source.name) else source.name  # By PyTorch's version.
        text = _WRAPPED.sub("", _MEMBER.sub(r".\1", _SCOPE.sub(r"\1", text)))
        text = re.sub(r"^kwargs\['(\w+)'\]", r"\1", text)
        known = {f"args[{n}]": name for n, name in enumerate(arguments)}
        return re.sub(r"^args\[\d+\]", lambda found: known.get(found[0], found[0]), text)

    return list(map(spelt, module.graph.find_nodes(op="placeholder")))


def break_in(module: fx.GraphModule) -> str | None:
    cause = getattr(module, "compile_subgraph_reason", None)
    return cause.reason.strip().partition("\n")[0] if cause and cause.graph_break else None


def launch_names(
    call: RegionCall, names: Mapping[fx.Node, str]
) -> Iterator[tuple[Names, Names, Names]]:
    """For each launch, its inputs, its outputs and its operators."""
    known: dict[Node, str] = {}

    def named(node: Node) -> str:
        if node in known:
            return known[node]
        if (given := call.input_for(node)) is not None:
            return names.get(given, given.name)
        origins = [node]
        for each in origins:
            origins += [source for source in each.sources.values() if source not in origins]
        weights = [named(each) for each in origins if call.input_for(each) is not None]
        return f"folded({', '.join(weights)})" if weights else "constant"

    for launch in call.plan.launches:
        inputs = tuple(named(view.node) for view in launch.inputs)
        for view in launch.outputs:
            makers = call.makers_of([view.node])
            known[view.node] = makers[-1].name if makers else view.node.name
        working = _working(call.makers_of(launch.nodes))
        operators = tuple(dict.fromkeys(map(_short_name, working))) or ("a copy",)
        yield inputs, tuple(known[view.node] for view in launch.outputs), operators


def left_to_pytorch(
    graph: fx.Graph,
    taken: Collection[fx.Node],
    operators: Operators,
    reasons: Mapping[fx.Node, str],
) -> dict[str, Counter[str]]:
    """By the reason, how often it runs each operator. Views cost nothing, and are not listed."""
    left: dict[str, Counter[str]] = defaultdict(Counter)
    for node in _working(graph.nodes):
        if node not in taken:
            left[reasons.get(node) or _why_left(node, operators)][_short_name(node)] += 1
    return dict(left)


def _why_left(node: fx.Node, operators: Operators) -> str:
    return operators.refusal_of(node) or "it only fills a tensor, or works on the weights alone"


def _working(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [
        node
        for node in nodes
        if node.op == "call_function"
        and node.target is not operator.getitem
        and not getattr(node.target, "is_view", False)
        and name_of(node) not in ("_unsafe_view.default", "copy_.default")
        and not name_of(node).startswith("sym_")
        and _tensors([node, *node.all_input_nodes])
    ]


def _tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    examples = (node.meta.get("val") for node in nodes)
    return [each for each in examples if isinstance(each, torch.Tensor)]


def _short_name(node: fx.Node) -> str:
    return name_of(node).partition(".")[0]
