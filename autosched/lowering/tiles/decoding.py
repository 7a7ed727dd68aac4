"""A computed operand whose tile holds what it is computed from, until its fragments are read."""

from dataclasses import replace
from functools import partial

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import Runs, main_load, peel_zero_guards, steps_sharing
from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment, Intrinsic, Operand
from autosched.layout import Coord, Layout
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.fragments import round_in_place
from autosched.lowering.tiles.pairs import PairCode
from autosched.lowering.tiles.storage import Tile
from autosched.tir import dtypes, ir


class Encoding:
    """The main load of a load, as a plain load of its own. One of its elements may serve several
    rows or columns, as a word of packed values does."""

    def __init__(self, move: TileOp) -> None:
        self.move = move
        self.guard, self.value = peel_zero_guards(move.body.value)
        if (load := main_load(self.value)) is None:
            raise ScheduleError(f"Block {move.name} has no load that could be copied as it is.")
        self.load = load
        extents = {axis.var: axis.extent for axis in move.axes}
        self.shares = [steps_sharing(load, axis.var, extents) for axis in move.axes[1:]]
        if move.rows % self.shares[0] or move.columns % self.shares[1]:
            raise ScheduleError(f"Block {move.name} has tiles that cut its packed values apart.")

    def guarding_pairs(self, along: Coord) -> tuple[ir.Expr, ir.Expr]:
        """A guard that holds for both neighbours of a pair or for neither, and what it guards."""
        axis = self.move.axes[1 if along[0] else 2]
        runs = Runs(ir.analyzer_over({x.var: x.extent for x in self.move.axes}), axis.extent, 2)
        shared = runs.uniform(ir.substitute(self.guard, {axis.var: runs.position})) is not None
        if sum(along) == 1 and shared:
            return self.guard, self.value
        return ir.every([]), self.move.body.value

    def as_stored(self, emitter: Emitter) -> TileOp:
        move, shares = self.move, [1, *self.shares]
        axes = [
            axis._replace(var=Var(axis.var.name, "int32"), extent=axis.extent // share)
            for axis, share in zip(move.axes, shares, strict=True)
        ]
        spread = {
            old.var: new.var * share
            for old, new, share in zip(move.axes, axes, shares, strict=True)
        }
        # Wider than the axes, so that the guard keeps the edges that a copy engine must be told.
        analyzer = ir.analyzer_over({axis.var: axis.extent + 1 for axis in axes})
        guard, *indices = map(
            analyzer.simplify, ir.substitute([self.guard, *self.load.indices], spread)
        )
        dtype = ir.dtype_of(self.load)
        value = tirx.BufferLoad(self.load.source, indices)
        if not ir.is_constant(guard, 1):
            value = tirx.if_then_else(guard, value, tirx.const(0, dtype))
        tile = ir.new_buffer(move.name, [axis.extent for axis in axes], dtype)
        return replace(
            move,
            axes=tuple(axes),
            origin=tuple(
                emitter.simplify(at // share) for at, share in zip(move.origin, shares, strict=True)
            ),
            rows=move.rows // shares[1],
            columns=move.columns // shares[2],
            body=tirx.BufferStore(tile, value, [axis.var for axis in axes]),
        )


class DecodingPort:
    """Each lane evaluates the load's expression for the elements of its own fragment."""

    reading = None

    def __init__(
        self,
        emitter: Emitter,
        intrinsic: Intrinsic,
        operand: Operand,
        encoding: Encoding,
        tile: Tile,
        lane: ir.Expr,
    ) -> None:
        if not isinstance(operand.fragment, Layout):
            raise ScheduleError(f"{intrinsic.name} does not take this operand from registers.")
        self.emitter, self.operand, self.tile = emitter, operand, tile
        self._layout, self._encoding, self._lane = operand.fragment, encoding, lane
        in_pairs = dtypes.is_float(operand.dtype) and dtypes.size(operand.dtype) == 2
        self._pair_fma = intrinsic.pair_fma if in_pairs else None

    def load(
        self,
        into: Fragment,
        slot: ir.Expr,
        row: ir.Expr,
        column: ir.Expr,
        iteration: dict[Var, ir.Expr],
    ) -> ir.Stmt:
        """The fragment whose corner is at a place in the operand's tile."""
        layout = self._layout.transposed() if into.transposed else self._layout
        encoding = self._encoding

        def place(first: int, expr: ir.Expr, more: int = 0) -> ir.Expr:
            down, across = layout(self._lane, first + more)
            return ir.substitute(self._at(expr, slot, row + down, column + across), iteration)

        if self._pair_fma is None:
            whole = encoding.move.body.value
            values = (into.store(place(n, whole), n) for n in range(layout.values))
            rounding = round_in_place(into, layout.values, self.operand.rounded)
            return ir.sequence([*values, *rounding])
        words = ir.new_buffer("words", [ir.bytes_of(into.buffer) // 4], "uint32", "local")
        guard, value = encoding.guarding_pairs(along=layout.value_bits[0])
        body = [tirx.DeclBuffer(words, data=into.buffer.data)]
        for n in range(0, layout.values, 2):
            pairs = PairCode(self.emitter, self._pair_fma, partial(place, n))
            word = pairs.word(value)
            if not ir.is_constant(guard, 1):
                word = tirx.if_then_else(place(n, guard), word, tirx.const(0, "uint32"))
            body.append(
                tirx.BufferStore(words, word, [self.emitter.simplify((into.offset + n) // 2)])
            )
        return ir.sequence(body)

    def _at(self, expr: ir.Expr, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        emitter, encoding = self.emitter, self._encoding
        values = encoding.move.at(row, column)

        def placed(load: TensorLoad) -> ir.Expr:
            if load.source.same_as(encoding.load.source) and ir.same(load, encoding.load):
                at = (
                    emitter.simplify(x // n)
                    for x, n in zip((row, column), encoding.shares, strict=True)
                )
                return self.tile.buffer[emitter.simplify(self.tile.offset(slot, *at))]
            offset = ir.substitute(ir.flat_offset(load.source, load.indices), values)
            return emitter.view(load.source)[emitter.simplify(offset)]

        return ir.substitute(ir.rewrite(expr, TensorLoad, placed), values)
