"""The product that sums a tile of weights down its rows, and adds that to other blocks' sums."""

from dataclasses import replace

from tvm import tirx

from autosched.analysis.boxes import find_box
from autosched.errors import ScheduleError
from autosched.intrinsics import Described, Fragment
from autosched.intrinsics.reading import plan_reading
from autosched.lowering.chains.frame import Frame
from autosched.lowering.chains.middle import Middle
from autosched.lowering.chains.operands import Feeds, values_port
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.epilogue import guard_and_stores
from autosched.lowering.tiles.fragments import FragmentPort
from autosched.lowering.tiles.product import Product, Turn
from autosched.lowering.tiles.ring import Barriers
from autosched.lowering.tiles.storage import Arena
from autosched.lowering.tiles.stores import BulkStore
from autosched.steps import marks
from autosched.tir import dtypes, ir

_SLOTS = 2
"""A group that has seen all the weights of an iteration knows that the one before is over."""


class Crossing:
    """Each group leaves its rows of the weights in shared memory, where the instruction can read
    them transposed. It then takes a share of the product's tile, over the rows of all groups."""

    def __init__(
        self,
        frame: Frame,
        dot: Dot,
        feeds: Feeds,
        arenas: tuple[Arena, Arena],
        group: ir.Expr,
        lane: ir.Expr,
    ) -> None:
        """The second arena is for the panels that its sums leave from."""
        emitter, intrinsic, (down, across) = frame.emitter, dot.intrinsic, dot.groups
        roles, described, dtype = intrinsic.roles, intrinsic.a.fragment, intrinsic.a.dtype
        if not (roles and roles.bulk.add and isinstance(described, Described)):
            raise ScheduleError(f"{intrinsic.name} cannot sum a chain's weights across blocks.")
        memory = described.arrange(frame.rows, frame.keys, dtypes.size(dtype), dot.strip(0))
        if memory is None or dot.extent(0) != frame.keys:
            raise ScheduleError(f"Weights of {frame.rows} × {frame.keys} cannot be transposed.")
        self._frame, self._dot, self._roles, self._group = frame, dot, roles, group
        self._threads = down * across * intrinsic.lanes
        tile, sums = arenas[0].reserve(dtype, memory, _SLOTS), replace(intrinsic.c, dtype=dtype)
        writing = plan_reading(sums, False, 1, emitter.hardware.vector_bytes)
        self._port = FragmentPort(emitter, sums, writing, tile, lane)
        self._written = Barriers(emitter, roles, arenas[0], _SLOTS)
        ports = FragmentPort(emitter, intrinsic.a, None, tile, lane), values_port(frame, feeds, dot)
        self.product = Product(
            emitter, [dot], ports, (group % down, group // down), banks=dot.steps
        )

        (move,) = frame.additions
        guard, (store,) = guard_and_stores(move.body)
        box = find_box(store.buffer, store.indices, guard, move.axes)
        # The box's edges are the guard, and the engine does the addition.
        term = tirx.BufferStore(store.buffer, store.value.b, store.indices)
        move = replace(move, body=term, marks={**move.marks, marks.VECTOR: 2})
        if box is None:
            raise ScheduleError(f"Block {move.name} is not a copy that {roles.bulk.name} can do.")
        self._store = BulkStore(self.product, move, arenas[1], (group, down * across), lane, [box])

    def init(self) -> ir.Stmt:
        return self._written.init(self._threads)

    def post(self, position: ir.Expr, middle: Middle) -> ir.Stmt:
        """This group's weights."""
        emitter, first, sums = self._frame.emitter, self._frame.firsts[0], self._port.operand
        (height, width, _), count = first.intrinsic.shape, sums.fragment.values

        def one_fragment(i: ir.Expr, j: ir.Expr) -> ir.Stmt:
            held, wide = registers("narrow", count, sums.dtype), middle.weights(self._dot, i, j)
            narrow = Fragment(held, 0)
            casts = (narrow.store(ir.cast(sums.dtype, wide[n]), n) for n in range(count))
            place = self._group * first.strip(0) + i * height, j * width
            stored = self._port.store(narrow, position % _SLOTS, *place)
            return ir.sequence([tirx.AllocBuffer(held), *casts, stored])

        rows, columns = first.repeats
        written = emitter.unrolled(
            "i", rows, lambda i: emitter.unrolled("j", columns, lambda j: one_fragment(i, j))
        )
        arrive = self._roles.arrive(self._written.at(position))
        return ir.sequence([written, self._roles.publish(), arrive])

    def start(self, position: ir.Expr) -> ir.Stmt:
        started = self.product.start_tile(Turn(position % _SLOTS, 0), self._dot.steps)
        return ir.sequence([self._written.wait(position), started])

    def add(self, position: ir.Expr, iteration: ir.Expr) -> ir.Stmt:
        """Once the product is done."""
        added = ir.substitute(self._store.emit(position), {self._frame.iteration: iteration})
        return ir.sequence([self.product.hold(), added])
