"""The copies that bring one operand's tiles to shared memory."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from tvm.ir import TensorLoad

from autosched.analysis.access import peel_zero_guards
from autosched.intrinsics import Intrinsic
from autosched.lowering.tile_ir import TileOp
from autosched.lowering.tiles.bulk import BulkPort
from autosched.lowering.tiles.emitter import Emitter
from autosched.lowering.tiles.operands import Port
from autosched.lowering.tiles.runs import RunCode
from autosched.lowering.tiles.thread_copies import ThreadCopy
from autosched.steps import marks
from autosched.tir import dtypes, ir

Op = TypeVar("Op", bound=TileOp)


class Feed(NamedTuple):
    """A bulk copy cannot stop at a length that is known only at run time. So an operand may have
    both kinds of copy, and the threads take the tiles that reach past such a length."""

    port: Port
    bulk: BulkPort | None = None
    copy: ThreadCopy | None = None
    whole: ir.Expr = None
    """If it has both: whether the bulk copy may take this tile."""


def copy_now(copy: ThreadCopy, slot: ir.Expr, iteration: ir.Expr, wanted: ir.Expr) -> ir.Stmt:
    """With an engine it is only started."""
    started = copy.start(slot, iteration, wanted, range(copy.passes))
    return ir.sequence([started, copy.land(), copy.finish(slot, iteration)])


def with_widest_copy(emitter: Emitter, intrinsic: Intrinsic, move: Op) -> Op:
    """Marked for the best copy that threads can make of it."""
    size = dtypes.size(ir.element_type(move.body.buffer))
    widest = emitter.hardware.vector_bytes // size
    engines = [x for x in intrinsic.copies if x.requires <= emitter.hardware.features]
    engines = [] if intrinsic.b.rounded else engines  # They copy bits as they are.
    for engine, width in ((x, n // size) for x in engines for n in sorted(x.sizes, reverse=True)):
        code = RunCode(emitter, move, width, move.body.buffer)
        guard, load = peel_zero_guards(code.body.value)
        if isinstance(load, TensorLoad) and code.runs.uniform(guard) is not None:
            start = code.runs.start(load.indices[0])
            if start is not None and code.runs.alignment(start) == width:
                return replace(move, marks={marks.VECTOR: width, marks.COPY: engine.name})
    return replace(move, marks={marks.VECTOR: widest})
