"""Giving a stage of their own to the few elements that a reduction takes of a product's result.

A contrastive loss sums a diagonal. Only a map's elements can be computed again from the factors.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from autosched.graph.nodes import Node
from autosched.tir import ir
from autosched.tir.symbolic import sampled

_FEW = 64
"""One element in so many."""


def separate_picks(nodes: Sequence[Node]) -> list[Node]:
    result = []
    for node in nodes:
        if node.is_reduction and any(_is_picked(each, node) for each in node.sources.values()):
            result.append(_terms_of(node))
        result.append(node)
    return result


def _is_picked(source: Node, reader: Node) -> bool:
    is_few = _FEW * sampled(reader.iterations) <= sampled(source.size)
    return is_few and source.beginning.is_product


def _terms_of(node: Node) -> Node:
    """The reduction is changed to read them."""
    dtype, axes = ir.dtype_of(node.value), [x._replace(reduction=False) for x in node.axes]
    buffer = ir.new_buffer("take", [axis.extent for axis in axes], dtype)
    terms = replace(node, name="take", buffer=buffer, dtype=dtype, axes=axes, reduction=None)
    node.value, node.sources = tirx.BufferLoad(buffer, [x.var for x in axes]), {buffer: terms}
    return terms
