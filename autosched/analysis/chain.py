"""A contraction of earlier ones' results, with elementwise work and row reductions between."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis.boxes import find_box, find_loose_box, is_whole_vectors
from autosched.analysis.contraction import find_factors, stride_along, unfuse
from autosched.analysis.inflow import Inflow
from autosched.analysis.masks import find_masks
from autosched.analysis.online import (
    WIDE,
    NotOnline,
    Online,
    Statistic,
    bare,
    make_online,
    with_scale_in_rate,
)
from autosched.analysis.outflow import follow
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage
from autosched.tir import dtypes, ir

NO_CHAIN = "it is no contraction of an earlier one's result"
MOST_FIRSTS = 3
"""Products that may feed the last one of a chain. Each needs an accumulator."""


class Input(NamedTuple):
    value: ir.Expr
    transposed: bool
    """Whether memory is closer along its own axis than along the one that is summed over."""


class First(NamedTuple):
    """score[batch, row, key] = the sum over depth of a[row, depth] * b[key, depth]"""

    score: Var
    depth: Axis
    a: Input
    b: Input


class Partner(NamedTuple):
    """Another chain with the same first products, in the axes of the one whose kernel it shares."""

    alone: "Chain"
    weight: ir.Expr
    c: Input
    holder: int | None
    """The first product that has loaded `c` already."""
    crosses: bool
    """Whether it sums over the rows, and so has a total for each key."""
    store: ir.Stmt
    guard: ir.Expr

    @property
    def column(self) -> Axis:
        return self.alone.column

    @property
    def total(self) -> Var:
        return self.alone.online.sums[-1].var


@dataclass(frozen=True)
class Chain:
    """total[batch, row, column] = the sum over keys of weight(scores) * c[column, key]"""

    stages: tuple[Stage, ...]
    second: Stage
    batch: Axis
    row: Axis
    key: Axis
    column: Axis
    firsts: tuple[First, ...]
    c: Input
    online: Online
    """Its last sum is the total."""
    store: ir.Stmt
    guard: ir.Expr
    row_stores: tuple[ir.Stmt, ...] = ()
    """Of further results with one value a row, in terms of the row's reductions."""
    partners: tuple[Partner, ...] = ()
    """Their stages are among its own."""
    place: Stage | None = None
    """Where its kernel runs, if it has partners."""

    @property
    def scores(self) -> int:
        """How many there are."""
        return self.batch.extent * self.row.extent * self.key.extent

    @property
    def depth(self) -> int:
        """Of all its first products together."""
        return sum(first.depth.extent for first in self.firsts)

    @property
    def results(self) -> list[ir.Buffer]:
        further = (partner.store for partner in self.partners)
        return [store.buffer for store in (self.store, *self.row_stores, *further)]

    @property
    def weights(self) -> list[ir.Expr]:
        """Its own, and each partner's."""
        return [self.online.sums[-1].term, *(partner.weight for partner in self.partners)]

    @property
    def crossing(self) -> Partner | None:
        return next((partner for partner in self.partners if partner.crosses), None)

    @cached_property
    def masks(self) -> list[tuple[ir.Expr, bool]]:
        if (shift := self.online.shift) is None:
            terms = [each.term for each in self.online.written[:-1]]
            return find_masks([*terms, *self.weights], underflows=True)
        return find_masks([shift.value], shift.rate) if self.online.all_rescaled else []

    @cached_property
    def box_dimensions(self) -> int:
        """Of the result, if it is a box that a copy engine could store; or 0."""
        box = find_box(
            self.store.buffer, self.store.indices, self.guard, (self.batch, self.row, self.column)
        )
        if box is None:
            corner = ir.rewrite(
                list(self.store.indices), TensorLoad, lambda x: Var("start", ir.dtype_of(x))
            )
            access = tirx.BufferLoad(self.store.buffer, corner)
            box, _ = find_loose_box(access, self.guard, (self.batch, self.row, self.column))
        is_whole = is_whole_vectors(self.column.extent, self.store.buffer)
        return len(box.dimensions) if box and is_whole else 0

    @cached_property
    def divides(self) -> bool:
        """Whether the work on each score may."""
        shift = self.online.shift
        work = [each.term for each in self.online.sums] + ([shift.value] if shift else [])
        work += self.weights[1:]
        slow = (each for each in ir.find(work, (Call, tirx.Div)) if not ir.is_choice(each))
        return any(dtypes.is_float(ir.dtype_of(each)) for each in slow)

    @property
    def weight_type(self) -> str:
        return ir.dtype_of(self.online.sums[-1].term)


