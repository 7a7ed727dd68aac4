"""A scan on a GPU. A thread composes its own steps, learns the state before them from the other
threads, and takes them again from there, all on what it loaded once."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import Runs
from autosched.analysis.carrying import read_recurrence
from autosched.analysis.contraction import unfuse
from autosched.analysis.recurrence import Recurrence, When
from autosched.analysis.scan import Fold, find_folds, is_scan, with_start
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.layout.banks import LINE_BYTES
from autosched.lowering.arithmetic import mark_wrapping
from autosched.lowering.scans.board import Board
from autosched.lowering.scans.totals import Team, Total, Totals, assign
from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.stores import guarded_store
from autosched.lowering.sweeps.traffic import Traffic
from autosched.lowering.sweeps.views import Views
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.launch import launch_grid, launch_resident
from autosched.lowering.tiles.storage import Arena
from autosched.steps.editing import loop
from autosched.steps.plans import read_plan
from autosched.steps.scan import ScanPlan
from autosched.tir import ir


def lower_scan(nest: ir.Stmt, hardware: Hardware, _: Mapping[str, Intrinsic]) -> ir.Stmt:
    plan, found = read_plan(ScanPlan, nest.block), read_recurrence(nest, lambda _: True)
    if found is None or not is_scan(found) or not hardware.is_gpu:
        raise ScheduleError(f"Block {nest.block.name_hint} is marked as a GPU's scan, but is none.")
    folds = find_folds(found)
    if isinstance(folds, str) and plan.across > 1:
        raise ScheduleError(f"Threads cannot share block {nest.block.name_hint}, since {folds}.")
    board = nest.block.writes[-1].source if plan.look_back else None
    return _Kernel(Emitter(hardware), plan, found, [] if isinstance(folds, str) else folds).emit(
        board
    )


class _Kernel:
    """Without folds, a thread has its rows to itself and updates them as the function does."""

    def __init__(
        self, emitter: Emitter, plan: ScanPlan, found: Recurrence, folds: list[Fold]
    ) -> None:
        self._emitter, self._plan, self._found, self._folds = emitter, plan, found, folds
        self._arena, self._totals = Arena("shared.dyn", LINE_BYTES), Totals(folds)
        self._team, self._views = Team(emitter, plan, self._totals, self._arena), Views(emitter)
        team, counts = self._team, plan.patches([axis.extent for axis in found.axes])
        self._groups, self._tiles = (
            -(-prod(counts) // plan.teams),
            -(-found.step.extent // plan.tile),
        )
        self._blocks = self._groups * (self._tiles if plan.look_back else 1)
        self._block, self._tile = (
            emitter.variable("block", self._blocks),
            self._counter(self._tiles),
        )
        self._runs = Runs(emitter.analyzer, self._tiles * plan.tile, plan.width)
        self._pass, self._row = (
            emitter.variable("turn", plan.passes),
            emitter.variable("row", plan.patch),
        )
        warps = self._tile * (plan.across // team.in_warp) + team.warp
        run = (warps * plan.passes + self._pass) * team.in_warp + team.lane % team.in_warp
        self._run = emitter.simplify(run)
        self._number = emitter.simplify(self._block % self._groups * plan.teams + team.number)
        self._binds: list[ir.Stmt] = []
        self._rows = self._row_places(counts)
        self._in_run = {self._runs.step: plan.width, self._row: plan.patch}
        self._points = {self._pass: plan.passes} | self._in_run

    def emit(self, words: ir.Buffer | None) -> ir.Stmt:
        emitter, plan, totals, team = self._emitter, self._plan, self._totals, self._team
        board = None if words is None else Board(emitter, plan, team, totals, words)
        kinds = [fold.semiring.dtype for fold in self._folds] or [
            ir.dtype_of(state.old) for state in self._found.states
        ]
        carried = self._held("carried", kinds, plan.patch)
        starts = [fold.semiring.zero for fold in self._folds] or [tirx.const(0, x) for x in kinds]
        tile = self._shared(carried, board) if plan.across > 1 else self._alone(carried)
        points = {var: n for var, n in self._points.items() if n > 1}
        tile = Traffic(emitter, self._views, points, {self._pass}).planned([tile])
        if board:
            tile = ir.sequence([tirx.Bind(self._tile, self._block // self._groups), tile])
        else:
            count, notes = ir.cast(ir.dtype_of(self._tile), self._tiles), {"disable_unroll": True}
            tile = tirx.For(self._tile, count * 0, count, tirx.ForKind.SERIAL, tile, None, notes)
        self._arena.check(emitter.hardware)
        body = [self._arena.allocate()] if self._arena.bytes else []
        body += [*self._binds, *map(tirx.AllocBuffer, totals.allocated)]
        body += [team.each_row(lambda row: assign(carried(row), starts)), tile]
        grid, threads = (self._block, self._blocks), (team.thread, team.threads)
        launch = (
            partial(launch_resident, resident=plan.resident) if plan.resident > 1 else launch_grid
        )
        launches = [board.cleared()] if board else []
        launches.append(launch(grid, threads, ir.sequence(body), cluster=1))
        return ir.sequence([*emitter.declarations(), *launches])

    def _counter(self, tiles: int) -> Var:
        self._emitter.know(tile := Var("tile", ir.index_type(tiles * self._plan.tile)), tiles)
        return tile

    def _row_places(self, counts: list[int]) -> dict[Var, ir.Expr]:
        """The simplifier would mix a team's digits with offsets, so they get names."""
        axes = [x._replace(extent=n) for x, n in zip(self._found.axes, counts, strict=True)]
        places, teams = {}, self._groups * self._plan.teams
        for n, (var, extent, _) in enumerate(axes):
            # The last block's spare teams lie beyond the first axis.
            most = extent if n or teams == prod(counts) else extent + self._plan.teams
            places[var] = self._emitter.variable(var.name, most)
            digit = self._emitter.simplify(unfuse(self._number, axes)[var])
            self._binds.append(tirx.Bind(places[var], digit))
        if axes:
            places[axes[-1].var] = places[axes[-1].var] * self._plan.patch + self._row
        return places

    def _held(self, name: str, kinds: list[str], count: int) -> Callable[[ir.Expr], Total]:
        buffers = [registers(name, count, dtype) for dtype in kinds]
        self._totals.allocated += buffers
        return lambda at: [buffer[at] for buffer in buffers]

    def _alone(self, carried: Callable[[ir.Expr], Total]) -> ir.Stmt:
        found, states = self._found, carried(self._row)
        if self._folds:
            step = list(map(self._placed, self._totals.flat(fold.step for fold in self._folds)))
            news = self._totals.applied(step, states)
        else:
            olds = {state.old: x for state, x in zip(found.states, states, strict=True)}
            updates = (with_start(state.update, found.states, found.step) for state in found.states)
            news = [ir.substitute(self._placed(update), olds) for update in updates]
        return unrolled(self._points, self._advance(states, news))

    def _shared(self, carried: Callable[[ir.Expr], Total], board: Board | None) -> ir.Stmt:
        plan, totals, team, row = self._plan, self._totals, self._team, self._row
        runs = {self._pass: plan.passes, row: plan.patch}
        step = totals.held("steps", prod(self._points.values()))(position(self._points))
        run, lower = (
            totals.held(x, plan.passes * plan.patch)(position(runs)) for x in ("run", "lower")
        )
        whole, earlier = (totals.held(name, plan.patch) for name in ("whole", "earlier"))
        states = self._held("states", list(map(ir.dtype_of, carried(0))), plan.patch)(row)

        def gathered(into: Total, counter: Var, more: Total) -> ir.Stmt:
            """Composing with the identity would cost a multiplication by zero."""
            return tirx.IfThenElse(
                counter < 1, assign(into, more), assign(into, totals.composed(into, more))
            )

        terms = list(map(self._placed, totals.flat(fold.step for fold in self._folds)))
        own = ir.sequence([assign(step, terms), gathered(run, self._runs.step, step)])
        behind = tirx.IfThenElse(
            self._pass > 0, assign(lower, totals.composed(whole(row), lower)), None
        )
        in_warp = [team.scan_warp(run, lower), behind, gathered(whole(row), self._pass, run)]
        body = [unrolled(self._points, own), unrolled(runs, ir.sequence(in_warp))]
        body.append(team.scan_warps(whole, earlier, 0 if board else self._tile % 2))
        if board:
            before = totals.held("before", plan.patch)
            body.append(
                board.look_back(self._number, self._tile, self._found.step.extent, whole, before)
            )
            body.append(team.each_row(lambda x: assign(carried(x), totals.states(before(x)))))
        start = assign(states, totals.applied(lower, totals.applied(earlier(row), carried(row))))
        again = unrolled(self._in_run, self._advance(states, totals.applied(step, states)))
        again = ir.sequence([unrolled({row: plan.patch}, start), again])
        body.append(unrolled({self._pass: plan.passes}, again))
        if not board:
            body.append(
                team.each_row(lambda x: assign(carried(x), totals.applied(whole(x), carried(x))))
            )
        return tirx.SeqStmt([each for part in body for each in tirx.stmt_list(part)])

    def _advance(self, states: Total, updated: list[ir.Expr]) -> ir.Stmt:
        """One step, with what it stores."""
        found = self._found
        olds, news = ([Var(name, ir.dtype_of(x)) for x in states] for name in ("before", "after"))
        body = [*map(tirx.Bind, olds, states), *map(tirx.Bind, news, updated), assign(states, news)]
        values = {x.old: old for x, old in zip(found.states, olds, strict=True)}
        values |= {x.new: new for x, new in zip(found.states, news, strict=True)}

        def evaluated(expr: ir.Expr) -> ir.Expr:
            return ir.substitute(self._placed(with_start(expr, found.states, found.step)), values)

        at, last = found.step.var, ir.cast(ir.dtype_of(found.step.var), found.step.extent - 1)
        inside = [axis.var < ir.cast(ir.dtype_of(axis.var), axis.extent) for axis in found.axes]
        moments = {When.FIRST: at < 1, When.EVERY: at < last + 1, When.LAST: tirx.EQ(at, last)}
        places = self._rows | {at: self._run * self._plan.width + self._runs.step}
        for when, guard, store in found.outputs:
            tests = [
                *inside,
                moments[when],
                *([] if ir.is_constant(guard, 1) else [evaluated(guard)]),
            ]
            stored = tirx.BufferStore(store.buffer, evaluated(store.value), store.indices)
            body.append(guarded_store(self._emitter, self._views, stored, ir.every(tests), places))
        return ir.sequence(body)

    def _placed(self, expr: ir.Expr) -> ir.Expr:
        """At one of the thread's points, with its loads made through views."""
        found, runs = self._found, self._runs
        nest = tirx.Bind(Var("value", ir.dtype_of(expr)), expr)
        for axis in (*found.axes, found.step):
            nest = loop(axis.var, axis.extent, nest)
        (marked,) = ir.find(mark_wrapping(nest), tirx.Bind)

        def at(index: ir.Expr) -> ir.Expr:
            index = runs.simplified(ir.substitute(index, {found.step.var: runs.position}))
            return ir.substitute(index, {runs.run: self._run})

        def simplified(load: TensorLoad) -> ir.Expr:
            return tirx.BufferLoad(load.source, list(map(at, load.indices)))

        viewed = ir.substitute(self._views.viewed(marked.value, {}), self._rows)
        step = self._run * runs.width + runs.step
        return ir.substitute(ir.rewrite(viewed, TensorLoad, simplified), {found.step.var: step})
