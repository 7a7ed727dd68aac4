"""The forms in which a function can be computed: where it is cut into kernels, and how its sums
are regrouped first. Which one runs is a decision of the search."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

from autosched.analysis import Program, Stage
from autosched.analysis.branches import find_branches
from autosched.analysis.channels import find_packing
from autosched.analysis.factors import find_inner_sum, find_regrouped_contraction
from autosched.analysis.fusion import (
    Fusion,
    LongReductions,
    Reach,
    axes_along_columns,
    find_long_reductions,
)
from autosched.analysis.joins import find_join
from autosched.analysis.phases import find_splits, in_int32
from autosched.analysis.slices import find_picks, find_slices
from autosched.errors import ScheduleError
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
from autosched.steps import Step
from autosched.steps.replay import origin_of, parts_handle
from autosched.tir import ir
from autosched.tir.relaxations import STRICT, Relaxations

DECISION, AS_WRITTEN, APART, ENCODED = "fusion", "none", "apart", "encoded"
_SEGMENTS, _SEGMENT_STEP = (64, 128, 256), 16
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
    PROLOGUE,
    REPEATED,
    *_KINDS,
)
NAMES += tuple(f"{kind}_{n}" for kind in _KINDS.values() for n in _SEGMENTS)
UNTUNED = {DECISION: NAMES}
"""The pins of a schedule that is not measured. The prior has seen none of the later forms."""
MERGED = {"merged": STRICT, "merged_atomic": Relaxations(nondeterministic=True)}
"""The forms in which chains share a kernel, and what each needs."""
NAMES += tuple(MERGED)

Rewritten = Callable[[list[Step]], tuple[Program, dict[str, str]]]
"""The function after some steps, and the handle of each of its blocks by name."""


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


class _Division(NamedTuple):
    """Of the whole function."""

    steps: list[Step]
    kernels: list[list[StageContext]]

    @property
    def chained(self) -> set[str]:
        return {x.name for first, *_ in self.kernels if first.chain for x in first.chain.stages}


class _Divider(NamedTuple):
    rewritten: Rewritten
    hardware: Hardware
    intrinsics: tuple[Intrinsic, ...]

    def divided(self, steps: list[Step], reach: Reach, apart: bool = False) -> _Division:
        kernels = divide(*self.rewritten(steps), self.hardware, self.intrinsics, reach, apart)
        return _Division(steps, kernels)

    def extended(self, steps: list[Step], *runs: list[Step]) -> list[Step]:
        """By each run of further rewrites that does not refuse."""
        for run in runs:
            with suppress(ScheduleError):
                self.rewritten(longer := [*steps, *run])
                steps = longer
        return steps

    def extended_by_each(self, steps: list[Step], more: Iterator[Step]) -> list[Step]:
        return self.extended(steps, *([step] for step in more))


def find_parts(
    rewritten: Rewritten,
    hardware: Hardware,
    intrinsics: tuple[Intrinsic, ...],
    merged: Collection[str] = (),
) -> list[Part]:
    """Of the forms in which chains share a kernel, only those named are looked for."""
    divider, program = _Divider(rewritten, hardware, intrinsics), rewritten([])[0]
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
        divisions[ENCODED] = _Division([], kernels)
    if hardware.is_gpu:
        divisions |= _merged_divisions(divisions.get("recomputed", written), divider, merged)
    parts = [_forms(divisions, stages) for stages in _connected(divisions)]
    return sorted(parts, key=lambda part: program.position[part[AS_WRITTEN].contexts[0].stage])


def _serial_divisions(written: _Division, divider: _Divider) -> Iterator[tuple[str, _Division]]:
    """A CPU's products take in no reductions or scales, and it packs its operands itself."""
    if phases := divider.extended_by_each([], _splits(written)):
        yield "phases", divider.divided(phases, Reach.MAPS)
    steps = divider.extended_by_each([], _slicings(*divider.rewritten([]), written.chained))
    yield "products", divider.divided(steps, Reach.PRODUCTS)


