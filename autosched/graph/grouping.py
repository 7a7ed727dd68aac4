"""Which nodes share a kernel. Any division is correct; the rules say which of these fuse."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm.ir import Expr, TensorLoad

from autosched.analysis.chain import MOST_FIRSTS
from autosched.graph.asking import FusionOracle
from autosched.graph.nodes import Node, reads_windows
from autosched.tir import ir

_MOST_NODES = 64
_MOST_SPELT = 2000
"""Expression nodes of an epilogue, which spells each map out wherever it is used."""


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    position: int

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.is_product]

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.reduction]


def group_nodes(nodes: Sequence[Node], oracle: FusionOracle) -> list[list[Node]]:
    """The kernels in an order in which they can run, and so the nodes of each."""
    grouper = _Grouper(oracle)
    for position, node in enumerate(nodes):
        grouper.place(node, position)
    groups = sorted(set(grouper.homes.values()), key=lambda group: group.position)
    return [group.nodes for group in groups]


class _Grouper:
    def __init__(self, oracle: FusionOracle) -> None:
        self.homes: dict[Node, _Group] = {}
        self._latest: dict[Node, _Group] = {}
        """The last group that reduces each node."""
        self._oracle, self._outputs, self._users = oracle, oracle.outputs, oracle.users

    def place(self, node: Node, position: int) -> None:
        """Only the latest of its producers can take a node, as the others must have run."""
        if node.is_apart:
            last = next(reversed(self.homes), None)
            is_twin = node.sort is not None and last is not None and last.sort is node.sort
            self.homes[node] = self.homes[last] if last and is_twin else _Group([], position)
            self.homes[node].nodes.append(node)
            return
        drawn = self._chain_into(node) if node.is_product else self._maps_into(node)
        early = [each for group in drawn for each in group.nodes]
        producers = [group for group in self._producers([*early, node]) if group not in drawn]
        home = _Group([], position)
        if producers and not node.is_product and producers[-1] not in self._producers(early):
            has_room = len(early) + len(producers[-1].nodes) < _MOST_NODES
            home = producers[-1] if has_room and self._fits(producers[-1], node) else home
        if not home.nodes and node.is_map:
            home = self._beside([*early, node], producers) or home
        if not home.nodes and node.is_reduction:
            home = self._sibling_of([*early, node], producers) or home
        home.nodes = [*early, *home.nodes, node]
        if len(producers) > 1 and home is producers[-1] and self._may_join(home, producers[-2]):
            producers[-2].nodes += home.nodes
            home = producers[-2]
        for source in (x for each in (*early, node) for x in _large(each) if node.is_reduction):
            self._latest[source] = home
        self.homes |= dict.fromkeys(home.nodes, home)

    def _sibling_of(self, nodes: list[Node], producers: list[_Group]) -> _Group | None:
        """Reductions over the same rows of one input can share its loads."""
        shared = (self._latest.get(source) for node in nodes for source in _large(node))
        for group in filter(None, shared):
            is_live = self.homes[group.nodes[0]] is group and len(group.nodes) < _MOST_NODES
            is_late = all(each.position <= group.position for each in producers)
            is_alike = {x.iterations for x in group.reductions} == {nodes[-1].iterations}
            is_open = is_live and is_late and is_alike and not group.products
            if is_open and self._oracle.adds_no_kernel(group.nodes, *nodes):
                return group
        return None

    def _beside(self, nodes: list[Node], producers: list[_Group]) -> _Group | None:
        """The maps that share a product's result, and that its epilogue did not take."""
        forks = (x for x in _large(nodes[-1]) if x.is_product and self._is_fork(x))
        for group in (
            self.homes[x] for fork in forks for x in self._users[fork] if x in self.homes
        ):
            is_late = all(each.position <= group.position for each in producers)
            is_open = (
                is_late and all(x.is_map for x in group.nodes) and len(group.nodes) < _MOST_NODES
            )
            if is_open and self._oracle.is_one_kernel([*nodes[:-1], *group.nodes, nodes[-1]]):
                return group
        return None

    def _may_join(self, later: _Group, earlier: _Group) -> bool:
        """Whether both are maps of one size, and the later could as well run with the earlier."""
        nodes = [*earlier.nodes, *later.nodes]
        is_alike = all(x.is_map and x.size == nodes[-1].size for x in nodes)
        needed = (each for each in self._producers(later.nodes) if each is not later)
        is_ready = is_alike and all(each.position <= earlier.position for each in needed)
        return is_ready and len(nodes) < _MOST_NODES and self._oracle.is_one_kernel(nodes)

    def _is_fork(self, node: Node) -> bool:
        """Whether several maps each combine it with another tensor, as in a gate's gradient. An
        epilogue would wait for all those loads, where a sweep streams them."""
        return sum(x.is_map and len(set(_large(x))) > 1 for x in self._users[node]) > 1

    def _producers(self, nodes: Iterable[Node]) -> list[_Group]:
        sources = (source for node in nodes for source in node.sources.values())
        found = {self.homes[source] for source in sources if source in self.homes}
        return sorted(found, key=lambda group: group.position)

    def _feeds_only(self, group: _Group, readers: Iterable[Node]) -> bool:
        allowed = {*group.nodes, *readers}
        return all(x not in self._outputs and self._users[x] <= allowed for x in group.nodes)

    def _maps_into(self, node: Node) -> list[_Group]:
        """The elementwise work that nothing else needs."""
        maps = [x for x in self._producers([node]) if all(y.is_map for y in x.nodes)]
        maps = [group for group in maps if self._feeds_only(group, [node])]
        early = [each for group in maps for each in group.nodes]
        is_reread = node.reduction and any(x.size < node.iterations for x in early)
        if is_reread and not self._oracle.is_one_kernel([*early, node]):
            return []  # Between two kernels of one function, they would be stored widened.
        return maps if len(early) < _MOST_NODES else []

    def _chain_into(self, second: Node) -> list[_Group]:
        """The largest product, and the work on its result, that are a chain with this one."""
        if groups := self._wider_chain_into(second):
            return groups
        pairs = [
            (first, middle)
            for middle in self._producers([second])
            if self._feeds_only(middle, [second]) and not middle.nodes[0].is_apart
            for first in ([middle] if middle.products else self._producers(middle.nodes))
            if len(first.products) == 1 and self._feeds_only(first, [*middle.nodes, second])
        ]
        for pair in sorted(pairs, key=lambda pair: -pair[0].products[0].size):
            groups = list(dict.fromkeys(pair))
            nodes = [x for each in groups for x in each.nodes]
            if not reads_windows([second], nodes) and self._oracle.is_chain([*nodes, second]):
                return groups
        return []

    def _wider_chain_into(self, second: Node) -> list[_Group]:
        """One with several first products, or with results for its rows, as in training."""
        scores = max((source.size for source in second.sources.values()), default=0)
        groups = self._work_on_scores(second, scores)
        nodes = [*(node for group in groups for node in group.nodes), second]
        results = self._oracle.results_of(nodes) - {second}
        firsts = sum(len(group.products) for group in groups)
        is_wider = 1 < firsts <= MOST_FIRSTS or (firsts == 1 and bool(results))
        is_late = all(x in nodes or x not in self.homes for y in results for x in self._users[y])
        is_open = is_wider and is_late and all(each.size < scores for each in results)
        return groups if is_open and self._oracle.is_one_chain(nodes) else []

    def _work_on_scores(self, second: Node, scores: int) -> list[_Group]:
        """The groups that lead from products of that size to this one, in order."""
        groups, nodes = list[_Group](), [second]
        for node in nodes:
            for group in self._producers([node] * (node is second or not node.is_product)):
                sizes = [each.size for each in group.nodes]
                is_plain = not group.nodes[0].is_apart and max(sizes) <= scores
                is_large = any(each.iterations >= scores for each in group.nodes)
                is_alike = is_large and all(each.size == scores for each in group.products)
                if is_plain and is_alike and group not in groups:
                    groups.append(group)
                    nodes += group.nodes
            if len(nodes) > _MOST_NODES:
                return []
        # A bias that other chains read too, or sums that are no softmax's, stay outside.
        kept = list[_Group]()
        for group in sorted(groups, key=lambda each: each.position):
            is_own = not group.reductions and self._feeds_only(group, nodes)
            if group.products or is_own or any(x in kept for x in self._producers(group.nodes)):
                kept.append(group)
        return kept

    def _fits(self, group: _Group, node: Node) -> bool:
        if group.nodes[0].is_apart or self._belongs_to_sweep(group, node):
            return False
        if any(x.is_product and x in group.nodes and self._is_fork(x) for x in _large(node)):
            return False
        if group.products and _spelt_size(node, group.nodes) > _MOST_SPELT:
            return False
        if len(group.products) < 2 and _follows_on(node, group.nodes):
            return True
        return self._oracle.adds_no_kernel(group.nodes, node)

    def _belongs_to_sweep(self, group: _Group, node: Node) -> bool:
        """As a square does that is only summed. So does a residual before a norm: a sweep streams a
        second input at full speed, where an epilogue would wait for it."""
        reduces = [
            bool(user.reduction) and user.iterations == node.size and not user.is_product
            for user in self._users[node]
        ]
        sources = node.sources.values()
        is_residual = any(each.size == node.size for each in sources if each not in group.nodes)
        is_extra = any(len(self._users[each]) > 1 for each in sources if each in group.nodes)
        # After a pooling too, a square would be stored in float32, which rules quick functions out.
        has_reduced = group.products or any(x.iterations > node.size for x in group.reductions)
        is_square = bool(has_reduced) and is_extra and all(reduces)
        return any(reduces) and (is_square or (is_residual and bool(group.products)))


def _large(node: Node) -> list[Node]:
    """The sources that it reads an element of in each iteration."""
    return [source for source in node.sources.values() if source.size == node.iterations]


def _follows_on(node: Node, group: Sequence[Node]) -> bool:
    """Whether it is a map of the same elements of the group's maps, and loads nothing else; or any
    map of the elements of a plain epilogue. The rules need not be asked about those."""
    own, (first, *rest) = [axis.var for axis in node.axes], group
    is_epilogue = first.is_product and all(x.is_map and x.size == first.size for x in rest)

    def follows(load: TensorLoad) -> bool:
        source = node.sources[load.source]
        if source not in group:
            return is_epilogue
        is_alike = source.size == node.size and load.source.same_as(source.buffer)
        return (source.is_map or is_epilogue) and is_alike and ir.same(list(load.indices), own)

    return node.is_map and all(map(follows, ir.loads(node.value)))


def _spelt_size(node: Node, group: Sequence[Node]) -> int:
    sizes: dict[Node, int] = {}
    for each in (x for x in (*group, node) if x.is_map):
        inner = (sizes.get(each.sources[load.source], 0) for load in ir.loads(each.value))
        sizes[each] = len(ir.find(each.value, Expr)) + sum(inner)
    return sizes.get(node, 0)
