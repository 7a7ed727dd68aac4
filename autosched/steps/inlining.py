"""The rewrite that computes elementwise stages inside their consumers, all in one pass.

TVM's own primitive fails on indices of mixed widths, and reads the whole function for each stage.
Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from autosched.analysis import Program
from autosched.analysis.sizes import outer_buffers
from autosched.errors import ScheduleError
from autosched.steps.editing import regions, whole_region
from autosched.tir import ir


def inline_stages(func: tirx.PrimFunc, names: Sequence[str]) -> tirx.PrimFunc:
    program = Program(func)
    chosen = {program.stage(name) for name in names}
    outside = set(outer_buffers(func))
    definitions: dict[ir.Buffer, ir.Stmt] = {}

    def expanded(load: TensorLoad) -> ir.Expr:
        if (store := definitions.get(load.source)) is None:
            return load
        return ir.substitute(store.value, dict(zip(store.indices, load.indices, strict=True)))

    def with_definitions(block: Any) -> Any:
        parts = [block.body, *([] if block.init is None else [block.init])]
        body, *init = parts = ir.with_plain_indices(ir.rewrite(parts, TensorLoad, expanded))
        own = {store.buffer for store in ir.find(init, tirx.BufferStore)}
        reads = regions([(x.source, x.indices) for x in ir.loads(parts) if x.source not in own])
        if ir.find(parts, (tirx.For, tirx.AllocBuffer, s_tir.SBlock)):
            # A scan's block has loops and buffers inside it, which its regions cannot name.
            reads = [whole_region(x.source) for x in reads if x.source in outside]
        return ir.with_fields(block, body=body, init=init[0] if init else None, reads=reads)

    nests = []
    for stage, nest in zip(program.stages, program.nests, strict=True):
        if stage in chosen:
            if not program.can_inline(stage):
                raise ScheduleError(f"block {stage.name} cannot be inlined")
            definitions[stage.store.buffer] = ir.rewrite(stage.store, TensorLoad, expanded)
        elif stage.reads & definitions.keys():
            nests.append(ir.rewrite(nest, s_tir.SBlock, with_definitions))
        else:
            nests.append(nest)
    kept = [buffer for buffer in func.body.block.alloc_buffers if buffer not in definitions]
    return ir.with_root(func, body=ir.sequence(nests), alloc_buffers=kept)