def _fused_divisions(written: _Division, divider: _Divider) -> Iterator[tuple[str, _Division]]:
    extended, chained, laid_out = divider.extended_by_each, written.chained, written
    for name, find in (("phases", _splits), ("packed", _packings)):
        if (steps := extended(laid_out.steps, find(laid_out))) != laid_out.steps:
            yield name, (laid_out := divider.divided(steps, Reach.MAPS))
    if steps := extended([], _turnings(laid_out)):
        for find in (_splits, _packings):
            steps = extended(steps, find(divider.divided(steps, Reach.MAPS)))
        yield "turned", divider.divided(steps, Reach.MAPS)
    # Several products would each get a copy of the operand that they share.
    steps = laid_out.steps if len(list(_products(written))) == 1 else []
    steps = extended(steps, _respellings(*divider.rewritten(steps), chained))
    yield "products", (products := divider.divided(steps, Reach.PRODUCTS))
    yield from _with_earlier_sweeps(products, divider)
    if joins := extended([], _joins(*divider.rewritten([]))):
        yield "joined", divider.divided(joins, Reach.REDUCTIONS)
    starts = {"reductions": steps}
    if (again := extended(steps, _recomputations(*divider.rewritten(steps), chained))) != steps:
        # The branches of one product may part the readers of another, as in attention's gradient.
        starts["recomputed"] = extended(again, _recomputations(*divider.rewritten(again), chained))
    for kind, start in starts.items():
        yield kind, (whole := divider.divided(start, Reach.REDUCTIONS))
        for length, split in _splittings(whole, divider):
            yield f"{_KINDS[kind]}_{length}", divider.divided(split, Reach.REDUCTIONS)


def _with_earlier_sweeps(products: _Division, divider: _Divider) -> Iterator[tuple[str, _Division]]:
    yield PROLOGUE, _Division(products.steps, with_prologues(products.kernels))
    taken = list[Step]()
    for step in find_repetitions(products.kernels):
        steps = divider.extended([*products.steps, *taken], [step])
        if step in steps and as_one_sweep(divider.divided(steps, Reach.MAPS).kernels, step):
            taken.append(step)
    if taken:
        steps, kernels = divider.divided([*products.steps, *taken], Reach.MAPS)
        for step in taken:
            kernels = as_one_sweep(kernels, step) or kernels
        yield REPEATED, _Division(steps, kernels)


def _merged_divisions(
    alone: _Division, divider: _Divider, names: Collection[str]
) -> Iterator[tuple[str, _Division]]:
    """What each chain would compute again for itself is computed once after all."""
    if sum(bool(first.chain) for first, *_ in alone.kernels) < 2:
        return
    reach = Reach.REDUCTIONS if alone.steps else Reach.MAPS
    for name in names:
        given = *divider.rewritten(alone.steps), divider.hardware, divider.intrinsics, reach
        kernels = divide(*given, merges=MERGED[name])
        if any(first.chain and first.chain.partners for first, *_ in kernels):
            yield name, _Division(alone.steps, kernels)


def _splits(division: _Division) -> Iterator[Step]:
    for context in _products(division):
        stage, layout = context.stage, context.result_layout
        found = (
            x for x in find_splits(in_int32(stage)) if context.program.is_fixed(stage, [x.axis])
        )
        if splits := [[each.axis, each.period] for each in found]:
            order = {"order": layout.order} if layout else {}
            yield ["split_axes", context.handle, {"splits": splits, **order}]


def _packings(division: _Division) -> Iterator[Step]:
    for context in (each for each in _products(division) if each.fusion):
        assert context.contraction is not None
        found = find_packing(in_int32(context.stage), context.contraction)
        if found and context.program.is_fixed(context.stage, [found.axis]):
            yield ["pack_channels", context.handle, found._asdict()]


def _turnings(division: _Division) -> Iterator[Step]:
    """Phases that are batches would each fill a part of every sector of a channels-first result."""
    for context in _products(division):
        if context.fusion and (layout := context.result_layout) and layout.is_strided:
            group = context.fusion.group
            (stage,), filters = group.stored_whole, group.roles[2 if layout.along_rows else 1]
            own, axes = group.first.axes[filters[-1]].var, group.members[stage].axes
            places = [
                n for n, x in enumerate(stage.store.indices) if own in ir.variables(axes.get(x, x))
            ]
            if len(places) == 1 and origin_of(handle := context.handles[stage.name]) == handle:
                yield ["store_through", handle, {"innermost": places[0]}]


def _products(division: _Division) -> Iterator[StageContext]:
    unchained = (each for each in division.kernels if not each[0].chain)
    return (context for each in unchained for context in each if context.contraction)


