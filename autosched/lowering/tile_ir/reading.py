"""Reading the tile IR out of a scheduled loop nest."""

from collections.abc import Mapping, Sequence
from functools import partial

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.folds import find_fold
from autosched.analysis.scales import scale_in
from autosched.analysis.stage import simultaneous_stores
from autosched.errors import ScheduleError
from autosched.intrinsics import Intrinsic
from autosched.lowering.tile_ir.blocks import (
    axes_of,
    named_intrinsic,
    open_block,
    peel_loops,
    read_loop,
    read_tile,
    read_work,
)
from autosched.lowering.tile_ir.chained import read_chained
from autosched.lowering.tile_ir.nodes import (
    Dot,
    Kernel,
    Load,
    Reduce,
    Scale,
    Store,
    TileOp,
)
from autosched.lowering.tile_ir.stretching import stretched, with_part_depth
from autosched.lowering.tile_ir.verifying import expect, verify
from autosched.steps import marks
from autosched.tir import ir, shields

Span = tuple[ir.Expr, int]
"""A position in the block's tile, and the tile's extent that way."""


def is_tile_program(nest: ir.Stmt) -> bool:
    return isinstance(nest, s_tir.SBlockRealize) and marks.TILES in nest.block.annotations


def is_tile_kernel(nest: ir.Stmt) -> bool:
    """Whether it is one that `read_kernel` takes."""
    return is_tile_program(nest) and not isinstance(nest.block.annotations[marks.TILES], str)


def is_chain(nest: ir.Stmt) -> bool:
    return is_tile_kernel(nest) and isinstance(peel_loops(nest.block.body)[1], s_tir.SBlockRealize)


def read_kernel(nest: ir.Stmt, intrinsics: Mapping[str, Intrinsic]) -> Kernel:
    """Verified, and for every size that the nest is marked to serve."""
    grid, body = peel_loops(nest.block.body)
    read = read_chained if is_chain(nest) else _read_products
    verify(kernel := read(nest.block, grid, body, intrinsics))
    sizes = nest.block.annotations.get(marks.SIZES)
    if sizes is None and kernel.work.hoists and kernel.store and not is_chain(nest):
        # At its own sizes, which gives the tile's places names.
        extents = (*(axis.extent for axis in kernel.store.axes), 1, 1)
        sizes = [ir.cast("int32", each) for each in extents]
    return kernel if sizes is None else stretched(kernel, sizes)


def _read_products(
    scope: ir.Stmt, grid: Sequence[ir.Stmt], body: ir.Stmt, intrinsics: Mapping[str, Intrinsic]
) -> Kernel:
    name, (along, *after) = scope.name_hint, tirx.stmt_list(body)
    expect(bool(after) and isinstance(along, tirx.For), name, "a reduction, then an epilogue")
    outer = {loop.loop_var: int(loop.extent) for loop in (*grid, along)}
    *loading, product = tirx.stmt_list(along.body)
    loads = [Load(**vars(read_tile(each, outer)[0])) for each in loading]
    epilogue = tuple(_read_epilogue(each, outer) for each in after)
    dots = _read_dots(product, loads, outer, intrinsics)
    stages = 1 + (dots[0].intrinsic.roles is not None)
    loop = read_loop(along, int(along.extent), [*loads, *dots], stages)
    return Kernel(name, read_work(grid), loop, epilogue)


def _read_epilogue(nest: ir.Stmt, outer: dict[Var, int]) -> Reduce | Store:
    block = getattr(peel_loops(nest)[1], "block", None)
    if block is None or block.init is None:
        return Store(**vars(read_tile(nest, outer)[0]))
    steps, starts = (simultaneous_stores(x, any_size=True) or [] for x in (block.body, block.init))
    expect(bool(steps and find_fold(steps)), block.name_hint, "steps that may be regrouped")
    op, within = read_tile(nest, outer, depth=4)
    assert within is not None
    expect(within.length == within.axis.extent, op.name, "all of a segment's steps")
    fields = vars(op) | {"body": ir.sequence(steps)}
    return Reduce(**fields, within=within.axis, inits=tuple(each.value for each in starts))


