"""Asking a CPU's cache for what a block will touch next, a little in each part of a long loop."""

from tvm import tirx

from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.epilogue import guard_and_stores
from autosched.lowering.tiles.panels import PanelPort
from autosched.tir import dtypes, ir

LINE_BYTES = 64
_MOST_LINES = 32
"""In one part. More would only queue behind each other."""
FIRST_LEVEL, SECOND_LEVEL = 3, 2
"""Of the caches, as LLVM counts their locality."""


def prefetch_panel(
    port: PanelPort, own: ir.Expr, depths: int, part: ir.Expr, parts: int
) -> ir.Stmt:
    """One share of the panel that starts at a place on the operand's own axis."""
    emitter, line = port.emitter, LINE_BYTES // dtypes.size(port.operand.dtype)
    count = min(_MOST_LINES, -(-port.panels.strip * depths // (line * parts)))
    start = emitter.simplify(port.offset(own, 0)) + part * (count * line)
    return emitter.unrolled("line", count, lambda n: prefetch(port.buffer[start + n * line]))


def prefetch_results(
    emitter: Emitter,
    store_op: TileOp,
    corner: list[ir.Expr],
    shape: tuple[int, int],
    part: ir.Expr,
    parts: int,
) -> ir.Stmt:
    """One share of the rows that a group's results will be stored to."""
    store = guard_and_stores(store_op.body)[1][0]
    line = LINE_BYTES // dtypes.size(ir.element_type(store.buffer))
    rows, across = -(-shape[0] // parts), -(-shape[1] // line)
    if ir.loads(list(store.indices)) or rows * across > _MOST_LINES:
        return ir.sequence([])

    def one_line(n: ir.Expr) -> ir.Stmt:
        row = corner[0] + (part * rows + n // across) % shape[0]
        indices = ir.substitute(
            list(store.indices), store_op.at(row, corner[1] + n % across * line)
        )
        at = emitter.simplify(ir.flat_offset(store.buffer, indices))
        return prefetch(emitter.view(store.buffer)[at])

    return emitter.unrolled("line", rows * across, one_line)


def prefetch(element: ir.Expr, level: int = SECOND_LEVEL) -> ir.Stmt:
    """It never faults, so the element may lie past the buffer's end."""
    to_read, of_data = 0, 1
    address = tirx.address_of(element)
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", address, to_read, level, of_data)
    )
