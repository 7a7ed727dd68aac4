"""What runs of steps do to the states, in registers; and how a team of threads composes them."""

from collections.abc import Callable, Iterable, Sequence

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.scan import Affine, Fold
from autosched.errors import ScheduleError
from autosched.intrinsics.records import block_barrier
from autosched.layout import TileMemory
from autosched.lowering.arithmetic import mark_wrapping
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.lanes import from_lane_across
from autosched.lowering.tiles.storage import Arena
from autosched.steps.scan import ScanPlan
from autosched.tir import dtypes, ir

Total = list[ir.Expr]
"""The parts of each state's `Affine`, one after another."""
_MOST_HELD = 16


class Totals:
    def __init__(self, folds: Sequence[Fold]) -> None:
        self._folds = folds
        self.identity = self.flat(ring.identity(step) for ring, step in folds)
        self.dtypes = list(map(ir.dtype_of, self.identity))
        self.commute = len(self.identity) == len(folds)
        self.allocated: list[ir.Buffer] = []

    def flat(self, steps: Iterable[Affine]) -> Total:
        return [part for step in steps for part in step if part is not None]

    def held(self, name: str, count: int) -> Callable[[ir.Expr], Total]:
        """So many in new registers, by their number."""
        buffers = [registers(name, count, dtype) for dtype in self.dtypes]
        self.allocated += buffers
        return lambda at: [buffer[at] for buffer in buffers]

    def composed(self, first: Total, second: Total) -> Total:
        steps = zip(self._folds, self._steps(first), self._steps(second), strict=True)
        return list(map(_wrapping, self.flat(x.semiring.compose(*pair) for x, *pair in steps)))

    def applied(self, total: Total, states: Sequence[ir.Expr]) -> list[ir.Expr]:
        steps = zip(self._folds, self._steps(total), states, strict=True)
        return [_wrapping(fold.semiring.apply(step, state)) for fold, step, state in steps]

    def states(self, total: Total) -> list[ir.Expr]:
        """After a run that begins at the first step."""
        return [step.term for step in self._steps(total)]

    def _steps(self, total: Total) -> list[Affine]:
        parts = iter(total)
        return [Affine(*(None if x is None else next(parts) for x in y.step)) for y in self._folds]


