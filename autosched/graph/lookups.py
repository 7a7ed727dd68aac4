"""Products that read a gather where its elements lie, such as a cache's pages or chosen experts."""

from collections.abc import Collection, Sequence

from tvm.ir import TensorLoad

from autosched.graph.nodes import Node, users_of
from autosched.graph.updates import absorb
from autosched.tir import ir
from autosched.tir.symbolic import sampled

_FEW_USES = 128
_LEAST_BYTES = 256 << 10


def absorb_gathers(nodes: Sequence[Node], outputs: Collection[Node]) -> list[Node]:
    """With few uses of each element, to copy it first would take longer than the product does."""
    users, kept = users_of(nodes), []
    for node in nodes:
        is_thin = all(
            each.is_product and sampled(each.iterations) <= _FEW_USES * sampled(node.size)
            for each in users[node]
        )
        if node in outputs or not (is_thin and _gathers_rows(node)):
            kept.append(node)
            continue
        for each in users[node]:
            absorb(each, node)
    return kept


def _gathers_rows(node: Node) -> bool:
    load = node.value
    if not (node.is_map and isinstance(load, TensorLoad) and sampled(node.bytes) >= _LEAST_BYTES):
        return False
    *outer, last = load.indices
    is_same = node.sources[load.source].dtype == node.dtype
    return is_same and bool(ir.loads(outer)) and last.same_as(node.axes[-1].var)