def find_chain(
    program: Program, second: Stage, among: Container[Stage] = (), most: int = 1
) -> Chain | str:
    """The chain whose second contraction is this stage, with at `most` so many first ones, or why
    there is none. A record names the stages that it is `among`, so that a wider analysis does not
    change it."""
    factors, reason = find_factors(second), NO_CHAIN
    if factors is None or second.in_place or not dtypes.is_float(ir.dtype_of(second.init)):
        return reason
    for weights, other in (factors, factors[::-1]):
        try:
            if chain := _chain(program, second, weights, other, among or program.position, most):
                return chain
        except NotOnline as obstacle:
            reason = str(obstacle)
    return reason


def _chain(
    program: Program,
    second: Stage,
    weights: ir.Expr,
    other: ir.Expr,
    among: Container[Stage],
    most: int,
) -> Chain | None:
    keys = [axis for axis in second.axes if axis.reduction and axis.extent != 1]
    inflow, total = Inflow(program, keys, among, most), Var("total", WIDE)
    units = {axis.var: 0 for axis in second.axes if axis.extent == 1}
    weights = inflow.expanded(ir.substitute(weights, units))
    if not inflow.scores or not keys:
        return None
    inflow.take_no_more()
    pairs = [
        x.factors[:: -1 if keys[0].var in ir.variables(x.factors[0]) else 1] for x in inflow.scores
    ]
    places = [each.indices for each in inflow.scores]
    started = total if ir.is_constant(second.init, 0) else total + ir.cast(WIDE, second.init)
    flow = follow(program, second, ir.cast(ir.dtype_of(second.init), started), among)
    store = ir.substitute(flow.store, units)
    store = tirx.BufferStore(store.buffer, inflow.expanded(store.value), store.indices)
    by_row = inflow.row_results({second, *flow.stages})
    stages = {*inflow.stages, second, *flow.stages}
    row_stores = [x for x in by_row.values() if program.is_seen_outside(x.buffer, stages)]
    if row_stores and not ir.is_constant(flow.guard, 1):
        raise NotOnline("it stores results for its rows beside a jagged one")
    _check_alone(program, stages, [pairs, other], {x.buffer for x in (store, *row_stores)})
    statistics = list({each.var: each for _, each in inflow.statistics.values()}.values())
    computed = [weights, store.value, [x.value for x in row_stores], [x[2:] for x in statistics]]
    if ir.variables(computed) & {buffer for stage in stages for buffer in stage.writes}:
        raise NotOnline("it reads the results of other rows")
    in_scores = ir.variables(places) - {axis.var for axis in keys}
    statistics, (weights, store, row_stores) = _with_floors(
        statistics, [weights, store, row_stores], in_scores
    )
    store, factor = _without_statistics(store, total, {x.var for x in statistics}, in_scores)

    in_row = ir.variables([weights, places, [[x.term, x.start] for x in statistics], factor])
    spatial = [axis for axis in second.spatial if axis.extent != 1]
    columns = [axis for axis in spatial if axis.var not in in_row]
    rows = [
        x for x in spatial if x.var in in_row and x.var not in ir.variables([pairs[0][1], other])
    ]
    batch = [axis for axis in spatial if axis.var not in {x.var for x in (*columns, *rows)}]
    depths = [
        [x for x in each.stage.axes if x.reduction and x.extent != 1] for each in inflow.scores
    ]
    is_crossed = any(
        x.var in ir.variables(factor)
        for pair in pairs
        for factor, others in zip(pair, (keys, rows), strict=True)
        for x in others
    )
    if not (columns and all(depths)) or is_crossed:
        raise NotOnline("its products are not matrix products")
    groups = [("batch", batch), ("row", rows), ("key", keys), ("column", columns)]
    groups += (("depth", depth) for depth in depths)
    fused = [Axis(Var(n, "int32"), prod(x.extent for x in axes), False) for n, axes in groups]
    values = dict(units)
    for axis, (_, axes) in zip(fused, groups, strict=True):
        values |= unfuse(axis.var, axes)
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in fused})

    def placed(root: Any) -> Any:
        return ir.narrow_indices(ir.without_round_trips(ir.substitute(root, values)), analyzer)

    def operand(value: ir.Expr, own: list[Axis], summed: list[Axis]) -> Input:
        axes = Stage(
            "", frozenset(), frozenset(), axes=(*second.axes, *(x for each in depths for x in each))
        )
        strides = [
            stride_along(axes, value, axes.position_of(x[-1].var) or 0) if x else float("inf")
            for x in (own, summed)
        ]
        return Input(placed(value), strides[0] < strides[1])

    statistics = [x._replace(term=placed(x.term), start=placed(x.start)) for x in statistics]
    summed = Statistic(total, tirx.Add, placed(weights), tirx.const(0, WIDE))
    firsts = tuple(
        First(scores.var, axis, operand(a, rows, depth), operand(b, keys, depth))
        for scores, axis, (a, b), depth in zip(inflow.scores, fused[4:], pairs, depths, strict=True)
    )
    along = {fused[2].var, *(first.score for first in firsts)}
    online = with_scale_in_rate(make_online(statistics, summed, placed(factor), along))
    if online.shift:
        row_stores = ir.substitute(row_stores, {online.shift.top: online.shift.written})
    return Chain(
        tuple(sorted(stages, key=program.position.__getitem__)),
        second,
        fused[0], fused[1], fused[2], fused[3],
        firsts,
        operand(other, columns, keys),
        online,
        placed(store),
        placed(flow.guard),
        tuple(map(placed, row_stores)),
    )  # fmt: skip


