"""The tiles of one chunk of a recurrence: where they lie, how they are loaded, and their edges."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.access import unconditional_loads
from autosched.analysis.matrices import MatrixRecurrence
from autosched.analysis.recurrence import Output, choice
from autosched.steps.tile_program import COPY, DOT, MAP, REGISTERS, SHARED, Operation, operation
from autosched.tir import ir

Made = TypeVar("Made")
Element = Callable[[Any, Any], ir.Expr]


@dataclass(frozen=True)
class Tiles:
    chunk: int
    channels: int
    columns: int
    """Of a block. The channels cover their whole axis."""
    factor_type: str
    sum_type: str


class ChunkTiles:
    """Collects operations. Equal tiles are computed once, so states and sums share their work."""

    def __init__(
        self, found: MatrixRecurrence, tiles: Tiles, corner: Mapping[Var, ir.Expr], ends: int
    ) -> None:
        """`corner` has the first step of the chunk and the first column; `ends` is where the last
        chunk does."""
        self._found, self._tiles, self._corner = found, tiles, corner
        self._lengths = {
            found.step.var: tiles.chunk,
            found.channel.var: tiles.channels,
            found.column.var: tiles.columns,
        }
        self._overhangs = {
            found.step.var: ends != found.step.extent,
            found.channel.var: tiles.channels != found.channel.extent,
            found.column.var: found.column.extent % tiles.columns != 0,
        }
        self._known: dict[Any, Any] = {}
        self._operations: list[Operation] = []
        self.buffers: list[ir.Buffer] = []

    def taken(self) -> list[Operation]:
        """The operations since the last call."""
        operations, self._operations = self._operations, []
        return operations

    def like_state(self, name: str) -> ir.Buffer:
        return self.tile(name, self._tiles.channels, self._tiles.columns, scope=REGISTERS)

    def assign(self, tile: ir.Buffer, value: Element) -> ir.Buffer:
        self.each(ir.shape_of(tile), lambda i, j: put(tile, i, j, value(i, j)))
        return tile

    def filled(self, tile: ir.Buffer, value: int) -> ir.Buffer:
        return self.assign(tile, lambda *_: tirx.const(value, self._tiles.sum_type))

    def each(self, extents: Any, body: Callable[[Any, Any], ir.Stmt]) -> None:
        self._operations.append(operation(MAP, extents, body))

    def scores(self, queries: ir.Buffer, keys: ir.Buffer) -> ir.Buffer:
        scores = self.zeros("scores", self._tiles.chunk, self._tiles.chunk)
        self.dot(scores, lambda i, k: queries[i, k], lambda j, k: keys[j, k], self._tiles.channels)
        return scores

    def factor(self, value: ir.Expr, along: Axis) -> ir.Buffer:
        """A tile of steps by an axis that a product can read."""

        def make() -> ir.Buffer:
            load = value.value if isinstance(value, tirx.Cast) else value
            is_ready = isinstance(load, TensorLoad) and ir.dtype_of(load) == self._tiles.factor_type
            if is_ready and {self._found.step.var, along.var} <= ir.variables(load):
                return self._copied(load)[0]
            tile = self.factor_tile("factor", self._tiles.chunk, self._lengths[along.var])
            return self.assign(tile, lambda i, j: self.element(value, along, i, j))

        return self.once(["factor", value, along.var], make)

    def element(self, value: ir.Expr, along: Axis, i: Var, j: Var) -> ir.Expr:
        return self.or_else(value, {self._found.step: i, along: j}, 0)

    def or_else(self, value: ir.Expr, at: dict[Axis, Var], beyond: int) -> ir.Expr:
        inside, placed = self._inside(at), ir.cast(self._tiles.sum_type, self._placed(value, at))
        padding = tirx.const(beyond, self._tiles.sum_type)
        return placed if ir.is_constant(inside, 1) else choice(inside, placed, padding)

    def _placed(self, root: Any, at: dict[Axis, Var]) -> Any:
        """At an element of a tile. What it loads for each step comes from a copy."""
        own = {axis.var: var for axis, var in at.items()}
        stepped = [
            x for x in unconditional_loads([root]) if self._found.step.var in ir.variables(x)
        ]

        def visit(load: TensorLoad, mutator: Any) -> ir.Expr:
            if not any(ir.same(load, each) for each in stepped):
                return mutator.default_mutate(load)
            tile, axes = self._copied(load)
            return tile[tuple(0 if axis is None else own[axis.var] for axis in axes)]

        return ir.substitute(
            tvm_ffi.structural_mutate(root, (TensorLoad, visit)), self._positions(at)
        )

    def _copied(self, load: TensorLoad) -> tuple[ir.Buffer, list[Any]]:
        """The tile, and its axes."""
        found, used = self._found, ir.variables(load)
        along = [axis for axis in (found.channel, found.column) if axis.var in used]
        axes: list[Any] = [found.step, *along] if along else [None, found.step]

        def make() -> ir.Buffer:
            extents = [1 if axis is None else self._lengths[axis.var] for axis in axes]
            tile = self.tile(load.source.name, *extents, dtype=ir.dtype_of(load))

            def copy(*places: Var) -> ir.Stmt:
                at = {axis: var for axis, var in zip(axes, places, strict=True) if axis is not None}
                inside, value = self._inside(at), ir.substitute(load, self._positions(at))
                if not ir.is_constant(inside, 1):
                    value = choice(inside, value, tirx.const(0, ir.dtype_of(load)))
                return tirx.BufferStore(tile, value, list(places))

            self._operations.append(operation(COPY, extents, copy))
            return tile

        return self.once(["copy", load], make), axes

    def store(
        self, output: Output, rows: Axis, results: dict[Var, tuple[ir.Expr, ir.Buffer]]
    ) -> None:
        found, (_, guard, store) = self._found, output
        indexed = ir.variables(list(store.indices))
        # An axis that a result lacks only repeats it.
        once = [x.var < 1 for x in (*found.batch, found.column, rows) if x.var not in indexed]

        def body(i: Var, c: Var) -> ir.Stmt:
            at = {rows: i, found.column: c}
            values = {
                var: tile[i, c]
                if ir.is_constant(scale, 1)
                else tile[i, c] * ir.cast(self._tiles.sum_type, scale)
                for var, (scale, tile) in results.items()
            }
            value, tests = ir.substitute([store.value, ir.every([*once, guard])], values)
            is_sure = ir.is_constant(guard, 1)
            value = (
                self._placed(value, at) if is_sure else ir.substitute(value, self._positions(at))
            )
            indices, tests = ir.substitute([store.indices, tests], self._positions(at))
            stored, tests = (
                tirx.BufferStore(store.buffer, value, indices),
                ir.every([self._inside(at), tests]),
            )
            return stored if ir.is_constant(tests, 1) else tirx.IfThenElse(tests, stored, None)

        self.each((self._lengths[rows.var], self._tiles.columns), body)

    def _positions(self, at: dict[Axis, Var]) -> dict[Var, ir.Expr]:
        return {axis.var: self._corner.get(axis.var, 0) + var for axis, var in at.items()}

    def _inside(self, at: dict[Axis, Var]) -> ir.Expr:
        positions = self._positions(at)
        return ir.every(positions[x.var] < x.extent for x in at if self._overhangs[x.var])

    def dot(self, sums: ir.Buffer, a: Element, b: Element, depth: int) -> None:
        def body(i: Var, j: Var, k: Var) -> ir.Stmt:
            left, right = (ir.cast(self._tiles.sum_type, x) for x in (a(i, k), b(j, k)))
            return put(sums, i, j, tirx.Add(sums[i, j], tirx.Mul(left, right)))

        self._operations.append(operation(DOT, (*ir.shape_of(sums), depth), body))

    def zeros(self, name: str, rows: int, columns: int) -> ir.Buffer:
        return self.filled(self.tile(name, rows, columns, scope=REGISTERS), 0)

    def factor_tile(self, name: str, rows: int, columns: int) -> ir.Buffer:
        return self.tile(name, rows, columns, dtype=self._tiles.factor_type)

    def tile(self, name: str, *shape: int, dtype: str = "", scope: str = SHARED) -> ir.Buffer:
        self.buffers.append(
            ir.new_buffer(f"{name}_tile", shape, dtype or self._tiles.sum_type, scope)
        )
        return self.buffers[-1]

    def once(self, what: list[Any], make: Callable[[], Made]) -> Made:
        if (key := tvm_ffi.StructuralKey(tvm_ffi.convert(what))) not in self._known:
            self._known[key] = make()
        made: Made = self._known[key]
        return made


def put(tile: ir.Buffer, row: Any, column: Any, value: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(tile, ir.cast(ir.element_type(tile), value), [row, column])
