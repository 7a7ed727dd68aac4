"""Giving a norm of few rows to the products that read it, whose kernel can then compute it."""

from autosched.analysis.prologues import MOST_ROWS
from autosched.graph.asking import FusionOracle
from autosched.graph.nodes import Node
from autosched.tir import dtypes, symbolic

_LEAST_BYTES = 256 << 10
"""Of weights. With fewer, no stream of them hides the norm."""

Groups = list[list[Node]]


def join_prologues(groups: Groups, oracle: FusionOracle) -> tuple[Groups, set[Node]]:
    """Also the operands that now lie within a group. They are rounded as they were in memory, so
    the two kernels stay among the function's forms."""
    groups, operands = [list(group) for group in groups], set[Node]()
    for n, group in enumerate(groups):
        is_sweep = all(x.is_map or x.is_reduction for x in group)
        if not (is_sweep and any(x.is_reduction for x in group) and group[-1].is_map):
            continue
        operand = group[-1]
        readers = [each for each in groups if not oracle.users[operand].isdisjoint(each)]
        if len(readers) != 1 or operand in oracle.outputs or not _is_thin(operand, oracle):
            continue
        early = _needed_elsewhere(group, oracle)
        host = _host_of(early, groups[:n], oracle) if early else []
        both = list(dict.fromkeys([*(x for x in group if x not in early), *readers[0]]))
        if host is not None and oracle.takes_prologue(both, operand):
            host += early
            readers[0][:], group[:] = both, []
            operands.add(operand)
    return [group for group in groups if group], operands


def _is_thin(operand: Node, oracle: FusionOracle) -> bool:
    """Whether only products read it, which use each of their many weights a few times."""
    products = oracle.users[operand]
    sizes = [x.size for each in products for x in (each, *each.sources.values())]
    if not all(x.is_product for x in products) or symbolic.is_symbolic(*sizes):
        return False
    if not dtypes.is_small_float(operand.dtype):
        return False  # The rules would inline it, and so lose the form with a kernel for the norm.
    weights = {x for each in products for x in each.sources.values()} - {operand}
    is_large = sum(x.bytes for x in weights) >= _LEAST_BYTES
    return is_large and all(
        x.iterations <= MOST_ROWS * sum(w.size for w in weights) for x in products
    )


def _needed_elsewhere(group: list[Node], oracle: FusionOracle) -> list[Node]:
    """Beside its last node, and with what they are made of. A residual is one."""
    needed = oracle.results_of(group) - {group[-1]}
    for node in reversed(group):
        needed.update(node.sources.values() if node in needed else ())
    return [node for node in group if node in needed]


def _host_of(maps: list[Node], earlier: Groups, oracle: FusionOracle) -> list[Node] | None:
    """The last group that they read, if it is a product's whose epilogue they can be."""
    sources = {source for node in maps for source in node.sources.values()}
    host = next((x for x in reversed(earlier) if not sources.isdisjoint(x)), [])
    is_open = any(x.is_product for x in host) and all(x.is_map for x in maps)
    return host if is_open and oracle.adds_no_kernel(host, *maps) else None
