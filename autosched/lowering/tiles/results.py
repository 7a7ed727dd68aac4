"""Storing results under a guard that may cut through a group's tile."""

from dataclasses import replace

from tvm import tirx

from autosched.analysis.boxes import find_any_box
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import registers, zero
from autosched.lowering.tiles.epilogue import guard_and_stores
from autosched.lowering.tiles.product import Product
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.stores import BulkStore, store_direct, store_staged
from autosched.steps import marks
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic


class Results:
    """A bulk copy cannot stop at a length that is known only at run time, so the lanes store the
    rows of a group that reaches past one."""

    def __init__(
        self,
        product: Product,
        move: TileOp,
        arena: Arena,
        groups: tuple[ir.Expr, int],
        lane: ir.Expr,
    ) -> None:
        """`groups` are this one's number, and how many there are."""
        self._product, self._move, self._arena, self._lane = product, move, arena, lane
        self._groups, self._sent = groups, registers("sent", 1, "int32")
        self._bulk, self._whole = None, ir.every([])
        guard, stores = guard_and_stores(move.body)
        self._cutting = [x for x in ir.conjuncts(guard) if _cuts_runs(x, move)]
        """The tests that keep lanes from storing vectors."""
        others = ir.every(x for x in ir.conjuncts(guard) if not _cuts_runs(x, move))
        uncut = tirx.IfThenElse(others, ir.sequence(stores), None)
        self._uncut = replace(move, body=uncut) if self._cutting else move
        roles = product.dot.intrinsic.roles
        if roles is None or move.marks.get(marks.COPY) != roles.bulk.name:
            return
        places = (tirx.BufferLoad(each.buffer, each.indices) for each in stores)
        boxes, guards = zip(*(find_any_box(x, guard, move.axes) for x in places), strict=True)
        self._whole = self._throughout(ir.every([*guards, *self._cutting]))
        if all(boxes):
            self._bulk = BulkStore(product, self._uncut, arena, groups, lane, boxes)

    def start(self) -> ir.Stmt:
        return ir.sequence([tirx.AllocBuffer(self._sent), zero(self._sent, 0)])

    def store(self, most: int) -> ir.Stmt:
        """Of a block that stores at `most` so many tiles."""
        if self._bulk is None:
            return self.by_lanes()
        emitter = self._product.emitter
        direct = store_direct(self._product, self._move, self._lane)
        before = emitter.variable("sent", most + 1)
        sent = [
            tirx.Bind(before, self._sent[0]),
            self._bulk.emit(before),
            tirx.BufferStore(self._sent, before + 1, [0]),
        ]
        return emitter.when(self._whole, ir.sequence(sent), direct)

    def by_lanes(self) -> ir.Stmt:
        product, when = self._product, self._product.emitter.when
        is_uncut = self._throughout(ir.every(self._cutting))
        if self._move.marks.get(marks.STAGED, 0):
            uncut = (is_uncut, self._uncut) if self._cutting else None
            return store_staged(product, self._move, self._arena, self._groups, self._lane, uncut)
        direct = store_direct(product, self._move, self._lane)
        if not self._cutting:
            return direct
        return when(is_uncut, store_direct(product, self._uncut, self._lane), direct)

    def finish(self) -> ir.Stmt:
        return ir.sequence([] if self._bulk is None else [self._bulk.finish()])

    def _throughout(self, guard: ir.Expr) -> ir.Expr:
        product = self._product
        box = self._move.box(product.corner[0], product.dot.strip(0))
        return product.emitter.throughout(guard, box)


def _cuts_runs(test: ir.Expr, move: TileOp) -> bool:
    """Whether it depends on the column, and is not just an edge between a lane's pairs."""
    column = move.axes[2].var
    edge = ir.as_extent(test.b) if type(test) is tirx.LT and test.a.same_as(column) else None
    is_edge = edge is not None and (is_symbolic(edge) or edge % 2 == 0)
    return column in ir.variables(test) and not is_edge