def _check_alone(
    program: Program, stages: set[Stage], operands: list[ir.Expr], results: set[ir.Buffer]
) -> None:
    """The chain runs in its last stage's place, and only its results reach memory."""
    inner = {buffer for stage in stages for buffer in stage.writes} - results
    if any(program.is_seen_outside(buffer, stages) for buffer in inner):
        raise NotOnline("something else reads what lies between its products")
    last, users = max(map(program.position.__getitem__, stages)), (program.readers, program.writers)
    for stage in (each for each in stages if each.writes & results):
        others = {x for buffer in stage.writes for each in users for x in each[buffer]} - stages
        if any(program.position[stage] < program.position[x] < last for x in others):
            raise NotOnline("one of its results is needed before another is computed")
    if ir.variables(operands) & {x for stage in stages for x in stage.writes}:
        raise NotOnline("an operand is computed from its scores")
    if not all(
        program.settled_before(x, stage) for stage in stages for x in stage.reads - stage.writes
    ):
        raise NotOnline("one of its inputs is changed later")


def _is_of_row(expr: ir.Expr, row: set[Var]) -> bool:
    return all(tirx.is_buffer_var(var) or var in row for var in ir.variables(expr))


def _with_floors(
    statistics: list[Statistic], roots: Any, row: set[Var]
) -> tuple[list[Statistic], Any]:
    """A maximum that is always compared with the same value of its row, such as an attention
    sink, starts from that instead."""
    for top in (each for each in statistics if each.kind is tirx.Max):
        terms, raised = [each.term for each in statistics], Var("top", WIDE)
        pairs = (
            (x, y) for x in ir.find([terms, roots], tirx.Max) for y in ((x.a, x.b), (x.b, x.a))
        )
        found = [
            (x, floor)
            for x, (own, floor) in pairs
            if own.same_as(top.var) and _is_of_row(floor, row)
        ]
        if not found:
            continue
        terms, new = ir.rewrite(
            [terms, roots],
            tirx.Max,
            lambda x, a=found[0][0], b=raised: b if ir.same(x, a) else x,  # type: ignore[misc]
        )
        if top.var not in ir.variables([terms, new]):
            start = tirx.Max(ir.cast(WIDE, top.start), found[0][1])
            changed = (x._replace(term=term) for x, term in zip(statistics, terms, strict=True))
            return [
                x._replace(var=raised, start=start) if x.var is top.var else x for x in changed
            ], new
    return statistics, roots


def _without_statistics(
    store: ir.Stmt, total: Var, statistics: set[Var], row: set[Var]
) -> tuple[ir.Stmt, ir.Expr]:
    """Dividing the total by a row's sum is the same as dividing each weight."""
    factors = []

    def taken_out(node: ir.Expr) -> ir.Expr:
        if (
            not bare(node.a).same_as(total)
            or not ir.variables(node.b) & statistics
            or not _is_of_row(node.b, row | statistics)
        ):
            return node
        factors.append(type(node)(tirx.const(1, WIDE), ir.cast(WIDE, node.b)))
        return ir.cast(ir.dtype_of(node), scaled)

    scaled = Var("scaled", WIDE)
    result = ir.rewrite(store, (tirx.Mul, tirx.Div), taken_out)
    left = ir.variables(result)
    if left & statistics or (
        factors and (total in left or not all(ir.same(x, factors[0]) for x in factors))
    ):
        raise NotOnline("its result needs a row's reduction other than as a factor")
    return ir.substitute(result, {scaled: total}), factors[0] if factors else tirx.const(1, WIDE)
