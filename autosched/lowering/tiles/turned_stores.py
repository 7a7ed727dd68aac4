"""A CPU's epilogue for a result whose memory runs down the rows of its tiles."""

from collections.abc import Mapping
from dataclasses import replace

from tvm import tirx

from autosched.errors import ScheduleError
from autosched.layout.panels import turned_side
from autosched.lowering.tile_ir import Dot, Store
from autosched.lowering.tiles.emitter import Emitter, registers
from autosched.lowering.tiles.epilogue import Epilogue
from autosched.lowering.tiles.shuffles import reordered
from autosched.lowering.tiles.storage import Tile
from autosched.tir import ir


def store_turned(
    emitter: Emitter,
    store: Store,
    dot: Dot,
    resting: Mapping[ir.Buffer, Tile],
    first: ir.Expr,
    left: ir.Expr,
) -> ir.Stmt:
    """A column of groups, whose sums rest from the slot `first` on, in transposed squares."""
    height, width = dot.strip(0), dot.strip(1)
    if not (side := turned_side(store.rows, width)):
        raise ScheduleError(f"Block {store.name} cannot be cut into squares.")
    axes, origin = ((x[0], x[2], x[1]) for x in (store.axes, store.origin))
    turned = replace(store, axes=axes, origin=origin, rows=store.columns, columns=store.rows)
    epilogue = Epilogue(emitter, turned, side, list(resting))

    def one_square(top: ir.Expr, column: ir.Expr) -> ir.Stmt:
        squares = {x: registers("square", side * side, ir.element_type(x)) for x in epilogue.sums}
        body = list(map(tirx.AllocBuffer, squares.values()))
        for sums, square in squares.items():
            tile, rows = resting[sums], []
            for n in range(side):
                at = tile.offset(first + (top + n) // height, (top + n) % height, column)
                rows.append((emitter.simplify(at), range(n, side * side, side)))
            body += reordered(tile.buffer, rows, square, 0)

        def one_run(n: ir.Expr) -> ir.Stmt:
            def fetch(sums: ir.Buffer, held: ir.Buffer) -> ir.Stmt:
                return emitter.move(held, 0, squares[sums], n * side, side)

            return epilogue.run(left + column + n, top, fetch)

        return ir.sequence([*body, emitter.rolled("run", side, one_run)])

    def down(n: ir.Expr) -> ir.Stmt:
        return emitter.rolled(
            "square", store.rows // side, lambda m: one_square(m * side, n * side)
        )

    return emitter.rolled("squares", width // side, down)
