"""A sweep on a CPU, as plain loops: a thread takes whole patches of rows, in vectors.

The vectors lie along the columns, with totals for each lane, or else along the last group of rows.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import gcd, prod
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis.folds import find_fold
from autosched.errors import ScheduleError
from autosched.lowering.interior import Interior, with_selects
from autosched.lowering.sweeps.ahead import Wanted, across_rows, along_rows, prefetch_run
from autosched.lowering.sweeps.columns import ColumnLoops
from autosched.lowering.sweeps.held import position, unrolled
from autosched.lowering.sweeps.program import SweepProgram, levels_of, read_sweep
from autosched.lowering.sweeps.shared_calls import with_calls_shared
from autosched.lowering.sweeps.shuffled import Turner
from autosched.lowering.sweeps.views import with_digits_merged
from autosched.lowering.tiles.emitter import LONG_VECTOR, registers, vector_pieces
from autosched.lowering.tiles.totals import Totals
from autosched.steps.editing import loop
from autosched.steps.patches import Formula
from autosched.tir import ir, symbolic

Known = dict[ir.Buffer, ir.Expr]
_LONGEST_KEPT = 1 << 16
"""Columns of a function's values that may wait in the cache for a later pass."""


def vector_loops(nest: ir.Stmt) -> ir.Stmt:
    program = read_sweep(nest)
    if program.sharing.lanes > 1 or any(each.segment > 1 for each in program.formulas):
        raise ScheduleError("Threads that share a row, and segments of one, are for a GPU.")
    body, allocated = _one_patch(program)
    for var, extent in reversed(list(zip(program.teams, program.sharing.teams, strict=True))):
        body = loop(var, extent, body)
    body = ir.sequence([*map(tirx.AllocBuffer, allocated), body])
    return loop(
        program.block, program.blocks, body, "serial" if program.blocks == 1 else "parallel"
    )


def _one_patch(program: SweepProgram) -> tuple[ir.Stmt, list[ir.Buffer]]:
    """One that does not fit is taken in pieces: its vectors one by one, or else its points."""
    sizes, may_repeat = program.sharing.patch, not any(map(_updates, program.formulas))
    ends = [ir.cast(ir.dtype_of(start), extent) for start, extent in program.rows]
    placed = [_placed(*row, n, may_repeat) for row, n in zip(program.rows, sizes, strict=True)]
    origins, fits = [origin for origin, _ in placed], [test for _, test in placed]
    allocated: list[ir.Buffer] = []

    def in_pieces(groups: int) -> ir.Stmt:
        """The first `groups` groups of rows are taken one row at a time."""
        rows = [Var("row", "int32") for _ in range(groups)]
        places = [x + ir.cast(ir.dtype_of(x), row) for x, row in zip(origins, rows, strict=False)]
        piece = _Patch(program, [*[1] * groups, *sizes[groups:]])
        body = piece.at([*places, *origins[groups:]])
        allocated.extend(piece.allocated)
        if groups:
            body = tirx.IfThenElse(ir.every(map(tirx.LT, places, ends)), body, None)
        for row, size in reversed(list(zip(rows, sizes, strict=False))):
            body = loop(row, size, body)
        return body

    def always(tests: list[ir.Expr]) -> bool:
        return ir.is_constant(ir.every(tests), 1)

    def at_an_edge() -> ir.Stmt:
        if program.sharing.width > 1 or always(fits[:-1]) or sizes[-1] == 1:
            return in_pieces(len(sizes))
        vectors = in_pieces(len(sizes) - 1)
        if always(fits[-1:]):
            return vectors
        return tirx.IfThenElse(fits[-1], vectors, in_pieces(len(sizes)))

    body = in_pieces(0)
    if not always(fits):
        body = tirx.IfThenElse(ir.every(fits), body, at_an_edge())
    exists = (start < end for (start, _), end in zip(program.rows, ends, strict=True))
    return tirx.IfThenElse(ir.every(exists), body, None), allocated


