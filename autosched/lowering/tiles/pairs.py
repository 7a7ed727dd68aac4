"""Evaluating an expression of 16-bit floats at two places at once, as the halves of one word."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx

from autosched.intrinsics.records import PairFma
from autosched.lowering.tiles.emitter import Emitter
from autosched.tir import dtypes, ir


class _Fields(NamedTuple):
    """Two of one packed word."""

    word: ir.Expr
    shift: ir.Expr
    """Of the first."""
    apart: int
    mask: int


class PairCode:
    """`place` puts an expression at the place of the low half (0) or the high one (1)."""

    def __init__(
        self, emitter: Emitter, fma: PairFma, place: Callable[[ir.Expr, int], ir.Expr]
    ) -> None:
        self._emitter, self._fma, self._place = emitter, fma, place

    def word(self, expr: ir.Expr) -> ir.Expr:
        dtype = ir.dtype_of(expr)
        if isinstance(expr, tirx.Mul):
            return self._fma(dtype, self.word(expr.a), self.word(expr.b), _twice(-0.0, dtype))
        if isinstance(expr, tirx.Add | tirx.Sub):
            sign = _twice(1 if isinstance(expr, tirx.Add) else -1, dtype)
            return self._fma(dtype, self.word(expr.b), sign, self.word(expr.a))
        if isinstance(expr, tirx.Cast) and "int" in ir.dtype_of(expr.value):
            converted = self._small_integers(expr.value, dtype)
            if converted is not None:
                return converted
        bits = (tirx.reinterpret("uint16", self._place(expr, half)) for half in range(2))
        return _joined(*bits)

    def _small_integers(self, expr: ir.Expr, dtype: str) -> ir.Expr | None:
        """From `unit` on, a float counts in ones; so an integer can be written into its bits."""
        unit = 2 ** (dtypes.precision(dtype) - 1)
        bound = self._emitter.analyzer.const_int_bound(expr)
        low, high = int(bound.min_value), int(bound.max_value)
        if high - low >= unit or abs(low) > unit:
            return None
        above_lowest = ir.cast("int32", expr) - low
        fields = self._fields(self._emitter.simplify(above_lowest))
        if fields and unit > 0xFF and (places := self._places_in_bytes(fields)):
            return self._from_bytes(fields, places, dtype, low)
        halves = (self._place(above_lowest, half) for half in range(2))
        bits = (self._shifted(fields) if fields else _joined(*halves)) | _twice(unit, dtype)
        return self._fma(dtype, bits, _twice(1, dtype), _twice(low - unit, dtype))

    def _places_in_bytes(self, fields: _Fields) -> list[int] | None:
        """The lowest bit of each field within its byte, if all lanes have it in the same place."""
        known = self._emitter.analyzer.modular_set(fields.shift)
        places = [(int(known.base) + n) % 8 for n in (0, fields.apart)]
        is_whole = all(fields.mask << place <= 0xFF for place in places)
        is_whole &= dtypes.size(ir.dtype_of(fields.word)) <= 4
        is_known = known.coeff % 8 == 0 and self._emitter.hardware.kind == "cuda"
        return places if is_whole and is_known else None

    def _from_bytes(self, fields: _Fields, places: list[int], dtype: str, low: int) -> ir.Expr:
        """One instruction puts each field's byte under the unit's upper one. The field stays where
        it is in its byte, and the multiply-add scales it down."""
        unit, first = 2 ** (dtypes.precision(dtype) - 1), self._emitter.simplify(fields.shift // 8)
        # A digit for each byte of the result. 5 names the upper byte of the second word's low half.
        picks = first * 0x0101 + (0x5050 + ((places[0] + fields.apart) // 8 << 8))
        given = ir.cast("uint32", fields.word), _twice(unit, dtype), ir.cast("uint32", picks)
        bits = tirx.call_pure_extern("uint32", "__byte_perm", *given)
        masks = [0xFF00 | fields.mask << place for place in places]
        scales = [2.0**-place for place in places]
        return self._fma(
            dtype,
            bits & _word(masks[0] | masks[1] << 16),
            _pair(scales, dtype),
            _pair([low - unit * scale for scale in scales], dtype),
        )

    def _shifted(self, fields: _Fields) -> ir.Expr:
        """Two fields of the same word need only one shift by a variable."""
        shifted, mask = ir.cast("uint32", fields.word >> fields.shift), fields.mask
        return shifted & _word(mask) | shifted << _word(16 - fields.apart) & _word(mask << 16)

    def _fields(self, expr: ir.Expr) -> _Fields | None:
        is_masked = isinstance(expr, tirx.BitwiseAnd) and isinstance(expr.b, tirx.IntImm)
        if not is_masked or not isinstance(expr.a, tirx.RShift) or not 0 < expr.b.value < 2**16:
            return None
        words, shifts = ([self._place(x, half) for half in range(2)] for x in (expr.a.a, expr.a.b))
        apart = self._emitter.simplify(shifts[1] - shifts[0])
        if not (ir.same(*words) and isinstance(apart, tirx.IntImm) and 0 <= apart.value <= 16):
            return None
        return _Fields(words[0], self._emitter.simplify(shifts[0]), int(apart), int(expr.b))


def _word(bits: int) -> ir.Expr:
    return tirx.const(bits, "uint32")


def _joined(low: ir.Expr, high: ir.Expr) -> ir.Expr:
    return ir.cast("uint32", low) | ir.cast("uint32", high) << _word(16)


def _pair(values: Sequence[float], dtype: str) -> ir.Expr:
    return _word(np.array(values, dtypes.as_numpy(dtype)).view("uint32").item())


def _twice(value: float, dtype: str) -> ir.Expr:
    return _pair([value, value], dtype)
