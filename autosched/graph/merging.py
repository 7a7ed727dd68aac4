"""Merging a kernel with the one that reads its large result, where the rules can then fuse them."""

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
        tiles = tiles or {node.iterations for node in group if node.is_reduction}
        is_large = any(node.size in tiles and not users[node] <= set(group) for node in group)
        if not is_large or len(readers) != 1 or not oracle.outputs.isdisjoint(group):
            continue
        (later,) = readers
        if _fuses(group, merged[later], oracle):
            merged[later] = [*group, *merged[later]]
            homes |= dict.fromkeys(merged.pop(n), later)
    return list(merged.values())


def _fuses(first: list[Node], second: list[Node], oracle: FusionOracle) -> bool:
    both = [*first, *second]
    if len(both) > _MOST_NODES or second[0].is_apart:
        return False
    if any(node.is_product for node in first):
        return oracle.keeps_products_on_chip(both)
    return not any(node.is_product for node in second) and oracle.is_one_kernel(both)