def _respellings(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
    """No two of them touch the same stage, and none touches a chain."""
    taken = {stage for stage in program.stages if stage.name in chained}
    for stage in program.stages:
        if (inner := find_inner_sum(program, stage)) and taken.isdisjoint((stage, inner.stage)):
            taken |= {stage, inner.stage}
            yield ["merge_sums", handles[stage.name], handles[inner.stage.name]]
    for stage in program.stages:
        readers = {each.reader for each in find_slices(program, stage)}
        if readers and taken.isdisjoint((stage, *readers)):
            taken |= {stage, *readers}
            yield ["separate_slices", handles[stage.name], sorted(handles[x.name] for x in readers)]
    for stage in filter(program.contraction, program.stages):
        readers = {each.reader for each in find_picks(program, stage)}
        is_reduced = any(
            each.reduces for each in set(program.readers[stage.store.buffer]) - {stage, *readers}
        )
        if readers and is_reduced and taken.isdisjoint((stage, *readers)):
            taken |= {stage, *readers}
            yield ["recompute_picks", handles[stage.name], sorted(handles[x.name] for x in readers)]


def _slicings(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
    return (x for x in _respellings(program, handles, chained) if x[0] == "separate_slices")


def _joins(program: Program, handles: dict[str, str]) -> Iterator[Step]:
    for stage in program.stages:
        if addends := find_join(program, stage):
            readers = sorted(
                {handles[x.name] for x in program.readers[stage.store.buffer] if x is not stage}
            )
            yield [
                "join_products",
                handles[stage.name],
                [handles[x.stage.name] for x in addends[1:]],
                readers,
            ]


def _recomputations(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
    for stage in (x for x in program.stages if x.name not in chained and program.contraction(x)):
        for branch in find_branches(program, stage):
            yield ["recompute_stages", *([handles[x.name] for x in each] for each in branch)]


def _splittings(whole: _Division, divider: _Divider) -> Iterator[tuple[int, list[Step]]]:
    """For each length of segment, the steps after which long reductions begin in a product."""
    inlining = {
        context.handle: [
            ["inline_stages", [context.handles[stage.name] for stage in found.between]]
        ]
        for context, found in _long_reductions(whole)
        if found.between
    }
    steps = divider.extended(whole.steps, *inlining.values())
    long = list(_long_reductions(divider.divided(steps, Reach.REDUCTIONS) if inlining else whole))
    for length in _SEGMENTS:
        splits = []
        for context, found in long:
            assert context.fusion is not None
            if how := _split_along(context.fusion, found.reductions, length):
                stages = [context.handles[stage.name] for stage in found.reductions]
                splits.append(
                    [*inlining.get(context.handle, ()), ["split_reductions", stages, how]]
                )
        if (steps := divider.extended(whole.steps, *splits)) != whole.steps:
            yield length, steps


def _long_reductions(division: _Division) -> Iterator[tuple[StageContext, LongReductions]]:
    for context, *_ in division.kernels:
        if (
            context.fusion
            and not context.chain
            and (found := find_long_reductions(context.fusion.group))
        ):
            yield context, found


def _split_along(fusion: Fusion, stages: list[Stage], length: int) -> dict[str, object] | None:
    for each in (fusion,) if fusion.group.segments else (fusion, fusion.flipped):
        along = [axes_along_columns(each.group, stage) for stage in stages]
        extents = [each.group.first.axes[n].extent for n in each.group.roles[2]]
        most = min(map(len, along)) if each.group.may_reduce else 0
        # A stage that reads another's result must cut all that it reduces.
        for count in range(most, 0, -1):
            if found := _segment(prod(extents[-count:]), count == len(extents), length):
                return {
                    "axes": [x[-count:] if count > 1 else x[-1] for x in along],
                    "length": found,
                }
    return None


def _segment(extent: int, is_row: bool, length: int) -> int | None:
    """Only at the end of a whole row may the last one be short."""
    if is_row:
        return min(length, extent) if 2 * extent > length else None
    lengths = range(length, length // 2, -_SEGMENT_STEP)
    return next((each for each in lengths if extent % each == 0), None)


def _stages_of(step: Step) -> set[str]:
    named = (
        x
        for each in step[1:]
        if not isinstance(each, dict)
        for x in (each if isinstance(each, list) else [each])
    )
    return set(named)


def _connected(divisions: dict[str, _Division]) -> list[set[str]]:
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


def _forms(divisions: dict[str, _Division], stages: set[str]) -> Part:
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
