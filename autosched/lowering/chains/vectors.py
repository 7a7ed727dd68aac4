"""A chain on one thread of a CPU, whose vectors lie along the rows.

Every reduction along the keys is then elementwise, and b and c are only ever broadcast. A group is
a strip of rows; the strips of a block take turns on each tile of keys.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.masks import may_hold
from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment
from autosched.layout.panels import turned_side
from autosched.lowering.bounds import Bounds
from autosched.lowering.chains.frame import Frame, Step
from autosched.lowering.chains.span import Span
from autosched.lowering.chains.strips import StripProduct
from autosched.lowering.interior import with_selects
from autosched.lowering.tile_ir import Kernel
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.microkernel import permitted, set_up
from autosched.lowering.tiles.shuffles import reordered
from autosched.steps.editing import loop
from autosched.tir import ir

_WORKERS_A_CORE = 4


def vector_chain(emitter: Emitter, kernel: Kernel) -> ir.Stmt:
    """Workers take the tiles in turns, since under a mask neighbours cost about the same."""
    block = _Block(frame := Frame(emitter, kernel))
    workers = _WORKERS_A_CORE * emitter.hardware.cores
    worker, turn = Var("worker", "int32"), Var("turn", "int32")
    tile = emitter.variable("tile", frame.tiles)
    body = [tirx.Bind(tile, turn * workers + worker), block.emit(tile)]
    turns = (ir.cast("int32", frame.tiles) + (workers - 1) - worker) // workers
    allocated = [*block.allocated, *(x for each in block.products for x in each.allocated)]
    body = [*map(tirx.AllocBuffer, allocated), set_up(kernel, loop(turn, turns, ir.sequence(body)))]
    blocks = permitted(kernel, loop(worker, workers, ir.sequence(body), "parallel"))
    return ir.sequence([*emitter.declarations(), blocks])


class _Block:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._emitter, (first, second) = frame, frame.emitter, frame.dots
        for dot in frame.dots:
            if dot.strip(0) % dot.intrinsic.shape[1]:
                raise ScheduleError(f"{dot.intrinsic.name} has no whole vectors of these rows.")
        self._strips, self._rows = first.groups[0], first.strip(0)
        self._depth, self._columns = first.depth, second.extent(1)
        self.products = [StripProduct(self._emitter, dot) for dot in frame.dots]
        self._a = self.products[0].room("a", frame.rows * self._depth, first.intrinsic.b.dtype)
        self._scores = registers("scores", self._rows * frame.keys, "float32")
        self._totals = registers("totals", frame.rows * self._columns, "float32")
        self._by_row = {var: registers(var.name, frame.rows, "float32") for var in frame.by_row}
        self.allocated = [self._scores, self._totals, *self._by_row.values()]

    def emit(self, tile: Var) -> ir.Stmt:
        frame, emitter, span = self._frame, self._emitter, Span(self._frame, tirx.const(0, "int32"))

        def start(strip: ir.Expr) -> ir.Stmt:
            return self._steps([Step(frame.total, tirx.const(0, "float32")), *frame.before], strip)

        def in_strip(strip: ir.Expr) -> ir.Stmt:
            box = frame.row_box(strip * self._rows, self._rows) | frame.key_box(frame.iteration)
            is_seen = tirx.Or(tirx.Not(span.skips), emitter.condition(may_hold(frame.live, box)))
            is_needed = tirx.And(frame.stores_in(strip * self._rows, self._rows), is_seen)
            body = [self._score(strip), self._steps(frame.between, strip), self._mix(strip)]
            return emitter.when(emitter.simplify(is_needed), ir.sequence(body))

        def one_iteration(n: ir.Expr) -> ir.Stmt:
            loads = (each.fill_other() for each in self.products)
            strips = emitter.loop("strip", self._strips, in_strip)
            return ir.sequence([tirx.Bind(frame.iteration, span.first + n), *loads, strips])

        body = [
            *span.find(),
            emitter.loop("strip", self._strips, self._load_rows),
            emitter.loop("strip", self._strips, start),
            emitter.counted("n", span.count, frame.iterations, one_iteration),
            emitter.loop("strip", self._strips, lambda strip: self._steps(frame.after, strip)),
            emitter.loop("strip", self._strips, self._store),
        ]
        is_needed = frame.stores_in(tirx.const(0, "int32"), frame.rows)
        return ir.sequence([*frame.enter(tile), emitter.when(is_needed, ir.sequence(body))])

    def _rows_of(self, strip: ir.Expr) -> Fragment:
        return Fragment(self._a, strip * self._depth * self._rows)

    def _load_rows(self, strip: ir.Expr) -> ir.Stmt:
        dot, first = self._frame.dots[0], self.products[0]
        op = dot.operands[0]

        def element(depth: ir.Expr, row: ir.Expr) -> ir.Expr:
            place = strip * self._rows + row, depth
            return ir.substitute(op.body.value, op.at(*place[:: -1 if dot.transposed[0] else 1]))

        fill = first.fill_strip if dot.transposed[0] else first.fill_strip_by_rows
        return fill(self._rows_of(strip), element)

    def _store(self, strip: ir.Expr) -> ir.Stmt:
        """The totals lie column by column, so they are transposed, a band of rows at a time."""
        op, loop, rows, columns = self._frame.store, self._emitter.loop, self._rows, self._columns
        side = turned_side(rows, columns) or 1
        self.allocated.append(band := registers("band", side * columns, "float32"))

        def square(top: ir.Expr, n: ir.Expr) -> ir.Stmt:
            start = (strip * columns + n * side) * rows + top
            if side == 1:
                return tirx.BufferStore(band, self._totals[start], [n])
            runs = [(start + k * rows, range(k, side * columns, columns)) for k in range(side)]
            return ir.sequence(reordered(self._totals, runs, band, n * side))

        def element(top: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
            def held(load: TensorLoad) -> ir.Expr:
                is_total = load.source.same_as(self._frame.dots[1].sums)
                return band[row * columns + column] if is_total else load

            places = op.at(strip * rows + top + row, column)
            return ir.substitute(ir.rewrite(op.body, TensorLoad, held), places)

        def one_band(top: ir.Expr) -> ir.Stmt:
            stores = loop(
                "row", side, lambda n: loop("column", op.columns, partial(element, top, n))
            )
            return ir.sequence([loop("square", columns // side, partial(square, top)), stores])

        return loop("band", rows // side, lambda n: one_band(n * side))

    def _keys(self) -> ir.Expr:
        """Of this iteration, without the padding."""
        frame = self._frame
        if frame.key.extent % frame.keys == 0:
            return tirx.const(frame.keys, "int32")
        return tirx.min(
            frame.keys, ir.cast("int32", frame.key.extent) - frame.iteration * frame.keys
        )

    def _score(self, strip: ir.Expr) -> ir.Stmt:
        depths = tirx.const(self._depth, "int32")
        return self.products[0].multiply(self._rows_of(strip), depths, Fragment(self._scores, 0))

    def _mix(self, strip: ir.Expr) -> ir.Stmt:
        second, dtype = self.products[1], self._frame.dots[1].intrinsic.b.dtype
        scores, keys = Fragment(self._scores, 0), self._keys()
        totals = Fragment(self._totals, strip * self._columns * self._rows)
        if dtype == "float32":
            return second.multiply(scores, keys, totals)

        def weight(key: ir.Expr, row: ir.Expr) -> ir.Expr:
            return tirx.Select(key < keys, scores[key * self._rows + row], tirx.const(0, "float32"))

        weights = Fragment(second.room("weights", self._rows * self._frame.keys, dtype), 0)
        return ir.sequence(
            [second.fill_strip(weights, weight), second.multiply(weights, keys, totals)]
        )

    def _steps(self, steps: Sequence[Step], strip: ir.Expr) -> ir.Stmt:
        """Neighbouring steps over the same columns share one loop."""
        frame, body = self._frame, []

        def tile_of(step: Step) -> str:
            if step.fold or frame.score.same_as(step.target):
                return "scores"
            return "totals" if frame.total.same_as(step.target) else "rows"

        def over(run: Iterable[Step], columns: int, count: ir.Expr = None) -> ir.Stmt:
            column = self._emitter.variable("column", columns)
            inside = ir.sequence(self._step(each, strip, column) for each in run)
            return loop(column, columns if count is None else count, inside)

        for tile, run in groupby(steps, tile_of):
            if tile == "scores":
                before, inside, after = self._summed_apart(list(run))
                body += [over(before, 1), over(inside, frame.keys, self._keys()), over(after, 1)]
            else:
                body.append(over(run, self._columns if tile == "totals" else 1))
        return ir.sequence(body)

    def _summed_apart(self, steps: list[Step]) -> tuple[list[Step], list[Step], list[Step]]:
        """Each tile of keys has sums of its own, so that the errors of a long row do not add up."""
        parts = {x.target: Var("part", "float32") for x in steps if x.fold is tirx.Add}
        for part in parts.values():
            self._by_row[part] = registers("part", self._frame.rows, "float32")
            self.allocated.append(self._by_row[part])
        return (
            [Step(part, tirx.const(0, "float32")) for part in parts.values()],
            [step._replace(target=parts.get(step.target, step.target)) for step in steps],
            [Step(total, total + part) for total, part in parts.items()],
        )

    def _step(self, step: Step, strip: ir.Expr, column: Var) -> ir.Stmt:
        frame, emitter = self._frame, self._emitter

        def in_lane(lane: Var) -> ir.Stmt:
            own = strip * self._rows + lane
            cells = {var: held[own] for var, held in self._by_row.items()}
            cells[frame.score] = self._scores[column * self._rows + lane]
            cells[frame.total] = self._totals[(strip * self._columns + column) * self._rows + lane]
            row, last = frame.top + own, ir.cast("int32", frame.row.extent - 1)
            # Padding repeats the last row, so that what it loads exists.
            inside = row if frame.row.extent % frame.rows == 0 else tirx.min(row, last)
            value = with_selects(step.value, frame.row.var, bounds)
            places = {frame.row.var: inside, frame.key.var: frame.iteration * frame.keys + column}
            value = ir.substitute(value, cells | places)
            if step.target is None:
                return tirx.IfThenElse(row <= last, value, None)
            cell, value = cells[step.target], ir.cast("float32", value)
            return tirx.BufferStore(
                cell.source, step.fold(cell, value) if step.fold else value, cell.indices
            )

        bounds = Bounds({x.var: x.extent for x in (frame.batch, frame.row, frame.key)})
        along = emitter.loop if step.target is None else emitter.vectorized
        return along("lane", self._rows, in_lane)
