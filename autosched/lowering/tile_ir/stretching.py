"""A kernel that was scheduled at one sample of the sizes, made to cover any."""

from dataclasses import replace
from typing import Any, TypeVar

from tvm import tirx
from tvm.ir import Call, StringImm, Var

from autosched.analysis import Axis
from autosched.lowering.tile_ir.nodes import Dot, GridLoop, Kernel, TileOp
from autosched.steps import marks
from autosched.tir import ir, symbolic

Op = TypeVar("Op", bound=TileOp)
_WIDEST_BAND = 16


def stretched(kernel: Kernel, sizes: Any) -> Kernel:
    """The tiles and their order stay; their numbers and places follow `marks.SIZES`."""
    batches, rows, columns, depth, parts = map(ir.extent_of, sizes)
    work, loop, first = kernel.work, kernel.loop, kernel.loop.dots[0]
    iterations = -(-depth // (first.depth * parts)) if symbolic.is_symbolic(depth) else loop.extent
    tile = 1, first.extent(0), first.extent(1)
    counts = [batches * parts, -(-rows // tile[1]), -(-columns // tile[2])]
    band, cluster = _band(kernel), work.cluster
    along = 1 if band > 1 else 2
    # A block past the edge only loads its share for its cluster.
    whole = -(-counts[along] // cluster) * cluster
    keeps_clusters = symbolic.is_symbolic(whole) or whole == counts[along]
    symbolic.require(keeps_clusters and band % cluster in (0, along - 1), "its clusters are ragged")
    counts[along] = whole

    number, tiles = Var("tile", "int32"), counts[0] * counts[1] * counts[2]
    places = [Var(name, "int32") for name in ("batch", "row", "column")]
    analyzer = ir.analyzer_over(dict(zip(places, counts, strict=True)))

    def span(n: int, length: int) -> tuple[ir.Expr, int]:
        return analyzer.simplify(places[n] * length), counts[n] * length

    batch, row, column = (span(*each) for each in enumerate(tile))

    def placed(op: Op, *spans: tuple[ir.Expr, int]) -> Op:
        pairs = zip(op.axes, spans, strict=True)
        return replace(
            op,
            axes=tuple(axis._replace(extent=extent) for axis, (_, extent) in pairs),
            origin=tuple(corner for corner, _ in spans),
            body=with_part_depth(op.body, ir.cast("int32", iterations * first.depth)),
        )

    def loaded(dot: Dot, n: int) -> Any:
        own, length = (row, column)[dot.intrinsic.inputs[n].axis], dot.tile_depth(n)
        spans = own, (loop.var * length, iterations * length)
        return placed(dot.operands[n], batch, *spans[:: -1 if dot.transposed[n] else 1])

    loads = {x.name: loaded(dot, n) for dot in loop.dots for n, x in enumerate(dot.operands)}

    def moved(dot: Dot) -> Dot:
        return replace(
            dot,
            origin=(batch[0], row[0], column[0]),
            operands=tuple(loads[each.name] for each in dot.operands),
            scales=tuple(placed(scale, batch, row, column) for scale in dot.scales),
        )

    outer = work.loops[-1]
    is_single = outer.kind == tirx.ForKind.SERIAL
    kind = tirx.ForKind.PARALLEL if is_single and symbolic.is_symbolic(tiles) else outer.kind
    work = replace(
        work,
        loops=(GridLoop(number, tiles, kind),),
        blocks=0 if work.blocks == outer.extent else work.blocks,
        entering=tuple(
            (Axis(var, count, False), value)
            for var, count, value in zip(places, counts, _places(number, counts, band), strict=True)
        ),
        apart=places[along],
        band=band,
    )
    return Kernel(
        kernel.name,
        work,
        replace(loop, extent=iterations, body=(*loads.values(), *map(moved, loop.dots))),
        tuple(placed(op, batch, row, span(2, op.columns)) for op in kernel.epilogue),
    )


def with_part_depth(root: Any, depth: ir.Expr) -> Any:
    def replaced(call: Call) -> ir.Expr:
        stands_in = any(isinstance(x, StringImm) and x.value == marks.PART_DEPTH for x in call.args)
        return depth if stands_in else call

    return ir.rewrite(root, Call, replaced)


def _band(kernel: Kernel) -> int:
    """How many blocks in a row of the sample lie in one column."""
    loops, dot = kernel.work.loops, kernel.loop.dots[0]
    analyzer, first = ir.analyzer_over({}), {loop.var: 0 for loop in loops}
    band = 1
    while band < min(loops[-1].extent, _WIDEST_BAND):
        corner = ir.substitute(list(dot.origin), first | {loops[-1].var: band})
        if [int(analyzer.simplify(each)) for each in corner] != [0, band * dot.extent(0), 0]:
            break
        band += 1
    return band


def _places(number: Var, counts: list[int], band: int) -> list[ir.Expr]:
    """Band by band, and in each column by column. The last band may be lower than the others."""
    batches, rows, columns = counts

    def divided(position: ir.Expr, extent: int) -> tuple[ir.Expr, ir.Expr]:
        return position // ir.cast("int32", extent), position % ir.cast("int32", extent)

    batch, within = (0, number) if batches == 1 else divided(number, rows * columns)
    if band == 1 or columns == 1:
        row, column = divided(within, columns)
    else:
        above, within = divided(within, band * columns)
        height = band if rows % band == 0 else tirx.max(tirx.min(rows - above * band, band), 1)
        row, column = above * band + within % height, within // height
    return [ir.cast("int32", each) for each in (batch, row, column)]
