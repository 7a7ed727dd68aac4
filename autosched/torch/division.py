"""Dividing a graph of ATen operators between autosched and PyTorch."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from tvm import relax

from autosched.relax.operators import Legalizer, is_static, shape_of
from autosched.relax.translating import can_translate
from autosched.torch.converters import BINARY, Importer
from autosched.torch.nodes import ATTENTIONS, dtype_name, name_of


def _defaults(names: str) -> set[str]:
    return {name if "." in name else f"{name}.default" for name in names.split()}


# Only what the tests compare with PyTorch. Lookups stay with it, as it checks their indices.
_VIEWS = _defaults("""
    alias expand permute select.int slice.Tensor split_with_sizes squeeze.dims unsqueeze view
""")
_MAPS = set(BINARY) | _defaults("""
    _native_batch_norm_legit_no_training _to_copy abs arange.start_step bitwise_and.Tensor
    bitwise_not bitwise_or.Tensor cat clamp clone constant_pad_nd cos erf exp full full_like gelu
    hardtanh leaky_relu log logical_and logical_not logical_or maximum minimum neg
    pow.Tensor_Scalar reciprocal relu rsqrt scalar_tensor sigmoid sin sqrt tanh where.self
""")
_WORTHWHILE = _defaults(" ".join(ATTENTIONS)) | _defaults("""
    _adaptive_avg_pool2d _log_softmax _softmax addmm avg_pool2d bmm convolution
    max_pool2d_with_indices mean.dim mm native_layer_norm sum.dim_IntList
""")
"""A region without one of these is left to PyTorch."""


@dataclass
class Region:
    nodes: list[fx.Node] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)


class Division:
    """PyTorch and autosched take turns: even ones are PyTorch's. Views, and simple work on weights,
    belong to neither, and each that needs one repeats it. So a region returns only new tensors."""

    def __init__(self, graph: fx.Graph, weights: Collection[fx.Node], legalizer: Legalizer) -> None:
        self._graph, self._turns = graph, dict[fx.Node, int]()
        self._repeated: set[fx.Node] = set()
        fixed, last, importer = set(weights), 0, Importer()
        examples = (node.meta.get("val") for node in graph.nodes)
        devices = [each.device for each in examples if isinstance(each, torch.Tensor)]
        self.device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        for node in graph.nodes:
            sources = node.all_input_nodes
            turn = max((self._turns[each] for each in sources), default=0)
            if node.target is operator.getitem:
                self._repeated.update([node] if sources[0] in self._repeated else [])
            elif node.op in ("placeholder", "get_attr"):
                pass
            elif not _can_take(node, self.device, importer, legalizer):
                turn = last = max(last, turn + turn % 2)  # In order, for those with effects.
            elif name_of(node) in _VIEWS or (name_of(node) in _MAPS and fixed.issuperset(sources)):
                self._repeated.add(node)
            else:
                turn += 1 - turn % 2
            fixed.update([node] if node in self._repeated and fixed.issuperset(sources) else [])
            self._turns[node] = turn
        worthwhile = {turn for node, turn in self._turns.items() if name_of(node) in _WORTHWHILE}
        self.regions = {turn: self._region(turn) for turn in sorted(worthwhile) if turn % 2}

    def _region(self, turn: int) -> Region:
        own = {x for x, n in self._turns.items() if n == turn and x not in self._repeated}
        nodes, read = set(own), set()
        for node in reversed(self._graph.nodes):
            if node in own or (node in read and node in self._repeated):
                nodes.add(node)
                read.update(node.all_input_nodes)

        def escapes(node: fx.Node) -> bool:
            return any(escapes(x) if x in self._repeated else x not in own for x in node.users)

        return Region(
            [node for node in self._graph.nodes if node in nodes],
            [node for node in self._graph.nodes if node in read and node not in nodes],
            [node for node in self._graph.nodes if node in own and escapes(node)],
        )

    def joined(self, calls: dict[int, Callable[..., Any]]) -> fx.Graph:
        """The graph with a call in each region's place."""
        graph, made = fx.Graph(), dict[fx.Node, fx.Node]()

        def copied(node: fx.Node) -> fx.Node:
            if node not in made:
                made[node] = graph.node_copy(node, copied)
            return made[node]

        waiting = dict(self.regions)
        for node in sorted(self._graph.nodes, key=lambda x: (x.op == "output", self._turns[x])):
            turn = self._turns[node]
            if node in self._repeated:
                continue
            if turn not in self.regions:
                copied(node)
            elif region := waiting.pop(turn, None):
                results = graph.call_function(calls[turn], tuple(map(copied, region.inputs)))
                for n, output in enumerate(region.outputs):
                    made[output] = graph.call_function(operator.getitem, (results, n))
        return graph


def variable_for(example: torch.Tensor, order: Collection[int] | None = None) -> Any:
    shape = [example.shape[n] for n in (range(example.ndim) if order is None else order)]
    return relax.Var("x", relax.TensorType(shape, dtype_name(example.dtype)))


def _can_take(
    node: fx.Node, device: torch.device, importer: Importer, legalizer: Legalizer
) -> bool:
    """Found by importing it alone."""
    name, result = name_of(node), node.meta.get("val")
    if name not in _VIEWS | _MAPS | _WORTHWHILE:
        return False
    if isinstance(result, list | tuple):
        if name not in _VIEWS and any(user.args[1] for user in node.users):
            return False
        result = result[0]
    examples = [result, *(each.meta.get("val") for each in node.all_input_nodes)]
    if not all(isinstance(each, torch.Tensor) for each in examples):
        return False
    if {(each.device, each.layout) for each in examples} != {(device, torch.strided)}:
        return False
    importer.block_builder = builder = relax.BlockBuilder()
    try:
        importer.env = {each: variable_for(each.meta["val"]) for each in node.all_input_nodes}
        with builder.function("main", list(importer.env.values())):
            value = importer.convert_map[name](node)
            is_tuple = isinstance(value, list) or isinstance(value.ty, relax.TupleType)
            value = builder.emit(value[0] if is_tuple else value)
            builder.emit_func_output(value)
    except Exception:  # The importer refuses in every way that there is.
        return False
    bindings = [each for block in builder.get()["main"].body.blocks for each in block.bindings]
    is_right = is_static(value.ty) and shape_of(value) == tuple(result.shape)
    return is_right and all(can_translate(binding, legalizer) for binding in bindings)
