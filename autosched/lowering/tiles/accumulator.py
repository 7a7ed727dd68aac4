"""The registers in which a warp or warpgroup sums one product."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad

from autosched.analysis.factors import distinct
from autosched.analysis.scales import is_moderate, scaled
from autosched.intrinsics import Fragment
from autosched.layout import Layout
from autosched.lowering.tile_ir import Dot, Scale
from autosched.lowering.tiles.emitter import Emitter, registers, zero
from autosched.tir import ir

_Loads = dict[tvm_ffi.StructuralKey, tuple[TensorLoad, ir.Buffer]]
"""What a lane's scales load, each once, and the register for it."""


class Accumulator:
    """With scales, or an instruction whose own sums are inexact, each run of steps has partial sums
    of its own, which are then added to the total. Two sets take turns, so that one run's can be
    added while the next is multiplied."""

    def __init__(self, emitter: Emitter, dot: Dot, corner: list[ir.Expr], lane: ir.Expr) -> None:
        self._emitter, self.dot, self._corner, self._lane = emitter, dot, corner, lane
        c, (rows, columns) = dot.intrinsic.c, dot.repeats
        self._count = rows * columns * c.fragment.values
        self._total = registers("sums", self._count, ir.element_type(dot.sums))
        sets = min(2, len(dot.scales) or dot.intrinsic.short_sums)
        partials = [registers("short_sums", self._count, c.dtype) for _ in range(sets)]
        self.is_partial, self._partials = bool(partials), partials or [self._total]
        self._loads: list[_Loads] = [{} for _ in dot.scales]
        self._scales = list(map(self._find_scales, dot.scales, self._loads))

    def allocate(self) -> ir.Stmt:
        scales = (held for loads in self._loads for _, held in loads.values())
        return ir.sequence(map(tirx.AllocBuffer, [*self._buffers, *scales]))

    def clear(self) -> ir.Stmt:
        cleared = self._each(lambda i: ir.sequence(zero(each, i) for each in self._buffers))
        return ir.sequence([cleared, *(self._load(x, tirx.const(0, "int32")) for x in self._loads)])

    def total(self, row: ir.Expr, column: ir.Expr) -> Fragment:
        number = row * self.dot.repeats[1] + column
        return Fragment(self._total, number * self.dot.intrinsic.c.fragment.values)

    def partial(self, row: ir.Expr, column: ir.Expr, run: int) -> Fragment:
        """What the instructions add to."""
        return replace(self.total(row, column), buffer=self._partials[run % 2])

    def carry(self, run: int, iteration: ir.Expr, iterations: int) -> ir.Stmt:
        """End a run. Its scales for the next iteration are loaded now, and land meanwhile."""
        total, partial = self._total, self._partials[run % 2]
        if not self._scales:
            return self._each(lambda i: tirx.BufferStore(total, total[i] + partial[i], [i]))
        scales = [
            ir.substitute(each, {self.dot.iteration: iteration}) for each in self._scales[run]
        ]

        def added(update: Callable[[ir.Expr, ir.Expr, ir.Expr], ir.Expr]) -> ir.Stmt:
            return ir.sequence(
                tirx.BufferStore(total, update(ir.cast("float32", partial[n]), x, total[n]), [n])
                for n, x in enumerate(scales)
            )

        # Else the compiler moves both branches' additions past the branch, and fuses none.
        fused = added(lambda *parts: tirx.call_intrin("float32", "tirx.fma", *parts))
        careful = added(lambda value, scale, so_far: so_far + scaled(value, scale))

        # One test of each factor spares a test for each sum.
        factors = [ir.operands(each, tirx.Mul) for each in scales]
        tested, _ = distinct([x for each in factors for x in each if len(each) > 1])
        is_plain = ir.without_branches(ir.every(is_moderate(x, len(factors[0])) for x in tested))
        body = [self._emitter.when(is_plain, fused, careful)]
        if not self.dot.intrinsic.asynchrony:
            body.append(self._each(lambda i: zero(partial, i)))
        following = tirx.min(ir.cast("int32", iteration) + 1, ir.cast("int32", iterations - 1))
        return ir.sequence([*body, self._load(self._loads[run], following)])

    @cached_property
    def _buffers(self) -> list[ir.Buffer]:
        return list(dict.fromkeys((self._total, *self._partials)))

    def _each(self, body: Callable[[ir.Expr], ir.Stmt]) -> ir.Stmt:
        return self._emitter.unrolled("i", self._count, body)

    def _find_scales(self, scale: Scale, loads: _Loads) -> list[ir.Expr]:
        """The scale of each of the lane's sums."""
        emitter, dot = self._emitter, self.dot
        layout, (height, width, _) = dot.intrinsic.c.fragment, dot.intrinsic.shape
        assert isinstance(layout, Layout)
        for axis in scale.axes:
            emitter.know(axis.var, axis.extent)
        body = emitter.flattened(scale.body)
        is_guarded = any(map(ir.is_choice, ir.find(body, Call)))

        def held(load: TensorLoad) -> ir.Expr:
            load = tirx.BufferLoad(load.source, [emitter.simplify(load.indices[0])])
            new = load, registers("scale", 1, ir.dtype_of(load))
            return loads.setdefault(tvm_ffi.StructuralKey(load), new)[1][0]

        def factor(i: int, j: int, value: int) -> ir.Expr:
            down, across = layout(self._lane, value)
            at = scale.at(self._corner[0] + i * height + down, self._corner[1] + j * width + across)
            placed = ir.substitute(body, at)
            return placed if is_guarded else ir.rewrite(placed, TensorLoad, held)

        return [factor(*at) for at in product(*map(range, (*dot.repeats, layout.values)))]

    def _load(self, loads: _Loads, iteration: ir.Expr) -> ir.Stmt:
        return ir.sequence(
            tirx.BufferStore(held, ir.substitute(load, {self.dot.iteration: iteration}), [0])
            for load, held in loads.values()
        )
