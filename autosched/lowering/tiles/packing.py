"""Writing an operand out as panels on a CPU: one tile by its block, or all of it by all threads."""

from collections.abc import Callable, Mapping
from math import gcd

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis import Axis
from autosched.analysis.access import peel_zero_guards
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.layout.panels import Panels
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tile_ir.blocks import peel_loops
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.runs import RunCode
from autosched.lowering.tiles.shuffles import Bound, named, regroup
from autosched.steps.pack_panels import is_transposed, marked_panels
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import divisor, is_symbolic

_MOST_ROWS = 16
_WORTH_THREADS = 1 << 15
"""Elements."""


class Packer:
    """Reads patches of a few runs, in the order of their source, and regroups each in registers."""

    def __init__(
        self,
        emitter: Emitter,
        move: TileOp,
        panels: Panels,
        transposed: bool,
        into: ir.Buffer,
        offset: Callable[[ir.Expr, ir.Expr], ir.Expr],
    ) -> None:
        """`offset` says where in `into` a place on the operand's own axis and the depth goes."""
        self._emitter, self._move, self._panels, self._into = emitter, move, panels, into
        self._order, self._offset = -1 if transposed else 1, offset
        vector = emitter.longest_vector(ir.element_type(into))
        own = panels.strip & -panels.strip
        if transposed:
            self._rows, width = min(panels.interleave, _MOST_ROWS), min(vector, own)
            self.band = gcd(divisor(move.rows), max(panels.period, _MOST_ROWS))
        else:
            self._rows = min(own, _MOST_ROWS, max(1, vector // panels.interleave))
            width = gcd(divisor(move.columns), min(vector, self._rows * panels.interleave))
            self.band = panels.strip
        self._rows = gcd(self._rows, self.band)
        self._code = RunCode(emitter, move, width, move.body.buffer)
        condition, self._value = peel_zero_guards(self._code.body.value)
        self._inside = self._code.runs.throughout(condition)
        if self._inside is None:
            self._inside, self._value = ir.every([]), self._code.body.value

    def tile(self) -> ir.Stmt:
        return self._emitter.loop("band", self._move.rows // self.band, self.one_band)

    def one_band(self, band: ir.Expr) -> ir.Stmt:
        """Its rows are read side by side, so that each panel is written in long stretches."""
        loop, rows = self._emitter.loop, self._rows

        def down(run: ir.Expr) -> ir.Stmt:
            first = band * self.band
            return loop("patch", self.band // rows, lambda n: self._patch(first + n * rows, run))

        return loop("run", self._move.columns // self._code.width, down)

    def _patch(self, row: ir.Expr, run: ir.Expr) -> ir.Stmt:
        emitter, code = self._emitter, self._code
        body: list[ir.Stmt] = []
        vectors = [
            Bound(
                named(self._read(row + n, run, body), body),
                [self._panels.offset(*(n, step)[:: self._order]) for step in range(code.width)],
            )
            for n in range(self._rows)
        ]
        corner = emitter.simplify(self._offset(*(row, run * code.width)[:: self._order]))
        for value, offsets in regroup(vectors, body):
            value = retyped(value, ir.element_type(self._into))
            at = emitter.span(corner + offsets[0], len(offsets))
            body.append(tirx.BufferStore(self._into, value, at))
        inside = ir.every(code.at(row + n, run)(self._inside) for n in range(self._rows))
        if ir.is_constant(inside, 1):
            return ir.sequence(body)
        return emitter.when(inside, ir.sequence(body), self._at_an_edge(row, run))

    def _read(self, row: ir.Expr, run: ir.Expr, body: list[ir.Stmt]) -> ir.Expr:
        """One run, as its bits. TVM would move narrow floats by way of float32."""
        code, span, dtype = self._code, self._emitter.span, ir.element_type(self._into)
        place, width, bits = code.at(row, run), code.width, f"uint{8 * dtypes.size(dtype)}"
        load = self._value
        if isinstance(load, tirx.Cast) and _casts_in_vectors(ir.dtype_of(load.value), dtype):
            load = load.value
        stretch = code.stretch(load.source, load) if isinstance(load, TensorLoad) else None
        if stretch is not None and stretch.length == width:
            value = tirx.BufferLoad(load.source, span(place(stretch.start), width))
            return retyped(ir.cast(dtype if width == 1 else f"{dtype}x{width}", value), bits)
        held, typed = registers("run", width, bits), registers("values", width, dtype)
        body += [tirx.AllocBuffer(held), tirx.DeclBuffer(typed, data=held.data)]
        body.append(
            code.evaluate(place, [self._value], lambda n, got: tirx.BufferStore(typed, got[0], [n]))
        )
        return tirx.BufferLoad(held, span(0, width))

    def _at_an_edge(self, row: ir.Expr, run: ir.Expr) -> ir.Stmt:
        emitter, code = self._emitter, self._code

        def one(n: ir.Expr, step: ir.Expr) -> ir.Stmt:
            value = code.at(row + n, run)(ir.substitute(code.body.value, {code.runs.step: step}))
            at = self._offset(*(row + n, run * code.width + step)[:: self._order])
            return tirx.BufferStore(self._into, value, [emitter.simplify(at)])

        return emitter.rolled(
            "row", self._rows, lambda n: emitter.rolled("step", code.width, lambda s: one(n, s))
        )


def lower_packing(nest: ir.Stmt, hardware: Hardware, _: Mapping[str, Intrinsic]) -> ir.Stmt:
    """A block that `pack_panels` made. Threads share its bands."""
    block, emitter = peel_loops(nest.block.body)[1].block, Emitter(hardware)
    panels, packed = marked_panels(block.annotations), block.body.buffer
    assert panels is not None
    axes = tuple(Axis(axis.var, ir.extent_of(axis.dom.extent), False) for axis in block.iter_vars)
    batches, rows, columns = (axis.extent for axis in axes)
    batch, zero = emitter.variable("batch", batches), tirx.const(0, "int32")
    move = TileOp(block.name_hint, axes, (batch, zero, zero), rows, columns, block.body, {})

    def offset(own: ir.Expr, depth: ir.Expr) -> ir.Expr:
        return ir.flat_offset(packed, [batch, *panels.indices(own, depth)])

    transposed = is_transposed(block.annotations)
    packer = Packer(emitter, move, panels, transposed, emitter.view(packed), offset)
    bands = rows // packer.band
    band, task = emitter.variable("band", bands), emitter.variable("task", batches * bands)
    places = (0, task) if batches == 1 else (task // bands, task % bands)
    entering = map(tirx.Bind, (batch, band), (ir.cast("int32", each) for each in places))
    body, elements = ir.sequence([*entering, packer.one_band(band)]), batches * rows * columns
    shared = is_symbolic(elements) or elements >= _WORTH_THREADS
    kind = tirx.ForKind.PARALLEL if shared else tirx.ForKind.SERIAL
    return ir.sequence([*emitter.declarations(), tirx.For(task, 0, batches * bands, kind, body)])


def _casts_in_vectors(source: str, dtype: str) -> bool:
    """TVM rounds to bfloat16 and float8 only as it stores them."""
    return not (source.startswith(("bool", "float8")) or dtype.startswith(("bfloat16", "float8")))


def retyped(value: ir.Expr, dtype: str) -> ir.Expr:
    return tirx.reinterpret(ir.with_element(value, dtype), value)
