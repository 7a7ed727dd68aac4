"""Merging a product's kernel with the one that reads it, where the rules can then fuse them."""

from autosched.graph.asking import FusionOracle
from autosched.graph.nodes import Node

_MOST_NODES = 48


def merge_groups(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """The groups come, and stay, in an order in which they can run."""
    homes, users = {node: n for n, group in enumerate(groups) for node in group}, oracle.users
    merged = dict(enumerate(groups))
    for n in range(len(groups)) if oracle.hardware.is_gpu else ():
        group = merged[n]
        readers = {homes[x] for node in group for x in users[node]} - {n}
        tiles = {node.size for node in group if node.is_product}
        is_large = any(node.size in tiles and not users[node] <= set(group) for node in group)
        if not is_large or len(readers) != 1 or not oracle.outputs.isdisjoint(group):
            continue
        (later,) = readers
        both = [*group, *merged[later]]
        if len(both) <= _MOST_NODES and not both[-1].update and oracle.keeps_products_on_chip(both):
            merged[later] = both
            homes |= dict.fromkeys(merged.pop(n), later)
    return list(merged.values())
