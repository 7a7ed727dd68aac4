"""One product of a CPU's chain. The rows lie along the vectors, so they are the intrinsic's b."""

from collections.abc import Callable
from itertools import product
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.intrinsics import Fragment, Opaque, Operand
from autosched.intrinsics.reading import broadcasts
from autosched.layout.panels import turned_side
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.shuffles import reordered
from autosched.steps.editing import loop
from autosched.tir import ir

Element = Callable[[ir.Expr, ir.Expr], ir.Expr]


class StripProduct:
    """A strip's operand and its result each lie column by column. An instruction that takes several
    depths at once finds those of a row side by side."""

    def __init__(self, emitter: Emitter, dot: Dot) -> None:
        self._emitter, self._dot, self._intrinsic = emitter, dot, dot.intrinsic
        self._rows, self._columns = dot.strip(0), dot.extent(1)
        self._together = dot.intrinsic.b.interleave or 1
        self.allocated: list[ir.Buffer] = []
        self._other = self.room("other", self._columns * dot.depth, dot.intrinsic.a.dtype)
        self._is_turned = dot.transposed[1]

    def room(self, name: str, count: int, dtype: str) -> ir.Buffer:
        # TVM would widen a buffer of bfloat16.
        self.allocated.append(held := registers(name, count, dtype.replace("bfloat", "uint")))
        return held

    def fill_other(self) -> ir.Stmt:
        """The tile of keys or of values."""
        emitter, op, deep = self._emitter, self._dot.operands[1], self._intrinsic.shape[2]

        def element(row: ir.Expr, column: ir.Expr) -> ir.Stmt:
            value = ir.substitute(op.body.value, op.at(row, column))
            own, depth = (column, row) if self._is_turned else (row, column)
            return _put(self._other, value, self._in_other(own, depth))

        if deep == 1 or not self._is_turned:
            along = emitter.vectorized
            return emitter.loop(
                "row", op.rows, lambda i: along("column", op.columns, lambda j: element(i, j))
            )
        return self._interleaved(op.rows // deep, op.columns, deep, element)

    def fill_strip(self, into: Fragment, value: Element) -> ir.Stmt:
        """`value` takes a depth and a row."""
        together = self._together

        def element(depth: ir.Expr, row: ir.Expr) -> ir.Stmt:
            return _put(into.buffer, value(depth, row), into.offset + self._in_strip(depth, row))

        return self._interleaved(self._dot.depth // together, self._rows, together, element)

    def fill_strip_by_rows(self, into: Fragment, value: Element) -> ir.Stmt:
        """For a source that runs along the depth. A few rows are copied, and then transposed."""
        loop, depth = self._emitter.loop, self._dot.depth
        if not (side := turned_side(self._rows, depth // self._together)):
            return self.fill_strip(into, value)
        band, run = self.room("band", side * depth, self._intrinsic.b.dtype), side * self._together
        offsets = [[self._in_strip(k, row) for k in range(run)] for row in range(side)]

        def one_band(top: ir.Expr) -> ir.Stmt:
            def copy(row: ir.Expr) -> ir.Stmt:
                return loop(
                    "depth", depth, lambda k: _put(band, value(k, top + row), row * depth + k)
                )

            def square(n: ir.Expr) -> ir.Stmt:
                runs = [(n * run + row * depth, offsets[row]) for row in range(side)]
                at = into.offset + n * run * self._rows + top * self._together
                return ir.sequence(reordered(band, runs, into.buffer, at))

            return ir.sequence([loop("row", side, copy), loop("square", depth // run, square)])

        return loop("band", self._rows // side, lambda n: one_band(n * side))

    def multiply(self, strip: Fragment, depths: ir.Expr, result: Fragment) -> ir.Stmt:
        """A register tile is the strip's vectors, by as many of the other's columns as fit."""
        emitter, intrinsic, (atom, lanes, deep) = (
            self._emitter,
            self._intrinsic,
            self._intrinsic.shape,
        )
        sums = result
        if intrinsic.c.dtype != "float32":
            sums = Fragment(self.room("whole", self._columns * self._rows, intrinsic.c.dtype), 0)
        most = broadcasts(intrinsic, self._rows // lanes, emitter.hardware.registers)
        whole, left = divmod(self._columns // atom, most)

        def register_tile(first: ir.Expr, count: int) -> ir.Stmt:
            return self._register_tile(strip, (depths + (deep - 1)) // deep, sums, first, count)

        def convert(column: ir.Expr) -> ir.Stmt:
            at = column * self._rows
            return emitter.vectorized(
                "row", self._rows, lambda n: result.store(ir.cast("float32", sums[at + n]), at + n)
            )

        body = [emitter.loop("columns", whole, lambda n: register_tile(n * most * atom, most))]
        body += [register_tile(whole * most * atom, left)] if left else []
        body += [emitter.loop("column", self._columns, convert)] if sums is not result else []
        return ir.sequence(body)

    def _interleaved(
        self, runs: int, length: int, together: int, element: Callable[..., ir.Stmt]
    ) -> ir.Stmt:
        """LLVM vectorises the middle loop."""
        loop, unrolled = self._emitter.loop, self._emitter.unrolled

        def run(n: ir.Expr, own: ir.Expr) -> ir.Stmt:
            return unrolled("depth", together, lambda depth: element(n * together + depth, own))

        return loop("run", runs, lambda n: loop("own", length, lambda own: run(n, own)))

    def _in_strip(self, depth: Any, row: Any) -> Any:
        together = self._together
        return (depth // together * self._rows + row) * together + depth % together

    def _in_other(self, own: ir.Expr, depth: ir.Expr) -> ir.Expr:
        if not self._is_turned:
            return own * self._dot.depth + depth
        deep = self._intrinsic.shape[2]
        return (depth // deep * self._columns + own) * deep + depth % deep

    def _register_tile(
        self, strip: Fragment, steps: ir.Expr, result: Fragment, first: ir.Expr, count: int
    ) -> ir.Stmt:
        intrinsic, (atom, lanes, deep), step = (
            self._intrinsic,
            self._intrinsic.shape,
            Var("step", "int32"),
        )
        vectors, c = self._rows // lanes, intrinsic.c
        stride = deep if self._is_turned else self._dot.depth
        places = (self._in_other(first + n * atom, step * deep) for n in range(count))
        lefts, loads = self._read(intrinsic.a, [Fragment(self._other, x) for x in places], stride)
        start = strip.offset + step * deep * self._rows
        places = (start + n * lanes * self._together for n in range(vectors))
        rights, more = self._read(
            intrinsic.b, [Fragment(strip.buffer, x) for x in places], self._rows * self._together
        )
        before = []
        if intrinsic.biased:  # What it adds for a b of zeros is taken off at the end.
            rights += self._fragments("zeros", intrinsic.b, 1)
            before.append(_zeroed(rights[-1], intrinsic.b))
        pairs = product(range(count), range(len(rights)))
        held = dict(zip(pairs, self._fragments("sums", c, count * len(rights)), strict=True))
        issued = (intrinsic.emit(each, lefts[i], rights[j]) for (i, j), each in held.items())
        steps, after = loop(step, steps, ir.sequence([*loads, *more, *issued])), []
        before += [_zeroed(held[i, vectors], c) for i in range(count * intrinsic.biased)]
        for i, j in product(range(count), range(vectors)):
            at, own = (first + i * atom) * self._rows + j * lanes, held[i, j]
            if isinstance(c.fragment, Opaque):
                assert c.fragment.clear and c.fragment.resume
                place = own, tirx.address_of(result[at]), self._rows
                before.append(
                    c.fragment.clear(own) if self._dot.afresh else c.fragment.resume(*place)
                )
                after.append(c.fragment.move(*place))
                continue
            value = own.vector(lanes)
            value = value - held[i, vectors].vector(lanes) if intrinsic.biased else value
            before.append(_zeroed(own, c))
            after.append(
                result.store(value if self._dot.afresh else result.vector(lanes, at) + value, at)
            )
        return ir.sequence([*before, steps, *after])

    def _fragments(self, name: str, operand: Operand, count: int) -> list[Fragment]:
        values = operand.fragment.values
        held = self.room(name, count * values, operand.dtype)
        return [Fragment(held, n * values) for n in range(count)]

    def _read(
        self, operand: Operand, places: list[Fragment], stride: int
    ) -> tuple[list[Fragment], list[ir.Stmt]]:
        """An instruction takes plain vectors from where they lie."""
        if not isinstance(operand.fragment, Opaque):
            return places, []
        held, move = self._fragments("fragments", operand, len(places)), operand.fragment.move
        return held, [move(x, y.pointer, stride) for x, y in zip(held, places, strict=True)]


def _put(buffer: ir.Buffer, value: ir.Expr, at: ir.Expr) -> ir.Stmt:
    if ir.element_type(buffer) == "uint16":
        value = tirx.reinterpret("uint32", ir.cast("float32", value)) >> tirx.const(16, "uint32")
    return tirx.BufferStore(buffer, ir.cast(ir.element_type(buffer), value), [at])


def _zeroed(fragment: Fragment, operand: Operand) -> ir.Stmt:
    zero = tirx.const(0, ir.element_type(fragment.buffer))
    return fragment.store(tirx.Broadcast(zero, operand.fragment.values))
