"""Replacing a function's scatters and sorts by their kernels, before its workspace is planned."""

from typing import Any

from tvm import s_tir, tirx

from autosched.analysis import Axis
from autosched.analysis.indexed import read_indexed
from autosched.analysis.scatters import Scatter
from autosched.errors import ScheduleError
from autosched.hardware import Hardware
from autosched.lowering.indexed.atomic import by_atomics, in_fixed_point
from autosched.lowering.indexed.by_rows import sort_by_rows
from autosched.lowering.indexed.segments import by_segments, in_order
from autosched.lowering.indexed.selection import write_selection
from autosched.lowering.indexed.updates import Start, Updates
from autosched.lowering.indexed.writer import Writer
from autosched.lowering.tile_ir.reading import is_tile_program
from autosched.steps import marks
from autosched.steps.indexed import (
    FIXED_POINT,
    IN_ORDER,
    SCATTER,
    SELECT,
    SORTED,
    Scattering,
    Sorting,
    decisions_in,
)
from autosched.tir import ir, symbolic
from autosched.tir.sorts import read_sort

_EXPANDED = "expanded"
"""The kind of tile program whose body is its kernels."""


def with_indexed_expanded(root: Any, hardware: Hardware) -> Any:
    """The root block. A sort that no step has taken becomes plain loops."""
    nests, workspace = ir.top_level_nests(root.body), list[ir.Buffer]()
    if not any(_kind(nest) in (SCATTER, SELECT) or read_sort(nest) for nest in nests):
        return root

    def expanded(nest: ir.Stmt) -> ir.Stmt:
        if sort := read_sort(nest):
            loops, positions = sort_by_rows(sort, hardware)
            workspace.append(positions)
            return loops
        if _kind(nest) not in (SCATTER, SELECT):
            return nest
        _write(code := Writer(hardware), nest.block)
        workspace.extend(code.workspace)
        block = s_tir.SBlock(
            [], [], [], "kernels", code.finish(), annotations={marks.TILES: _EXPANDED}
        )
        return s_tir.SBlockRealize([], True, block)

    body = ir.sequence(list(map(expanded, nests)))
    return ir.with_fields(root, body=body, alloc_buffers=[*root.alloc_buffers, *workspace])


def is_expanded(nest: ir.Stmt) -> bool:
    return _kind(nest) == _EXPANDED


def _kind(nest: ir.Stmt) -> str:
    return str(nest.block.annotations[marks.TILES]) if is_tile_program(nest) else ""


def _write(code: Writer, block: Any) -> None:
    indexed = read_indexed(ir.top_level_nests(block.body), list(block.alloc_buffers))
    if indexed is None or code.hardware.kind != "cuda":
        raise ScheduleError(f"Block {block.name_hint} is no scatter or sort for an NVIDIA GPU.")
    sorting = decisions_in(block.annotations, Sorting)
    if indexed.sort:
        write_selection(code, indexed.sort, indexed, sorting)
        return
    how, waiting = decisions_in(block.annotations, Scattering), dict[ir.Buffer, Start]()
    for scatter in indexed.scatters:
        # A fill waits for its buffer's scatter, unless something else needs it first.
        read = ir.variables([scatter.guard, scatter.term, *scatter.indices])
        for buffer, start in list(waiting.items()):
            if buffer in read or code.view(scatter.buffer) in ir.variables(start.value):
                code.fill(buffer, *waiting.pop(buffer))
        if scatter.is_fill:
            waiting[scatter.buffer] = Start.of(code, scatter)
        else:
            _scatter(code, scatter, waiting.pop(scatter.buffer, None), how, sorting)
    for buffer, start in waiting.items():
        code.fill(buffer, *start)


def _scatter(
    code: Writer, scatter: Scatter, start: Start | None, how: Scattering, sorting: Sorting
) -> None:
    if how.method == IN_ORDER:
        in_order(code, scatter, start, how)
    elif how.method == SORTED:
        by_segments(code, scatter, start, how, sorting)
    else:
        updates = Updates.of(code, scatter, scatter.trailing, _in_memory_order(scatter))
        is_fixed = how.method == FIXED_POINT and scatter.is_float_sum
        (in_fixed_point if is_fixed else by_atomics)(code, updates, start, how)


def _in_memory_order(scatter: Scatter) -> list[Axis]:
    """So that neighbouring threads load neighbours from its largest input."""
    loads = ir.loads([scatter.guard, scatter.term, *scatter.indices])
    direct = [load for load in loads if not ir.loads(load.indices)]
    main = max(direct, key=lambda load: symbolic.sampled(ir.bytes_of(load.source)))
    analyzer, zeros = ir.analyzer_over({}), {axis.var: 0 for axis in scatter.axes}

    def stride(axis: Axis) -> float:
        offsets = [ir.flat_offset(main.source, main.indices)] * 2
        a, b = (ir.substitute(x, zeros | {axis.var: n}) for n, x in enumerate(offsets))
        step = analyzer.simplify(b - a)
        return abs(step.value) if isinstance(step, tirx.IntImm) and step.value else float("inf")

    return sorted(scatter.axes, key=lambda axis: -stride(axis))