class Team:
    """Totals meet within a warp, and then through shared memory, always in one order."""

    def __init__(self, emitter: Emitter, plan: ScanPlan, totals: Totals, arena: Arena) -> None:
        self._emitter, self._plan, self._totals, self._arena = emitter, plan, totals, arena
        self.threads, warp = plan.teams * plan.across, emitter.hardware.lanes
        if plan.across > 1 and (self.threads.bit_count() != 1 or self.threads < warp):
            raise ScheduleError("Threads that share a row must fill a power of two of warps.")
        if self.threads > emitter.hardware.max_threads:
            raise ScheduleError(f"{emitter.hardware.name} has no such blocks.")
        self.thread = emitter.variable("thread", self.threads)
        self._stride = 1 if plan.steps_first else plan.teams
        self.in_warp = max(1, min(plan.across, warp // self._stride))
        self.lane = emitter.simplify(self.thread // self._stride % plan.across)
        self.number = emitter.simplify(
            self.thread // (plan.across if plan.steps_first else 1) % plan.teams
        )
        self.warp = emitter.simplify(self.lane // self.in_warp)

    def scan_warp(self, total: Total, before: Total | None) -> ir.Stmt:
        """The total becomes that of the team's lanes in this warp; `before`, that of lower ones."""
        totals, lanes = self._totals, self._emitter.hardware.lanes
        body = [assign(before, totals.identity)] if before else []
        for bit in range(self.in_warp.bit_length() - 1):
            theirs = [Var("theirs", dtype) for dtype in totals.dtypes]
            is_upper = self._emitter.simplify(self.lane // (1 << bit) % 2 > 0)
            got = (_shuffled(part, self._stride << bit, lanes) for part in total)
            body += map(tirx.Bind, theirs, got)
            if before:
                body.append(
                    assign(before, chosen(is_upper, totals.composed(theirs, before), before))
                )
            both = chosen(is_upper, theirs, total), chosen(is_upper, total, theirs)
            body.append(
                assign(total, totals.composed(*(theirs, total) if totals.commute else both))
            )
        return ir.sequence(body)

    def scan_warps(
        self,
        total: Callable[[ir.Expr], Total],
        before: Callable[[ir.Expr], Total] | None,
        parity: ir.Expr = 0,
    ) -> ir.Stmt:
        """Likewise for each row over the team's warps. Tables of two parities spare a barrier."""
        emitter, totals, plan = self._emitter, self._totals, self._plan
        warps, slots = plan.across // self.in_warp, 1 if isinstance(parity, int) else 2
        if warps == 1:
            return self.each_row(
                lambda row: assign(before(row), totals.identity) if before else None
            )
        tables = [
            self._arena.reserve(dtype, TileMemory(warps, cells, dtypes.size(dtype), cells), slots)
            for dtype in totals.dtypes
            for cells in [plan.teams * plan.patch]
        ]

        def cell(warp: ir.Expr, row: ir.Expr) -> Total:
            places = (x.offset(parity, warp, self.number * plan.patch + row) for x in tables)
            return [x.buffer[emitter.simplify(at)] for x, at in zip(tables, places, strict=True)]

        def take(warp: ir.Expr, row: ir.Expr) -> ir.Stmt:
            is_own = tirx.EQ(ir.cast("int32", warp), self.warp)
            kept = [assign(before(row), chosen(is_own, total(row), before(row)))] if before else []
            return ir.sequence(
                [*kept, assign(total(row), totals.composed(total(row), cell(warp, row)))]
            )

        def begin(row: ir.Expr) -> ir.Stmt:
            start = [assign(before(row), totals.identity)] if before else []
            return ir.sequence([*start, assign(total(row), cell(0, row))])

        # Unrolled, the whole table is loaded at once, beside the steps that are still held.
        over = emitter.rolled if warps * plan.patch * len(tables) > _MOST_HELD else emitter.unrolled
        rest = over("warp", warps - 1, lambda n: self.each_row(lambda row: take(n + 1, row)))
        put = self.each_row(lambda row: assign(cell(self.warp, row), total(row)))
        leads = emitter.simplify(self.lane % self.in_warp < 1)
        return ir.sequence([emitter.when(leads, put), block_barrier(), self.each_row(begin), rest])

    def each_row(self, body: Callable[[ir.Expr], ir.Stmt]) -> ir.Stmt:
        return self._emitter.unrolled("row", self._plan.patch, lambda x: body(x) or ir.sequence([]))


def assign(places: Sequence[ir.Expr], values: Sequence[ir.Expr]) -> ir.Stmt:
    """All at once."""
    news = [Var("updated", ir.dtype_of(place)) for place in places]
    binds = (tirx.Bind(x, ir.cast(ir.dtype_of(x), y)) for x, y in zip(news, values, strict=True))
    stores = (tirx.BufferStore(x.source, y, x.indices) for x, y in zip(places, news, strict=True))
    return ir.sequence([*binds, *stores])


def chosen(condition: ir.Expr, taken: Total, other: Total) -> Total:
    return [tirx.Select(condition, *pair) for pair in zip(taken, other, strict=True)]


def _shuffled(value: ir.Expr, distance: int, lanes: int) -> ir.Expr:
    dtype = ir.dtype_of(value)
    word = ir.cast("int32", value) if dtypes.size(dtype) < 4 else value
    return ir.cast(dtype, from_lane_across(word, distance, lanes))


def _wrapping(value: ir.Expr) -> ir.Expr:
    return mark_wrapping(tirx.Bind(Var("value", ir.dtype_of(value)), value)).value
