"""Merging a kernel with the one that reads its large result, where the rules can then fuse them."""

from autosched.graph import addresses
from autosched.graph.asking import FusionOracle
from autosched.graph.nodes import Node, reads_windows

_MOST_NODES = 48
_DWARFS = 4
_MOST_PASSED = 4
_LARGE = 1 << 18


def merge_groups(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """The groups come, and stay, in an order in which they can run."""
    homes, users = {node: n for n, group in enumerate(groups) for node in group}, oracle.users
    merged = dict(enumerate(groups))
    for n in range(len(groups)):
        group = merged.get(n, [])
        readers = {homes[x] for node in group for x in users[node]} - {n}
        tiles = {node.size for node in group if node.is_product}
        if not tiles and oracle.hardware.is_gpu:
            tiles = {node.iterations for node in group if node.is_reduction}
        is_large = any(node.size in tiles and not users[node] <= set(group) for node in group)
        if not (is_large and readers):
            continue
        *others, later = sorted(readers)
        second = [node for each in (*others, later) for node in merged[each]]
        waiting = {homes[x] for each in others for node in merged[each] for x in users[node]}
        if others and not (
            _only_reduce(second, group, oracle) and min(waiting - readers, default=later) >= later
        ):
            continue
        # In training, a gated layer also gives its two products.
        is_open = oracle.outputs.isdisjoint(group) or _share_a_factor(group, second)
        if is_open and not _holds_factors(group, second) and _fuses(group, second, oracle):
            merged[later] = [*group, *second]
            homes |= {node: later for each in (n, *others) for node in merged.pop(each)}
    return _with_totals(list(merged.values()), oracle)


def _with_totals(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """What only folds a sweep's unrounded results for each row, as a loss's mean does, stays in its
    function as a second kernel. The rules then see how the total is rounded."""
    kept: list[list[Node]] = []
    for group in groups:
        before, both = (kept[-1], {*kept[-1], *group}) if kept else ([], set())
        parts = [x for x in group[0].sources.values() if x in before and x.is_reduction]
        is_total = group[0].is_reduction and any(x.dtype != group[0].dtype for x in parts)
        is_plain = all(x.is_map or x.is_reduction for x in both)
        if is_total and is_plain and all(oracle.users[x] <= both for x in before):
            kept[-1] = [*before, *group]
        else:
            kept.append(group)
    return kept


def _only_reduce(readers: list[Node], group: list[Node], oracle: FusionOracle) -> bool:
    """Whether they keep nothing of the size of its product, as a loss's several sums do."""
    size = max((x.size for x in group if x.is_product), default=0)
    return (
        all(x.size < size for x in oracle.results_of(readers))
        and not any(x.is_product or x.is_apart for x in readers)
        and size > 0
    )


def _holds_factors(first: list[Node], second: list[Node]) -> bool:
    """Whether a product would wait for another, and keep a factor that dwarfs its result."""
    factors = ((x, y) for x in first if x.is_product for y in x.sources.values())
    theirs = {x for node in second if node.is_product for x in node.sources.values()}
    own = ((x, y) for x, y in factors if y.origin is None and y not in theirs)
    return bool(theirs) and any(y.size >= _DWARFS * x.size for x, y in own)


def _share_a_factor(*groups: list[Node]) -> bool:
    first, second = (
        {x for y in each if y.is_product for x in y.sources.values()} for each in groups
    )
    return not first.isdisjoint(second)


def _normalises_pixels(first: list[Node], second: list[Node], oracle: FusionOracle) -> bool:
    """Whether a convolution stores channels-first for a norm along its pixels. A tile would have to
    be one row of them, and any other form would pass float32 through memory, untransposed."""
    conv = next((x for x in first if x.name == "conv"), None)
    if conv is None or not any(x.name == "copy" for x in first):
        return False
    along_memory = (
        addresses.strides_in(x.value, x.axes)[-1] == 1 for x in second if x.is_reduction
    )
    return any(x.size >= conv.size for x in oracle.results_of(second)) and any(along_memory)


def _fuses(first: list[Node], second: list[Node], oracle: FusionOracle) -> bool:
    both = [*first, *second]
    if len(both) > _MOST_NODES or second[0].is_apart:
        return False
    if any(node.is_product for node in first):
        is_apart = reads_windows(second, first) or _normalises_pixels(first, second, oracle)
        return not is_apart and oracle.keeps_products_on_chip(both)
    return not any(node.is_product for node in second) and oracle.is_one_kernel(both)


def share_reads(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """Sweeps that read one large tensor, as a norm's gradients do, if they can be one kernel. That
    may show only once the maps between them have been repeated in each."""
    kept: list[list[Node]] = []
    for group in groups:
        kept.append(group)
        while oracle.hardware.is_gpu and _take_in_earlier(kept, oracle):
            pass
    return kept


def _take_in_earlier(groups: list[list[Node]], oracle: FusionOracle) -> bool:
    """Merge some group into the last."""
    for n in reversed(range(len(groups) - 1)[-_MOST_PASSED:]):
        earlier, *between, later = groups[n:]
        is_free = _inputs([x for each in between for x in each]).isdisjoint(earlier)
        if not (is_free and _are_alike(earlier, later)):
            continue
        # A sweep takes its rows from its first reduction.
        orders = [earlier + later] + [later + earlier] * _inputs(later).isdisjoint(earlier)
        for both in (list(dict.fromkeys(each)) for each in orders):
            if len(both) <= _MOST_NODES and oracle.is_one_kernel(both):
                groups[n:] = [*between, both]
                return True
    return False


def _are_alike(*groups: list[Node]) -> bool:
    nodes = [node for group in groups for node in group]
    if not all(x.is_map or x.is_reduction for x in nodes):
        return False
    sizes = {node.iterations for node in nodes if node.is_reduction}
    shared = set.intersection(*map(_inputs, groups))
    return len(sizes) == 1 and any(x.size in sizes and x.size >= _LARGE for x in shared)


def join_chains(groups: list[list[Node]], oracle: FusionOracle) -> list[list[Node]]:
    """Chains that compute the same scores, as attention's gradients do, if atomics let them be one
    kernel. What reads the earlier ones then waits for the last."""

    def scores(group: list[Node]) -> int:
        sizes = [node.size for node in group if node.is_product]
        return max(sizes) if len(sizes) > 1 else 0

    groups, n = list(groups), 0
    while n < len(groups):
        size, inputs = scores(groups[n]), _inputs(groups[n])
        alike = [x for x in groups[n:] if size == scores(x) > 0 and len(inputs & _inputs(x)) > 1]
        if len(alike) < 2:
            n += 1
            continue
        end = groups.index(alike[-1]) + 1
        joined = list(dict.fromkeys(node for each in alike for node in each))
        early, late, waiting = list[list[Node]](), list[list[Node]](), set(joined)
        for group in (each for each in groups[n:end] if each not in alike):
            waits = not waiting.isdisjoint(_inputs(group))
            (late if waits else early).append(group)
            waiting.update(group if waits else ())
        is_free = all(waiting.isdisjoint(_inputs(each)) for each in alike)
        if is_free and oracle.merges_chains(joined):
            groups[n:end] = [*early, joined, *late]
        else:
            n += 1
    return groups


def _inputs(nodes: list[Node]) -> set[Node]:
    return {source for node in nodes for source in node.sources.values()}.difference(nodes)
