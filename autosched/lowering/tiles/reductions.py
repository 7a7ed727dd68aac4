"""Reductions along the rows of an accumulator, in the lanes that hold it."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.lowering.tile_ir import Reduce, TileOp
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.lanes import LaneRows, evaluated
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.totals import Totals
from autosched.tir import ir, symbolic

Known = dict[ir.Buffer, ir.Expr]


class Reductions:
    """Every lane that holds part of a segment ends up with the segment's result."""

    def __init__(self, product: Product, epilogue: Sequence[TileOp], lane: ir.Expr) -> None:
        self._product, self._emitter = product, product.emitter
        self._ops = [op for op in epilogue if op.segment > 1]
        self._results: dict[ir.Buffer, tuple[ir.Buffer, int]] = {}
        """The registers for each tile of results, and its segment."""
        if not self._ops:
            return
        self._rows = LaneRows(product.emitter, product.dot, lane)
        for op in (each for each in self._ops if isinstance(each, Reduce)):
            count = self._rows.slots * product.dot.strip(1) // op.segment
            for tile in op.results:
                self._results[tile] = registers("reduced", count, ir.element_type(tile)), op.segment

    def emit(self) -> ir.Stmt:
        allocations = (tirx.AllocBuffer(held) for held, _ in self._results.values())
        work = (self._reduce(x) if isinstance(x, Reduce) else self._store(x) for x in self._ops)
        return ir.sequence([*allocations, *work])

    def at(self, i: ir.Expr, j: ir.Expr, value: int) -> Known:
        """The results that belong to one value of a fragment."""
        column = j * self._product.dot.intrinsic.shape[1]
        return self._in_row(self._rows.slot(i, value), column) if self._results else {}

    def _in_row(self, slot: ir.Expr, column: ir.Expr) -> Known:
        return {
            tile: held[self._emitter.simplify(column // segment * self._rows.slots + slot)]
            for tile, (held, segment) in self._results.items()
        }

    def _each_segment(self, op: TileOp, body: Callable[[ir.Expr], ir.Stmt]) -> ir.Stmt:
        for axis in op.axes:
            self._emitter.know(axis.var, axis.extent)
        return self._emitter.unrolled("segment", self._product.dot.strip(1) // op.segment, body)

    def _reduce(self, op: Reduce) -> ir.Stmt:
        emitter, product, rows = self._emitter, self._product, self._rows
        width, any_slot = product.dot.intrinsic.shape[1], Var("slot", "int32")
        totals = Totals(tirx.stmt_list(op.body), op.inits, any_slot, rows.slots, terms=1)
        in_order = sorted(range(rows.layout.values), key=lambda value: rows.layout(0, value)[1])

        def step(segment: ir.Expr, i: ir.Expr, n: ir.Expr, value: int) -> ir.Stmt:
            j, (down, across) = segment * (op.segment // width) + n, rows.layout(rows.lane, value)
            column, known, binds = n * width + across, self.at(i, j, value), []
            valid = emitter.simplify(column < op.within.extent)
            within = emitter.simplify(tirx.min(column, op.within.extent - 1))

            def place(term: ir.Expr, _: Known) -> ir.Expr:
                term = self._placed(op, term, known | product.at(i, j, value), i, down, segment)
                term = emitter.simplify(ir.substitute(term, {op.within.var: within}))
                more, (term,) = evaluated([_unguarded(term)])
                binds.extend(more)
                return term

            taken = ir.substitute(
                totals.step(place, column, valid), {any_slot: rows.slot(i, value)}
            )
            return ir.sequence([*binds, taken])

        def one_segment(segment: ir.Expr) -> ir.Stmt:
            def in_each_row(act: Callable[..., list[ir.Stmt]]) -> ir.Stmt:
                def one_row(slot: ir.Expr, i: ir.Expr, down: ir.Expr) -> list[ir.Stmt]:
                    known = self._in_row(slot, segment * op.segment)
                    body = act(lambda x, _: self._placed(op, x, known, i, down, segment), known)
                    return [ir.substitute(each, {any_slot: slot}) for each in body]

                return rows.each(one_row)

            def finish(place: Callable[..., ir.Expr], known: Known) -> list[ir.Stmt]:
                merged = [totals.shuffled(n, emitter.hardware.lanes) for n in rows.distances]
                pairs = zip(map(known.__getitem__, op.results), totals.results(place), strict=True)
                return [*merged, *(tirx.BufferStore(x.source, new, x.indices) for x, new in pairs)]

            def some_rows(i: ir.Expr) -> ir.Stmt:
                def one_fragment(n: ir.Expr) -> ir.Stmt:
                    fetched = product.fetch(i, segment * (op.segment // width) + n)
                    return ir.sequence([*fetched, *(step(segment, i, n, x) for x in in_order)])

                return emitter.unrolled("j", op.segment // width, one_fragment)

            started = in_each_row(lambda place, _: [totals.start(place)])
            steps = emitter.unrolled("i", product.dot.repeats[0], some_rows)
            return ir.sequence([started, steps, in_each_row(finish)])

        allocations = map(tirx.AllocBuffer, totals.allocated)
        return ir.sequence([*allocations, self._each_segment(op, one_segment)])

    def _store(self, op: TileOp) -> ir.Stmt:
        def one_segment(segment: ir.Expr) -> ir.Stmt:
            def one_row(slot: ir.Expr, i: ir.Expr, down: ir.Expr) -> list[ir.Stmt]:
                known = self._in_row(slot, segment * op.segment)
                return [self._placed(op, op.body, known, i, down, segment)]

            return self._rows.each(one_row)

        return self._emitter.when(self._rows.leads, self._each_segment(op, one_segment))

    def _placed(
        self, op: TileOp, root: Any, known: Known, i: ir.Expr, down: ir.Expr, segment: ir.Expr
    ) -> Any:
        emitter, (top, left) = self._emitter, self._product.corner
        row = top + i * self._product.dot.intrinsic.shape[0] + down
        root = emitter.flattened(ir.rewrite(root, TensorLoad, lambda x: known.get(x.source, x)))
        return ir.substitute(root, op.at(row, emitter.simplify(left // op.segment) + segment))


def _unguarded(term: ir.Expr) -> ir.Expr:
    """Past the end of a ragged row, it reads some element and drops the result. Behind a branch for
    each column, all that the columns share would be worked out again."""

    def within(load: TensorLoad) -> ir.Expr:
        if load.source.scope() == "local":
            return load
        (index,), (size,) = load.indices, ir.shape_of(load.source)
        return load.source[tirx.max(tirx.min(index, size - 1), 0)]

    if not (isinstance(term, Call) and ir.is_choice(term)) or symbolic.active():
        return term
    return tirx.Select(term.args[0], *ir.rewrite(list(term.args[1:]), TensorLoad, within))
