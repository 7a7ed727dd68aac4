"""Evaluating an epilogue block on runs of sums."""

from collections.abc import Callable, Mapping, Sequence

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.runs import Place, RunCode
from autosched.lowering.tiles.storage import Tile
from autosched.tir import ir, symbolic

Registers = Callable[[ir.Buffer], ir.Stmt]
"""Empties the registers of one run."""
Fetch = Callable[[ir.Buffer, ir.Buffer], ir.Stmt]
"""Takes an accumulator, and fills the registers of one run from it."""


def guard_and_stores(body: ir.Stmt) -> tuple[ir.Expr, list[ir.Stmt]]:
    if isinstance(body, tirx.IfThenElse):
        return body.condition, tirx.stmt_list(body.then_case)
    return ir.every([]), tirx.stmt_list(body)


def in_turn(move: TileOp, number: ir.Expr, down: int, across: int) -> tuple[ir.Expr, ir.Expr]:
    """The place of one of so many pieces of an accumulator, in the order in which they leave.

    The compiler keeps what it has loaded for a column until its last row has left. Several such
    inputs would not fit in registers for a whole row of pieces, so those then leave by columns.
    """
    row, column = (axis.var for axis in move.axes[-2:])
    inputs = {x.source for x in ir.loads(move.body) if {row, column} & ir.variables(x) == {column}}
    if len(inputs) > 1:
        return number % down, number // down
    return number // across, number % across


class Epilogue:
    """The epilogue block, for runs of a given width."""

    def __init__(
        self,
        emitter: Emitter,
        move: TileOp,
        width: int,
        sums: Sequence[ir.Buffer],
        totals: Sequence[ir.Buffer] = (),
    ) -> None:
        """It may read the accumulators `sums`, and the results of reductions."""
        read = ir.variables(move.body)
        self.emitter, self.width, self.sums = emitter, width, [x for x in sums if x in read]
        self._code = RunCode(emitter, move, width, *sums, *totals)
        self._condition, self._stores = guard_and_stores(self._code.body)

    def run(
        self,
        row: ir.Expr,
        column: ir.Expr,
        fetch: Fetch,
        put: Registers | None = None,
        totals: Mapping[ir.Buffer, ir.Expr] | None = None,
    ) -> ir.Stmt:
        """The run that starts at a place in the block's tile.

        `fetch` gets its sums. `put` takes its results instead of their store; past the edge of the
        output it may be given rubbish, or not be called.
        """
        emitter, code = self.emitter, self._code
        place = code.at(emitter.simplify(row), emitter.simplify(column // self.width))
        held = {x: registers("run", self.width, ir.element_type(x)) for x in self.sums}
        known = {x: each[code.runs.step] for x, each in held.items()} | dict(totals or {})

        def from_registers(load: TensorLoad) -> ir.Expr:
            return known.get(load.source, load)

        stores = [ir.rewrite(store, TensorLoad, from_registers) for store in self._stores]
        fetched = [x for pair in held.items() for x in (tirx.AllocBuffer(pair[1]), fetch(*pair))]
        condition = code.runs.uniform(self._condition)
        if condition is None:
            assert put is None
            body = self._one_by_one(place, stores)
            whole = None if emitter.hardware.is_gpu else code.runs.throughout(self._condition)
            if whole is not None:
                body = emitter.when(place(whole), self._at_once(place, stores, None), body)
            return ir.sequence([*fetched, body])
        reads = [x for x in ir.loads([s.value for s in stores]) if x.source.scope() != "local"]
        guard = place(condition) if reads or put is None else True
        if guard is not True and len(ir.conjuncts(guard)) > 2:
            guard = ir.without_branches(guard)
        if reads and not ir.is_constant(guard, 1) and self._may_read_anywhere(stores, reads):
            return ir.sequence([*fetched, self._at_once(place, stores, put, guard)])
        return ir.sequence([*fetched, emitter.when(guard, self._at_once(place, stores, put))])

    def run_from(
        self,
        tiles: Mapping[ir.Buffer, Tile],
        slot: ir.Expr,
        at: tuple[ir.Expr, ir.Expr],
        corner: tuple[ir.Expr, ir.Expr],
    ) -> ir.Stmt:
        """The run at a place in tiles of sums, which themselves lie at `corner` in the block's."""

        def fetch(sums: ir.Buffer, held: ir.Buffer) -> ir.Stmt:
            tile = tiles[sums]
            length = min(self.width, self.emitter.longest_vector(ir.element_type(sums)))
            return ir.sequence(
                self.emitter.move(held, n, tile.buffer, tile.offset(slot, at[0], at[1] + n), length)
                for n in range(0, self.width, length)
            )

        return self.run(corner[0] + at[0], corner[1] + at[1], fetch)

    def _may_read_anywhere(self, stores: list[ir.Stmt], reads: list[TensorLoad]) -> bool:
        """Behind a guard of its own, each run's loads would wait for those of the run before.
        Without one they are all in flight at once, which takes registers."""
        has_room = self.emitter.hardware.is_gpu and self.emitter.has_spare_registers
        if not has_room or symbolic.active():
            return False
        code, written = self._code, {store.buffer for store in stores}
        fetchable = code.fetchable([store.value for store in stores])
        return all(
            any(ir.same(load, each) for each in fetchable)
            and load.source not in written
            and not ir.loads(load.indices)
            and code.length(load) <= ir.shape_of(load.source)[0]
            for load in reads
        )

    def _one_by_one(self, place: Place, stores: list[ir.Stmt]) -> ir.Stmt:
        def one_step(step: ir.Expr) -> ir.Stmt:
            def here(expr: ir.Expr) -> ir.Expr:
                return place(ir.substitute(expr, {self._code.runs.step: step}))

            body = (tirx.BufferStore(s.buffer, here(s.value), [here(s.indices[0])]) for s in stores)
            return self.emitter.when(here(self._condition), ir.sequence(body))

        each = self.emitter.unrolled if self.emitter.hardware.is_gpu else self.emitter.rolled
        return each("step", self.width, one_step)

    def _at_once(
        self, place: Place, stores: list[ir.Stmt], put: Registers | None, guard: ir.Expr = None
    ) -> ir.Stmt:
        """A `guard` is for the stores alone."""
        emitter, code = self.emitter, self._code
        results = [registers("result", self.width, ir.element_type(s.buffer)) for s in stores]

        def keep(step: ir.Expr, values: list[ir.Expr]) -> ir.Stmt:
            pairs = zip(results, values, strict=True)
            return ir.sequence(tirx.BufferStore(result, value, [step]) for result, value in pairs)

        body = [
            *map(tirx.AllocBuffer, results),
            code.evaluate(place, [s.value for s in stores], keep, guard),
        ]
        if put is not None:
            return ir.sequence([*body, *map(put, results)])
        moves = []
        for store, result in zip(stores, results, strict=True):
            stretch = code.stretch(store.buffer, store)
            length = stretch.vector if stretch else 1
            for n in range(0, self.width, length):
                offset = ir.substitute(store.indices[0], {code.runs.step: n})
                offset = stretch.start + n if stretch else offset
                moves.append(emitter.move(store.buffer, place(offset), result, n, length))
        return ir.sequence(
            [*body, emitter.when(True if guard is None else guard, ir.sequence(moves))]
        )
