"""Writing kernels statement by statement, as each thread runs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import Runs, unconditional_loads
from autosched.analysis.scatters import flat_source
from autosched.hardware import Hardware
from autosched.layout import TileMemory
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.lanes import from_lane_across
from autosched.lowering.tiles.launch import launch_grid
from autosched.lowering.tiles.storage import Arena
from autosched.tir import dtypes, ir, symbolic

Lanes = Callable[[ir.Expr], ir.Expr]
"""The value at each step of a run."""
THREADS = 256
"""Of a block whose threads do not cooperate."""


class Cell:
    """A thread's variable."""

    def __init__(self, code: "Statements", name: str, start: ir.Expr) -> None:
        self._code, self._buffer = code, code.local(name, 1, ir.dtype_of(start))
        self.set(start)

    def get(self) -> ir.Expr:
        return self._buffer[0]

    def set(self, value: ir.Expr) -> None:
        self._code.store(self._buffer, 0, value)


class Statements:
    def __init__(self) -> None:
        self._scopes: list[list[ir.Stmt]] = [[]]

    def finish(self) -> ir.Stmt:
        return ir.sequence(self._scopes[0])

    def emit(self, statement: ir.Stmt) -> None:
        self._scopes[-1].append(statement)

    def let(self, name: str, value: ir.Expr) -> ir.Expr:
        value = count(value) if isinstance(value, int | symbolic.Size) else value
        if isinstance(value, tirx.IntImm | Var):
            return value
        self.emit(tirx.Bind(var := Var(name, ir.dtype_of(value)), value))
        return var

    def local(self, name: str, length: int, dtype: str) -> ir.Buffer:
        self.emit(tirx.AllocBuffer(buffer := registers(name, length, dtype)))
        return buffer

    def store(self, buffer: ir.Buffer, at: Any, value: ir.Expr) -> None:
        indices = at if isinstance(at, list) else [at]
        self.emit(tirx.BufferStore(buffer, ir.cast(ir.element_type(buffer), value), indices))

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        def guarded(body: ir.Stmt) -> ir.Stmt:
            is_sure = condition is True or ir.is_constant(condition, 1)
            return body if is_sure else tirx.IfThenElse(condition, body, None)

        with self.scope(guarded):
            yield

    @contextmanager
    def loop(self, name: str, extent: Any, unrolled: bool = False) -> Iterator[ir.Expr]:
        if isinstance(extent, int) and extent == 1:
            yield count(0)
            return
        extent = count(extent) if isinstance(extent, int | symbolic.Size) else extent
        var, zero = Var(name, ir.dtype_of(extent)), ir.constant_like(extent, 0)
        kind = tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL
        notes = None if unrolled else {"disable_unroll": True}
        with self.scope(lambda body: tirx.For(var, zero, extent, kind, body, annotations=notes)):
            yield var

    def unrolled(self, name: str, extent: int) -> Any:
        return self.loop(name, extent, unrolled=True)

    def repeat(self, condition: ir.Expr) -> Any:
        return self.scope(lambda body: tirx.While(condition, body))

    @contextmanager
    def scope(self, wrap: Callable[[ir.Stmt], ir.Stmt]) -> Iterator[None]:
        self._scopes.append([])
        yield
        self.emit(wrap(ir.sequence(self._scopes.pop())))


class Array(NamedTuple):
    """Part of a flat buffer."""

    buffer: ir.Buffer
    start: int = 0

    def at(self, index: ir.Expr) -> ir.Expr:
        return self.buffer[index + self.start]


