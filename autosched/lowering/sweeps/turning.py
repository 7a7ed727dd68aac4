"""Passing inputs that lie across the output's order through fast memory."""

from math import prod

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.contraction import unfuse
from autosched.intrinsics.records import block_barrier
from autosched.layout import TileMemory
from autosched.layout.banks import BANK_BYTES
from autosched.lowering.sweeps.held import unrolled
from autosched.lowering.sweeps.traffic import Traffic
from autosched.lowering.sweeps.views import Views
from autosched.lowering.sweeps.windows import RegisterWindow, find_reach
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.storage import Arena
from autosched.tir import dtypes, ir


class Turning:
    """A block copies its whole window of such an input in the input's own order."""

    def __init__(
        self,
        emitter: Emitter,
        views: Views,
        arena: Arena,
        thread: tuple[Var, int],
        loops: dict[Var, int],
    ) -> None:
        """`loops` are those of a block's teams and of their patches."""
        self._emitter, self._views, self._arena = emitter, views, arena
        self._thread, self._loops = thread, loops
        self._copies: list[ir.Stmt] = []
        self._turned: list[tuple[TensorLoad, TensorLoad]] = []

    def turned(self, statements: list[ir.Stmt], fastest: Var) -> list[ir.Stmt]:
        """`fastest` tells neighbouring threads apart."""

        def through_tile(load: TensorLoad) -> ir.Expr:
            if load.source not in self._views.backing or ir.loads(load.indices):
                return load
            *outer, last = map(ir.variables, load.indices)
            if (
                fastest in last
                or not any(fastest in each for each in outer)
                or not last & self._loops.keys()
            ):
                return load
            if not any(ir.same(load, each) for each, _ in self._turned):
                self._turned.append((load, self._copied(load)))
            return next(tiled for each, tiled in self._turned if ir.same(load, each))

        statements = [ir.rewrite(each, TensorLoad, through_tile) for each in statements]
        return [*self._copies, *[block_barrier()] * bool(self._copies), *statements]

    def _copied(self, load: TensorLoad) -> TensorLoad:
        window, offsets = find_reach(self._emitter, load.source, load.indices, self._loops, set())
        if window.repeated:
            return load
        window, vector = window.in_vectors(self._emitter, exact=False)
        dtype, (*outer, columns) = ir.dtype_of(load), map(len, window.spans)
        size = dtypes.size(dtype)
        # A row longer by one bank puts a column's elements in different banks.
        memory = TileMemory(prod(outer), columns, size, columns, max(1, BANK_BYTES // size))
        tile = self._arena.reserve(dtype, memory)
        view = self._views.over(tile.buffer, tile.start, [*outer, memory.stride])
        self._copies.append(self._copy(window, vector, view))
        places = (offset - span.start for offset, span in zip(offsets, window.spans, strict=True))
        return tirx.BufferLoad(view, [self._emitter.simplify(place) for place in places])

    def _copy(self, window: RegisterWindow, vector: int, tile: ir.Buffer) -> ir.Stmt:
        emitter, (thread, threads) = self._emitter, self._thread
        counts = [*map(len, window.spans[:-1]), len(window.spans[-1]) // vector]
        passes = -(-prod(counts) // threads)
        turn, step = emitter.variable("turn", passes), emitter.variable("step", vector)
        axes = [Axis(Var("at", "int32"), count, False) for count in counts]
        digits = unfuse(turn * threads + thread, axes)
        *outer, last = (digits[axis.var] for axis in axes)
        here = [*outer, last * vector + step]
        there = (
            x + span.start + base
            for x, span, base in zip(here, window.spans, window.bases, strict=True)
        )
        element = tirx.BufferLoad(window.view, [emitter.simplify(x) for x in there])
        loops = {turn: passes, step: vector}
        # Threads past the window's end are past the tile's too, so they store nothing.
        copy = unrolled(loops, tirx.BufferStore(tile, element, [emitter.simplify(x) for x in here]))
        return Traffic(emitter, self._views, loops, {turn}).planned([copy])
