"""Dividing a graph of ATen operators between autosched and PyTorch."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from autosched.torch.nodes import copy_into, is_dense, whole_of
from autosched.torch.sizes import computing_sizes
from autosched.torch.taking import Kind, Operators

_COPY = torch.ops.aten.copy_.default


@dataclass
class Region:
    nodes: list[fx.Node] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    replaced: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """The outputs that are new values of inputs, which the region may write straight into those.
    To run it twice is then not the same as to run it once."""
    sizes: Sequence[torch.SymInt] = ()
    """The graph's symbolic ones, which a call takes after the inputs."""

    def example_of(self, output: fx.Node) -> torch.Tensor:
        """An input's new value lies as that input does, whatever strides the tracer gave it."""
        is_input = output in self.replaced and any(x.target is _COPY for x in output.users)
        return (self.replaced[output] if is_input else output).meta["val"]


class Division:
    """PyTorch and autosched take turns: even ones are PyTorch's. Views, and simple work on weights,
    belong to neither, and each that needs one repeats it. So a region returns only new tensors."""

    def __init__(
        self,
        graph: fx.Graph,
        weights: Collection[fx.Node],
        operators: Operators,
        refused: Collection[fx.Node] = (),
        sizes: Sequence[torch.SymInt] = (),
    ) -> None:
        self._sizes = sizes
        self._graph, self._turns = graph, dict[fx.Node, int]()
        self._repeated: set[fx.Node] = set()
        self._copies = graph.find_nodes(op="call_function", target=_COPY)
        fixed, last, ours = set(weights), 0, set()
        for node in graph.nodes:
            sources = node.all_input_nodes
            turn = max((self._turns[each] for each in sources), default=0)
            if node.target is operator.getitem:
                self._repeated.update([node] if sources[0] in self._repeated else [])
            elif node.op in ("placeholder", "get_attr"):
                pass
            elif node.target is _COPY:
                # An input takes its new value when all have read the old one.
                turn = max(self._turns.values())
                turn = last = turn + turn % 2
            elif node in refused or (kind := operators.kind_of(node)) is None:
                turn = last = max(last, turn + turn % 2)  # In order, for those with effects.
            elif kind is Kind.VIEW or (kind is Kind.MAP and fixed.issuperset(sources)):
                self._repeated.add(node)
            else:
                turn += 1 - turn % 2
                ours.add(turn)
            fixed.update([node] if node in self._repeated and fixed.issuperset(sources) else [])
            self._turns[node] = turn
        self._put_off()
        ours &= {n for node, n in self._turns.items() if node not in self._repeated}
        self.regions = {turn: self._region(turn) for turn in sorted(ours)}

    def _put_off(self) -> None:
        """What a backward pass computes again waits for its first reader. In an earlier region it
        would have to be stored after all."""
        for node in reversed(self._graph.nodes):
            is_ours = node in self._repeated or self._turns[node] % 2
            if node.meta.get("can_wait") and node.users and is_ours:
                changes = (x for x in self._copies if self._turns[x] > self._turns[node])
                first = min(self._turns[each] for each in (*node.users, *changes))
                self._turns[node] = first if node in self._repeated else first - 1 + first % 2

    def _region(self, turn: int) -> Region:
        own = {x for x, n in self._turns.items() if n == turn and x not in self._repeated}
        nodes, read = set(own), set()
        for node in reversed(self._graph.nodes):
            if node in own or (node in read and node in self._repeated):
                nodes.add(node)
                read.update(node.all_input_nodes)

        def escapes(node: fx.Node) -> bool:
            return any(escapes(x) if x in self._repeated else x not in own for x in node.users)

        replaced = {
            whole_of(x.args[1]): x.args[0] for x in self._copies if self._may_replace(x, own)
        }
        read.update(replaced.values())
        return Region(
            [node for node in self._graph.nodes if node in nodes],
            [node for node in self._graph.nodes if node in read and node not in nodes],
            [node for node in self._graph.nodes if node in own and escapes(node)],
            replaced,
            self._sizes,
        )

    def _may_replace(self, copy: fx.Node, own: Collection[fx.Node]) -> bool:
        """Whether the region makes the input's new value, and no later turn needs the old one. The
        copy then finds that it has nothing to do."""
        given, new = copy.args[0], whole_of(copy.args[1])
        if given.op != "placeholder" or new not in own:
            return False
        old, fresh = given.meta["val"], copy.args[1].meta["val"]
        if (old.shape, old.dtype) != (fresh.shape, fresh.dtype) or not is_dense(old):
            return False
        readers = self._readers(given) - {copy}
        is_last = all(self._turns[x] <= self._turns[new] and x.op != "output" for x in readers)
        # Others may rely on the strides that the tracer has given the new value.
        others = self._readers(new) - {copy, *own} - self._repeated
        return is_last and (old.stride() == fresh.stride() or (new is copy.args[1] and not others))

    def _readers(self, node: fx.Node) -> set[fx.Node]:
        """Of its memory."""
        readers = list(node.users)
        for each in readers:
            is_view = getattr(each.target, "is_view", False) or each.target is operator.getitem
            readers += each.users if is_view or each in self._repeated else ()
        return set(readers)

    def joined(self, calls: dict[int, Callable[..., Any]]) -> fx.Graph:
        """The graph with a call in each region's place. It takes the sizes last."""
        graph, made = fx.Graph(), dict[fx.Node, fx.Node]()

        def copied(node: fx.Node) -> fx.Node:
            if node not in made:
                made[node] = copy_into(graph, node, copied)
            return made[node]

        waiting, ends = dict(self.regions), (*self._copies, self._graph.output_node())
        last_values = [x for node in ends for x in node.all_input_nodes if x.target is not _COPY]
        for node in sorted(self._graph.nodes, key=lambda x: (x.op == "output", self._turns[x])):
            turn = self._turns[node]
            if node in self._repeated:
                continue
            if node.target is _COPY:
                for each in last_values:  # Before any input changes.
                    copied(each)
            if turn not in self.regions:
                copied(node)
            elif region := waiting.pop(turn, None):
                given = *map(copied, region.inputs), *self._sizes
                results = graph.call_function(calls[turn])
                results.args = given
                for n, output in enumerate(region.outputs):
                    made[output] = graph.call_function(operator.getitem, (results, n))
        return computing_sizes(graph, self._sizes)
