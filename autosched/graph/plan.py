"""The kernels that compute some values of a graph, and the weights that they take."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from autosched.graph.asking import FusionOracle
from autosched.graph.concatenations import absorb_parts
from autosched.graph.cropping import crop_to_reads
from autosched.graph.emitting import Launch, View, emit
from autosched.graph.folding import evaluate
from autosched.graph.gathering import gather_small_maps
from autosched.graph.grouping import group_nodes
from autosched.graph.lookups import absorb_gathers
from autosched.graph.merging import join_chains, merge_groups, share_reads
from autosched.graph.nodes import Graph, Node, Value
from autosched.graph.picks import separate_picks
from autosched.graph.prologues import join_prologues
from autosched.graph.recomputing import recompute_maps
from autosched.graph.rows import split_by_rows
from autosched.graph.sorting import emit_sort
from autosched.graph.together import join_updates
from autosched.graph.unrolling import unroll_short_reductions
from autosched.graph.updates import absorb_maps, emit_update, start_of, writing_over
from autosched.hardware import Hardware
from autosched.tir import dtypes, symbolic


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    launches: list[Launch]
    outputs: list[View]
    in_place: dict[Node, Node] = field(default_factory=dict)
    """The results whose memory is an input's."""
    faults: dict[Node, list[str]] = field(default_factory=dict)
    """The outputs that are flags, and what may be wrong if one is 0."""

    @property
    def folded(self) -> list[Node]:
        """What is worked out from the weights ahead of time."""
        views = [*(view for launch in self.launches for view in launch.inputs), *self.outputs]
        nodes = dict.fromkeys(view.node for view in views)
        return [node for node in nodes if node.is_fixed and node.origin is None]

    @property
    def fold_origins(self) -> list[Any]:
        """The weights that it is worked out from."""
        nodes = self.folded
        for node in nodes:
            nodes += [source for source in node.sources.values() if source not in nodes]
        return [node.origin for node in nodes if node.origin is not None]

    def fold(self, weight: Callable[[Any], Any]) -> dict[Node, Any]:
        """The folded nodes as NumPy arrays, given the array for each origin."""

        def array(node: Node, known: dict[Node, Any]) -> Any:
            if node not in known and node.origin is not None:
                known[node] = weight(node.origin)
            elif node not in known:
                sources = {buffer: array(source, known) for buffer, source in node.sources.items()}
                known[node] = evaluate(node.value, node.axes, sources)
            return known[node]

        with np.errstate(over="ignore"):
            return {
                x: np.array(array(x, {}), dtypes.as_numpy(x.dtype), order="C") for x in self.folded
            }


def make_plan(
    graph: Graph,
    values: Sequence[Value],
    hardware: Hardware,
    fresh: bool = False,
    replaced: Mapping[int, Value] | None = None,
    atomics: bool = False,
) -> LaunchPlan:
    """With `fresh`, each output has memory of its own, which a kernel writes. `replaced` gives, by
    an output's number, an input that it may be written over. With `atomics`, its kernels will be
    allowed `deterministic=False`."""
    outputs: list[View] = []
    for value in values:
        node = graph.owner(graph.dense(value).expr)
        if fresh and (
            node.origin is not None or node.is_fixed or node in (x.node for x in outputs)
        ):
            node = graph.owner(graph.copy(value).expr)
            node.is_fixed = False
        outputs.append(View(node, value.shape))
    results = {view.node for view in outputs}
    computed = [x for x in _needed(graph.nodes, results) if x.origin is None and not x.is_fixed]
    with symbolic.guessing():  # Any division is correct.
        plan = LaunchPlan(_launches(computed, results, hardware, atomics), outputs)
    for n, given in (replaced or {}).items():
        _write_over(plan, outputs[n].node, graph.owner(given.expr))
    if hardware.is_gpu:
        plan.launches[:] = join_updates(plan.launches, plan.in_place)
    return plan


def _needed(nodes: Sequence[Node], results: Collection[Node]) -> list[Node]:
    needed = set(results)
    for node in reversed(nodes):
        needed.update(node.sources.values() if node in needed else ())
    return [node for node in nodes if node in needed]


def _launches(
    computed: list[Node], results: set[Node], hardware: Hardware, atomics: bool
) -> list[Launch]:
    unroll_short_reductions(computed)
    crop_to_reads(computed := _needed(computed, results), results)
    computed = absorb_gathers(computed, results) if hardware.is_gpu else computed
    computed = split_by_rows(absorb_parts(absorb_maps(computed, results), results))
    computed = separate_picks(computed) if hardware.is_gpu else computed
    gathered = gather_small_maps(computed)
    early = {node for group in gathered for node in group}
    rest = [node for node in computed if node not in early]
    oracle = FusionOracle(rest, results, hardware)
    groups = recompute_maps(merge_groups(group_nodes(rest, oracle), oracle), oracle)
    groups = share_reads(groups, oracle)
    groups = join_chains(groups, oracle) if atomics and hardware.is_gpu else groups
    groups, rounded = join_prologues(groups, oracle) if hardware.is_gpu else (groups, set())
    stored = set(results)
    for group in (*gathered, *groups):
        stored.update(x for node in group for x in node.sources.values() if x not in group)
    launches = [emit(group, stored, as_one_block=True) for group in gathered]
    return launches + [_emitted(group, stored, rounded) for group in groups]


def _emitted(group: Sequence[Node], stored: Collection[Node], rounded: Collection[Node]) -> Launch:
    if group[0].update:
        return emit_update(group[0])
    return emit_sort(group) if group[0].sort else emit(group, stored, rounded=rounded)


def _write_over(plan: LaunchPlan, result: Node, given: Node) -> None:
    """If nothing needs the input's old elements by then. Several updates may lead to the result."""
    launches, steps = plan.launches, [result]
    while (start := start_of(steps[0])) and start.update:
        steps.insert(0, start)
    makers = {view.node: n for n, each in enumerate(launches) for view in each.outputs}
    changed = {}
    for old, new in pairwise([given, *steps]):
        n = makers[new]
        is_needed = any(view.node is old for each in launches[n + 1 :] for view in each.inputs)
        if is_needed or any(view.node is old for view in plan.outputs):
            return
        is_update = start_of(new) is old
        launch = emit_update(new, True) if is_update else writing_over(launches[n], new, old)
        if launch is None:
            return
        changed[n] = launch
    launches[:] = [changed.get(n, each) for n, each in enumerate(launches)]
    plan.in_place.update(dict.fromkeys(steps, given))
