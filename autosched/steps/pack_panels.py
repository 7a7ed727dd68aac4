"""The rewrite that packs one operand of a staged contraction whole, before any tile is multiplied.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched import ir
from autosched.analysis.function import unused_name
from autosched.errors import ScheduleError
from autosched.layout.panels import Panels
from autosched.steps import marks
from autosched.steps.editing import scope
from autosched.steps.grid import regions

PACKING = "packing"
"""The value of `marks.TILES` around a block that packs."""
_TRANSPOSED = f"{marks.PREFIX}transposed"


def pack_panels(
    func: tirx.PrimFunc, fill: str, *, transposed: bool, **layout: int
) -> tuple[tirx.PrimFunc, str]:
    """Give the expression of the block `fill` to a new block, which writes it out as `Panels`.

    `fill` then copies from those. Both carry the layout, so that the lowering can read the panels
    in place instead. It is `transposed` if its depth comes before its own axis.
    Returns the new block's name too.
    """
    panels, nests = Panels(**layout), list(ir.top_level_nests(func.body.block.body))
    place = next((n for n, nest in enumerate(nests) if _nests_of(nest, fill)), None)
    if place is None:
        raise ScheduleError(f"block {fill} fills no tile")
    (nest,) = _nests_of(nests[place], fill)
    (block,) = ir.find(nest, s_tir.SBlock)
    store, order = block.body, -1 if transposed else 1
    (batch, *at), (batches, *extents) = store.indices, store.buffer.shape
    (extent, depths), analyzer = extents[::order], ir.analyzer_over({})
    remainders = extent % panels.strip, depths % panels.period
    if not all(analyzer.can_prove_equal(ir.cast("int32", each), 0) for each in remainders):
        raise ScheduleError(f"block {fill} does not make whole panels")

    taken = {each.name_hint for each in ir.find(func.body, s_tir.SBlock)}
    name, outer = (unused_name(f"{fill}_{role}", taken) for role in ("pack", "panels"))
    shape = [analyzer.simplify(ir.cast("int32", each)) for each in panels.shape(extent, depths)]
    packed = ir.new_buffer(name, [batches, *shape], ir.element_type(store.buffer))
    indices = [batch, *panels.indices(*at[::order])]
    notes = {f"{marks.PREFIX}{key}": value for key, value in asdict(panels).items()}
    notes[_TRANSPOSED] = int(transposed)

    def with_block(root: ir.Stmt, **changes: Any) -> ir.Stmt:
        changed = ir.with_fields(block, annotations=notes, **changes)
        return ir.rewrite(root, s_tir.SBlock, lambda x: changed if x.name_hint == fill else x)

    write = tirx.BufferStore(packed, store.value, indices)
    packing = with_block(nest, name_hint=name, body=write, writes=regions([(packed, indices)]))
    own = [loop.loop_var for loop in ir.find(nest, tirx.For)] + list(store.indices)
    packing = ir.substitute(packing, {var: Var(var.name, ir.dtype_of(var)) for var in own})
    copy = tirx.BufferStore(store.buffer, tirx.BufferLoad(packed, indices), store.indices)
    tiles = with_block(nests[place], body=copy, reads=regions([(packed, indices)])).block
    nests[place : place + 1] = [
        scope(outer, packing, [], {marks.TILES: PACKING}),
        scope(tiles.name_hint, tiles.body, list(tiles.alloc_buffers), tiles.annotations),
    ]
    allocated = [*func.body.block.alloc_buffers, packed]
    return ir.with_root(func, body=ir.sequence(nests), alloc_buffers=allocated), name


def marked_panels(notes: Mapping[str, Any]) -> Panels | None:
    """The layout in a block's annotations, if it writes panels or copies from them."""
    if _TRANSPOSED not in notes:
        return None
    return Panels(*(int(notes[f"{marks.PREFIX}{each.name}"]) for each in fields(Panels)))


def is_transposed(notes: Mapping[str, Any]) -> bool:
    return bool(int(notes[_TRANSPOSED]))


def _nests_of(nest: ir.Stmt, name: str) -> list[ir.Stmt]:
    """Those of a staged contraction that hold the named block and no other."""
    if not (isinstance(nest, s_tir.SBlockRealize) and marks.TILES in nest.block.annotations):
        return []
    return [
        each
        for each in tirx.stmt_list(nest.block.body)
        if [block.name_hint for block in ir.find(each, s_tir.SBlock)] == [name]
    ]
