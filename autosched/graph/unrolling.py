"""Spelling out a reduction of a few terms, where its result dwarfs all that it is made of.

As a map, the distance between each pair of points can be worked out wherever it is read.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import prod

from tvm.ir import Expr

from autosched.graph import addresses
from autosched.graph.nodes import Node
from autosched.graph.updates import absorb
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic, sampled

_MOST_TERMS = 8
_MOST_SPELT = 400
"""Expression nodes."""
_LEAST_BYTES, _DWARFS = 1 << 20, 16


def unroll_short_reductions(nodes: Sequence[Node]) -> None:
    """Some maps may be left without a reader."""
    for node in nodes:
        if spelt := _with_its_maps(node):
            _unroll(node, spelt)


def _with_its_maps(node: Node) -> Node | None:
    if not node.is_reduction or node.reduction is None or node.reduction.finds:
        return None
    terms, size = prod(x.extent for x in node.axes if x.reduction), sampled(node.size)
    if is_symbolic(terms) or terms > _MOST_TERMS or sampled(node.bytes) < _LEAST_BYTES:
        return None
    spelt = replace(node)
    while terms * len(ir.find(spelt.value, Expr)) <= _MOST_SPELT:
        large = [x for x in spelt.sources.values() if _DWARFS * sampled(x.size) > size]
        if not large:
            return spelt
        if not all(each.is_map for each in large):
            break
        absorb(spelt, large[0])
    return None


def _unroll(node: Node, spelt: Node) -> None:
    assert node.reduction is not None
    reduced = {axis.var: range(axis.extent) for axis in node.axes if axis.reduction}
    places = (dict(zip(reduced, each, strict=True)) for each in product(*reduced.values()))
    terms = (ir.substitute(spelt.value, each) for each in places)
    start = ir.cast(ir.dtype_of(spelt.value), node.reduction.start)
    node.axes = [axis for axis in node.axes if not axis.reduction]
    node.value = addresses.tidied(reduce(node.reduction.kind, terms, start), node.axes)
    node.reduction, node.sources, node.makers = None, spelt.sources, spelt.makers
