"""The ways in which a block's sums get to the epilogue, and its results to global memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import lcm
from typing import NamedTuple

from tvm import tirx

from autosched.analysis.boxes import Box, find_box
from autosched.errors import ScheduleError
from autosched.intrinsics.reading import place_tile, plan_reading
from autosched.layout import Layout, Spread
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.bulk import BulkPort
from autosched.lowering.tiles.epilogue import Epilogue, Registers, guard_and_stores, in_turn
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.panel_stores import store_panels
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.reductions import Reductions
from autosched.lowering.tiles.storage import Arena, Panels, Tile
from autosched.steps import marks
from autosched.tir import dtypes, ir


class _InRegisters:
    """The epilogue on the elements that each lane holds."""

    def __init__(
        self, product: Product, move: TileOp, lane: ir.Expr, reductions: Reductions | None
    ) -> None:
        intrinsic = product.dot.intrinsic
        if not isinstance(intrinsic.c.fragment, Layout):
            raise ScheduleError(f"The sums of {intrinsic.name} are opaque and must be staged.")
        self._product, self._layout, self._lane = product, intrinsic.c.fragment, lane
        self.width = self._layout.run_length(move.width)
        self._totals = reductions.at if reductions else lambda *_: {}
        sums, totals = product.at(0, 0, 0), self._totals(0, 0, 0)
        self._epilogue = Epilogue(product.emitter, move, self.width, list(sums), list(totals))

    def fragment(
        self, i: ir.Expr, j: ir.Expr, put: Callable[[ir.Expr, ir.Expr], Registers] | None = None
    ) -> ir.Stmt:
        """`put` is told each run's place in the fragment."""
        product, (down, across) = self._product, self._layout(self._lane)
        shape = product.dot.intrinsic.shape
        row, column = product.corner[0] + i * shape[0], product.corner[1] + j * shape[1]

        def one_run(start: tuple[int, int], values: tuple[int, ...]) -> ir.Stmt:
            def gather(sums: ir.Buffer, held: ir.Buffer) -> ir.Stmt:
                return ir.sequence(
                    tirx.BufferStore(held, product.at(i, j, v)[sums], [n])
                    for n, v in enumerate(values)
                )

            at = down + start[0], across + start[1]
            return self._epilogue.run(
                row + at[0],
                column + at[1],
                gather,
                put(*at) if put else None,
                self._totals(i, j, values[0]),
            )

        runs = (one_run(*run) for run in self._layout.runs(self.width))
        return ir.sequence([*product.fetch(i, j), *runs])


def store_direct(
    product: Product, move: TileOp, lane: ir.Expr, reductions: Reductions | None = None
) -> ir.Stmt:
    """Each lane stores the elements that it holds."""
    return product.each_sum(_InRegisters(product, move, lane, reductions).fragment)


class _Outlet(NamedTuple):
    """What stores one result: its view of the slots, its tensor map and its epilogue."""

    tile: Tile
    port: BulkPort
    results: _InRegisters


