"""Numbering only the tiles that a guarded store may write to, so that blocks share those evenly.

The result is cut into strips: a batch each, or a row of tiles if the columns that are stored depend
on the row. A strip's stored tiles lie in one rectangle. Each warp measures as many strips at once
as it has lanes, so it needs no memory and no barrier, and an empty tile costs nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.masks import reach
from autosched.lowering.tile_ir import Kernel
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.lanes import from_lane_across
from autosched.lowering.tiles.skipping import conditions_of
from autosched.tir import ir


class _Rectangle(NamedTuple):
    """In the tiles of whole clusters."""

    batch: ir.Expr
    top: ir.Expr
    rows: ir.Expr
    left: ir.Expr
    columns: ir.Expr


class StoredTiles:
    def __init__(self, emitter: Emitter, kernel: Kernel, thread: ir.Expr) -> None:
        assert kernel.store is not None
        self._emitter, self._work, self._store = emitter, kernel.work, kernel.store
        self._roles, self._tests = kernel.intrinsic.roles, conditions_of(kernel).stored
        self._lanes, self._tiles = emitter.hardware.lanes, kernel.work.bound_loop().extent
        self._distances = [1 << n for n in range(self._lanes.bit_length() - 1)]
        self._sums = registers("across", 2, "int32")
        self._lane = thread % self._lanes
        self._batch, *self._places = (axis for axis, _ in kernel.work.entering)
        self._together = [
            kernel.work.cluster if x.var.same_as(kernel.work.apart) else 1 for x in self._places
        ]
        both = {axis.var for axis in kernel.store.axes[1:]}
        self._by_rows = any(both <= ir.variables(each) for each in self._tests)
        self._in_batch = self._places[0].extent // self._together[0] if self._by_rows else 1
        self._strips = self._batch.extent * self._in_batch

    def each_turn(
        self, grid: tuple[Var, int], first: ir.Expr, step: int, body: Callable[[Var], ir.Stmt]
    ) -> ir.Stmt:
        """For every `step`th of a block's turns, from `first` on, with the tile's places bound."""
        emitter, cluster, (block, blocks) = self._emitter, self._work.cluster, grid
        turn, clusters = (
            emitter.variable("turn", self._tiles + step),
            ir.cast("int32", blocks // cluster),
        )
        # The next turn, and the number of its tile among those of the strips in hand.
        state = registers("walk", 2, "int32")

        def some_strips(number: ir.Expr) -> ir.Stmt:
            measured, (size, before, total) = self._measure(number * self._lanes + self._lane)
            passed = before + size <= state[1]
            summed, strips, tiles = self._sum_lanes(passed, tirx.Select(passed, size, 0))
            one_tile = [
                tirx.Bind(turn, state[0]),
                *summed,
                *self._enter(number * self._lanes + strips, state[1] - tiles, block),
                body(turn),
                *_put(state, turn + step, state[1] + clusters * step),
            ]
            loop = tirx.While(state[1] < total, ir.sequence(one_tile))
            return ir.sequence([*measured, loop, tirx.BufferStore(state, state[1] - total, [1])])

        start = _put(state, first, clusters * first + block // cluster)
        walk = emitter.rolled("strips", -(-self._strips // self._lanes), some_strips)
        return ir.sequence([tirx.AllocBuffer(state), tirx.AllocBuffer(self._sums), *start, walk])

    def _measure(self, strip: ir.Expr) -> tuple[list[ir.Stmt], list[Var]]:
        """The tiles of a lane's strip, those of the lanes before it, and those of all lanes."""
        sums, names = self._sums, ("size", "before", "total")
        size, before, total = counts = [self._emitter.variable(x, self._tiles + 1) for x in names]
        body, own = self._rectangle(tirx.min(strip, ir.cast("int32", self._strips - 1)))
        body.append(tirx.Bind(size, tirx.Select(strip < self._strips, own.rows * own.columns, 0)))
        body += _put(sums, size, 0)
        for distance in self._distances:
            other = Var("other", "int32")
            body.append(tirx.Bind(other, from_lane_across(sums[0], distance, self._lanes)))
            lower = tirx.Select(self._lane // distance % 2 > 0, other, 0)
            body += _put(sums, sums[0] + other, sums[1] + lower)
        return [*body, tirx.Bind(total, self._uniform(sums[0])), tirx.Bind(before, sums[1])], counts

    def _sum_lanes(self, *pair: ir.Expr) -> tuple[list[ir.Stmt], ir.Expr, ir.Expr]:
        body, held = _put(self._sums, *pair), (self._sums[0], self._sums[1])
        for distance in self._distances:
            body += _put(
                self._sums, *(x + from_lane_across(x, distance, self._lanes) for x in held)
            )
        return body, *held

    def _uniform(self, value: ir.Expr) -> ir.Expr:
        is_word = ir.dtype_of(value) == "int32"
        return self._roles.uniform(value) if self._roles and is_word else value

    def _rectangle(self, strip: ir.Expr) -> tuple[list[ir.Stmt], _Rectangle]:
        """In variables, and what binds them."""
        emitter, store, (_, row, column) = self._emitter, self._store, self._store.axes
        height, width = store.rows * self._together[0], store.columns * self._together[1]
        batch, own = (
            f(strip, ir.cast("int32", self._in_batch)) for f in (tirx.FloorDiv, tirx.FloorMod)
        )
        whole = {
            x.var: (ir.cast("int32", 0), ir.cast("int32", x.extent - 1)) for x in (row, column)
        }
        top, bottom = reach(self._tests, row, {column.var: whole[column.var]}, height)
        if self._by_rows:
            top, bottom = tirx.max(top, own), tirx.min(bottom, own + 1)
            whole[row.var] = own * height, own * height + (height - 1)
        left, right = reach(self._tests, column, {row.var: whole[row.var]}, width)
        values = [batch, top, tirx.max(bottom - top, 0), left, tirx.max(right - left, 0)]
        values = ir.substitute(
            ir.substitute(values, dict(self._work.known)), {self._batch.var: batch}
        )
        binds, named = [], []
        ends = self._batch.extent, *(x.extent + 1 for x in self._places for _ in range(2))
        for name, end, value in zip(
            _Rectangle._fields, ends, map(emitter.simplify, values), strict=True
        ):
            is_fixed = isinstance(value, tirx.IntImm)
            named.append(value if is_fixed else emitter.variable(name, end))
            binds += [] if is_fixed else [tirx.Bind(named[-1], value)]
        return binds, _Rectangle(*named)

    def _enter(self, strip: ir.Expr, number: ir.Expr, block: Var) -> list[ir.Stmt]:
        """A strip's tiles run band by band, and column by column, as a dense product's do."""
        emitter, body = self._emitter, []

        def named(name: str, value: ir.Expr, end: int = self._tiles + 1) -> Var:
            body.append(tirx.Bind(var := emitter.variable(name, end), value))
            return var

        number = named("within", self._uniform(number))
        binds, own = self._rectangle(named("strip", self._uniform(strip), self._strips))
        body += binds
        band = 1 if self._by_rows else max(1, self._work.band // self._together[0])
        in_band = tirx.max(own.columns, 1) * band
        above = named("above", tirx.truncdiv(number, in_band) * band)
        rest = named("rest", tirx.truncmod(number, in_band))
        height = emitter.simplify(tirx.max(tirx.min(own.rows - above, band), 1))
        row, column = tirx.truncmod(rest, height), tirx.truncdiv(rest, height)
        corner = own.top + above + row, own.left + column
        places = (x * n + block % n for x, n in zip(corner, self._together, strict=True))
        for axis, value in zip((self._batch, *self._places), (own.batch, *places), strict=True):
            body.append(tirx.Bind(axis.var, value))
        return body + [tirx.Bind(var, self._uniform(value)) for var, value in self._work.known]


def _put(buffer: ir.Buffer, *values: ir.Expr) -> list[ir.Stmt]:
    return [tirx.BufferStore(buffer, ir.cast("int32", x), [n]) for n, x in enumerate(values)]
