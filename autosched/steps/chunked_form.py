"""The chunked form of a recurrence on a matrix, as operations on tiles.

With d(j, i) for the product of the decays after step j up to step i, and S for the state that a
chunk of n steps begins with:

    sum[i] = query[i] * d(-1, i) @ S + the sum over j <= i of query[i] * d(j, i) @ key[j] * value[j]
    S      = d(-1, n - 1) * S + the sum over j of outer(key[j] * d(j, n - 1), value[j])

Every d is a running product. Nothing is divided and no logarithm is taken, so a decay may be as
strong as it likes, or zero.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.analysis.access import unconditional_loads
from autosched.analysis.matrices import Matrix, MatrixRecurrence, Query
from autosched.analysis.recurrence import Output, When, choice
from autosched.steps.editing import loop
from autosched.steps.tile_program import COPY, DOT, MAP, REGISTERS, SHARED, Operation, operation
from autosched.tir import ir

Element = Callable[[Any, Any], ir.Expr]


@dataclass(frozen=True)
class Tiles:
    chunk: int
    channels: int
    columns: int
    """Of a block. The channels cover their whole axis."""
    factor_type: str
    sum_type: str


class ChunkedForm:
    """Equal tiles are computed once, so states and sums share what they can."""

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
        self._one, self._zero = (tirx.const(x, tiles.sum_type) for x in (1, 0))
        self.states = [self.like_state("state") for _ in found.matrices]

    def taken(self) -> list[Operation]:
        """The operations since the last call."""
        operations, self._operations = self._operations, []
        return operations

    def like_state(self, name: str) -> ir.Buffer:
        return self._tile(name, self._tiles.channels, self._tiles.columns, scope=REGISTERS)

    def assign(self, tile: ir.Buffer, value: Element) -> ir.Buffer:
        self.each(ir.shape_of(tile), lambda i, j: _put(tile, i, j, value(i, j)))
        return tile

    def filled(self, tile: ir.Buffer, value: int) -> ir.Buffer:
        return self.assign(tile, lambda *_: tirx.const(value, self._tiles.sum_type))

    def each(self, extents: Any, body: Callable[[Any, Any], ir.Stmt]) -> None:
        self._operations.append(operation(MAP, extents, body))

    def start_of(self, matrix: Matrix, r: Var, c: Var) -> ir.Expr:
        return self._or_else(matrix.start, {self._found.channel: r, self._found.column: c}, 0)

    def store_sums(self) -> None:
        found = self._found
        sums = [(each, self._sums(each)) for each in found.queries]
        for output in (x for x in found.outputs if x.when is When.EVERY):
            self._store(output, found.step, {x.sum: (x.scale, tile) for x, tile in sums})

    def store_states(self, condition: ir.Expr) -> None:
        found = self._found
        states = {x.new: (self._one, y) for x, y in zip(found.matrices, self.states, strict=True)}
        for output in (x for x in found.outputs if x.when is When.LAST):
            self._store(
                output._replace(guard=ir.every([condition, output.guard])), found.channel, states
            )

    def advance(self, matrix: Matrix, state: ir.Buffer) -> None:
        """Over one chunk."""
        found, decay = self._found, matrix.decay
        if decay is None:
            keys, values = (
                self._factor(matrix.key, found.channel),
                self._factor(matrix.value, found.column),
            )
        elif self._is_by_channel(decay):
            keys, values = self._decayed_keys(matrix), self._factor(matrix.value, found.column)
        else:
            between, n = self._products(decay), self._tiles.chunk
            keys = self._factor(matrix.key, found.channel)
            values = self._once(
                ["values", decay, matrix.value],
                lambda: self.assign(
                    self._factor_tile("decayed", n, self._tiles.columns),
                    lambda i, c: (
                        self._element(matrix.value, found.column, i, c) * between(i, n - 1)
                    ),
                ),
            )
        self.decay(matrix, state)
        self._dot(state, lambda r, k: keys[k, r], lambda c, k: values[k, c], self._tiles.chunk)

    def decay(self, matrix: Matrix, tile: ir.Buffer) -> None:
        """By all of a chunk's steps."""
        if (decay := matrix.decay) is None:
            return
        if self._is_by_channel(decay):
            self._decayed_keys(matrix)
            whole = self._known[_key(["whole", decay, matrix.key])]
            self.assign(tile, lambda r, c: tile[r, c] * whole[0, r])
        else:
            between, n = self._products(decay), self._tiles.chunk
            self.assign(tile, lambda r, c: tile[r, c] * between(-1, n - 1))

    def _sums(self, query: Query) -> ir.Buffer:
        found, tiles, matrix = self._found, self._tiles, self._found.matrices[query.matrix]
        state, n, decay = self.states[query.matrix], tiles.chunk, matrix.decay
        rounded = self._once(
            ["state", state],
            lambda: self.assign(
                self._factor_tile("carried", *ir.shape_of(state)), lambda r, c: state[r, c]
            ),
        )
        by_channel = decay is not None and self._is_by_channel(decay)
        queries = (
            self._decayed_queries(query, decay)
            if by_channel
            else self._factor(query.query, found.channel)
        )
        weights, values = self._weights(query, matrix), self._factor(matrix.value, found.column)
        sums = self._zeros("sums", n, tiles.columns)
        self._dot(sums, lambda i, k: queries[i, k], lambda c, k: rounded[k, c], tiles.channels)
        if decay is not None and not by_channel:
            between = self._products(decay)
            self.assign(sums, lambda i, c: sums[i, c] * between(-1, i - int(query.is_strict)))
        self._dot(sums, lambda i, k: weights[i, k], lambda c, k: values[k, c], n)
        return sums

    def _weights(self, query: Query, matrix: Matrix) -> ir.Buffer:
        """What each step's sum takes of each step's value."""
        n, decay, own = self._tiles.chunk, matrix.decay, int(not query.is_strict)

        def make() -> ir.Buffer:
            queries, keys = (
                self._factor(x, self._found.channel) for x in (query.query, matrix.key)
            )
            scores = self._scores(queries, keys)
            between = None if decay is None or self._is_by_channel(decay) else self._products(decay)
            if decay is not None and between is None:
                self._decay_scores(scores, query, matrix)
            return self.assign(
                self._factor_tile("weights", n, n),
                lambda i, j: tirx.Select(
                    j < i + own,
                    scores[i, j] if between is None else scores[i, j] * between(j, i + own - 1),
                    self._zero,
                ),
            )

        return self._once(["weights", query.query, matrix.key, decay, own], make)

    def _decay_scores(self, scores: ir.Buffer, query: Query, matrix: Matrix) -> None:
        """A channel's decay lies inside the sum over channels. But two steps are always in the two
        halves of some aligned run, and d(j, i) = d(j, middle) * d(middle, i). So each length of run
        is one product: the later halves hold decayed queries, and the earlier ones decayed keys."""
        n, channels, decays = self._tiles.chunk, self._tiles.channels, self._decays(matrix.decay)
        for half in (1 << bit for bit in range(n.bit_length() - 1)):
            halves = self._factor_tile("halves", n, channels)

            def fill(run: Var, r: Var, half: int = half, halves: ir.Buffer = halves) -> ir.Stmt:
                middle = run * (2 * half) + half
                later = self._running(
                    halves, query.query, decays, r, half, middle, 1, query.is_strict
                )
                earlier = self._running(halves, matrix.key, decays, r, half, middle - 1, -1, True)
                return ir.sequence([*later[0], *earlier[0]])

            self.each((n // (2 * half), channels), fill)
            across = self._scores(halves, halves)

            def merged(i: Var, j: Var, half: int = half, across: ir.Buffer = across) -> ir.Expr:
                is_here = tirx.EQ(i // (2 * half) * 2, j // half) & tirx.EQ(i // half % 2, 1)
                return tirx.Select(is_here, across[i, j], scores[i, j])

            self.assign(scores, merged)

    def _decayed_queries(self, query: Query, decay: ir.Expr) -> ir.Buffer:
        def make() -> ir.Buffer:
            n, channels, decays = self._tiles.chunk, self._tiles.channels, self._decays(decay)
            tile = self._factor_tile("queries", n, channels)
            self.each(
                (1, channels),
                lambda _, r: ir.sequence(
                    self._running(tile, query.query, decays, r, n, 0, 1, query.is_strict)[0]
                ),
            )
            return tile

        return self._once(["queries", decay, query.query, query.is_strict], make)

    def _decayed_keys(self, matrix: Matrix) -> ir.Buffer:
        def make() -> ir.Buffer:
            n, channels, decays = (
                self._tiles.chunk,
                self._tiles.channels,
                self._decays(matrix.decay),
            )
            tile, whole = self._factor_tile("keys", n, channels), self._tile("whole", 1, channels)
            self._known[_key(["whole", matrix.decay, matrix.key])] = whole

            def fill(_: Var, r: Var) -> ir.Stmt:
                body, product = self._running(tile, matrix.key, decays, r, n, n - 1, -1, True)
                return ir.sequence([*body, _put(whole, 0, r, product)])

            self.each((1, channels), fill)
            return tile

        return self._once(["keys", matrix.decay, matrix.key], make)

    def _running(
        self,
        tile: ir.Buffer,
        value: ir.Expr,
        decays: ir.Buffer,
        r: Var,
        count: int,
        first: Any,
        direction: int,
        is_exclusive: bool,
    ) -> tuple[list[ir.Stmt], ir.Expr]:
        """Some of a channel's values times the running product of its decays; and the whole one."""
        product, turn = self._tile("product", 1, scope=REGISTERS), Var("u", "int32")
        i, factor = first + direction * turn, self._factor(value, self._found.channel)
        step = [
            tirx.BufferStore(product, product[0] * decays[i, r], [0]),
            _put(tile, i, r, ir.cast(self._tiles.sum_type, factor[i, r]) * product[0]),
        ]
        steps = loop(turn, count, ir.sequence(step[:: -1 if is_exclusive else 1]))
        return [tirx.BufferStore(product, self._one, [0]), steps], product[0]

    def _products(self, decay: ir.Expr) -> Element:
        """d(j, i) of a decay that all channels share. Both steps count from -1."""
        n = self._tiles.chunk

        def make() -> ir.Buffer:
            # The spare first column keeps pairs of columns aligned.
            decays, table = self._decays(decay), self._tile("products", n + 1, n + 2)

            def fill(_: Var, first: Var) -> ir.Stmt:
                product, i = self._tile("product", 1, scope=REGISTERS), Var("u", "int32")
                longer = tirx.Select(i >= first, product[0] * decays[0, i], product[0])
                step = [
                    tirx.BufferStore(product, longer, [0]),
                    _put(table, i + 1, first + 1, product[0]),
                ]
                start = [
                    tirx.BufferStore(product, self._one, [0]),
                    _put(table, 0, first + 1, self._one),
                ]
                return ir.sequence([*start, loop(i, n, ir.sequence(step))])

            self.each((1, n + 1), fill)
            return table

        table = self._once(["products", decay], make)
        return lambda j, i: table[i + 1, j + 2]

    def _decays(self, decay: ir.Expr) -> ir.Buffer:
        step, channel, n = self._found.step, self._found.channel, self._tiles.chunk

        def make() -> ir.Buffer:
            if not self._is_by_channel(decay):
                return self.assign(
                    self._tile("decays", 1, n), lambda _, i: self._or_else(decay, {step: i}, 1)
                )
            tile = self._tile("decays", n, self._tiles.channels)
            return self.assign(tile, lambda i, r: self._or_else(decay, {step: i, channel: r}, 1))

        return self._once(["decays", decay], make)

    def _is_by_channel(self, decay: ir.Expr) -> bool:
        return self._found.channel.var in ir.variables(decay)

    def _scores(self, queries: ir.Buffer, keys: ir.Buffer) -> ir.Buffer:
        scores = self._zeros("scores", self._tiles.chunk, self._tiles.chunk)
        self._dot(scores, lambda i, k: queries[i, k], lambda j, k: keys[j, k], self._tiles.channels)
        return scores

    def _factor(self, value: ir.Expr, along: Axis) -> ir.Buffer:
        """A tile of steps by an axis that a product can read."""

        def make() -> ir.Buffer:
            load = value.value if isinstance(value, tirx.Cast) else value
            is_ready = isinstance(load, TensorLoad) and ir.dtype_of(load) == self._tiles.factor_type
            if is_ready and {self._found.step.var, along.var} <= ir.variables(load):
                return self._copied(load)[0]
            tile = self._factor_tile("factor", self._tiles.chunk, self._lengths[along.var])
            return self.assign(tile, lambda i, j: self._element(value, along, i, j))

        return self._once(["factor", value, along.var], make)

    def _element(self, value: ir.Expr, along: Axis, i: Var, j: Var) -> ir.Expr:
        return self._or_else(value, {self._found.step: i, along: j}, 0)

    def _or_else(self, value: ir.Expr, at: dict[Axis, Var], beyond: int) -> ir.Expr:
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
            tile = self._tile(load.source.name, *extents, dtype=ir.dtype_of(load))

            def copy(*places: Var) -> ir.Stmt:
                at = {axis: var for axis, var in zip(axes, places, strict=True) if axis is not None}
                inside, value = self._inside(at), ir.substitute(load, self._positions(at))
                if not ir.is_constant(inside, 1):
                    value = choice(inside, value, tirx.const(0, ir.dtype_of(load)))
                return tirx.BufferStore(tile, value, list(places))

            self._operations.append(operation(COPY, extents, copy))
            return tile

        return self._once(["copy", load], make), axes

    def _store(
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
            put, tests = (
                tirx.BufferStore(store.buffer, value, indices),
                ir.every([self._inside(at), tests]),
            )
            return put if ir.is_constant(tests, 1) else tirx.IfThenElse(tests, put, None)

        self.each((self._lengths[rows.var], self._tiles.columns), body)

    def _positions(self, at: dict[Axis, Var]) -> dict[Var, ir.Expr]:
        return {axis.var: self._corner.get(axis.var, 0) + var for axis, var in at.items()}

    def _inside(self, at: dict[Axis, Var]) -> ir.Expr:
        positions = self._positions(at)
        return ir.every(positions[x.var] < x.extent for x in at if self._overhangs[x.var])

    def _dot(self, sums: ir.Buffer, a: Element, b: Element, depth: int) -> None:
        def body(i: Var, j: Var, k: Var) -> ir.Stmt:
            left, right = (ir.cast(self._tiles.sum_type, x) for x in (a(i, k), b(j, k)))
            return _put(sums, i, j, tirx.Add(sums[i, j], tirx.Mul(left, right)))

        self._operations.append(operation(DOT, (*ir.shape_of(sums), depth), body))

    def _zeros(self, name: str, rows: int, columns: int) -> ir.Buffer:
        return self.filled(self._tile(name, rows, columns, scope=REGISTERS), 0)

    def _factor_tile(self, name: str, rows: int, columns: int) -> ir.Buffer:
        return self._tile(name, rows, columns, dtype=self._tiles.factor_type)

    def _tile(self, name: str, *shape: int, dtype: str = "", scope: str = SHARED) -> ir.Buffer:
        self.buffers.append(
            ir.new_buffer(f"{name}_tile", shape, dtype or self._tiles.sum_type, scope)
        )
        return self.buffers[-1]

    def _once(self, what: list[Any], make: Callable[[], ir.Buffer]) -> ir.Buffer:
        if (key := _key(what)) not in self._known:
            self._known[key] = make()
        return self._known[key]


def _key(what: list[Any]) -> Any:
    return tvm_ffi.StructuralKey(tvm_ffi.convert(what))


def _put(tile: ir.Buffer, row: Any, column: Any, value: ir.Expr) -> ir.Stmt:
    return tirx.BufferStore(tile, ir.cast(ir.element_type(tile), value), [row, column])
