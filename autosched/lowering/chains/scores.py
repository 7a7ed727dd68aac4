"""The first products' sums where their lanes hold them, and expressions evaluated on each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Call, Var

from autosched.analysis.masks import assuming, must_hold
from autosched.analysis.online import WIDE
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.key_inputs import KeyInputs
from autosched.lowering.chains.quick import Pair, with_quick_functions
from autosched.lowering.chains.side_inputs import SideInputs
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.lanes import LaneRows, evaluated
from autosched.lowering.tiles.product import Product
from autosched.tir import ir

Use = Callable[[ir.Expr, ir.Expr, list[ir.Expr]], list[ir.Stmt]]
"""Takes a score's register, its row's slot, and the values there."""


class Scores:
    def __init__(
        self, frame: Frame, firsts: Sequence[Product], lane: ir.Expr, by_key: KeyInputs | None
    ) -> None:
        self._frame, self._emitter, self._first = frame, frame.emitter, firsts[0]
        self._products = dict(zip(frame.scores, firsts, strict=True))
        self.rows = LaneRows(frame.emitter, self._first.dot, lane)
        self.layout = layout = self.rows.layout
        self._lane, self._by_key = lane, by_key
        self._cuts_rows = bool(frame.crossings) and frame.row.extent % frame.rows != 0
        """Whether there are rows past the edge, and their weights would be summed."""
        self._runs = [run.values for run in layout.runs(layout.run_length(2))]
        self.by_row = {var: registers(var.name, self.rows.slots, WIDE) for var in frame.by_row}

    def in_row(self, slot: ir.Expr) -> dict[Var, ir.Expr]:
        return {var: held[slot] for var, held in self.by_row.items()}

    def each_row(self, body: Callable[[ir.Expr, ir.Expr], list[ir.Stmt]]) -> ir.Stmt:
        """`body` takes a slot and its row."""
        return self.rows.each(lambda slot, i, down: body(slot, self._row(i, down)))

    def each(
        self,
        exprs: Sequence[ir.Expr],
        use: Use,
        padding: float | None,
        awaited: Sequence[ir.Stmt] = (),
    ) -> ir.Stmt:
        """A tile that no mask and no edge touches has code of its own. `padding` is the value past
        the last key; None if it needs no care. The scores are there only after `awaited`."""
        frame, emitter, key = self._frame, self._emitter, self._frame.key
        unmasked = assuming(list(exprs), frame.masks)
        rows = frame.row_box(self._first.corner[0], self._first.dot.strip(0))
        box = rows | frame.key_box(frame.iteration)
        whole = [] if ir.same(unmasked, list(exprs)) else [must_hold(frame.live, box)]
        exprs, unmasked = ([ir.cast(WIDE, x) for x in each] for each in (exprs, unmasked))
        if self._by_key:
            exprs, unmasked = map(self._by_key.named, (exprs, unmasked))
        if self._cuts_rows:
            end = frame.top + self._first.corner[0] + self._first.dot.strip(0)
            whole.append(end <= frame.row.extent)
        edge = None
        if key.extent % frame.keys != 0 and padding is not None:
            whole.append(frame.iteration < frame.iterations - 1)
            fill, last = tirx.const(padding, WIDE), ir.cast("int32", key.extent - 1)
            if ir.loads(exprs):
                # Guarded loads need branches, across which ptxas keeps no wgmma in flight.
                exprs, edge = ir.substitute(exprs, {key.var: tirx.min(key.var, last)}), fill
            else:
                exprs = [tirx.if_then_else(key.var < key.extent, x, fill) for x in exprs]
        is_plain = emitter.condition(ir.every(whole))
        repeats = self._first.dot.repeats
        pairs = repeats[0] * repeats[1] * len(self._runs) * (len(self._runs[0]) == 2)
        inputs = SideInputs(frame, unmasked, pairs)
        fetched = [inputs.allocate(), emitter.when(is_plain, self._fetch(inputs))] if inputs else []
        plain = self._everywhere(unmasked, use, inputs)
        masked = self._everywhere(exprs, use, None, edge)
        return ir.sequence([*fetched, *awaited, emitter.when(is_plain, plain, masked)])

    def at(self, root: Any, row: ir.Expr, known: dict[Var, ir.Expr] | None = None) -> Any:
        """Rows past the edge repeat the last one, so that their loads stay in bounds."""
        axis = self._frame.row
        row = tirx.min(row, axis.extent - 1) if axis.extent % self._frame.rows != 0 else row
        return ir.substitute(self._emitter.flattened(root), {axis.var: row} | (known or {}))

    def quickly(self, root: Any, pair: Pair = lambda _: None) -> Any:
        quick = self._first.dot.intrinsic.quick
        return with_quick_functions(root, quick, pair) if quick and self._frame.loop.quick else root

    def _each_run(self, body: Callable[..., ir.Stmt]) -> ir.Stmt:
        """`body` takes a run's number, its row's slot, the row, and the place of each score."""
        frame, layout, lane = self._frame, self.layout, self._lane

        def one_run(i: ir.Expr, j: ir.Expr, n: int, values: Sequence[int]) -> ir.Stmt:
            first = frame.iteration * frame.keys + j * self._first.dot.intrinsic.shape[1]
            places = [
                {score: product.sums(i, j)[x] for score, product in self._products.items()}
                | {frame.key.var: first + layout(lane, x)[1]}
                for x in values
            ]
            number = (i * self._first.dot.repeats[1] + j) * len(self._runs) + n
            row = self._row(i, layout(lane, values[0])[0])
            if not self._by_key:
                return body(number, self.rows.slot(i, values[0]), row, places)
            column = j * self._first.dot.intrinsic.shape[1] + layout(lane, values[0])[1]
            fetched, inputs = self._by_key.fetch(column, len(values))
            places = [x | y for x, y in zip(places, inputs, strict=True)]
            return ir.sequence([fetched, body(number, self.rows.slot(i, values[0]), row, places)])

        return self._first.each_sum(
            lambda i, j: ir.sequence(one_run(i, j, *each) for each in enumerate(self._runs))
        )

    def _fetch(self, inputs: SideInputs) -> ir.Stmt:
        return self._each_run(
            lambda number, _, row, places: inputs.fetch(
                number, partial(self.at, row=row, known=places[0])
            )
        )

    def _everywhere(
        self, exprs: Sequence[ir.Expr], use: Use, inputs: SideInputs | None, edge: ir.Expr = None
    ) -> ir.Stmt:
        """Without `inputs`, the tile is one that a mask or an edge touches. With an `edge`, that
        replaces the values past the last key."""
        score, key = self._frame.score, self._frame.key

        def one_run(number: ir.Expr, slot: ir.Expr, row: ir.Expr, places: list[Any]) -> ir.Stmt:
            def pair(mine: int, expr: ir.Expr) -> tuple[list[ir.Expr], int] | None:
                # A masked neighbour may be a NaN, which must not spread.
                if inputs is None or len(places) != 2 or ir.find(expr, Call):
                    return None
                return [placed(expr, n) for n in range(2)], mine

            def placed(expr: ir.Expr, n: int) -> ir.Expr:
                return ir.substitute(inputs.held(expr, number, n) if inputs else expr, places[n])

            known = self.in_row(slot)
            binds, values = evaluated(
                [
                    self.at(placed(self.quickly(expr, partial(pair, n)), n), row, known)
                    for n in range(len(places))
                    for expr in exprs
                ]
            )
            if edge is not None:
                inside = (place[key.var] < key.extent for place in places for _ in exprs)
                values = [tirx.Select(*pair, edge) for pair in zip(inside, values, strict=True)]
            if inputs is None and self._cuts_rows:
                zero = tirx.const(0, WIDE)
                values = [tirx.Select(row < self._frame.row.extent, x, zero) for x in values]
            used = (
                use(place[score], slot, values[n * len(exprs) :][: len(exprs)])
                for n, place in enumerate(places)
            )
            return ir.sequence([*binds, *map(ir.sequence, used)])

        return self._each_run(one_run)

    def _row(self, i: ir.Expr, down: ir.Expr) -> ir.Expr:
        frame = self._frame
        corner = frame.top + self._first.corner[0]
        return corner + i * self._first.dot.intrinsic.shape[0] + down
