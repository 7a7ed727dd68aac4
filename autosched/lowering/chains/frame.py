"""A kernel's operations in terms of one batch, one row and one key, and the masks among them."""

from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.masks import find_masks, find_provisos, may_hold
from autosched.analysis.scalars import Scalars
from autosched.lowering.tile_ir import Kernel, Load, Map, Reduce, Store, TileOp
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.epilogue import guard_and_stores
from autosched.steps import marks
from autosched.tir import dtypes, ir


class Step(NamedTuple):
    """An operation on registers. Each tile that it reads or writes has become a variable."""

    target: Var | None
    """None for a row's store."""
    value: Any
    """A map's expression, a reduction's term, or the store."""
    fold: type | None = None
    """A reduction's operator."""


class Frame:
    """Integers that a batch reads, such as its length, are loaded once and become variables."""

    def __init__(self, emitter: Emitter, kernel: Kernel) -> None:
        self.emitter, self.work, self.loop = emitter, kernel.work, kernel.loop
        self.batch, self.part, self._row_tile = (axis for axis, _ in kernel.work.entering)
        self._scalars = Scalars(self.batch.var, emitter.analyzer)
        self.iteration, self.iterations = kernel.loop.var, kernel.loop.extent
        self._tile, self.tiles, _ = (
            self.work.bound_loop() if emitter.hardware.is_gpu else self.work.loops[0]
        )
        (first, *further), (second, *_) = kernel.loop.firsts, kernel.loop.seconds
        self.is_merged = len(kernel.loop.dots) > len(kernel.loop.firsts) + 1
        """Whether several products take weights from its scores."""
        self.rows, self.keys = first.extent(0), first.extent(1)
        keys = [dot.operands[1].name for dot in (first, *further)]
        values = second.operands[1].name
        self.keys_with_values = keys.index(values) if values in keys else None
        """The first product whose tile of keys the last one reads too."""
        self.top = self._row_tile.var * self.rows
        """The tile's first row."""
        self.row, self.key = second.operands[0].axes[1:]
        self.score, self.total = Var("score", "float32"), Var("total", "float32")
        self.scores = [self.score, *(Var("further", "float32") for _ in further)]
        """Of each first product. Unless chains are merged, the very first one's registers also take
        every map's result."""
        self.weights: dict[ir.Buffer, Var] = {}
        """Of each map with a value for each score, the registers that take it."""
        sums = (dot.sums for dot in (first, *further, second))
        self._held = dict(zip(sums, [*self.scores, self.total], strict=True))
        self.by_row: list[Var] = []
        """The tiles with one value for each row."""
        self.before = [self._step(op) for op in kernel.prologue if isinstance(op, Map)]
        self.between = list(map(self._step, kernel.loop.between))
        self.after = [self._step(op) for op in kernel.epilogue if not _is_wide_store(op)]
        rates = (x.marks[marks.RATE] for x in kernel.loop.between if marks.RATE in x.marks)
        self.rate = next(rates, None)
        self.has_maximum = any(step.fold is tirx.Max for step in self.between)
        self.masks, self.provisos = self._find_masks()

        def in_batch(op: TileOp) -> TileOp:
            if not isinstance(op, Load) and not _is_wide_store(op):
                return op
            body = self.in_batch(ir.substitute(op.body, {op.axes[0].var: self.batch.var}))
            origin = self.batch.var, *op.origin[1:]
            return replace(op, axes=(self.batch, *op.axes[1:]), origin=origin, body=body)

        kernel = kernel.with_ops(in_batch)
        loop = kernel.loop
        self.firsts, self.seconds, self.crossings = loop.firsts, loop.seconds, loop.crossings
        self.dots = [*self.firsts, *self.seconds]
        self.stores = list(map(_with_widest_runs, kernel.stores))
        self.store = self.stores[0]
        self.additions = [op for op in loop.body if isinstance(op, Store)]
        """One for each product that crosses."""

    def _step(self, op: Map | Reduce | Store) -> Step:
        if isinstance(op, Map) and op.body.buffer not in self._held:
            is_wide, own = op.columns > 1, Var(op.body.buffer.name, "float32")
            self._held[op.body.buffer] = held = (
                self.score if is_wide and not self.is_merged else own
            )
            self.by_row += [] if is_wide else [held]
            self.weights |= {op.body.buffer: held} if is_wide else {}
        batch, row, column = (axis.var for axis in op.axes)
        key = op.within.var if isinstance(op, Reduce) else column
        own = {batch: self.batch.var, row: self.row.var, key: self.key.var}
        body = ir.rewrite(op.body, TensorLoad, lambda load: self._held.get(load.source, load))
        body = self.in_batch(ir.substitute(body, own))
        if isinstance(op, Reduce):
            return Step(self._held[body.buffer], body.value.b, type(body.value))
        return (
            Step(self._held[body.buffer], body.value) if isinstance(op, Map) else Step(None, body)
        )

    def _find_masks(self) -> tuple[list[tuple[ir.Expr, bool]], list[ir.Expr]]:
        """The conditions without which a score adds nothing to any sum, and what a block must test
        before it relies on that. Only a GPU's blocks make such tests."""
        wide = set(self.weights.values())
        on_scores = [x.value for x in self.between if x.fold or x.target in wide]
        if self.has_maximum:
            return [] if self.rate is None else find_masks(on_scores[:1], self.rate), []
        if not self.emitter.hardware.is_gpu:
            return find_masks(on_scores), []
        masks = find_masks(on_scores, underflows=True)
        return masks, find_provisos(on_scores, masks)

    def enter(self, tile: ir.Expr) -> list[ir.Stmt]:
        number = {self._tile: tile}
        places = {axis.var: ir.substitute(value, number) for axis, value in self.work.entering}
        values = (
            places | {x: self.emitter.flattened(y) for x, y in self._scalars.loads.items()}
        ).items()
        return [tirx.Bind(var, self.emitter.simplify(value)) for var, value in values]

    def in_batch(self, root: Any) -> Any:
        return self._scalars.hoisted(root)

    def row_box(self, first: ir.Expr, count: int) -> dict[Var, tuple[ir.Expr, ir.Expr]]:
        """So many rows from a place in the block's tile, as far as they exist."""
        ends = (self.top + first + n for n in (0, count - 1))
        low, high = (self.emitter.simplify(tirx.min(x, self.row.extent - 1)) for x in ends)
        return {self.row.var: (low, high)}

    def key_box(self, iteration: ir.Expr) -> dict[Var, tuple[ir.Expr, ir.Expr]]:
        first = iteration * self.keys
        return {self.key.var: (first, tirx.min(first + self.keys, self.key.extent) - 1)}

    def stores_in(self, first: ir.Expr, count: int) -> ir.Expr:
        """Whether so many rows, from a place in the block's tile, may have anything to store."""
        (ends,) = self.row_box(first, count).values()

        def may_store(store: TileOp) -> ir.Expr:
            _, row, column = store.axes
            box = {row.var: ends, column.var: _ends_of(column)}
            return may_hold(guard_and_stores(store.body)[0], box)

        may = reduce(tirx.Or, map(may_store, self.stores))
        return self.emitter.condition(ir.every([self.top + first < self.row.extent, may]))

    @property
    def has_work(self) -> ir.Expr:
        """Whether the block's tile may. Rows that store nothing still add to what crosses them."""
        stores = self.stores_in(0, self.rows)
        if not self.crossings:
            return stores
        box = self.row_box(0, self.rows) | {self.key.var: _ends_of(self.key)}
        adds = ir.every([] if self.provisos else [may_hold(self.live, box)])
        return self.emitter.condition(tirx.Or(stores, adds))

    @property
    def live(self) -> ir.Expr:
        """Where no mask switches an element off."""
        return ir.every(
            condition if value else tirx.Not(condition) for condition, value in self.masks
        )


def _is_wide_store(op: TileOp) -> bool:
    return isinstance(op, Store) and op.segment == 1


def _ends_of(axis: Axis) -> tuple[ir.Expr, ir.Expr]:
    return ir.cast("int32", 0), ir.cast("int32", axis.extent - 1)


def _with_widest_runs(op: TileOp) -> TileOp:
    (store,) = guard_and_stores(op.body)[1]
    widest = min(16 // dtypes.size(ir.element_type(store.buffer)), op.columns & -op.columns)
    return replace(op, marks={**op.marks, marks.VECTOR: widest})
