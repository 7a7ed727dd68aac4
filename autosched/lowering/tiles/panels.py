"""Reading a CPU's fragments from panels: those of the block's own tile, or the whole operand's."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.errors import ScheduleError
from autosched.intrinsics import Fragment, Opaque, Operand
from autosched.layout import Layout, TileMemory
from autosched.layout.panels import Panels
from autosched.lowering.tile_ir import Dot
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.packing import Packer, retyped
from autosched.lowering.tiles.storage import Arena
from autosched.steps import marks
from autosched.steps.pack_panels import marked_panels
from autosched.tir import dtypes, ir


@dataclass(frozen=True)
class PanelPort:
    emitter: Emitter
    operand: Operand
    panels: Panels
    transposed: bool
    buffer: ir.Buffer
    offset: Callable[[ir.Expr, ir.Expr], ir.Expr]
    """Of a place in the block's tile, on the operand's own axis and the depth."""
    in_place: bool
    """Whether the panels are the whole operand's."""
    reading: None = None

    def load(self, into: Fragment, slot: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Stmt:
        emitter, fragment = self.emitter, self.operand.fragment
        corner = emitter.simplify(self.offset(*(row, column)[:: -1 if self.transposed else 1]))
        if isinstance(fragment, Opaque):
            pointer = tirx.address_of(self.buffer[corner])
            return fragment.move(Fragment(into.buffer, into.offset), pointer, self.panels.stride)
        assert isinstance(fragment, Layout)
        offsets = [self.panels.offset(*fragment(0, value)) for value in range(fragment.values)]
        length = min(fragment.values, emitter.longest_vector(self.operand.dtype))
        while any(x != offsets[n - n % length] + n % length for n, x in enumerate(offsets)):
            length //= 2

        def move(n: int) -> ir.Stmt:
            value = tirx.BufferLoad(self.buffer, emitter.span(corner + offsets[n], length))
            at = emitter.span(into.offset + n, length)
            return tirx.BufferStore(into.buffer, retyped(value, ir.element_type(into.buffer)), at)

        return ir.sequence(map(move, range(0, fragment.values, length)))


def connect_panels(
    emitter: Emitter, dot: Dot, axis: int, arena: Arena
) -> tuple[PanelPort, ir.Stmt] | None:
    """The port of a (axis 0) or b, and what loads it in each iteration, if it has panels."""
    intrinsic, move = dot.intrinsic, dot.operands[axis]
    operand, transposed = (intrinsic.a, intrinsic.b)[axis], dot.transposed[axis]
    marked = marked_panels(move.marks)
    interleave = operand.interleave or int(move.marks.get(marks.INTERLEAVE, 0))
    if not interleave:
        return None
    panels = Panels(dot.strip(axis), intrinsic.shape[axis], intrinsic.shape[2], interleave)
    depths = dot.steps * intrinsic.shape[2]
    if depths % panels.period or marked not in (None, panels):
        raise ScheduleError(f"Block {move.name} makes no panels that {intrinsic.name} can read.")

    if marked is not None:
        source = move.body.value
        assert isinstance(source, TensorLoad)

        def in_operand(own: ir.Expr, depth: ir.Expr) -> ir.Expr:
            at = move.at(*(own, depth)[:: -1 if transposed else 1])
            return ir.flat_offset(source.source, ir.substitute(list(source.indices), at))

        view = emitter.view(source.source)
        port = PanelPort(emitter, operand, panels, transposed, view, in_operand, in_place=True)
        return port, ir.sequence([])

    memory = TileMemory(move.rows, move.columns, dtypes.size(operand.dtype), move.columns)
    tile = arena.reserve(operand.dtype, memory)

    def in_tile(own: ir.Expr, depth: ir.Expr) -> ir.Expr:
        return tile.start + panels.offset(own, depth, depths)

    port = PanelPort(emitter, operand, panels, transposed, tile.buffer, in_tile, in_place=False)
    return port, Packer(emitter, move, panels, transposed, tile.buffer, in_tile).tile()
