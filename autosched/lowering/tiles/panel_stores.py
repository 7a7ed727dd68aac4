"""Results that leave through a small panel of fast memory, in runs along its rows or its columns.

Neighbouring lanes store neighbouring runs, however short an odd row makes them. A short epilogue
runs in the accumulators' registers before the panel, and a long one in a loop after it.
"""

from collections.abc import Callable
from dataclasses import replace
from math import gcd

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis
from autosched.errors import ScheduleError
from autosched.layout import Spread
from autosched.layout.results import ResultPanel
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.epilogue import Epilogue, Registers, guard_and_stores, in_turn
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.tir import dtypes, ir

_IN_FLIGHT = 8
"""Elements whose epilogues a lane interleaves in one turn of a loop."""
Finish = Callable[[ir.Expr, ir.Expr, Callable[[ir.Expr, ir.Expr], Registers]], ir.Stmt]
"""Evaluates the epilogue on one fragment, and puts each run of results somewhere."""


def store_panels(
    product: Product,
    move: TileOp,
    arena: Arena,
    groups: tuple[ir.Expr, int],
    lane: ir.Expr,
    finishing: Callable[[TileOp], Finish],
) -> ir.Stmt:
    emitter, dot, (group, slots) = product.emitter, product.dot, groups
    guard, (store, *others) = guard_and_stores(move.body)
    if others or (move.marks.get(marks.LATE) and len(product.accumulators) > 1):
        raise ScheduleError(f"Block {move.name} has more results than a panel can hold.")
    if late := move.marks.get(marks.LATE):
        held = dot.sums
        (total, *_), copy = (x for x in ir.loads(store) if x.source.same_as(held)), move.body
        entering = tirx.BufferStore(registers("sum", 1, ir.element_type(held)), total, [0])
    else:
        held, entering = ir.new_buffer("panel", [1], ir.element_type(store.buffer)), move.body
        copy = tirx.IfThenElse(guard, tirx.BufferStore(store.buffer, held[0], store.indices), None)
    if dot.intrinsic.asynchrony:
        entering = ir.rewrite(entering, tirx.Cast, lambda cast: _after_an_addition(cast, dot.sums))
    dtype, (height, width, _) = ir.element_type(held), dot.intrinsic.shape
    how = move.marks[marks.ALONG] == marks.ROWS, int(move.marks.get(marks.INTERLEAVE, 1))
    panel = ResultPanel.of(dot.repeats, (height, width), *how)
    tile = arena.reserve(dtype, panel.memory(dtypes.size(dtype)), slots)
    spread = Spread(tile.memory.rows, tile.memory.columns, move.width, dot.intrinsic.lanes)
    notes = {marks.VECTOR: 1 if panel.turned or panel.interleave > 1 else move.width}
    finish, out = finishing(replace(move, body=entering, marks=notes)), replace(move, body=copy)
    leaving = Epilogue(emitter, _as_in(panel, out), move.width, [held])
    together = gcd(spread.passes, max(1, _IN_FLIGHT // move.width)) if late else spread.passes
    down, across = (x // y for x, y in zip(dot.repeats, panel.fragments, strict=True))

    def one_panel(number: ir.Expr) -> ir.Stmt:
        place = in_turn(replace(move, body=entering), number, down, across)
        first = place[0] * panel.fragments[0], place[1] * panel.fragments[1]
        corner = product.corner[0] + first[0] * height, product.corner[1] + first[1] * width

        def one_fragment(n: ir.Expr) -> ir.Stmt:
            i, j = n // panel.fragments[1], n % panel.fragments[1]

            def put(row: ir.Expr, column: ir.Expr) -> Registers:
                at = tile.offset(group, *panel.in_order(i * height + row, j * width + column))
                return lambda run: emitter.move(tile.buffer, at, run, 0, ir.shape_of(run)[0])

            return finish(first[0] + i, first[1] + j, put)

        def one_pass(turn: ir.Expr) -> ir.Stmt:
            row, run = spread.position(lane, turn)
            at = row, run * move.width
            body = leaving.run_from({held: tile}, group, at, panel.in_order(*corner))
            return emitter.when(emitter.simplify(row < spread.rows), body)

        def some_passes(n: ir.Expr) -> ir.Stmt:
            return emitter.unrolled("turn", together, lambda turn: one_pass(n * together + turn))

        put = emitter.unrolled("n", panel.fragments[0] * panel.fragments[1], one_fragment)
        take, barrier = (
            emitter.rolled("turns", spread.passes // together, some_passes),
            dot.intrinsic.lane_barrier,
        )
        return ir.sequence([barrier(), put, barrier(), take])

    return emitter.unrolled("panel", down * across, one_panel)


def _as_in(panel: ResultPanel, move: TileOp) -> TileOp:
    """With its rows and columns as the panel's memory has them."""
    (batch, *own), share = move.axes, panel.interleave
    line, along = own[:: -1 if panel.turned else 1]
    extents = -(-line.extent // share), along.extent * share
    row, column = (Axis(Var("v_panel", "int32"), extent, False) for extent in extents)
    values = {line.var: row.var * share + column.var % share, along.var: column.var // share}
    rows, columns = panel.in_order(move.rows, move.columns)
    origin = move.origin[0], *panel.in_order(*move.origin[1:])
    body = ir.substitute(move.body, values)
    return replace(
        move, axes=(batch, row, column), origin=origin, rows=rows, columns=columns, body=body
    )


def _after_an_addition(cast: ir.Expr, sums: ir.Buffer) -> ir.Expr:
    """ptxas moves a lone conversion of a sum ahead of the wait for it, and serialises wgmma."""
    value = cast.value
    if not (isinstance(value, TensorLoad) and value.source.same_as(sums)):
        return cast
    return tirx.Cast(ir.dtype_of(cast), tirx.Add(value, tirx.const(0, ir.dtype_of(value))))
