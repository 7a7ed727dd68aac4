"""Inputs with one value a key, such as a log-sum-exp, which come through the ring with the keys."""

from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.merging import loads_along_keys
from autosched.intrinsics import AsyncCopy
from autosched.layout import TileMemory
from autosched.lowering.chains.frame import Frame
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.storage import Arena
from autosched.tir import dtypes, ir


class KeyInputs:
    """Loaded where they are used, each would keep a consumer waiting for global memory. To the ring
    they are a `ThreadCopy`."""

    passes, restarts_early = 1, False
    engine: AsyncCopy | None = None

    def __init__(self, frame: Frame, arena: Arena, copier: tuple[Var, int]) -> None:
        self._frame, self._emitter, self._copier = frame, frame.emitter, copier
        self.slot = frame.emitter.variable("slot", frame.loop.stages)
        """Stands for the one that `fetch` reads."""
        self._inputs = []
        for load in loads_along_keys([x.value for x in frame.between], frame.batch, frame.key):
            dtype = ir.dtype_of(load)
            memory = TileMemory(1, frame.keys, dtypes.size(dtype), frame.keys)
            tile = arena.reserve(dtype, memory, frame.loop.stages)
            self._inputs.append((load, Var(load.source.name, dtype), tile))

    def __bool__(self) -> bool:
        return bool(self._inputs)

    def named(self, root: Any) -> Any:
        """With a variable for each of those loads."""

        def variable(load: TensorLoad) -> ir.Expr:
            return next((var for each, var, _ in self._inputs if ir.same(each, load)), load)

        return ir.rewrite(root, TensorLoad, variable)

    def fetch(self, first: ir.Expr, count: int) -> tuple[ir.Stmt, list[dict[Var, ir.Expr]]]:
        """For so many neighbouring keys of the tile, and what the variables are at each."""
        body, held = [], {}
        for _, var, tile in self._inputs:
            held[var] = run = registers(f"{var.name}_run", count, ir.dtype_of(var))
            start = tile.start + self.slot * tile.step + first
            body += [tirx.AllocBuffer(run), self._emitter.move(run, 0, tile.buffer, start, count)]
        return ir.sequence(body), [{x: run[n] for x, run in held.items()} for n in range(count)]

    def allocate(self) -> ir.Stmt:
        return ir.sequence([])

    def start(self, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr, turns: range) -> ir.Stmt:
        """Past the last key, that one's are repeated."""
        frame, emitter, (thread, threads) = self._frame, self._emitter, self._copier

        def one_key(n: ir.Expr) -> ir.Stmt:
            last = ir.cast("int32", frame.key.extent - 1)
            at = {frame.key.var: emitter.simplify(tirx.min(iteration * frame.keys + n, last))}
            stores = (
                tirx.BufferStore(
                    tile.buffer,
                    ir.substitute(emitter.flattened(load), at),
                    [tile.start + slot * tile.step + n],
                )
                for load, _, tile in self._inputs
            )
            return emitter.when(emitter.simplify(n < frame.keys), ir.sequence(stores))

        return ir.sequence(one_key(first + thread) for first in range(0, frame.keys, threads))

    def land(self) -> ir.Stmt:
        return ir.sequence([])

    def finish(self, slot: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        return ir.sequence([])
