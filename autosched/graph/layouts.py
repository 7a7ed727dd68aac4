"""Which convolutions should store their results channels-first."""

from collections.abc import Sequence
from typing import Any

from autosched.graph.addresses import strides_in
from autosched.graph.nodes import Node, users_of


def turned_early(nodes: Sequence[Node]) -> set[Any]:
    """The makers of those whose results are reduced, and then copied into another order. A product
    turns its tiles as it stores them, where a norm would have to read or write across lines."""
    users = users_of(nodes)

    def is_turned_late(conv: Node) -> bool:
        reached, copies = [conv], []
        for node in reached:
            if any(x.name == "conv" or (x.is_product and node.name != "copy") for x in users[node]):
                return False
            if node.name == "copy":
                copies.append(node)
            else:
                reached += [x for x in users[node] if x not in reached]
        turned = (x for x in copies if x.axes and strides_in(x.value, x.axes)[-1] != 1)
        return any(x.is_reduction for x in reached) and any(2 * x.size > conv.size for x in turned)

    convs = (node for node in nodes if node.is_product and node.name == "conv")
    return {node.makers[0] for node in convs if is_turned_late(node)}
