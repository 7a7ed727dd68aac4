"""Reading single blocks and loops of a scheduled nest."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.errors import ScheduleError
from autosched.intrinsics import Intrinsic
from autosched.lowering.tile_ir.nodes import GridLoop, Loop, TileOp, Work
from autosched.lowering.tile_ir.verifying import expect
from autosched.steps import marks
from autosched.tir import ir


class Beyond(NamedTuple):
    """The part of a reduced axis that one tile covers."""

    axis: Axis
    first: ir.Expr
    length: int


def named_intrinsic(name: str, intrinsics: Mapping[str, Intrinsic]) -> Intrinsic:
    if name not in intrinsics:
        raise ScheduleError(
            f"The schedule uses the intrinsic {name!r}, which is neither shipped nor installed. "
            "Install the plug-in that has it, or pass it in intrinsics=."
        )
    return intrinsics[name]


def peel_loops(nest: ir.Stmt) -> tuple[tuple[ir.Stmt, ...], ir.Stmt]:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    return tuple(loops), nest


def read_work(loops: Sequence[ir.Stmt]) -> Work:
    notes = loops[-1].annotations if loops else {}
    return Work(
        tuple(GridLoop(each.loop_var, ir.extent_of(each.extent), each.kind) for each in loops),
        resident=int(notes.get(marks.RESIDENT, 1)),
        blocks=int(notes.get(marks.GRID, 0)),
        cluster=int(notes.get(marks.CLUSTER, 1)),
        consumer_sets=int(notes.get(marks.TEAMS, 1)),
        producers=int(notes.get(marks.PRODUCERS, 1)),
        producer_registers=int(notes.get(marks.PRODUCER_REGISTERS, 0)),
        hoists=bool(int(notes.get(marks.HOIST, 0))),
        skips=bool(int(notes.get(marks.SKIP, 0))),
        parts=int(notes.get(marks.PARTS, 1)),
    )


def read_loop(along: ir.Stmt, extent: int, body: Sequence[Any], stages: int = 1) -> Loop:
    """`stages` is the default."""
    notes = along.annotations
    flags = marks.PREFETCH, marks.INTERLEAVE, marks.OVERLAP, marks.PING_PONG, marks.QUICK
    options = {key.removeprefix(marks.PREFIX): bool(int(notes.get(key, 0))) for key in flags}
    stages = int(notes.get(marks.STAGES, stages))
    options["skips"] = bool(int(notes.get(marks.SKIP, 0)))
    return Loop(along.loop_var, extent, tuple(body), stages, part=None, count=None, **options)


def open_block(
    nest: ir.Stmt, depth: int, may_overhang: bool = False
) -> tuple[tuple[ir.Stmt, ...], Any, dict[Var, ir.Expr]]:
    """The loops, the block, and the value of each of its axes."""
    loops, realize = peel_loops(nest)
    expect(isinstance(realize, s_tir.SBlockRealize), "of tiles", "one block in each nest")
    block = realize.block
    values = dict(zip((axis.var for axis in block.iter_vars), realize.iter_values, strict=True))
    edges = [values[axis.var] < axis.extent for axis in axes_of(block) if may_overhang]
    whole = all(any(ir.same(x, edge) for edge in edges) for x in ir.conjuncts(realize.predicate))
    expect(whole and len(loops) == depth, block.name_hint, f"{depth} loops over whole tiles")
    return loops, block, values


def read_tile(
    nest: ir.Stmt, outer: Mapping[Var, int], depth: int = 3, may_overhang: bool = False
) -> tuple[TileOp, Beyond | None]:
    """Also its fourth axis, if its `depth` is four. `outer` are the variables around it."""
    loops, block, values = open_block(nest, depth, may_overhang)
    inner = {loop.loop_var: int(loop.extent) for loop in loops}
    analyzer = ir.analyzer_over({**outer, **inner})
    origin = tuple(
        analyzer.simplify(value - loop.loop_var)
        for value, loop in zip(values.values(), loops, strict=True)
    )
    (batches, rows, columns, *more), axes = inner.values(), axes_of(block)
    is_tile = batches == 1 and not ir.variables(list(origin)) & set(inner)
    expect(is_tile, block.name_hint, "a dense tile of a single batch")
    notes = dict(block.annotations)
    op = TileOp(block.name_hint, axes[:3], origin[:3], rows, columns, block.body, notes)
    return op, Beyond(axes[3], origin[3], more[0]) if more else None


def axes_of(block: Any) -> tuple[Axis, ...]:
    return tuple(Axis(axis.var, ir.extent_of(axis.dom.extent), False) for axis in block.iter_vars)
