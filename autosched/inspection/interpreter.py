"""Runs the tile IR in NumPy, a whole tile at a time.

It knows nothing of threads, layouts or pipelines, so it tells a wrong tiling from a wrong lowering.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.hardware import Hardware, TargetLike, describe
from autosched.inspection.emulator import emulate
from autosched.inspection.emulator.expressions import Expressions, Value
from autosched.inspection.emulator.machine import Array, Warp, require, rubbish
from autosched.intrinsics import Intrinsic
from autosched.intrinsics.catalog import by_name
from autosched.intrinsics.records import Input
from autosched.lowering.tile_ir import Dot, Kernel, Load, Map, Reduce, Store, TileOp
from autosched.lowering.tile_ir.reading import is_tile_kernel, read_kernel
from autosched.steps.chain_plan import share_of
from autosched.tir import dtypes, ir


def interpret(
    schedule: s_tir.Schedule,
    arrays: Sequence[Array],
    target: TargetLike = "nvidia/nvidia-h100",
    intrinsics: Sequence[Intrinsic] = (),
) -> None:
    """Do to the arrays what the compiled schedule would. Other kinds of nest are emulated."""
    func = schedule.mod["main"]
    memory = dict(zip(func.params, arrays, strict=True))
    for buffer in func.body.block.alloc_buffers:
        spoilt = rubbish(ir.bytes_of(buffer)).view(dtypes.as_numpy(ir.element_type(buffer)))
        memory[buffer] = spoilt.reshape(ir.shape_of(buffer))
    for nest in ir.top_level_nests(func.body.block.body):
        if is_tile_kernel(nest):
            with np.errstate(all="ignore"):
                _Interpreter(describe(target), memory).run(read_kernel(nest, by_name(intrinsics)))
            continue
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))
        alone = s_tir.Schedule(s_tir.renew_defs(tirx.PrimFunc(list(memory), root)))
        emulate(alone, list(memory.values()), target, intrinsics)


def _decoded(dot: Dot, tiles: list[Array]) -> tuple[Array, Array]:
    """The two dense matrices that a dot's tiles stand for."""

    def fields(words: Array, bits: int) -> Array:
        octets = np.ascontiguousarray(words).view("uint8")[..., None]
        return (octets >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(len(words), -1)

    def elements(tile: Array, given: Input) -> Array:
        if given.role == "positions":
            return fields(np.array(dot.recoding, "uint8")[fields(tile, 4)], 2).reshape(
                len(tile), -1, 4
            )
        dtype = given.operand.dtype
        return (
            dtypes.values_by_code(dtype)[fields(tile, dtypes.bits(dtype))]
            if given.is_coded
            else tile
        )

    a, b, *further = map(elements, tiles, dot.intrinsic.inputs)
    if scales := dot.intrinsic.scales:
        a, b = (
            x.astype("float64") * y.repeat(scales.block, 1)
            for x, y in zip((a, b), further, strict=True)
        )
    elif further:
        kept, a = a.reshape(len(a), -1, 2), np.zeros((len(a), 2 * a.shape[1]), a.dtype)
        np.put_along_axis(a.reshape(len(a), -1, 4), further[0][..., :2], kept, 2)
    return a, b


class _Window(NamedTuple):
    """The part of a buffer that exists."""

    array: Array
    origin: Sequence[int]

    def places(self, indices: list[Array], active: Array) -> tuple[Array, ...]:
        pairs = zip(indices, self.origin, strict=True)
        own = [np.broadcast_to(index - start, active.shape)[active] for index, start in pairs]
        inside = (((x >= 0) & (x < n)).all() for x, n in zip(own, self.array.shape, strict=True))
        require(all(inside), "an access is outside its tile or its buffer")
        return tuple(own)


class _Interpreter(Expressions):
    """Each element of a tile is a lane."""

    def __init__(self, hardware: Hardware, memory: dict[ir.Buffer, Array]) -> None:
        super().__init__(hardware, {})
        self._windows = {x: _Window(array, [0] * array.ndim) for x, array in memory.items()}
        self._counters: dict[Var, Array] = {}

    def run(self, kernel: Kernel) -> None:
        loops, loop = kernel.work.loops, kernel.loop
        for place in product(*(range(each.extent) for each in loops)):
            self._counters = {each.var: n for each, n in zip(loops, place, strict=True)}
            for axis, value in kernel.work.entering:
                self._counters[axis.var] = self._number(value)
            for dot in (each for each in loop.dots if not each.afresh):
                self._clear(dot)
            self._each(kernel.prologue)
            first, count = (0, loop.extent)
            if loop.part:
                first, count = map(self._number, share_of(loop.part, loop.extent))
            for iteration in range(first, first + count):
                self._counters[loop.var] = iteration
                self._each(loop.body)
            self._each(kernel.epilogue)

    def _each(self, ops: Sequence[Load | Dot | Map | Reduce | Store]) -> None:
        for op in ops:
            if isinstance(op, Dot):
                self._multiply(op)
            elif isinstance(op, Reduce):
                self._reduce(op)
            elif isinstance(op, Store):
                self._store(op)
            else:
                self._define(op.body.buffer, op.origin, self._on_tile(op, op.body.value))

    def _clear(self, dot: Dot) -> None:
        self._define(dot.sums, dot.origin, np.zeros((dot.extent(0), dot.extent(1))))

    def _multiply(self, dot: Dot) -> None:
        if dot.afresh:
            self._clear(dot)
        tiles = (self._windows[load.body.buffer].array[0] for load in dot.operands)
        wide = "float64" if dtypes.is_float(dot.intrinsic.c.dtype) else "int64"
        a, b = _decoded(dot, [x.T if y else x for x, y in zip(tiles, dot.transposed, strict=True)])
        b = b[: dot.extent(1)]  # A chain's values may be the first columns of its keys.
        sums, runs = self._windows[dot.sums].array[0], max(1, len(dot.scales))
        for n, (left, right) in enumerate(zip(np.hsplit(a, runs), np.hsplit(b, runs), strict=True)):
            term = left.astype(wide) @ right.astype(wide).T
            for factor in ir.operands(dot.scales[n].body, tirx.Mul) if dot.scales else ():
                term = term * self._on_tile(dot.scales[n], factor).astype("float64")
            sums[...] = sums + term

    def _reduce(self, op: Reduce) -> None:
        def update(values: Iterable[ir.Expr]) -> None:
            news = [self._on_tile(op, value) for value in values]
            for tile, value in zip(op.results, news, strict=False):
                self._define(tile, op.origin, value)

        update(op.inits)
        first = self._number(ir.cast("int32", op.first))
        for step in range(first, min(first + op.segment, op.within.extent)):
            self._counters[op.within.var] = step
            update(each.value for each in tirx.stmt_list(op.body))

    def _store(self, op: Store) -> None:
        elements, body = self._elements(op), op.body
        if isinstance(body, tirx.IfThenElse):
            elements.active &= self(body.condition)(elements)
            body = body.then_case
        for store in tirx.stmt_list(body):
            window, active = self._windows[store.buffer], elements.active
            places = window.places([self(index)(elements) for index in store.indices], active)
            window.array[places] = np.broadcast_to(self(store.value)(elements), active.shape)[
                active
            ]

    def _define(self, tile: ir.Buffer, origin: Sequence[ir.Expr], values: Array) -> None:
        corner = list(map(self._number, origin))
        self._windows[tile] = _Window(
            values[None].astype(dtypes.as_numpy(ir.element_type(tile))), corner
        )

    def _number(self, expr: ir.Expr) -> int:
        return int(self(expr)(Warp(self._counters, np.ones(1, bool))))

    def _elements(self, op: TileOp) -> Warp:
        elements = Warp(dict(self._counters), np.ones(op.rows * op.columns, bool))
        offsets = 0, *np.indices((op.rows, op.columns)).reshape(2, -1)
        for axis, corner, offset in zip(op.axes, op.origin, offsets, strict=True):
            elements.values[axis.var] = self(corner)(elements) + offset
            elements.active &= elements.values[axis.var] < axis.extent
        return elements

    def _on_tile(self, op: TileOp, expr: ir.Expr) -> Array:
        """Zero in the padding."""
        elements = self._elements(op)
        values = np.broadcast_to(self(expr)(elements), op.rows * op.columns).copy()
        values[~elements.active] = 0
        return values.reshape(op.rows, op.columns)

    def _load(self, node: TensorLoad) -> Value:
        indices = list(map(self, node.indices))

        def load(elements: Warp) -> Array:
            window, active = self._windows[node.source], elements.active
            values = np.zeros(active.shape, window.array.dtype)
            values[active] = window.array[window.places([x(elements) for x in indices], active)]
            return values

        return load
