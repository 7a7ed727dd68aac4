"""The forms in which a function can be computed: where it is cut into kernels, and how its sums
are regrouped first. Which one runs is a decision of the search."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from autosched.analysis.factors import find_regrouped_contraction
from autosched.analysis.fusion import (
    Reach,
)
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.rules.dividing import divide, may_be_apart
from autosched.rules.draft import StageContext
from autosched.rules.encodings import decodable
from autosched.rules.prologue_forms import (
    PROLOGUE,
    REPEATED,
    as_one_sweep,
    find_repetitions,
    with_prologues,
)
from autosched.rules.rewrites import (
    SEGMENTS,
    Divider,
    Division,
    Rewritten,
    packings,
    phase_splits,
    product_joins,
    products_in,
    recomputations,
    respellings,
    slicings,
    splittings,
    turnings,
)
from autosched.steps import Step
from autosched.steps.replay import joined_handles, origin_of, parts_handle
from autosched.tir.relaxations import STRICT, Relaxations

DECISION, AS_WRITTEN, APART, ENCODED = "fusion", "none", "apart", "encoded"
_KINDS = {"reductions": "split", "recomputed": "recomputed"}
"""The forms that take in reductions, and how their names begin once the long ones are split."""
_WORTHWHILE_ALONE = {"join_products", "recompute_stages", "split_axes", "pack_channels"}
NAMES: tuple[str, ...] = (
    AS_WRITTEN,
    APART,
    ENCODED,
    "phases",
    "packed",
    "turned",
    "products",
    "joined",
    "pieced",
    PROLOGUE,
    REPEATED,
    *_KINDS,
)
NAMES += tuple(f"{kind}_{n}" for kind in _KINDS.values() for n in SEGMENTS)
UNTUNED = {DECISION: (*NAMES, "merged")}
"""The pins of a schedule that is not measured. The prior cannot price "merged_atomic"."""
MERGED = {"merged": STRICT, "merged_atomic": Relaxations(nondeterministic=True)}
"""The forms in which chains share a kernel, and what each needs."""
NAMES += tuple(MERGED)


class Form(NamedTuple):
    steps: list[Step]
    """The rewrites that come first."""
    contexts: list[StageContext]

    @property
    def stored(self) -> set[str]:
        """The names of the stages whose results products and chains do not keep on the chip."""
        stored = {context.stage for context in self.contexts}
        for context in self.contexts:
            if context.chain:
                stored -= {
                    x for x in context.chain.stages if x.writes.isdisjoint(context.chain.results)
                }
            elif context.fusion:
                stored -= context.fusion.group.members.keys() - context.fusion.group.stored
        return {stage.name for stage in stored}

    @property
    def stores_only_results(self) -> bool:
        """Whether every product's result stays on the chip, unless it is one of the function's."""
        chained = {
            stage for context in self.contexts if context.chain for stage in context.chain.stages
        }
        groups = (x.fusion.group for x in self.contexts if x.fusion and x.stage not in chained)
        return all(x.program.is_argument(y.store.buffer) for x in groups for y in x.stored_whole)


Part = dict[str, Form]
"""Stages that are scheduled, and can be searched, apart from all others. The first of its forms
has them as they are written."""


def find_parts(
    rewritten: Rewritten,
    hardware: Hardware,
    intrinsics: tuple[Intrinsic, ...],
    merged: Collection[str] = (),
) -> list[Part]:
    """Of the forms in which chains share a kernel, only those named are looked for."""
    divider, program = Divider(rewritten, hardware, intrinsics), rewritten([])[0]
    divisions = {AS_WRITTEN: (written := divider.divided([], Reach.MAPS))}
    if any(
        context.chain and may_be_apart(context.chain, hardware) for context, *_ in written.kernels
    ):
        divisions[APART] = divider.divided([], Reach.MAPS, apart=True)
    has_products = any(context.contraction and not context.chain for context, *_ in written.kernels)
    has_scales = any(map(find_regrouped_contraction, program.stages))
    if hardware.is_gpu and (has_products or has_scales):
        divisions |= _fused_divisions(written, divider)
    elif has_products and not has_scales:
        divisions |= _serial_divisions(written, divider)
    present = [each for each in intrinsics if each.requires <= hardware.features]
    if encoded := {x.name: found for x in program.stages if (found := decodable(x, present))}:
        kernels = divide(*rewritten([]), hardware, intrinsics, Reach.MAPS, encoded=encoded)
        divisions[ENCODED] = Division([], kernels)
    if hardware.is_gpu:
        divisions |= _merged_divisions(divisions.get("recomputed", written), divider, merged)
    parts = [_forms(divisions, stages) for stages in _connected(divisions)]
    return sorted(parts, key=lambda part: program.position[part[AS_WRITTEN].contexts[0].stage])


def _serial_divisions(written: Division, divider: Divider) -> Iterator[tuple[str, Division]]:
    """A CPU's products take in no reductions or scales, and it packs its operands itself."""
    if phases := divider.extended_by_each([], phase_splits(written)):
        yield "phases", divider.divided(phases, Reach.MAPS)
    steps = divider.extended_by_each([], slicings(*divider.rewritten([]), written.chained))
    yield "products", divider.divided(steps, Reach.PRODUCTS)


