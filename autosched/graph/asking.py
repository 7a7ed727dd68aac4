"""Asking the schedule rules what they would fuse, if some nodes were one function."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import tvm_ffi
from tvm import tirx

from autosched.analysis import Program, accept
from autosched.analysis.chain import Chain
from autosched.analysis.fusion import Reach
from autosched.errors import WorkloadError
from autosched.graph.emitting import emit
from autosched.graph.nodes import Node, users_of
from autosched.graph.sizes import at_the_sample
from autosched.hardware import Hardware
from autosched.intrinsics.catalog import permitted, select
from autosched.rules import Inline
from autosched.rules.chaining import fitting_pairs
from autosched.rules.dividing import KernelStages, Policy, find_kernels, saves_little
from autosched.rules.forms import AS_WRITTEN, Part
from autosched.rules.prologue_forms import PROLOGUE, REPEATED
from autosched.search.setup import make_space
from autosched.steps.inlining import inline_stages
from autosched.tir import ir
from autosched.tir.symbolic import model_sizes

Answer = TypeVar("Answer")
_ANSWERS: dict[Hashable, Any] = {}
"""Kept across graphs, since each layer of a model may be a region of its own."""


class FusionOracle:
    """For the nodes of one graph."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Collection[Node], hardware: Hardware
    ) -> None:
        self.users, self.outputs, self.hardware = users_of(nodes), set(outputs), hardware
        self._intrinsics = permitted(select(None), False)
        # Segments and attention stay one function on any target, so `explain` can speak of them.
        self._policy = Policy(Reach.MAPS, self._takes_chain, takes_segments=True)
        self._target = hardware, tuple(each.name for each in self._intrinsics)
        self._sample = tuple(each.sample for each in model_sizes().values())
        self._formulas: dict[Node, Hashable] = {}

    def results_of(self, nodes: Sequence[Node]) -> set[Node]:
        """Those that a kernel of these nodes must store, since something else needs them."""
        inside = set(nodes)
        return {x for x in nodes if x in self.outputs or not self.users[x] <= inside}

    def adds_no_kernel(self, nodes: Sequence[Node], *more: Node) -> bool:
        before, after = (self._ask(self._chained, x) for x in (nodes, [*nodes, *more]))
        return len(after) <= len(before)

    def adds_no_kernel_before(self, maps: Sequence[Node], nodes: Sequence[Node]) -> bool:
        """If the nodes work those out for themselves, whatever else reads them."""
        both = [*maps, *(x for x in nodes if x not in maps)]
        return self._ask(self._chained, both, maps) == self._ask(self._chained, nodes)

    def is_one_kernel(self, nodes: Sequence[Node]) -> bool:
        return len(self._ask(self._chained, nodes)) == 1

    def is_chain(self, nodes: Sequence[Node]) -> bool:
        return any(self._ask(self._chained, nodes))

    def is_one_chain(self, nodes: Sequence[Node]) -> bool:
        return self._ask(self._chained, nodes) == [True]

    def merges_chains(self, nodes: Sequence[Node]) -> bool:
        """Whether all of theirs can be one kernel, perhaps by atomics."""
        return self._ask(self._merged, nodes)

    def keeps_products_on_chip(self, nodes: Sequence[Node]) -> bool:
        """In some form, which need not be as they are written."""
        return self._ask(self._has_fused_form, nodes)

    def takes_prologue(self, nodes: Sequence[Node], operand: Node) -> bool:
        """Whether, in some form, the products' kernel computes that operand too."""
        return self._ask(self._has_prologue, nodes, rounded=[operand])

    def _ask(
        self,
        question: Callable[[tirx.PrimFunc], Answer],
        nodes: Sequence[Node],
        own: Collection[Node] = (),
        rounded: Collection[Node] = (),
    ) -> Answer:
        stored = self.results_of(nodes).difference(own)
        key = question.__name__, self._target, self._outline(nodes, stored), self._sample
        if key not in _ANSWERS:
            _ANSWERS[key] = at_the_sample(question, emit(nodes, stored, rounded=rounded).func)
        answer: Answer = _ANSWERS[key]
        return answer

    def _outline(self, nodes: Sequence[Node], stored: Collection[Node]) -> Hashable:
        """Equal for equal layers, and much cheaper to make than their function."""
        numbers = {node: n for n, node in enumerate(nodes)}
        outline: list[Hashable] = []
        for node in nodes:
            if node not in self._formulas:
                self._formulas[node] = _formula(node)
            sources = (
                (numbers.setdefault(x, len(numbers)), x.dtype) for x in node.sources.values()
            )
            outline += self._formulas[node], node in stored, tuple(sources)
        return tuple(outline)

    def _takes_chain(self, chain: Chain) -> bool:
        """Without a softmax, each product may yet be in a better kernel: the second in a chain
        with more scores, or the first beside its gate."""
        if chain.online.shift:
            return True
        loads, each_score = ir.loads(chain.online.sums[-1].term), {chain.row.var, chain.key.var}
        is_gated = len(chain.firsts) > 1 or any(ir.variables(x) >= each_score for x in loads)
        if (is_gated and saves_little(chain)) or chain.key.extent < chain.column.extent:
            return False
        return bool(fitting_pairs(chain, self.hardware, self._intrinsics))

    def _chained(self, func: tirx.PrimFunc) -> list[bool]:
        """For each of its kernels, whether it is a chain."""
        return [bool(each.chain) for each in _kernels(func, self._policy)]

    def _merged(self, func: tirx.PrimFunc) -> bool:
        kernels = _kernels(func, self._policy._replace(takes_merged=self._takes_chain))
        return [bool(each.chain.partners) for each in kernels if each.chain] == [True]

    def _has_fused_form(self, func: tirx.PrimFunc) -> bool:
        parts = self._parts(func)
        on_chip = [{x for x, form in part.items() if form.stores_only_results} for part in parts]
        # A thin product has no tiles to keep anywhere, whatever forms its reader has.
        with_products = [any(x.contraction for x in part[AS_WRITTEN].contexts) for part in parts]
        return (
            sum(with_products) < 2
            and all(on_chip)
            and any(names != {AS_WRITTEN} for names in on_chip)
        )

    def _has_prologue(self, func: tirx.PrimFunc) -> bool:
        return any(PROLOGUE in part or REPEATED in part for part in self._parts(func))

    def _parts(self, func: tirx.PrimFunc) -> list[Part]:
        try:
            return make_space(accept(func), self.hardware, None, self._intrinsics).forms()
        except WorkloadError:  # Apart, each may still be one that we take.
            return []


def _kernels(func: tirx.PrimFunc, policy: Policy) -> list[KernelStages]:
    inlined = [stage.name for stage in Inline().inlined(Program(func))]
    program = Program(inline_stages(func, inlined))
    return find_kernels(program, program.stages, policy)


def _formula(node: Node) -> Hashable:
    parts = [[axis.var for axis in node.axes], node.value]
    value = tvm_ffi.structural_hash(parts, map_free_vars=True)
    fold = node.reduction and (node.reduction.kind, str(node.reduction.start), node.reduction.finds)
    axes = tuple((axis.extent, axis.reduction) for axis in node.axes)
    return value, fold, node.scan, node.dtype, axes
