"""Top-k, sort and argsort on a GPU: elements as keys that order as unsigned integers, and back."""

import numpy as np
from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.analysis.indexed import Indexed
from autosched.lowering.indexed.items import Item, Packing
from autosched.lowering.indexed.marking import with_wrapping_marked
from autosched.lowering.indexed.runs import Rows
from autosched.lowering.indexed.sorting import sort_rows
from autosched.lowering.indexed.writer import Cell, Writer, count
from autosched.steps.indexed import Sorting
from autosched.steps.passes import key_type
from autosched.tir import dtypes, ir
from autosched.tir.sorts import Sort


def write_selection(code: Writer, sort: Sort, indexed: Indexed, how: Sorting) -> None:
    shape, keys = (
        ir.shape_of(sort.source),
        _Keys(code, ir.element_type(sort.source), sort.ascending),
    )
    row, at = code.variable("row", sort.rows), code.variable("at", sort.length)
    axes = [Axis(Var("axis", "int32"), extent, False) for extent in shape]
    values = unfuse(row, [x for n, x in enumerate(axes) if n != sort.axis]) | {
        axes[sort.axis].var: at
    }
    (written,) = with_wrapping_marked(axes, [indexed.element([axis.var for axis in axes])])
    flat = code.flat(ir.substitute(written, values))

    def element(own: ir.Expr, position: ir.Expr) -> ir.Expr:
        return ir.substitute(flat, {row: own, at: position})

    def result(own: ir.Expr, rank: ir.Expr, item: Item) -> None:
        stride, position = count(sort.stride), code.let("position", packing.position(item))
        offset = code.let(
            "offset", (own // stride * count(sort.kept) + rank) * stride + own % stride
        )
        if sort.indices is not None:
            code.store(code.view(sort.indices), offset, position)
        if sort.values is not None:
            value = keys.decoded(packing.key(item), element(own, position))
            code.store(code.view(sort.values), offset, value)

    packing = Packing(keys.bits, sort.length)
    rows = Rows(
        sort.rows, sort.length, packing, lambda *x: keys.encoded(element(*x)), sort.stride != 1
    )
    sort_rows(code, rows, sort.kept, how, result)


class _Keys:
    """Both zeros have one key, and all NaNs the highest."""

    def __init__(self, code: Writer, dtype: str, ascending: bool) -> None:
        self._code, self._dtype, self._via = code, dtype, key_type(dtype)
        self.bits = 8 * dtypes.size(self._via)
        self._own, self._word = f"uint{self.bits}", f"uint{max(self.bits, 32)}"
        self._sign, self._ones = map(self._constant, (2 ** (self.bits - 1), 2**self.bits - 1))
        self._flip = self._constant(0) if ascending else self._ones

    def encoded(self, value: ir.Expr) -> ir.Expr:
        code, sign = self._code, self._sign
        value = code.let("value", ir.cast(self._via, value))
        bits = code.let("bits", ir.cast(self._word, tirx.reinterpret(self._own, value)))
        if dtypes.is_float(self._via):
            infinity = int(np.array(np.inf, dtypes.as_numpy(self._via)).view(self._own))
            size = code.let("size", bits & self._constant(2 ** (self.bits - 1) - 1))
            key = tirx.Select(bits < sign, sign + size, sign - size)
            bits = tirx.Select(size > self._constant(infinity), self._ones, key)
        elif self._via.startswith("int"):
            bits = bits ^ sign
        return bits ^ self._flip

    def decoded(self, key: ir.Expr, element: ir.Expr) -> ir.Expr:
        """The `element` is evaluated again only if the key does not tell its bits."""
        code, sign = self._code, self._sign
        if self._via != self._dtype:
            return element
        key = bits = code.let("key", key ^ self._flip)
        if dtypes.is_float(self._via):
            bits = tirx.Select(key < sign, (sign - key) | sign, key - sign)
        elif self._via.startswith("int"):
            bits = key ^ sign
        value = tirx.reinterpret(self._dtype, code.let("bits", ir.cast(self._own, bits)))
        if not dtypes.is_float(self._via):
            return value
        found = Cell(code, "value", value)
        with code.when(tirx.Or(tirx.EQ(key, sign), tirx.EQ(key, self._ones))):
            found.set(element)
        return found.get()

    def _constant(self, value: int) -> ir.Expr:
        return tirx.const(value, self._word)