def _fused_divisions(written: Division, divider: Divider) -> Iterator[tuple[str, Division]]:
    extended, chained, laid_out = divider.extended_by_each, written.chained, written
    for name, find in (("phases", phase_splits), ("packed", packings)):
        if (steps := extended(laid_out.steps, find(laid_out))) != laid_out.steps:
            yield name, (laid_out := divider.divided(steps, Reach.MAPS))
    if steps := extended([], turnings(laid_out)):
        for find in (phase_splits, packings):
            steps = extended(steps, find(divider.divided(steps, Reach.MAPS)))
        yield "turned", divider.divided(steps, Reach.MAPS)
    # Several products would each get a copy of the operand that they share.
    steps = laid_out.steps if len(list(products_in(written))) == 1 else []
    steps = extended(steps, respellings(*divider.rewritten(steps), chained))
    yield "products", (products := divider.divided(steps, Reach.PRODUCTS))
    yield from _with_earlier_sweeps(products, divider)
    if joins := extended([], product_joins(*divider.rewritten([]))):
        yield "joined", divider.divided(joins, Reach.REDUCTIONS)
        copies: list[Step] = [["inline_stages", joined_handles(step[1])] for step in joins]
        pieced = divider.divided(extended(joins, copies), Reach.REDUCTIONS)
        if any(any(x.contraction.a.joints) for x in products_in(pieced) if x.contraction):
            yield "pieced", pieced
    starts = {"reductions": steps}
    if (again := extended(steps, recomputations(*divider.rewritten(steps), chained))) != steps:
        # The branches of one product may part the readers of another, as in attention's gradient.
        starts["recomputed"] = extended(again, recomputations(*divider.rewritten(again), chained))
    for kind, start in starts.items():
        yield kind, (whole := divider.divided(start, Reach.REDUCTIONS))
        for length, split in splittings(whole, divider):
            yield f"{_KINDS[kind]}_{length}", divider.divided(split, Reach.REDUCTIONS)


def _with_earlier_sweeps(products: Division, divider: Divider) -> Iterator[tuple[str, Division]]:
    yield PROLOGUE, Division(products.steps, with_prologues(products.kernels))
    taken = list[Step]()
    for step in find_repetitions(products.kernels):
        steps = divider.extended([*products.steps, *taken], [step])
        if step in steps and as_one_sweep(divider.divided(steps, Reach.MAPS).kernels, step):
            taken.append(step)
    if taken:
        steps, kernels = divider.divided([*products.steps, *taken], Reach.MAPS)
        for step in taken:
            kernels = as_one_sweep(kernels, step) or kernels
        yield REPEATED, Division(steps, kernels)


def _merged_divisions(
    alone: Division, divider: Divider, names: Collection[str]
) -> Iterator[tuple[str, Division]]:
    """What each chain would compute again for itself is computed once after all."""
    if sum(bool(first.chain) for first, *_ in alone.kernels) < 2:
        return
    reach = Reach.REDUCTIONS if alone.steps else Reach.MAPS
    for name in names:
        given = *divider.rewritten(alone.steps), divider.hardware, divider.intrinsics, reach
        kernels = divide(*given, merges=MERGED[name])
        if any(first.chain and first.chain.partners for first, *_ in kernels):
            yield name, Division(alone.steps, kernels)


def _stages_of(step: Step) -> set[str]:
    named = (
        x
        for each in step[1:]
        if not isinstance(each, dict)
        for x in (each if isinstance(each, list) else [each])
    )
    return set(named)


def _connected(divisions: dict[str, Division]) -> list[set[str]]:
    """The least sets of stages, by handle, that no kernel and no rewrite of any form straddles."""
    joined: dict[str, set[str]] = {}
    for steps, kernels in divisions.values():
        together = [{context.handle for context in contexts} for contexts in kernels]
        together += map(_stages_of, steps)
        made = (context.handle for contexts in kernels for context in contexts)
        together += ({handle, origin_of(handle)} for handle in made)
        for stages in together:
            merged = stages.union(*(joined.get(each, ()) for each in stages))
            joined |= dict.fromkeys(merged, merged)
    return list({id(each): each for each in joined.values()}.values())


def _forms(divisions: dict[str, Division], stages: set[str]) -> Part:
    """Those that fuse more than the first, each once, and the one that cuts a chain of its."""
    part: Part = {}
    seen = []
    for name, (steps, kernels) in divisions.items():
        own = [step for step in steps if _stages_of(step) & stages]
        contexts = [context for each in kernels for context in each if context.handle in stages]
        fused = [[x.handle, *x.epilogue] for x in contexts if x.fusion and not x.fusion.is_plain]
        absorbed, verbs = {handle for each in fused for handle in each}, {x[0] for x in own}
        splits = (x for step in own if step[0] == "split_reductions" for x in step[1])
        is_worthwhile = bool(fused or verbs & _WORTHWHILE_ALONE)
        is_worthwhile &= absorbed.issuperset(map(parts_handle, splits))
        is_worthwhile &= "recompute_stages" not in verbs or Form(own, contexts).stores_only_results
        if name == APART:
            is_worthwhile = any(
                x.chain and may_be_apart(x.chain, x.hardware) for x in part[AS_WRITTEN].contexts
            )
            part |= {name: Form(own, contexts)} if is_worthwhile else {}
        elif name == ENCODED:
            is_worthwhile = any(x.fusion and x.fusion.contraction.is_encoded for x in contexts)
            part |= {name: Form(own, contexts)} if is_worthwhile else {}
        elif name in (PROLOGUE, REPEATED):
            is_worthwhile = any(x.prologue or x.is_repeated for x in contexts)
            part |= {name: Form(own, contexts)} if is_worthwhile else {}
        elif name in MERGED:
            chains = (x.chain for x in contexts if x.chain and x.chain.partners)
            is_worthwhile = any(x.crossing or not MERGED[name].nondeterministic for x in chains)
            part |= {name: Form(own, contexts)} if is_worthwhile else {}
        elif name == AS_WRITTEN or (is_worthwhile and (own, fused) not in seen):
            part[name] = Form(own, contexts)
            seen.append((own, fused))
    return part