class Writer(Statements):
    """The kernels of one nest, and the workspace between them."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.hardware, self._emitter = hardware, Emitter(hardware)
        self.workspace: list[ir.Buffer] = []

    def finish(self) -> ir.Stmt:
        return ir.sequence([*self._emitter.declarations(), super().finish()])

    def scratch(self, name: str, length: int, dtype: str) -> ir.Buffer:
        self.workspace.append(ir.new_buffer(name, [length], dtype))
        return self.workspace[-1]

    def view(self, buffer: ir.Buffer) -> ir.Buffer:
        """Kernels reach global memory only through these."""
        return self._emitter.view(buffer)

    def variable(self, name: str, extent: int) -> Var:
        return self._emitter.variable(name, extent)

    def simplify(self, expr: ir.Expr) -> ir.Expr:
        return self._emitter.simplify(expr)

    def flat(self, value: ir.Expr) -> ir.Expr:
        """With each load made through a view."""

        def flattened(load: TensorLoad) -> ir.Expr:
            if load.source.scope() != "global" or load.source in set(self._emitter.views.values()):
                return load
            offset = flat_source(load.source, load.indices)
            if offset is None:
                offset = ir.flat_offset(load.source, load.indices)
            offset = ir.narrow_indices(ir.cast("int32", offset), self._emitter.analyzer)
            return self.view(load.source)[self.simplify(offset)]

        return ir.rewrite(value, TensorLoad, flattened)

    @contextmanager
    def kernel(self, blocks: int, threads: int) -> Iterator[tuple[Var, Var]]:
        """Gives the block's number and the thread's."""
        block, thread = self.variable("block", blocks), self.variable("thread", threads)
        self._arena = arena = Arena("shared.dyn", self.hardware.vector_bytes)

        def launched(body: ir.Stmt) -> ir.Stmt:
            arena.check(self.hardware)
            body = ir.sequence([*([arena.allocate()] if arena.bytes else []), body])
            return launch_grid((block, blocks), (thread, threads), body, cluster=1)

        with self.scope(launched):
            yield block, thread

    @contextmanager
    def each(self, threads: int) -> Iterator[ir.Expr]:
        """A kernel of so many independent threads. Gives the thread's number among them."""
        is_few = symbolic.sampled(threads) < THREADS * self.hardware.cores
        size = THREADS // 4 if is_few else THREADS
        with self.kernel(-(-threads // size), size) as (block, thread):
            number = self.let("number", block * size + thread)
            with self.when(threads % size == 0 or number < count(threads)):
                yield number

    def shared(self, length: int, dtype: str) -> Array:
        tile = self._arena.reserve(dtype, TileMemory(1, length, dtypes.size(dtype), length))
        return Array(tile.buffer, tile.start)

    def load_run(self, value: ir.Expr, var: Var, extent: int, run: ir.Expr, width: int) -> Lanes:
        """A flat value where `var` goes through one of its runs. Loads that can be vectors are."""
        runs = Runs(self._emitter.analyzer, extent, width)
        value = ir.substitute(value, {var: runs.position})
        staged: list[tuple[ir.Expr, ir.Expr]] = []
        for load in unconditional_loads([value]) if width > 1 else ():
            piece = min(width, self._emitter.longest_vector(dtype := ir.dtype_of(load)))
            start = runs.start(load.indices[0]) if piece > 1 else None
            if start is not None and runs.alignment(start) % piece == 0:
                held, first = (
                    self.local("held", width, dtype),
                    ir.substitute(start, {runs.run: run}),
                )
                for at in range(0, width, piece):
                    self.emit(self._emitter.move(held, at, load.source, first + at, piece))
                staged.append((load, held[runs.step]))

        def replaced(load: TensorLoad) -> ir.Expr:
            return next((held for each, held in staged if ir.same(each, load)), load)

        value = ir.rewrite(value, TensorLoad, replaced)
        return lambda step: ir.substitute(value, {runs.run: run, runs.step: step})

    def store_run(self, view: ir.Buffer, start: ir.Expr, width: int, values: Lanes) -> None:
        """The start must be a multiple of the width."""
        if width == 1:
            self.store(view, start, values(count(0)))
            return
        held = self.local("result", width, dtype := ir.element_type(view))
        with self.unrolled("step", width) as step:
            self.store(held, step, values(step))
        piece = min(width, self._emitter.longest_vector(dtype))
        for at in range(0, width, piece):
            self.emit(self._emitter.move(view, start + at, held, at, piece))

    def fill(self, buffer: ir.Buffer, var: Var, value: ir.Expr) -> None:
        """A kernel that stores a flat value of each element's offset, which is `var`."""
        size, longest = prod(ir.shape_of(buffer)), self._emitter.longest_vector(str(buffer.dtype))
        width = next(n for n in (8, 4, 2, 1) if n <= longest and size % n == 0)
        with self.each(size // width) as run:
            values = self.load_run(value, var, size, run, width)
            self.store_run(self.view(buffer), run * width, width, values)

    def across(self, value: ir.Expr, distance: ir.Expr) -> ir.Expr:
        """The value of the lane whose number differs in these bits."""
        return self.let("theirs", from_lane_across(value, distance, self.hardware.lanes))


def count(number: int | symbolic.Size) -> ir.Expr:
    return ir.cast("int32", number)
