"""The rewrites by which a product's kernel computes an operand for itself.

Logs name these rewrites, so what they do for given arguments must never change.
"""

from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis, Stage
from autosched.errors import ScheduleError
from autosched.steps import marks
from autosched.steps.editing import Edit, fresh_nest, scope
from autosched.tir import ir


def join_prologue(edit: Edit, tiles_name: str, sweep_name: str) -> None:
    """A sweep's nest moves into one block with the tile program that alone reads its result. That
    becomes the block's own, and every thread block computes it."""
    program = edit.program
    sweep, tiles = program.stage(sweep_name), program.stage(tiles_name)
    first, last = program.position[sweep], program.position[tiles]
    nests = [program.nests[first], program.nests[last]]
    kinds = [
        str(x.block.annotations.get(marks.TILES))
        for x in nests
        if isinstance(x, s_tir.SBlockRealize)
    ]
    results = [x for x in (*program.func.params, *edit.allocated) if x in sweep.writes]
    is_private = len(results) == 1 and not program.is_seen_outside(results[0], (sweep, tiles))
    can_wait = first < last and all(map(sweep.commutes_with, program.stages[first + 1 : last]))
    is_undisturbed = tiles.writes.isdisjoint(sweep.reads | sweep.writes)
    if kinds != [marks.SWEEP, "1"] or not (is_private and can_wait and is_undisturbed):
        raise ScheduleError(f"block {sweep_name} cannot be a prologue of block {tiles_name}")
    name, notes = edit.new_name(f"{tiles_name}_whole"), {marks.TILES: marks.PROLOGUE}
    edit.replace(sweep, [])
    edit.replace(tiles, [scope(name, ir.sequence(nests), results, notes)])
    edit.allocated = [each for each in edit.allocated if each not in sweep.writes]


def repeat_stages(
    edit: Edit, names: Sequence[str], readers: Sequence[str], *, axes: Sequence[Sequence[int]]
) -> None:
    """The stages are computed again for each place along some `axes` of their readers, so that they
    have the same rows. Those come first among their own axes, and in their buffers."""
    program = edit.program
    stages, own = ([program.stage(name) for name in each] for each in (names, readers))
    given = [[stage.axes[n] for n in each] for stage, each in zip(own, axes, strict=True)]
    results = dict.fromkeys(store.buffer for stage in stages for store in stage.stores)
    extents, *others = ([axis.extent for axis in each] for each in given)
    is_private = not any(program.is_seen_outside(x, (*stages, *own)) for x in results)
    is_plain = all(x.stores for x in (*stages, *own)) and not any(x.in_place for x in stages)
    is_alone = all(len(program.writers[x]) == 1 for x in results)
    if not (is_private and is_plain and is_alone) or any(each != extents for each in others):
        raise ScheduleError(f"blocks {list(names)} cannot be repeated for {list(readers)}")
    wider = {
        x: ir.new_buffer(x.name, [*extents, *ir.shape_of(x)], ir.element_type(x)) for x in results
    }

    def rewritten(stage: Stage, added: Sequence[Axis], place: Sequence[Axis]) -> ir.Stmt:
        def moved(access: Any) -> Any:
            is_load = isinstance(access, TensorLoad)
            if (buffer := wider.get(access.source if is_load else access.buffer)) is None:
                return access
            indices = [*(axis.var for axis in place), *access.indices]
            if is_load:
                return tirx.BufferLoad(buffer, indices)
            return tirx.BufferStore(buffer, access.value, indices)

        kinds = TensorLoad, tirx.BufferStore
        parts = (list(ir.rewrite(list(x), kinds, moved)) for x in (stage.stores, stage.inits))
        return fresh_nest(stage.name, [*added, *stage.axes], *parts)

    added = [Axis(Var("again", "int32"), extent, False) for extent in extents]
    for stage in stages:
        edit.replace(stage, [rewritten(stage, added, added)])
    for stage, place in zip(own, given, strict=True):
        edit.replace(stage, [rewritten(stage, [], place)])
    edit.allocated = [wider.get(each, each) for each in edit.allocated]
