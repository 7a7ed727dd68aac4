"""Moving fragments between a tile and one lane's registers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx

from autosched.intrinsics import Described, Fragment, Opaque, Operand
from autosched.intrinsics.reading import Reading
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.storage import Tile
from autosched.tir import ir


def round_in_place(
    held: Fragment, count: int, rounded: Callable[[ir.Expr], ir.Expr] | None
) -> list[ir.Stmt]:
    return [held.store(rounded(held[n]), n) for n in range(count)] if rounded else []


@dataclass(frozen=True)
class FragmentPort:
    """An operand's tile, and the instructions that connect it with registers."""

    emitter: Emitter
    operand: Operand
    reading: Reading | None
    tile: Tile
    lane: ir.Expr
    is_whole: bool = False
    """Whether it has a slot for every iteration, rather than a ring of them."""

    def load(self, into: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        """The fragments whose corner is at a place in the tile, as many as one reading moves."""
        if isinstance(self.operand.fragment, Opaque):
            return self._move_opaque(self.operand.fragment, into, slot, row, column)
        if isinstance(self.operand.fragment, Described):
            memory, base = self.tile.memory, tirx.address_of(self.tile.buffer[0])
            offset = self.tile.corner(slot, row, column) * memory.element_bytes
            return self.operand.fragment.describe(into, base, self.emitter.simplify(offset), memory)
        assert self.reading is not None
        count = self.reading.fragments * self.operand.fragment.values
        read = self._read(into, slot, row, column)
        return ir.sequence([read, *round_in_place(into, count, self.operand.rounded)])

    def _read(self, into: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        assert self.reading is not None
        if self.reading.load is not None:
            offset = self.emitter.simplify(self._lane_offset(slot, row, column))
            return self.reading.load.emit(into, self.emitter.pointer(self.tile.buffer, offset))

        def load_run(offset: ir.Expr, values: tuple[int, ...], held: ir.Buffer | None) -> ir.Stmt:
            move, source, length = self.emitter.move, self.tile.buffer, len(values)
            if held is None:
                return move(into.buffer, into.offset + values[0], source, offset, length)
            scatter = (into.store(held[n], value) for n, value in enumerate(values))
            return ir.sequence([move(held, 0, source, offset, length), *scatter])

        return self._each_run(slot, row, column, load_run)

    def store(self, fragment: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        if isinstance(self.operand.fragment, Opaque):
            return self._move_opaque(self.operand.fragment, fragment, slot, row, column)

        def store_run(offset: ir.Expr, values: tuple[int, ...], held: ir.Buffer | None) -> ir.Stmt:
            move, to, length = self.emitter.move, self.tile.buffer, len(values)
            if held is None:
                return move(to, offset, fragment.buffer, fragment.offset + values[0], length)
            gather = (
                tirx.BufferStore(held, fragment[value], [n]) for n, value in enumerate(values)
            )
            return ir.sequence([*gather, move(to, offset, held, 0, length)])

        return self._each_run(slot, row, column, store_run)

    def resume(self, sums: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        """Load sums that `store` has put aside."""
        opaque = self.operand.fragment
        if isinstance(opaque, Opaque) and opaque.resume:
            return self._move_opaque(replace(opaque, move=opaque.resume), sums, slot, row, column)
        return self.load(sums, slot, row, column)

    def _lane_offset(self, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        assert self.reading is not None
        down, across = self.reading.access(self.lane)
        return self.tile.offset(slot, row + down, column + across)

    def _each_run(
        self,
        slot: ir.Expr,
        row: ir.Expr,
        column: ir.Expr,
        move: Callable[[ir.Expr, tuple[int, ...], ir.Buffer | None], ir.Stmt],
    ) -> ir.Stmt:
        """A run whose values are not neighbours in the fragment goes through spare registers."""
        assert self.reading is not None
        statements = []
        for (down, across), values in self.reading.runs:
            held = None
            if values != tuple(range(values[0], values[0] + len(values))):
                held = registers("run", len(values), self.operand.dtype)
                statements.append(tirx.AllocBuffer(held))
            statements.append(
                move(self._lane_offset(slot, row + down, column + across), values, held)
            )
        return ir.sequence(statements)

    def _move_opaque(
        self, opaque: Opaque, fragment: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr
    ) -> ir.Stmt:
        offset = self.emitter.simplify(self.tile.offset(slot, row, column))
        pointer = self.emitter.pointer(self.tile.buffer, offset)
        return opaque.move(fragment, pointer, self.tile.memory.stride)
