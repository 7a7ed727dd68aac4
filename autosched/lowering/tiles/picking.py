"""Positions and scales, which each lane picks out of a tile of words."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx
from tvm.ir import Var

from autosched.intrinsics import Fragment, Operand
from autosched.intrinsics.records import Input
from autosched.layout import Layout
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.storage import Arena, Tile
from autosched.tir import dtypes, ir

_LOWEST_BITS = 0x11111111
"""Of each code of four."""


class PickingPort:
    """A lane's values lie side by side in registers of 32 bits, the first one lowest."""

    reading = None

    def __init__(
        self,
        emitter: Emitter,
        given: Input,
        tile: Tile,
        arena: Arena,
        lane: ir.Expr,
        transposed: bool,
        recoding: Sequence[int],
    ) -> None:
        layout, word = given.operand.fragment, ir.element_type(tile.buffer)
        assert isinstance(layout, Layout)
        self.emitter, self.tile, self._layout, self._lane = emitter, tile, layout, lane
        self._bits, self._in_word = dtypes.bits(given.operand.dtype), given.in_word(word)
        self._recoding = recoding
        self._words = -(-layout.values * self._bits // 32)
        # Only its dtype and its number of values count.
        words = Layout.of(1, self._words, lambda _, value: (0, value))
        self.operand = Operand("uint32", words)
        most = self._in_word if transposed else 32 // self._bits
        self._run = 1
        while (
            self._run < most
            and layout(0, self._run) == (0, self._run)
            and self._run < layout.values
        ):
            self._run *= 2
        self._view = arena.view(f"uint{max(dtypes.bits(word), self._run * self._bits)}")

    def load(self, into: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        """The place is in the tile's order, and its depth counts the input's own elements."""
        own, depth = (column, row) if into.transposed else (row, column)
        in_register, body = 32 // self._bits, []
        for n in range(self._words):
            values = range(
                n * in_register, min((n + 1) * in_register, self._layout.values), self._run
            )
            pieces = (
                self._piece(slot, own, depth, value, into.transposed)
                << value % in_register * self._bits
                for value in values
            )
            word = Var("word", "uint32")
            body.append(tirx.Bind(word, reduce(tirx.BitwiseOr, pieces)))
            body.append(into.store(_recoded(word, self._recoding) if self._recoding else word, n))
        return ir.sequence(body)

    def _piece(
        self, slot: ir.Expr, own: ir.Expr, depth: ir.Expr, value: int, transposed: bool
    ) -> ir.Expr:
        simplify, (down, across) = self.emitter.simplify, self._layout(self._lane, value)
        place = own + down, (depth + across) // self._in_word
        offset = self.tile.offset(slot, *place[:: -1 if transposed else 1])
        together, bits = max(1, self._run // self._in_word), self._run * self._bits
        piece = ir.cast("uint32", self._view[simplify(offset // together)])
        if self._run >= self._in_word:
            return piece
        shift = ir.cast("uint32", simplify((depth + across) % self._in_word * self._bits))
        return piece >> shift & tirx.const((1 << bits) - 1, "uint32")


def _recoded(word: ir.Expr, table: Sequence[int]) -> ir.Expr:
    """All eight codes of a word at once: each bit of the new ones is logic on the old ones'."""
    planes, lowest = [word >> n for n in range(4)], tirx.const(_LOWEST_BITS, "uint32")

    def logic(truths: list[int]) -> ir.Expr:
        if len(set(truths)) == 1:
            return tirx.const(truths[0] * (2**32 - 1), "uint32")
        half = len(truths) // 2
        plane, off, on = planes[half.bit_length() - 1], truths[:half], truths[half:]
        if off == on:
            return logic(off)
        if all(x <= y for x, y in zip(off, on, strict=True)):
            return logic(off) | plane & logic(on)
        return ~plane & logic(off) | plane & logic(on)

    bits = ((logic([code >> n & 1 for code in table]) & lowest) << n for n in range(4))
    return reduce(tirx.BitwiseOr, bits)
