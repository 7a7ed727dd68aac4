"""Small maps of the arguments, such as the gain of each batch norm, in a few launches."""

from collections import defaultdict
from collections.abc import Sequence

from autosched.graph.nodes import Node
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

_MOST_ELEMENTS = 1 << 14
_LEAST_NODES, _MOST_NODES = 3, 16


def gather_small_maps(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups of one shape, in the order in which they must run, and before all other nodes. Their
    results are broadcast, so to compute them where they are read would repeat the work."""
    chosen = {
        x
        for x in nodes
        if x.is_map and not is_symbolic(x.size) and x.size <= _MOST_ELEMENTS and x.axes
    }
    computed = set(nodes)
    while unfit := _unfit(nodes, chosen, computed):
        chosen -= unfit
    by_shape: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node in nodes:
        by_shape[ir.shape_of(node.buffer)] += [node] * (node in chosen)
    alike = [each for each in by_shape.values() if len(each) >= _LEAST_NODES]
    return [
        each[at : at + _MOST_NODES] for each in alike for at in range(0, len(each), _MOST_NODES)
    ]


def _unfit(nodes: Sequence[Node], chosen: set[Node], computed: set[Node]) -> set[Node]:
    unfit = set()
    for node in nodes:
        if node.is_apart:
            unfit |= chosen.intersection(node.sources.values())
        for load in ir.loads(node.value):
            source = node.sources[load.source]
            is_beside = load.source.same_as(source.buffer) and ir.same(
                list(load.indices), [axis.var for axis in node.axes]
            )
            if node in chosen and source in computed and not (source in chosen and is_beside):
                unfit.add(node)
            elif node not in chosen and source in chosen and node.iterations <= source.size:
                unfit.add(source)
    return unfit
