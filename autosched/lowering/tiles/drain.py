"""Running the epilogue on a block's sums and storing what it gives."""

from collections.abc import Callable

from tvm import tirx
from tvm.ir import TensorLoad

from autosched import ir
from autosched.errors import ScheduleError
from autosched.intrinsics.reading import place_tile, plan_reading
from autosched.intrinsics.records import block_barrier
from autosched.layout import Layout, Spread
from autosched.lowering.tiles.builder import Builder, registers
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.program import Move
from autosched.lowering.tiles.runs import RunCode
from autosched.lowering.tiles.storage import Arena, Tile


class Epilogue:
    """The drain block, for runs of a given width."""

    def __init__(self, builder: Builder, move: Move, sums: ir.Buffer, width: int) -> None:
        self.builder, self.width, self._sums = builder, width, sums
        self._code = RunCode(builder, move, width, sums)
        body = self._code.body
        guarded = isinstance(body, tirx.IfThenElse)
        self._condition = body.condition if guarded else ir.every([])
        self._stores = tirx.stmt_list(body.then_case if guarded else body)

    def run(self, row: ir.Expr, column: ir.Expr, fetch: Callable[[ir.Buffer], ir.Stmt]) -> ir.Stmt:
        """The run that starts at a place in the block's tile; `fetch` gets its sums."""
        builder, code = self.builder, self._code
        place = code.at(builder.simplify(row), builder.simplify(column // self.width))
        held = registers("run", self.width, ir.element_type(self._sums))

        def from_registers(load: TensorLoad) -> ir.Expr:
            return held[code.runs.step] if load.source.same_as(self._sums) else load

        stores = [ir.rewrite(store, TensorLoad, from_registers) for store in self._stores]
        fetched = [tirx.AllocBuffer(held), fetch(held)]
        if (condition := code.runs.uniform(self._condition)) is None:
            return ir.sequence([*fetched, self._one_by_one(place, stores)])
        return ir.sequence([*fetched, builder.when(place(condition), self._at_once(place, stores))])

    def run_from(
        self,
        tile: Tile,
        slot: ir.Expr,
        at: tuple[ir.Expr, ir.Expr],
        corner: tuple[ir.Expr, ir.Expr],
    ) -> ir.Stmt:
        """The run at a place in a tile of sums, which itself lies at `corner` in the block's."""
        length = min(self.width, self.builder.longest_vector(ir.element_type(self._sums)))

        def fetch(held: ir.Buffer) -> ir.Stmt:
            return ir.sequence(
                self.builder.move(held, n, tile.buffer, tile.offset(slot, at[0], at[1] + n), length)
                for n in range(0, self.width, length)
            )

        return self.run(corner[0] + at[0], corner[1] + at[1], fetch)

    def _one_by_one(self, place: Callable[[ir.Expr], ir.Expr], stores: list[ir.Stmt]) -> ir.Stmt:
        def one_step(step: ir.Expr) -> ir.Stmt:
            def here(expr: ir.Expr) -> ir.Expr:
                return place(ir.substitute(expr, {self._code.runs.step: step}))

            body = (tirx.BufferStore(s.buffer, here(s.value), [here(s.indices[0])]) for s in stores)
            return self.builder.when(here(self._condition), ir.sequence(body))

        return self.builder.unrolled("step", self.width, one_step)

    def _at_once(self, place: Callable[[ir.Expr], ir.Expr], stores: list[ir.Stmt]) -> ir.Stmt:
        builder, code = self.builder, self._code
        results = [registers("result", self.width, ir.element_type(s.buffer)) for s in stores]

        def keep(step: ir.Expr, values: list[ir.Expr]) -> ir.Stmt:
            pairs = zip(results, values, strict=True)
            return ir.sequence(tirx.BufferStore(result, value, [step]) for result, value in pairs)

        body = [
            *map(tirx.AllocBuffer, results),
            code.evaluate(place, [s.value for s in stores], keep),
        ]
        for store, result in zip(stores, results, strict=True):
            start, length = code.vectors(store.buffer, store) or (None, 1)
            for n in range(0, self.width, length):
                offset = (
                    ir.substitute(store.indices[0], {code.runs.step: n})
                    if start is None
                    else start + n
                )
                body.append(builder.move(store.buffer, place(offset), result, n, length))
        return ir.sequence(body)


def drain_registers(product: Product, move: Move, lane: ir.Expr) -> ir.Stmt:
    """Each lane stores the elements that it holds."""
    builder, multiply = product.builder, product.multiply
    layout, shape = multiply.intrinsic.c.fragment, multiply.intrinsic.shape
    if not isinstance(layout, Layout):
        raise ScheduleError(f"The sums of {multiply.intrinsic.name} are opaque and must be staged.")
    epilogue = Epilogue(builder, move, multiply.sums, layout.run_length(move.width))
    down, across = layout(lane)

    def one_fragment(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
        row, column = product.corner[0] + i * shape[0], product.corner[1] + j * shape[1]
        sums = product.sums(i, j)

        def gather(values: tuple[int, ...]) -> Callable[[ir.Buffer], ir.Stmt]:
            return lambda held: ir.sequence(
                tirx.BufferStore(held, sums[value], [n]) for n, value in enumerate(values)
            )

        return ir.sequence(
            epilogue.run(row + down + start[0], column + across + start[1], gather(values))
            for start, values in layout.runs(epilogue.width)
        )

    return product.each_sum(one_fragment)


def drain_staged(
    product: Product, move: Move, arena: Arena, group: ir.Expr, lane: ir.Expr
) -> ir.Stmt:
    """Each group regroups its sums in fast memory, a row of fragments at a time, into wide runs."""
    builder, multiply = product.builder, product.multiply
    intrinsic, (rows, columns) = multiply.intrinsic, multiply.repeats
    epilogue = Epilogue(builder, move, multiply.sums, move.width)
    spread = Spread(intrinsic.shape[0], multiply.strip(1), move.width, intrinsic.lanes)
    reading = plan_reading(intrinsic.c, False, 1, builder.hardware.vector_bytes)
    arena.release()
    slots = multiply.groups[0] * multiply.groups[1]
    tile = arena.reserve(intrinsic.c.dtype, place_tile(intrinsic.c, reading, spread), slots)
    port = FragmentPort(builder, intrinsic.c, reading, tile, lane)

    def one_row(i: ir.Expr) -> ir.Stmt:
        corner = product.corner[0] + i * intrinsic.shape[0], product.corner[1]

        def one_pass(turn: ir.Expr) -> ir.Stmt:
            row, run = spread.position(lane, turn)
            body = epilogue.run_from(tile, group, (row, run * move.width), corner)
            return builder.when(builder.simplify(row < spread.rows), body)

        put = builder.unrolled(
            "j", columns, lambda j: port.store(product.sums(i, j), group, 0, j * intrinsic.shape[1])
        )
        take = builder.unrolled("turn", spread.passes, one_pass)
        return ir.sequence([put, intrinsic.lane_barrier(), take, intrinsic.lane_barrier()])

    # The staging tiles lie over the operands', which other groups may still be reading.
    return ir.sequence([block_barrier(), builder.unrolled("i", rows, one_row)])


def drain_alone(builder: Builder, move: Move, sums: ir.Buffer, tile: Tile) -> ir.Stmt:
    """One thread walks a whole tile of sums."""
    epilogue = Epilogue(builder, move, sums, move.width)

    def one_row(row: ir.Expr) -> ir.Stmt:
        runs = move.columns // move.width
        return builder.loop(
            "run", runs, lambda run: epilogue.run_from(tile, 0, (row, run * move.width), (0, 0))
        )

    return builder.loop("row", move.rows, one_row)