def _placed(start: ir.Expr, extent: int, size: int, may_repeat: bool) -> tuple[ir.Expr, ir.Expr]:
    """A patch's origin in one group, and when it fits there. One that overhangs is moved back, if
    it may compute some rows a second time."""
    last = ir.cast(ir.dtype_of(start), extent - size)
    if extent % size == 0:
        return start, ir.every([])
    if not may_repeat:
        return start, start <= last
    # Spelt as a multiple, so that TVM sees which lanes share an element.
    unit = gcd(size, symbolic.divisor(extent))
    # TVM's passes do not know that sizes are positive, and divide by zero in a branch for size 0.
    fits = ir.analyzer_over({}).simplify(last >= 0)
    return tirx.min(start // unit, tirx.max(last // unit, 0)) * unit, fits


class _Patch:
    def __init__(self, program: SweepProgram, sizes: Sequence[int]) -> None:
        self._program, sharing = program, program.sharing
        self._origins = [Var("origin", ir.dtype_of(start)) for start, _ in program.rows]
        self._sizes = dict(zip(program.patch, sizes, strict=True))
        folds = all(find_fold(x.stores) for x in program.formulas if x.reduces)
        self._lane, self._lanes = Var("lane", "int32"), sharing.width if folds else 1
        self._vector = self._lane if self._lanes > 1 or not program.patch else program.patch[-1]
        self._row = position(self._sizes)
        self._point = self._row * self._lanes + self._lane
        self._formulas = list(map(self._at_origins, program.formulas))
        self.allocated: list[ir.Buffer] = []
        self._is_rolled = False
        """Lanes that branch or gather run one by one anyway, and compile slowly if unrolled."""

    def at(self, origins: Sequence[ir.Expr]) -> ir.Stmt:
        program = self._program
        starts = {
            var: extent - size + 1 if symbolic.most(extent) >= size else 1
            for var, (_, extent), size in zip(
                self._origins, program.rows, self._sizes.values(), strict=True
            )
        }
        vector = program.column if self._vector is self._lane else self._vector
        written = {store.buffer for each in self._formulas for store in each.stores}
        interior = Interior(
            starts, self._sizes | {program.column: program.columns}, vector, written
        )
        self._analyzer = interior.bounds.analyzer
        selecting = partial(with_selects, lane=vector, bounds=interior.bounds)
        plain = [each.rewritten(selecting) for each in self._formulas]
        body = self._passes([each.rewritten(interior.unguarded) for each in plain])
        if not ir.is_constant(is_inside := ir.every(interior.conditions), 1):
            values = [store.value for each in plain for store in each.stores]
            choices = (x.args[0] for x in ir.find(values, Call) if ir.is_choice(x))
            self._is_rolled = interior.has_gathers or vector in ir.variables(list(choices))
            body = tirx.IfThenElse(is_inside, body, self._passes(plain))
        # Bound to variables, origins would count as data, whose arithmetic may wrap around.
        return ir.substitute(
            with_digits_merged(body), dict(zip(self._origins, origins, strict=True))
        )

    def _at_origins(self, formula: Formula) -> Formula:
        program = self._program
        groups = zip(program.row_axes[formula.name], self._origins, program.patch, strict=True)
        rows = {var: origin + ir.cast(ir.dtype_of(origin), row) for var, origin, row in groups}
        return formula.substituted(program.axes | rows)

    def _passes(self, formulas: list[Formula]) -> ir.Stmt:
        """What a later pass needs of an earlier one waits in a row of its own."""
        if not symbolic.is_symbolic(columns := self._program.columns) and columns <= _LONGEST_KEPT:
            formulas = with_calls_shared(formulas, self._program.column)
        known: Known = {}
        body, levels = [], levels_of(formulas)
        by_level = [
            [each for each, n in zip(formulas, levels, strict=True) if n == level]
            for level in range(max(levels) + 1)
        ]
        ahead = iter(self._ahead([[x for x in now if x.wide] for now in by_level]))
        for level, now in enumerate(by_level):
            for formula in (each for each in now if not each.wide):
                body += self._keep(formula, [_read(x.value, known) for x in formula.stores], known)
            if wide := [each for each in now if each.wide]:
                later = [x for x, n in zip(formulas, levels, strict=True) if n > level]
                wanted = {x.source for each in later for x in _loads(each)}
                body += self._pass(wide, wanted, known, next(ahead))
        return ir.sequence(body)

    def _ahead(self, passes: list[list[Formula]]) -> list[list[Wanted]]:
        program, passes = self._program, [x for x in passes if x]
        columns = program.column, program.columns
        if self._origins and self._lanes >= LONG_VECTOR:
            return along_rows(passes, *columns, self._origins[-1], self._sizes[program.patch[-1]])
        if self._sizes.get(self._vector, 0) >= LONG_VECTOR:
            return across_rows(passes, *columns, self._vector)
        return [[] for _ in passes]

    def _keep(self, formula: Formula, values: list[ir.Expr], known: Known) -> list[ir.Stmt]:
        cells = [self._room(x, prod(self._sizes.values()))[self._row] for x in formula.stores]
        turner = Turner(self._sizes, self._vector, self._analyzer)
        values = turner.turned(values) if self._vector is not self._lane else values
        self.allocated += turner.allocated
        kept = self._each_point(self._assigned(formula, values, cells, known), 1)
        return [*turner.statements, kept]

    def _pass(
        self, formulas: list[Formula], wanted: set[ir.Buffer], known: Known, ahead: list[Wanted]
    ) -> list[ir.Stmt]:
        program, lanes = self._program, self._lanes
        points, turns = prod(self._sizes.values()) * lanes, -(-program.columns // lanes)
        totals = {
            x.name: Totals(x.stores, x.inits, self._point, points, turns)
            for x in formulas
            if x.reduces
        }

        def place(expr: ir.Expr, own: Known) -> ir.Expr:
            return _read(expr, known | own)

        steps = []
        for formula in formulas:
            if formula.reduces:
                steps.append(totals[formula.name].step(place, program.column, ir.every([])))
                continue
            values = [_read(store.value, known) for store in formula.stores]
            cells = [
                self._row_of(x) if x.buffer in wanted else self._room(x, points)[self._point]
                for x in formula.stores
            ]
            steps.append(self._assigned(formula, values, cells, known))

        running = list(totals.values())
        body = [
            self._each_point(ir.sequence(each.start(place) for each in running), lanes),
            self._over_columns(
                steps, self._count(formulas[0]), [x for y in running for x in y.carry()], ahead
            ),
            self._each_point(ir.sequence(x for each in running for x in each.take_back()), lanes),
        ]
        for half in (lanes >> n for n in range(1, lanes.bit_length())):
            merged = (x.merge([y[self._point + half] for y in x.buffers]) for x in running)
            body.append(self._each_point(ir.sequence(merged), half))
        for formula in (each for each in formulas if each.reduces):
            self.allocated += totals[formula.name].allocated
            body += self._keep(formula, totals[formula.name].results(place), known)
        return body

    def _over_columns(
        self, steps: list[ir.Stmt], count: Any, carry: list[ir.Stmt], ahead: list[Wanted]
    ) -> ir.Stmt:
        lanes, column = self._lanes, self._program.column

        def turn(first: ir.Expr, count: int) -> ir.Stmt:
            at, sizes = {column: first + self._lane}, self._sizes | {self._lane: count}
            placed = ir.substitute(steps, at)
            asked = [
                prefetch_run(Wanted(ir.substitute(element, at), level), sizes, self._vector)
                for element, level in ahead
            ]
            return ir.sequence([*asked, *(self._each_point(each, count) for each in placed)])

        carried = self._each_point(ir.sequence(carry), lanes) if carry else None
        return ColumnLoops(steps, column, lanes, turn, carried).over(count)

    def _count(self, formula: Formula) -> Any:
        """The last stretch of a split row may be short."""
        column, count = self._program.column, self._program.columns
        for edge in (x for x in ir.conjuncts(formula.valid) if column in ir.variables(x)):
            is_bound = isinstance(edge, tirx.LT)
            line = list(tvm.sym.detect_linear_equation(edge.a, [column])) if is_bound else []
            if not (line and ir.is_constant(line[0], 1)):
                raise ScheduleError(f"Block {formula.name} has columns that are no stretch.")
            left = edge.b - line[1]
            count = ir.cast("int32", tirx.min(left, ir.cast(ir.dtype_of(left), count)))
        return count

    def _assigned(
        self, formula: Formula, values: list[ir.Expr], cells: list[TensorLoad], known: Known
    ) -> ir.Stmt:
        """All values are in their cells before any reaches memory."""
        pairs = list(zip(formula.stores, cells, strict=True))
        known |= {store.buffer: cell for store, cell in pairs}
        seen = (
            (x, cell)
            for x, cell in pairs
            if x.buffer not in self._program.private and x.buffer.scope() != "local"
        )
        return ir.sequence(
            [
                *(
                    tirx.BufferStore(x.source, y, x.indices)
                    for x, y in zip(cells, values, strict=True)
                ),
                *(tirx.BufferStore(x.buffer, cell, x.indices) for x, cell in seen),
            ]
        )

    def _room(self, store: ir.Stmt, count: int) -> ir.Buffer:
        self.allocated.append(
            held := registers(store.buffer.name, count, ir.element_type(store.buffer))
        )
        return held

    def _row_of(self, store: ir.Stmt) -> TensorLoad:
        rows, columns, column = (
            prod(self._sizes.values()),
            self._program.columns,
            self._program.column,
        )
        at = (
            self._row * columns + column
            if self._vector is self._lane
            else column * rows + self._row
        )
        return self._room(store, rows * columns)[at]

    def _each_point(self, body: ir.Stmt, lanes: int) -> ir.Stmt:
        loops = self._sizes | {self._lane: lanes}
        fresh = {var: Var(var.name, "int32") for var in loops}
        count, vector = loops.pop(self._vector), fresh[self._vector]
        body = self._without_bindings(ir.substitute(body, fresh), vector, count)
        if self._is_rolled:
            for var, extent in reversed([*loops.items(), (self._vector, count)]):
                body = loop(fresh[var], extent, body)
            return body
        body = _in_vectors(body, vector, count)
        return unrolled({fresh[var]: size for var, size in loops.items()}, body)

    def _without_bindings(self, body: ir.Stmt, lane: Var, lanes: int) -> ir.Stmt:
        """TVM's vectoriser loses a bound value if it must take a statement lane by lane."""
        statements, values = [], dict[Var, ir.Expr]()
        for statement in tirx.stmt_list(body):
            statement = (
                ir.substitute(statement, values)
                if not isinstance(statement, tirx.Bind)
                else statement
            )
            if isinstance(statement, tirx.Bind):
                var, dtype = statement.var, ir.dtype_of(statement.var)
                held = "int32" if dtype == "bool" else dtype
                self.allocated.append(cell := registers(var.name, lanes, held))
                value = ir.cast(held, ir.substitute(statement.value, values))
                statement, values[var] = (
                    tirx.BufferStore(cell, value, [lane]),
                    ir.cast(dtype, cell[lane]),
                )
            statements.append(statement)
        return ir.sequence(statements)


def _in_vectors(body: ir.Stmt, lane: Var, count: int) -> ir.Stmt:
    pieces = []
    for lanes in vector_pieces(count):
        first, length, own = lanes.start, len(lanes), Var("lane", "int32")
        piece = ir.substitute(body, {lane: first + own if length > 1 else first})
        pieces.append(
            tirx.For(own, 0, length, tirx.ForKind.VECTORIZED, piece) if length > 1 else piece
        )
    return ir.sequence(pieces)


def _read(expr: ir.Expr, known: Mapping[ir.Buffer, ir.Expr]) -> ir.Expr:
    return ir.rewrite(expr, TensorLoad, lambda load: known.get(load.source, load))


def _loads(formula: Formula) -> list[TensorLoad]:
    return ir.loads([[store.value for store in formula.stores], list(formula.inits)])


def _updates(formula: Formula) -> bool:
    written = {store.buffer for store in formula.stores}
    return not formula.inits and any(load.source in written for load in _loads(formula))
