"""Working a map out again in the kernels that read it, where that moves less memory."""

from autosched.analysis.costs import count_operations
from autosched.graph.asking import FusionOracle
from autosched.graph.nodes import Node

_LEAST_BYTES = 1 << 20
_SLIGHT = 16
_OPERATIONS_A_BYTE = 10
"""A GPU does about so many in the time that it takes to move one."""


def recompute_maps(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """Afterwards a node may be in several groups, none of which stores it."""
    groups = [list(group) for group in groups]
    for group in groups:
        for node in reversed(list(group)):
            is_large = node.is_map and node.bytes >= _LEAST_BYTES
            if is_large and node in group and node not in oracle.outputs:
                _recompute(node, group, groups, oracle)
    return [group for group in groups if group]


def _recompute(
    node: Node, home: list[Node], groups: list[list[Node]], oracle: FusionOracle
) -> None:
    readers = [x for x in groups if node not in x and not oracle.users[node].isdisjoint(x)]
    users = [x for group in readers for x in group if x in oracle.users[node]]
    hosts = [x for x in readers if not all(y.is_map or y.is_reduction for y in x)]
    if not (users and all(x.is_map or x.is_reduction for x in users)):
        return
    if any(x.is_apart or x.scan for group in hosts for x in group):
        return
    stored = {x for group in groups for y in group for x in y.sources.values() if x not in group}
    stored |= oracle.outputs
    maps, leaves = [node], set[Node]()
    for each in maps:
        for source in (x for x in each.sources.values() if x not in maps):
            is_open = source in home and source.is_map and source not in stored
            maps.append(source) if is_open and source.size == node.size else leaves.add(source)
    if any(sum(each in group for group in groups) > 1 for each in (node, *leaves)):
        return
    if _is_chain(home) or any(
        x in home and x not in stored and x.size >= node.size for x in leaves
    ):
        return
    # What is stored is read from memory once a kernel, but what is not is worked out each time.
    shares = [min(1, max(x.iterations for x in users if x in y) / node.size) for y in readers]
    work = sum(x.iterations for x in users) * sum(count_operations(x.value) for x in maps)
    moved = sum(
        share * sum(x.bytes for x in leaves if oracle.users[x].isdisjoint(group))
        for share, group in zip(shares, readers, strict=True)
    )
    if max(moved, work / _OPERATIONS_A_BYTE) >= (1 + sum(shares)) * node.bytes:
        return
    early = [x for x in home if x in maps]
    # A product's kernel waits for what it loads, so it takes only what is made of next to nothing.
    if hosts and _SLIGHT * sum(x.bytes for x in leaves) > node.bytes:
        return
    if not all(oracle.adds_no_kernel_before(early, group) for group in hosts):
        return
    for group in readers:
        group[:] = [*early, *(x for x in group if x not in maps)]
    for each in reversed(list(home)):
        if each in maps and oracle.users[each].isdisjoint(home):
            home.remove(each)


def _is_chain(group: list[Node]) -> bool:
    reached = set[Node]()
    for node in group:
        follows = not reached.isdisjoint(node.sources.values())
        if follows and node.is_product:
            return True
        reached.update([node] * (follows or node.is_product))
    return False