def _read_dots(
    nest: ir.Stmt, loads: list[Load], outer: dict[Var, int], intrinsics: Mapping[str, Intrinsic]
) -> list[Dot]:
    loops, block, values = open_block(nest, 8)
    name = block.name_hint
    intrinsic = named_intrinsic(str(block.annotations.get(marks.INTRINSIC)), intrinsics)
    group_column, group_row, step, repeat_row, repeat_column, *atom = loops
    inner = tuple(int(loop.extent) for loop in atom)
    expect(inner == intrinsic.shape, name, f"inner loops of {intrinsic.shape}")
    own = _span(group_row, repeat_row, atom[0]), _span(group_column, repeat_column, atom[1])
    depth = _span(step, atom[2])
    analyzer = ir.analyzer_over(outer | {loop.loop_var: int(loop.extent) for loop in loops})
    corner = ir.substitute(list(values.values())[:3], {loop.loop_var: 0 for loop in loops})
    origin = tuple(map(analyzer.simplify, corner))
    at = [origin[0], origin[1] + own[0][0], origin[2] + own[1][0]]
    dense = all(map(analyzer.can_prove_equal, values.values(), at))
    expect(dense, name, "a dense tile of accumulators")
    by_tile = {load.body.buffer: load for load in loads}

    def is_transposed(read: TensorLoad, axis: Span) -> bool:
        load, mine = by_tile[read.source], ir.substitute(list(read.indices), values)
        for transposed, (rows, columns) in ((False, (axis, depth)), (True, (depth, axis))):
            theirs = ir.substitute(load.body.indices, load.at(rows[0], columns[0]))
            same = all(map(analyzer.can_prove_equal, theirs, mine))
            if same and (load.rows, load.columns) == (rows[1], columns[1]):
                return transposed
        raise ScheduleError(f"Block {load.name} does not load the very tile that is multiplied.")

    def scales_of(term: ir.Expr) -> tuple[Scale, ...]:
        product = term
        while isinstance(product, tirx.Mul) and ir.variables(product.b).isdisjoint(by_tile):
            product = product.a
        if product.same_as(term):
            return ()
        expect((written := scale_in(term, product)) is not None, name, "a plain scale")
        along = {block.iter_vars[-1].var: list(values.values())[-1]}
        scale, inside = ir.substitute(written, along), {loop.loop_var: 0 for loop in loops}
        steps = int(step.extent)
        for length in (n for n in range(steps, 0, -1) if steps % n == 0):
            firsts = range(0, steps, length)
            within = Var("within", "int32")
            ir.bind_extent(analyzer, within, length)
            runs = [ir.substitute(scale, {step.loop_var: within + first}) for first in firsts]
            if all(_is_steady(x, {within, *inside}, length * inner[2], analyzer) for x in runs):
                bodies = (ir.substitute(run, inside | {within: 0}) for run in runs)
                shape = axes_of(block)[:3], origin, own[0][1], own[1][1]
                return tuple(Scale(name, *shape, body, {}) for body in bodies)
        raise ScheduleError(f"Block {name} has a scale that changes within an instruction's K.")

    shared = partial(
        Dot,
        intrinsic,
        origin=origin,
        groups=(int(group_row.extent), int(group_column.extent)),
        repeats=(int(repeat_row.extent), int(repeat_column.extent)),
        steps=int(step.extent),
        unroll=int(step.annotations.get(marks.UNROLL, 1)),
        iteration=list(outer)[-1],
    )
    by_role = {str(load.marks[marks.INPUT]): load for load in loads if marks.INPUT in load.marks}
    if by_role or intrinsic.is_encoded:
        roles = [each.role for each in intrinsic.inputs]
        expect(by_role.keys() == set(roles), name, f"a tile for each of {', '.join(roles)}")
        operands, reads = tuple(map(by_role.__getitem__, roles)), ir.loads(block.body.value)
        along = block.iter_vars[-1].var
        turned = {x.source for x in reads if along in ir.variables(x.indices[1])}
        dot = shared(
            block.body.buffer,
            operands=operands,
            transposed=tuple(x.body.buffer in turned for x in operands),
            last_steps=int(step.extent),
            recoding=tuple(int(x, 16) for x in str(block.annotations.get(marks.RECODING, ""))),
        )
        _expect_own_tiles(dot, analyzer)
        return [dot]

    def dot_of(update: ir.Stmt) -> Dot:
        reads = [read for read in ir.loads(update.value) if read.source in by_tile]
        expect(len(reads) == 2, name, "two loaded tiles in each product")
        a, b = (by_tile[read.source] for read in reads)
        first, second = map(is_transposed, reads, own)
        scales, last_steps = scales_of(update.value.b), int(step.extent)
        if len(scales) < 2:
            last_steps = max(1, min(last_steps, -(-_last_depth(a, first, outer) // inner[2])))
        return shared(
            update.buffer,
            operands=(a, b),
            transposed=(first, second),
            last_steps=last_steps,
            scales=scales,
        )

    return list(map(dot_of, tirx.stmt_list(block.body)))


def _expect_own_tiles(dot: Dot, analyzer: shields.Analyzer) -> None:
    for n, (given, load) in enumerate(zip(dot.intrinsic.inputs, dot.operands, strict=True)):
        own = dot.origin[1 + given.axis], dot.extent(given.axis)
        along = dot.iteration * dot.tile_depth(n), dot.tile_depth(n)
        corner, shape = zip(*(own, along)[:: -1 if dot.transposed[n] else 1], strict=True)
        same = all(map(analyzer.can_prove_equal, load.origin, (dot.origin[0], *corner)))
        expect(same and (load.rows, load.columns) == shape, load.name, "the very tile that is read")


def _is_steady(scale: ir.Expr, inside: set[Var], depth: int, analyzer: shields.Analyzer) -> bool:
    """Whether it ignores the loops `inside` a run of this depth."""

    def by_tiles(quotient: ir.Expr) -> ir.Expr:
        if not isinstance(quotient.b, tirx.IntImm) or quotient.b.value % depth:
            return quotient
        return analyzer.simplify(quotient.a // depth) // (quotient.b.value // depth)

    scale = with_part_depth(scale, Var("tiles", "int32") * depth)
    return ir.variables(ir.rewrite(scale, tirx.FloorDiv, by_tiles)).isdisjoint(inside)


def _span(*levels: ir.Stmt) -> Span:
    at, extent = tirx.const(0, "int32"), 1
    for loop in levels:
        at, extent = at * loop.extent + loop.loop_var, extent * int(loop.extent)
    return at, extent


def _last_depth(load: TileOp, transposed: bool, outer: dict[Var, int]) -> int:
    """How much of the last iteration's tile comes before the edge of the reduction."""
    n, (iteration, iterations) = 1 if transposed else 2, list(outer.items())[-1]
    start = ir.analyzer_over(outer).simplify(
        ir.substitute(load.origin[n], {iteration: iterations - 1})
    )
    edges = (
        int(each.b) - int(start)
        for each in ir.conjuncts(peel_zero_guards(load.body.value).condition)
        if isinstance(each, tirx.LT) and each.a.same_as(load.axes[n].var)
        if isinstance(each.b, tirx.IntImm) and isinstance(start, tirx.IntImm)
    )
    return min(edges, default=load.axes[n].extent)