class BulkStore:
    """Each group writes its results to fast memory, a panel at a time, for an engine to store.
    Several results take turns in the same slots."""

    def __init__(
        self,
        product: Product,
        move: TileOp,
        arena: Arena,
        group: tuple[ir.Expr, int],
        lane: ir.Expr,
        boxes: Sequence[Box | None] = (),
        reductions: Reductions | None = None,
    ) -> None:
        """`group` is this one's number, and how many there are. `boxes`, one for each result,
        are found in the move unless they are given."""
        dot = product.dot
        assert dot.intrinsic.roles is not None
        self._product, self._roles, self._lane = product, dot.intrinsic.roles, lane
        self._slots = max(2, int(move.marks.get(marks.SLOTS, 2)))
        self._first_slot, self._move = group[0] * self._slots, move
        (guard, stores), engine = guard_and_stores(move.body), self._roles.bulk
        types = [ir.element_type(store.buffer) for store in stores]
        found = (engine.panel(dot.intrinsic.shape[0], dot.strip(1), dtypes.size(x)) for x in types)
        panels = [each for each in found if each is not None]
        is_reread = len(stores) > 1 and any(
            x.buffer in ir.variables(y.value) for x in stores for y in stores
        )
        if is_reread or len(panels) < len(stores):
            raise ScheduleError(f"Block {move.name} is not a copy that {engine.name} can do.")
        slots = group[1] * self._slots
        arena = Panels(arena, dot.intrinsic.shape[0], slots) if len(stores) > 1 else arena
        tiles = [arena.reserve(*each, slots) for each in zip(types, panels, strict=True)]
        self._outlets = []
        places = boxes or [find_box(x.buffer, x.indices, guard, move.axes) for x in stores]
        for store, tile, place in zip(stores, tiles, places, strict=True):
            own = replace(move, body=tirx.IfThenElse(guard, store, None))
            port = BulkPort(product.emitter, engine, own, place, tile)
            self._outlets.append(_Outlet(tile, port, _InRegisters(product, own, lane, reductions)))

    def emit(self, tiles_before: ir.Expr) -> ir.Stmt:
        """All results of a stretch of columns leave together, as they may share work."""
        dot = self._product.dot
        stretch = lcm(*(outlet.tile.memory.panel for outlet in self._outlets))
        across = dot.strip(1) // stretch
        turns = [(x, n) for x in self._outlets for n in range(0, stretch, x.tile.memory.panel)]
        count, width = dot.repeats[0] * across, dot.intrinsic.shape[1]

        def one_stretch(number: ir.Expr) -> ir.Stmt:
            sent = (tiles_before * count + number) * len(turns)
            i, j = in_turn(self._move, number, dot.repeats[0], across)
            return ir.sequence(
                self._panel(outlet, sent + n, i, j * (stretch // width) + column // width)
                for n, (outlet, column) in enumerate(turns)
            )

        return self._product.emitter.unrolled("panel", count, one_stretch)

    def _panel(self, outlet: _Outlet, sent: ir.Expr, i: ir.Expr, first: ir.Expr) -> ir.Stmt:
        """Stores one panel, from fragment (i, first) on. `sent` counts the panels before it."""
        product, roles, (tile, port, results) = self._product, self._roles, outlet
        emitter, intrinsic = product.emitter, product.dot.intrinsic
        (height, width, _), slot = intrinsic.shape, self._first_slot + sent % self._slots

        def one_fragment(j: ir.Expr) -> ir.Stmt:
            def put(row: ir.Expr, column: ir.Expr) -> Registers:
                at = tile.offset(slot, row, j * width + column)
                return lambda held: emitter.move(tile.buffer, at, held, 0, results.width)

            return results.fragment(i, first + j, put)

        corner = product.corner[0] + i * height, product.corner[1] + first * width
        return ir.sequence(
            [
                emitter.unrolled("j", tile.memory.panel // width, one_fragment),
                roles.publish(),
                # So that the one barrier also says that the next slot is free.
                emitter.when(self._lane < 1, roles.bulk.wait_for_stores(self._slots - 2)),
                intrinsic.lane_barrier(),
                emitter.when(self._lane < 1, port.store(slot, *corner)),
            ]
        )

    def finish(self) -> ir.Stmt:
        return self._product.emitter.when(self._lane < 1, self._roles.bulk.wait_for_stores(0))


def store_staged(
    product: Product,
    move: TileOp,
    arena: Arena,
    groups: tuple[ir.Expr, int],
    lane: ir.Expr,
    quicker: tuple[ir.Expr, TileOp] | None = None,
) -> ir.Stmt:
    """Each group regroups its sums in fast memory, a row of fragments at a time, into wide runs.
    A `quicker` move does the same wherever its condition holds."""
    if marks.ALONG in move.marks:
        return store_panels(
            product,
            move,
            arena,
            groups,
            lane,
            lambda x: _InRegisters(product, x, lane, None).fragment,
        )
    emitter, dot = product.emitter, product.dot
    intrinsic, (rows, columns) = dot.intrinsic, dot.repeats
    accumulators = {each.dot.sums: each for each in product.accumulators}
    epilogue = Epilogue(emitter, move, move.width, list(accumulators))
    spread = Spread(intrinsic.shape[0], dot.strip(1), move.width, intrinsic.lanes)
    group, slots = groups

    def staging(sums: ir.Buffer) -> FragmentPort:
        c = replace(intrinsic.c, dtype=ir.element_type(sums))
        reading = plan_reading(c, False, 1, emitter.hardware.vector_bytes)
        tile = arena.reserve(c.dtype, place_tile(c, reading, spread), slots)
        return FragmentPort(emitter, c, reading, tile, lane)

    ports = {sums: staging(sums) for sums in epilogue.sums}
    tiles = {sums: port.tile for sums, port in ports.items()}

    def one_row(i: ir.Expr) -> ir.Stmt:
        corner = product.corner[0] + i * intrinsic.shape[0], product.corner[1]

        def one_pass(epilogue: Epilogue, turn: ir.Expr) -> ir.Stmt:
            row, run = spread.position(lane, turn)
            body = epilogue.run_from(tiles, group, (row, run * move.width), corner)
            return emitter.when(emitter.simplify(row < spread.rows), body)

        def one_fragment(j: ir.Expr) -> ir.Stmt:
            stores = (
                port.store(accumulators[sums].total(i, j), group, 0, j * intrinsic.shape[1])
                for sums, port in ports.items()
            )
            return ir.sequence([*product.fetch(i, j), *stores])

        put = emitter.unrolled("j", columns, one_fragment)
        take = emitter.unrolled("turn", spread.passes, partial(one_pass, epilogue))
        if quicker is not None:
            other = partial(one_pass, Epilogue(emitter, quicker[1], move.width, list(accumulators)))
            take = emitter.when(quicker[0], emitter.unrolled("turn", spread.passes, other), take)
        return ir.sequence([put, intrinsic.lane_barrier(), take, intrinsic.lane_barrier()])

    return emitter.unrolled("i", rows, one_row)
