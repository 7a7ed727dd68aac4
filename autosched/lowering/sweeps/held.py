"""A window of a view in a thread's registers, and the vectors that fill it or store it."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Var

from autosched.lowering.sweeps.views import Views
from autosched.lowering.sweeps.windows import RegisterWindow
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.tir import dtypes, ir

_HALF_BITS = 16


class Held:
    """Only what is in bounds is ever moved, so any window is safe.

    A GPU holds a loaded vector of 16-bit elements as words. Given the elements, its compiler merges
    each with its padding as soon as it arrives, and so waits for every load in turn.
    """

    def __init__(
        self, emitter: Emitter, views: Views, window: RegisterWindow, stored: bool = False
    ) -> None:
        self._emitter, self._views, self._stored = emitter, views, stored
        self.window, self._vector = window.in_vectors(emitter, exact=stored)
        count = prod(window.repeated.values()) * self.window.volume
        self._dtype = dtype = ir.element_type(window.view)
        is_paired = dtypes.bits(dtype) == _HALF_BITS and self._vector > 1
        self._in_words = is_paired and emitter.hardware.is_gpu and not stored
        count, dtype = (count // 2, "uint32") if self._in_words else (count, dtype)
        self.buffer = registers(f"{window.view.name}_held", count, dtype)

    def index(self, offsets: Sequence[ir.Expr]) -> ir.Expr:
        index = position(self.window.repeated)
        for offset, span in zip(offsets, self.window.spans, strict=True):
            index = index * len(span) + ir.cast("int32", offset - span.start)
        return self._emitter.simplify(index)

    def element(self, offsets: Sequence[ir.Expr]) -> ir.Expr:
        index, simplify = self.index(offsets), self._emitter.simplify
        if not self._in_words:
            return self.buffer[index]
        shift = ir.cast("uint32", simplify(index % 2 * _HALF_BITS))
        bits = ir.cast("uint16", self.buffer[simplify(index // 2)] >> shift)
        return tirx.reinterpret(self._dtype, bits)

    def transfer(self) -> ir.Stmt:
        emitter, window = self._emitter, self.window
        steps = [1] * (len(window.spans) - 1) + [self._vector]
        counts = [len(span) // step for span, step in zip(window.spans, steps, strict=True)]
        loops = {emitter.variable("at", count): count for count in counts}
        offsets = [
            ir.cast(ir.dtype_of(base), var) * step + span.start
            for var, step, span, base in zip(loops, steps, window.spans, window.bases, strict=True)
        ]
        at = [emitter.simplify(x + y) for x, y in zip(window.bases, offsets, strict=True)]
        move = self._words if self._in_words else self._elements
        return unrolled(window.repeated | loops, move(at, self.index(offsets), self._vector))

    def _elements(self, at: list[ir.Expr], held: ir.Expr, length: int) -> ir.Stmt:
        emitter, view = self._emitter, self.window.view
        flat, _, beyond = self._views.backing[view]
        ends = (self.buffer, held), (flat, self._views.offset(view, at))
        whole = emitter.move(*ends[self._stored], *ends[not self._stored], length)

        def alone(n: ir.Expr) -> ir.Stmt:
            if self._may_straddle(length):
                return self._elements([at[-1] + n], held + n, 1)
            return tirx.BufferStore(self.buffer, beyond, [held + n])

        is_skipped = self._stored and not self._may_straddle(length)
        rest = None if is_skipped else emitter.unrolled("n", length, alone)
        return emitter.when(self._inside(at, length), whole, rest)

    def _words(self, at: list[ir.Expr], held: ir.Expr, length: int) -> ir.Stmt:
        emitter, views, view = self._emitter, self._views, self.window.view
        (flat, _, beyond), count = views.backing[view], length // 2
        vector = tirx.BufferLoad(flat, emitter.span(views.offset(view, at), length))
        words = tirx.reinterpret(f"uint32x{count}" if count > 1 else "uint32", vector)
        whole = tirx.BufferStore(self.buffer, words, emitter.span(held // 2, count))

        def half(n: ir.Expr) -> ir.Expr:
            if not self._may_straddle(length):
                padding = np.asarray(beyond.value).astype(dtypes.as_numpy(self._dtype))
                return tirx.const(int(padding.view("uint16")), "uint32")
            return ir.cast("uint32", tirx.reinterpret("uint16", views.guarded(view, [at[-1] + n])))

        def alone(n: ir.Expr) -> ir.Stmt:
            word = half(2 * n) | half(2 * n + 1) << tirx.const(_HALF_BITS, "uint32")
            return tirx.BufferStore(self.buffer, word, [emitter.simplify(held // 2 + n)])

        return emitter.when(self._inside(at, length), whole, emitter.unrolled("n", count, alone))

    def _may_straddle(self, length: int) -> bool:
        """Whether a vector can lie partly past the end. Only a flat view's can."""
        return ir.shape_of(self.window.view)[-1] % length != 0

    def _inside(self, at: list[ir.Expr], length: int) -> ir.Expr:
        views, view = self._views, self.window.view
        if not self._may_straddle(length):
            return views.inside(view, at)
        last = views.inside(view, [at[-1] + (length - 1)])
        return ir.every([self._emitter.simplify(at[-1] >= 0), last])


def position(loops: Mapping[Var, int]) -> ir.Expr:
    index = tirx.const(0, "int32")
    for var, extent in loops.items():
        index = index * extent + var
    return index


def unrolled(loops: Mapping[Var, int], body: ir.Stmt) -> ir.Stmt:
    for var, extent in reversed(list(loops.items())):
        if extent == 1:
            body = ir.substitute(body, {var: 0})
        else:
            body = tirx.For(var, 0, extent, tirx.ForKind.UNROLLED, body)
    return body
