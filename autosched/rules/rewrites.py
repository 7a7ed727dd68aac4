"""The rewrites that may come before a function is divided into kernels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

from autosched.analysis import Program, Stage
from autosched.analysis.branches import find_branches
from autosched.analysis.channels import find_packing
from autosched.analysis.factors import find_inner_sum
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
from autosched.rules.dividing import divide
from autosched.rules.draft import StageContext
from autosched.steps import Step
from autosched.steps.replay import origin_of
from autosched.tir import ir

SEGMENTS, _SEGMENT_STEP = (64, 128, 256), 16

Rewritten = Callable[[list[Step]], tuple[Program, dict[str, str]]]
"""The function after some steps, and the handle of each of its blocks by name."""


class Division(NamedTuple):
    """Of the whole function."""

    steps: list[Step]
    kernels: list[list[StageContext]]

    @property
    def chained(self) -> set[str]:
        return {x.name for first, *_ in self.kernels if first.chain for x in first.chain.stages}


class Divider(NamedTuple):
    rewritten: Rewritten
    hardware: Hardware
    intrinsics: tuple[Intrinsic, ...]

    def divided(self, steps: list[Step], reach: Reach, apart: bool = False) -> Division:
        kernels = divide(*self.rewritten(steps), self.hardware, self.intrinsics, reach, apart)
        return Division(steps, kernels)

    def extended(self, steps: list[Step], *runs: list[Step]) -> list[Step]:
        """By each run of further rewrites that does not refuse."""
        for run in runs:
            with suppress(ScheduleError):
                self.rewritten(longer := [*steps, *run])
                steps = longer
        return steps

    def extended_by_each(self, steps: list[Step], more: Iterable[Step]) -> list[Step]:
        return self.extended(steps, *([step] for step in more))


def phase_splits(division: Division) -> Iterator[Step]:
    for context in products_in(division):
        stage, layout = context.stage, context.result_layout
        found = (
            x for x in find_splits(in_int32(stage)) if context.program.is_fixed(stage, [x.axis])
        )
        if splits := [[each.axis, each.period] for each in found]:
            order = {"order": layout.order} if layout else {}
            yield ["split_axes", context.handle, {"splits": splits, **order}]


def packings(division: Division) -> Iterator[Step]:
    for context in (each for each in products_in(division) if each.fusion):
        assert context.contraction is not None
        found = find_packing(in_int32(context.stage), context.contraction)
        if found and context.program.is_fixed(context.stage, [found.axis]):
            yield ["pack_channels", context.handle, found._asdict()]


def turnings(division: Division) -> Iterator[Step]:
    """Phases that are batches would each fill a part of every sector of a channels-first result."""
    for context in products_in(division):
        if context.fusion and (layout := context.result_layout) and layout.is_strided:
            group = context.fusion.group
            (stage,), filters = group.stored_whole, group.roles[2 if layout.along_rows else 1]
            own, axes = group.first.axes[filters[-1]].var, group.members[stage].axes
            places = [
                n for n, x in enumerate(stage.store.indices) if own in ir.variables(axes.get(x, x))
            ]
            if len(places) == 1 and origin_of(handle := context.handles[stage.name]) == handle:
                yield ["store_through", handle, {"innermost": places[0]}]


def products_in(division: Division) -> Iterator[StageContext]:
    unchained = (each for each in division.kernels if not each[0].chain)
    return (context for each in unchained for context in each if context.contraction)


def respellings(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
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


def slicings(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
    return (x for x in respellings(program, handles, chained) if x[0] == "separate_slices")


def product_joins(program: Program, handles: dict[str, str]) -> Iterator[Step]:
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


def recomputations(program: Program, handles: dict[str, str], chained: set[str]) -> Iterator[Step]:
    for stage in (x for x in program.stages if x.name not in chained and program.contraction(x)):
        for branch in find_branches(program, stage):
            yield ["recompute_stages", *([handles[x.name] for x in each] for each in branch)]


def splittings(whole: Division, divider: Divider) -> Iterator[tuple[int, list[Step]]]:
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
    for length in SEGMENTS:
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


def _long_reductions(division: Division) -> Iterator[tuple[StageContext, LongReductions]]:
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
