"""A sweep on a GPU, as passes over its columns, each after the reductions that it needs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.access import Runs
from autosched.analysis.contraction import unfuse
from autosched.analysis.phases import stride_tests
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.records import block_barrier
from autosched.intrinsics.roles import roles_on
from autosched.layout.banks import LINE_BYTES
from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.partials import Partials
from autosched.lowering.sweeps.program import SweepProgram, levels_of, read_sweep
from autosched.lowering.sweeps.row_group import RowGroup
from autosched.lowering.sweeps.segments import Segments
from autosched.lowering.sweeps.traffic import Traffic
from autosched.lowering.sweeps.turning import Turning
from autosched.lowering.sweeps.views import Views
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.launch import launch_grid
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.totals import Totals
from autosched.steps.patches import Formula
from autosched.tir import ir, symbolic

Known = dict[ir.Buffer, ir.Expr]


def lower_sweep(nest: ir.Stmt, hardware: Hardware, intrinsics: Mapping[str, Intrinsic]) -> ir.Stmt:
    emitter, arena, program = Emitter(hardware), Arena("shared.dyn", LINE_BYTES), read_sweep(nest)
    roles = roles_on(hardware, intrinsics.values())
    team = RowGroup(emitter, program.sharing, program.blocks, arena, roles)
    body = _Thread(emitter, program, team, arena).emit()
    arena.check(hardware)
    body = ir.sequence([*([arena.allocate()] if arena.bytes else []), body])
    grid, threads = (team.block, team.blocks), (team.thread, team.threads)
    return ir.sequence(
        [*emitter.declarations(), launch_grid(grid, threads, body, program.sharing.cluster)]
    )


def sweep_in_warps(emitter: Emitter, nest: ir.Stmt, thread: ir.Expr, warps: int) -> ir.Stmt:
    """All of a sweep whose blocks are single warps, by so many warps of another kernel's block."""
    arena, lanes = Arena("shared.dyn", LINE_BYTES), emitter.hardware.lanes
    program = replace(read_sweep(nest), loads_early=True)
    team = RowGroup(emitter, program.sharing, program.blocks, arena, None)
    body, warp = _Thread(emitter, program, team, arena).emit(), thread // lanes
    if team.threads != lanes or arena.bytes or symbolic.is_symbolic(team.blocks):
        raise ScheduleError(f"Block {nest.block.name_hint} needs more than a warp for each patch.")

    def one_turn(turn: ir.Expr) -> ir.Stmt:
        return ir.sequence([tirx.Bind(team.block, turn * warps + warp), body])

    turns = (team.blocks - warp + (warps - 1)) // warps
    loop = emitter.counted("turn", turns, -(-team.blocks // warps), one_turn)
    return ir.sequence([tirx.Bind(team.thread, thread % lanes), loop])


class _Thread:
    """If one iteration covers a row, its inputs are loaded once and serve every pass."""

    def __init__(
        self, emitter: Emitter, program: SweepProgram, team: RowGroup, arena: Arena
    ) -> None:
        self.emitter, self.program, self.team, self.arena = emitter, program, team, arena
        sharing, self.views = program.sharing, Views(emitter)
        self.patch = dict(zip(program.patch, sharing.patch, strict=True))
        self.teams = dict(zip(program.teams, sharing.teams, strict=True))
        outer = self.teams | program.rounds | {program.block: program.blocks}
        for var, extent in (self.patch | outer).items():
            emitter.know(var, extent)
        self.digits: dict[Var, ir.Expr] = {}
        self.axes = {var: self._with_named_digits(value) for var, value in program.axes.items()}
        in_iteration = sharing.lanes * sharing.passes * sharing.width
        self.iterations = -(-program.columns // in_iteration)
        # A row that is held from pass to pass sets a limit to the sizes that are served.
        is_held = symbolic.sampled(self.iterations) == 1 and _is_read_again(program.formulas)
        if is_held and program.columns <= in_iteration:
            self.iterations = 1
        self.runs = Runs(emitter.analyzer, self.iterations * in_iteration, sharing.width)
        self.iteration, turn = (
            emitter.variable("trip", self.iterations),
            emitter.variable("turn", sharing.passes),
        )
        self.run = emitter.simplify(
            (self.iteration * sharing.passes + turn) * sharing.lanes + team.lane
        )
        self.points = {turn: sharing.passes, self.runs.step: sharing.width} | self.patch
        self.traffic = Traffic(
            emitter, self.views, {v: n for v, n in self.points.items() if n > 1}, {turn}
        )
        self.row = self._flat(self.patch)
        self.segments = Segments(
            team, self.traffic, sharing, {turn: sharing.passes} | self.patch, self.runs.step
        )
        self.known: Known = {}
        """The results for the thread's rows so far."""
        self.calls: dict[Any, ir.Expr] = {}
        self.allocated: list[ir.Buffer] = []
        self.partials = Partials(program, {turn: sharing.passes, self.runs.step: sharing.width})
        if self.partials.formulas and self.iterations != 1:
            raise ScheduleError("A reduction down the rows needs each row in registers.")

    def emit(self) -> ir.Stmt:
        program, team, body = self.program, self.team, []
        levels = levels_of(program.formulas)
        for level in range(max(levels) + 1):
            now = [each for each, n in zip(program.formulas, levels, strict=True) if n == level]
            earlier = [each for each, n in zip(program.formulas, levels, strict=True) if n < level]
            for formula in (each for each in now if not each.wide):
                body += self._keep(formula, [self._place(store.value) for store in formula.stores])
            if wide := [each for each in now if each.wide]:
                more = any(
                    x.wide and n > level for x, n in zip(program.formulas, levels, strict=True)
                )
                body += self._pass(
                    wide, [x for x in earlier if x.wide and not x.reduces_rows], more
                )
        if program.sharing.staged:
            turning = Turning(
                self.emitter,
                self.views,
                self.arena,
                (team.thread, team.threads),
                self.teams | self.patch,
            )
            body = turning.turned(body, program.teams[-1])
        places = unfuse(team.number, [Axis(var, n, False) for var, n in self.teams.items()])
        places[program.block] = team.block // program.sharing.cluster
        binds, digits = (
            [tirx.Bind(var, self.emitter.simplify(value)) for var, value in each.items()]
            for each in (places, self.digits)
        )
        allocations = map(tirx.AllocBuffer, self.allocated)
        patch = ir.sequence(
            [*digits, *allocations, self.traffic.planned(body, program.loads_early)]
        )
        return ir.sequence([*binds, self._in_rounds(patch), *team.leave()])

    def _in_rounds(self, patch: ir.Stmt) -> ir.Stmt:
        partials, rounds = self.partials, self.program.rounds
        for var, count in rounds.items():
            # The next round writes the tables in which this one's totals met.
            patch = ir.sequence([patch, *[block_barrier()] * bool(self.arena.bytes)])
            notes = {"disable_unroll": True}
            patch = tirx.For(var, 0, count, tirx.ForKind.SERIAL, patch, annotations=notes)
        if not partials.formulas:
            return patch
        stores = ir.sequence(x for y in partials.formulas for x in self._stores(y, partials.known))
        first = dict.fromkeys([*rounds, *self.patch], 0)
        stores = ir.substitute(ir.substitute(stores, self.digits), first)
        stored = self.traffic.planned([unrolled(partials.loops, stores)])
        return ir.sequence([partials.start(), patch, stored])

    def _with_named_digits(self, position: ir.Expr) -> ir.Expr:
        """The simplifier would mix a block's digits with offsets, and divide anew for each."""

        def named(digit: ir.Expr, _: Any) -> ir.Expr:
            if self.program.column in ir.variables(digit):
                return digit
            var = next((var for var, each in self.digits.items() if ir.same(each, digit)), None)
            if var is None:
                self.digits[var := Var("digit", ir.dtype_of(digit))] = digit
                self.emitter.know(
                    var, int(self.emitter.analyzer.const_int_bound(digit).max_value) + 1
                )
            return var

        return tvm_ffi.structural_mutate(position, ((tirx.FloorDiv, tirx.FloorMod), named))

    def _pass(self, formulas: list[Formula], earlier: list[Formula], more: bool) -> list[ir.Stmt]:
        """`earlier` maps may be needed again, and `more` passes may follow."""
        known = self.known if self.iterations == 1 else dict(self.known)
        point: list[ir.Stmt] = []
        phases: list[ir.Stmt] = []
        last: list[ir.Stmt] = []

        def place(expr: ir.Expr, own: Known) -> ir.Expr:
            placed = self._place(expr, known | own)
            return placed if own or self.iterations != 1 else self._with_calls_kept(placed, point)

        rows, sharing = prod(self.patch.values()), self.program.sharing
        terms = (
            symbolic.sampled(self.iterations) * sharing.passes * sharing.width
            if self.iterations != 1
            else 1
        )
        totals = {
            x.name: Totals(x.stores, x.inits, self.row, rows, terms)
            for x in formulas
            if x.reduces_rows
        }
        for formula in (*self._needed(formulas, earlier), *formulas):
            column = self._at(self.program.column)
            if formula.reduces_rows:
                valid = ir.every(
                    [self._valid(formula), *map(self._place, stride_tests(formula.stores))]
                )
                point.append(totals[formula.name].step(place, column, valid))
                continue
            if formula.crosses:
                value = self._place(formula.stores[0].value, known | self.partials.known)
                point.append(self.partials.update(formula, value))
                continue
            if formula.reduces:
                folded = self.segments.totals(formula)
                point.append(folded.step(place, column, ir.every([])))
                self.allocated += folded.allocated
                at_start = partial(self._place_at_start, known)
                phases += self.segments.folded(
                    folded, formula, unrolled(self.points, ir.sequence(point)), at_start
                )
                point.clear()
                values = folded.results(at_start)
            else:
                values = [place(store.value, {}) for store in formula.stores]
            for store, value in zip(formula.stores, values, strict=True):
                known[store.buffer] = self._at_each_point(store.buffer.name, value, point)
            if any(formula is each for each in formulas):
                stores = self._stores(formula, known)
                if formula.segment == 1:
                    point += stores
                else:
                    last += self.segments.stored(formula, stores)
        iteration = ir.sequence([*phases, unrolled(self.points, ir.sequence(point)), *last])
        if self.iterations != 1:
            notes = {"disable_unroll": True}
            iteration = tirx.For(
                self.iteration,
                0,
                self.iterations,
                tirx.ForKind.SERIAL,
                ir.sequence(
                    [
                        self.traffic.planned(tirx.stmt_list(iteration)),
                        *self._in_rows(totals, Totals.carry),
                    ]
                ),
                annotations=notes,
            )
        body = [
            *(self._each_row(each.start(self._place_in_row)) for each in totals.values()),
            *tirx.stmt_list(iteration),
        ]
        if totals:
            body += self._in_rows(totals, Totals.take_back)
            body += self.team.combine(list(totals.values()), self._each_row, self.row, more)
        for formula in (each for each in formulas if each.reduces_rows):
            self.allocated += totals[formula.name].allocated
            body += self._keep(formula, totals[formula.name].results(self._place_in_row))
        return body

    def _in_rows(
        self, totals: Mapping[str, Totals], act: Callable[[Totals], list[ir.Stmt]]
    ) -> list[ir.Stmt]:
        body = [statement for each in totals.values() for statement in act(each)]
        return [self._each_row(ir.sequence(body))] if body else []

    def _with_calls_kept(self, expr: ir.Expr, point: list[ir.Stmt]) -> ir.Expr:
        """The compiler would evaluate a function again in each pass that uses it."""

        def kept(call: Call) -> ir.Expr:
            if ir.is_choice(call):
                return call
            if (key := tvm_ffi.StructuralKey(call)) not in self.calls:
                self.calls[key] = self._at_each_point("call", call, point)
            return self.calls[key]

        return expr if ir.find(expr, tirx.Let) else ir.rewrite(expr, Call, kept)

    def _at_each_point(self, name: str, value: ir.Expr, point: list[ir.Stmt]) -> ir.Expr:
        held = registers(f"{name}_values", prod(self.points.values()), ir.dtype_of(value))
        self.allocated.append(held)
        index = self._flat(self.points)
        point.append(tirx.BufferStore(held, value, [index]))
        return held[index]

    def _flat(self, loops: dict[Var, int]) -> ir.Expr:
        return self.emitter.simplify(position(loops))

    def _place_in_row(self, expr: ir.Expr, own: Known) -> ir.Expr:
        return self._place(expr, self.known | own)

    def _place_at_start(self, known: Known, expr: ir.Expr, own: Known) -> ir.Expr:
        """At the first column of the thread's run."""
        return ir.substitute(self._place(expr, known | own), {self.runs.step: 0})

    def _needed(self, formulas: list[Formula], earlier: list[Formula]) -> list[Formula]:
        """The maps to compute again, since they are neither in registers nor in memory."""
        needed: list[Formula] = []
        for formula in reversed(earlier if self.iterations != 1 else []):
            wanted = {
                x.source
                for x in ir.loads([[s.value for s in f.stores] for f in (*formulas, *needed)])
            }
            written = {store.buffer for store in formula.stores}
            if wanted & written & (self.program.private if formula.segment == 1 else written):
                needed.insert(0, formula)
        return needed

    def _keep(self, formula: Formula, values: list[ir.Expr]) -> list[ir.Stmt]:
        """A row's results go to registers, and from the team's first thread to memory."""
        body = []
        for store, value in zip(formula.stores, values, strict=True):
            held = registers(
                f"{store.buffer.name}_row", prod(self.patch.values()), ir.dtype_of(value)
            )
            self.allocated.append(held)
            self.known[store.buffer] = held[self.row]
            body.append(tirx.BufferStore(held, value, [self.row]))
        stores = self._stores(formula, self.known)
        if not stores:
            return [self._each_row(ir.sequence(body))]
        stored = self.traffic.planned([self._each_row(ir.sequence(stores))])
        first = self.emitter.simplify(self.team.lane < 1)
        return [self._each_row(ir.sequence(body)), self.emitter.when(first, stored)]

    def _stores(self, formula: Formula, known: Known) -> list[ir.Stmt]:
        seen = (store for store in formula.stores if store.buffer not in self.program.private)
        places = ((x, self._located(self.views.stored(x))) for x in seen)
        return [tirx.BufferStore(at.source, known[x.buffer], at.indices) for x, at in places]

    def _each_row(self, statement: ir.Stmt) -> ir.Stmt:
        return unrolled(self.patch, statement)

    def _valid(self, formula: Formula) -> ir.Expr:
        """Whether a column exists. Rows past the edge do no harm, since they are never stored."""
        column = self.program.column
        own = [each for each in ir.conjuncts(formula.valid) if column in ir.variables(each)]
        return ir.every(self._at(each) for each in (*own, column < self.program.columns))

    def _place(self, expr: ir.Expr, known: Known | None = None) -> ir.Expr:
        return self._located(self.views.viewed(expr, self.known if known is None else known))

    def _located(self, viewed: ir.Expr) -> ir.Expr:
        def simplified(load: TensorLoad) -> ir.Expr:
            if load.source not in self.views.backing:
                return load
            return tirx.BufferLoad(load.source, [self._at(index) for index in load.indices])

        placed = ir.rewrite(ir.substitute(viewed, self.axes), TensorLoad, simplified)
        return ir.substitute(
            placed, {self.program.column: self.run * self.runs.width + self.runs.step}
        )

    def _at(self, index: ir.Expr) -> ir.Expr:
        """An expression of the column, at a step of the thread's run."""
        index = self.runs.simplified(
            ir.substitute(index, {self.program.column: self.runs.position})
        )
        return ir.substitute(index, {self.runs.run: self.run})


def _is_read_again(formulas: list[Formula]) -> bool:
    return any(each.wide and n for each, n in zip(formulas, levels_of(formulas), strict=True))
