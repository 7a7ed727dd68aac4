"""How a product's tiles lie in the array that they are stored to."""

from math import prod
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.access import VECTOR_BYTES, Runs
from autosched.analysis.contraction import stride_along, unfuse
from autosched.analysis.group import Group
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic

_MOST_INTERLEAVED = 8


class ResultLayout(NamedTuple):
    along_rows: bool
    """Whether memory is closer from one row to the next than from one column to the next."""
    run: int
    """Aligned, consecutive elements in that direction, up to 16 bytes of them."""
    interleave: int
    """The steps in the other direction that lie closer still, as the phases of a stride may."""
    is_strided: bool
    """Whether its neighbours in memory belong to other batches."""
    order: list[int]
    """The product's spatial axes, from the one with the longest stride."""


def find_result_layout(group: Group) -> ResultLayout | None:
    """None unless it stores one array, whose rows and columns have fixed sizes."""
    first, roles = group.first, group.roles[1:3]
    fixed = all(group.program.is_fixed(first, role[1:] or role) for role in roles)
    if len(group.stored_whole) != 1 or group.segments or not (all(roles) and fixed):
        return None
    (stage,) = group.stored_whole
    store = ir.substitute(stage.store, group.members[stage].axes)
    place = tirx.BufferLoad(store.buffer, store.indices)
    if is_symbolic(*ir.shape_of(store.buffer)):
        return None
    down, across = (stride_along(first, place, role[-1]) for role in roles)
    closer, other = ([first.axes[n] for n in x] for x in roles[:: 1 if down < across else -1])
    is_interleaved = (min(down, across), max(down, across)) == (1, closer[-1].extent)
    is_interleaved &= len(closer) > 1 and closer[-1].extent <= _MOST_INTERLEAVED
    along, interleave = ([*other, closer[-1]], closer[-1].extent) if is_interleaved else (closer, 1)
    others = {axis.var: Var(axis.var.name, "int32") for axis in first.axes}
    fused, extent = Var("fused", "int32"), prod(axis.extent for axis in along)
    extents = {others[axis.var]: axis.extent for axis in first.axes} | {fused: extent}
    analyzer = ir.analyzer_over(extents)
    parts = ir.substitute(
        [place, ir.every([*group.edges, group.guard])], others | unfuse(fused, along)
    )
    placed, edges = ir.narrow_indices(parts, analyzer)
    offset = ir.merged_offset(placed.source, placed.indices, analyzer)
    both = analyzer.simplify(offset), edges

    def is_whole(width: int) -> bool:
        runs = Runs(analyzer, extent, width)
        offset, edges = ir.substitute(list(both), {fused: runs.position})
        start = runs.start(offset)
        is_aligned = start is not None and runs.alignment(start) == width
        return extent % width == 0 and is_aligned and runs.uniform(edges) is not None

    run = VECTOR_BYTES // dtypes.size(ir.dtype_of(place))
    while run > 1 and not is_whole(run):
        run //= 2
    spatial = (n for n, axis in enumerate(first.axes) if not axis.reduction and axis.extent != 1)
    order = sorted(spatial, key=lambda n: -stride_along(first, place, n))
    along_rows, is_strided = (down < across) != is_interleaved, order[-1] in group.roles[0]
    return ResultLayout(along_rows, run, interleave, is_strided, order)
