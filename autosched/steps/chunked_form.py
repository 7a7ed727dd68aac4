"""The chunked form of a recurrence on a matrix, as operations on tiles.

With d(j, i) for the product of the decays after step j up to step i, and S for the state that a
chunk of n steps begins with:

    sum[i] = query[i] * d(-1, i) @ S + the sum over j <= i of query[i] * d(j, i) @ key[j] * value[j]
    S      = d(-1, n - 1) * S + the sum over j of outer(key[j] * d(j, n - 1), value[j])

Every d is a running product. Nothing is divided and no logarithm is taken, so a decay may be as
strong as it likes, or zero.
"""

from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.matrices import Matrix, MatrixRecurrence, Query
from autosched.analysis.recurrence import When
from autosched.steps.chunk_tiles import ChunkTiles, Element, Tiles, put
from autosched.steps.editing import loop
from autosched.steps.tile_program import REGISTERS
from autosched.tir import dtypes, ir


class ChunkedForm:
    def __init__(self, found: MatrixRecurrence, tiles: Tiles, make: ChunkTiles) -> None:
        self._found, self._tiles, self._make = found, tiles, make
        self._one, self._zero = (tirx.const(x, tiles.sum_type) for x in (1, 0))
        self.states = [make.like_state("state") for _ in found.matrices]

    def start_of(self, matrix: Matrix, r: Var, c: Var) -> ir.Expr:
        return self._make.or_else(matrix.start, {self._found.channel: r, self._found.column: c}, 0)

    def store_sums(self) -> None:
        found = self._found
        sums = [(each, self._sums(each)) for each in found.queries]
        for output in (x for x in found.outputs if x.when is When.EVERY):
            self._make.store(output, found.step, {x.sum: (x.scale, tile) for x, tile in sums})

    def store_states(self, condition: ir.Expr) -> None:
        found = self._found
        states = {x.new: (self._one, y) for x, y in zip(found.matrices, self.states, strict=True)}
        for output in (x for x in found.outputs if x.when is When.LAST):
            self._make.store(
                output._replace(guard=ir.every([condition, output.guard])), found.channel, states
            )

    def advance(self, matrix: Matrix, state: ir.Buffer) -> None:
        """Over one chunk."""
        found, decay = self._found, matrix.decay
        if decay is None:
            keys, values = (
                self._make.factor(matrix.key, found.channel),
                self._make.factor(matrix.value, found.column),
            )
        elif self._is_by_channel(decay):
            keys, values = (
                self._decayed_keys(matrix)[0],
                self._make.factor(matrix.value, found.column),
            )
        else:
            between, n = self._products(decay), self._tiles.chunk
            keys = self._make.factor(matrix.key, found.channel)
            values = self._make.once(
                ["values", decay, matrix.value],
                lambda: self._make.assign(
                    self._make.factor_tile("decayed", n, self._tiles.columns),
                    lambda i, c: (
                        self._make.element(matrix.value, found.column, i, c) * between(i, n - 1)
                    ),
                ),
            )
        self.decay(matrix, state)
        self._make.dot(state, lambda r, k: keys[k, r], lambda c, k: values[k, c], self._tiles.chunk)

    def decay(self, matrix: Matrix, tile: ir.Buffer) -> None:
        """By all of a chunk's steps."""
        if (decay := matrix.decay) is None:
            return
        if self._is_by_channel(decay):
            _, whole = self._decayed_keys(matrix)
            self._make.assign(tile, lambda r, c: tile[r, c] * whole[0, r])
        else:
            between, n = self._products(decay), self._tiles.chunk
            self._make.assign(tile, lambda r, c: tile[r, c] * between(-1, n - 1))

    def _sums(self, query: Query) -> ir.Buffer:
        found, tiles, matrix = self._found, self._tiles, self._found.matrices[query.matrix]
        state, n, decay = self.states[query.matrix], tiles.chunk, matrix.decay
        rounded = self._make.once(
            ["state", state],
            lambda: self._make.assign(
                self._make.factor_tile("carried", *ir.shape_of(state)), lambda r, c: state[r, c]
            ),
        )
        by_channel = decay is not None and self._is_by_channel(decay)
        queries = (
            self._decayed_queries(query, decay)
            if by_channel
            else self._make.factor(query.query, found.channel)
        )
        weights, values = (
            self._weights(query, matrix),
            self._make.factor(matrix.value, found.column),
        )
        sums = self._make.zeros("sums", n, tiles.columns)
        self._make.dot(sums, lambda i, k: queries[i, k], lambda c, k: rounded[k, c], tiles.channels)
        if decay is not None and not by_channel:
            between = self._products(decay)
            self._make.assign(sums, lambda i, c: sums[i, c] * between(-1, i - int(query.is_strict)))
        self._make.dot(sums, lambda i, k: weights[i, k], lambda c, k: values[k, c], n)
        return sums

    def _weights(self, query: Query, matrix: Matrix) -> ir.Buffer:
        """What each step's sum takes of each step's value."""
        n, decay, own = self._tiles.chunk, matrix.decay, int(not query.is_strict)

        def make() -> ir.Buffer:
            queries, keys = (
                self._make.factor(x, self._found.channel) for x in (query.query, matrix.key)
            )
            scores = self._make.scores(queries, keys)
            between = None if decay is None or self._is_by_channel(decay) else self._products(decay)
            if decay is not None and between is None:
                self._decay_scores(scores, query, matrix)
            return self._make.assign(
                self._make.factor_tile("weights", n, n),
                lambda i, j: tirx.Select(
                    j < i + own,
                    scores[i, j] if between is None else scores[i, j] * between(j, i + own - 1),
                    self._zero,
                ),
            )

        return self._make.once(["weights", query.query, matrix.key, decay, own], make)

    def _decay_scores(self, scores: ir.Buffer, query: Query, matrix: Matrix) -> None:
        """A channel's decay lies inside the sum over channels. But two steps are always in the two
        halves of some aligned run, and d(j, i) = d(j, middle) * d(middle, i). So each length of run
        is one product: the later halves hold decayed queries, and the earlier ones decayed keys."""
        n, channels, decays = self._tiles.chunk, self._tiles.channels, self._decays(matrix.decay)
        for half in (1 << bit for bit in range(n.bit_length() - 1)):
            # Wide factors take turns in one tile, which costs barriers but leaves room for them.
            if half == 1 or dtypes.size(self._tiles.factor_type) < 4:
                halves = self._make.factor_tile("halves", n, channels)

            def fill(run: Var, r: Var, half: int = half, halves: ir.Buffer = halves) -> ir.Stmt:
                middle = run * (2 * half) + half
                later = self._running(
                    halves, query.query, decays, r, half, middle, 1, query.is_strict
                )
                earlier = self._running(halves, matrix.key, decays, r, half, middle - 1, -1, True)
                return ir.sequence([*later[0], *earlier[0]])

            self._make.each((n // (2 * half), channels), fill)
            across = self._make.scores(halves, halves)

            def merged(i: Var, j: Var, half: int = half, across: ir.Buffer = across) -> ir.Expr:
                is_here = tirx.EQ(i // (2 * half) * 2, j // half) & tirx.EQ(i // half % 2, 1)
                return tirx.Select(is_here, across[i, j], scores[i, j])

            self._make.assign(scores, merged)

    def _decayed_queries(self, query: Query, decay: ir.Expr) -> ir.Buffer:
        def make() -> ir.Buffer:
            n, channels, decays = self._tiles.chunk, self._tiles.channels, self._decays(decay)
            tile = self._make.factor_tile("queries", n, channels)
            self._make.each(
                (1, channels),
                lambda _, r: ir.sequence(
                    self._running(tile, query.query, decays, r, n, 0, 1, query.is_strict)[0]
                ),
            )
            return tile

        return self._make.once(["queries", decay, query.query, query.is_strict], make)

    def _decayed_keys(self, matrix: Matrix) -> tuple[ir.Buffer, ir.Buffer]:
        """And each channel's decay over the whole chunk."""

        def make() -> tuple[ir.Buffer, ir.Buffer]:
            n, channels, decays = (
                self._tiles.chunk,
                self._tiles.channels,
                self._decays(matrix.decay),
            )
            tile, whole = (
                self._make.factor_tile("keys", n, channels),
                self._make.tile("whole", 1, channels),
            )

            def fill(_: Var, r: Var) -> ir.Stmt:
                body, product = self._running(tile, matrix.key, decays, r, n, n - 1, -1, True)
                return ir.sequence([*body, put(whole, 0, r, product)])

            self._make.each((1, channels), fill)
            return tile, whole

        return self._make.once(["keys", matrix.decay, matrix.key], make)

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
        product, turn = self._make.tile("product", 1, scope=REGISTERS), Var("u", "int32")
        i, factor = first + direction * turn, self._make.factor(value, self._found.channel)
        step = [
            tirx.BufferStore(product, product[0] * decays[i, r], [0]),
            put(tile, i, r, ir.cast(self._tiles.sum_type, factor[i, r]) * product[0]),
        ]
        steps = loop(turn, count, ir.sequence(step[:: -1 if is_exclusive else 1]))
        return [tirx.BufferStore(product, self._one, [0]), steps], product[0]

    def _products(self, decay: ir.Expr) -> Element:
        """d(j, i) of a decay that all channels share. Both steps count from -1."""
        n = self._tiles.chunk

        def make() -> ir.Buffer:
            # The spare first column keeps pairs of columns aligned.
            decays, table = self._decays(decay), self._make.tile("products", n + 1, n + 2)

            def fill(_: Var, first: Var) -> ir.Stmt:
                product, i = self._make.tile("product", 1, scope=REGISTERS), Var("u", "int32")
                longer = tirx.Select(i >= first, product[0] * decays[0, i], product[0])
                step = [
                    tirx.BufferStore(product, longer, [0]),
                    put(table, i + 1, first + 1, product[0]),
                ]
                start = [
                    tirx.BufferStore(product, self._one, [0]),
                    put(table, 0, first + 1, self._one),
                ]
                return ir.sequence([*start, loop(i, n, ir.sequence(step))])

            self._make.each((1, n + 1), fill)
            return table

        table = self._make.once(["products", decay], make)
        return lambda j, i: table[i + 1, j + 2]

    def _decays(self, decay: ir.Expr) -> ir.Buffer:
        step, channel, n = self._found.step, self._found.channel, self._tiles.chunk

        def make() -> ir.Buffer:
            if not self._is_by_channel(decay):
                return self._make.assign(
                    self._make.tile("decays", 1, n),
                    lambda _, i: self._make.or_else(decay, {step: i}, 1),
                )
            tile = self._make.tile("decays", n, self._tiles.channels)
            return self._make.assign(
                tile, lambda i, r: self._make.or_else(decay, {step: i, channel: r}, 1)
            )

        return self._make.once(["decays", decay], make)

    def _is_by_channel(self, decay: ir.Expr) -> bool:
        return self._found.channel.var in ir.variables(decay)
