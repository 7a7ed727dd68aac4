"""Reading a nest whose tiles overhang their axes, and whose dots may feed later ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.ir import Var

from autosched.analysis import Axis
from autosched.intrinsics import Intrinsic
from autosched.lowering.tile_ir.blocks import (
    Beyond,
    axes_of,
    named_intrinsic,
    peel_loops,
    read_loop,
    read_tile,
    read_work,
)
from autosched.lowering.tile_ir.nodes import Dot, Kernel, Load, Map, Reduce, Store, TileOp
from autosched.lowering.tile_ir.padding import padded
from autosched.lowering.tile_ir.verifying import expect
from autosched.steps import marks
from autosched.steps.chain_plan import share_of, tile_places
from autosched.tir import ir


def read_chained(
    scope: ir.Stmt, grid: Sequence[ir.Stmt], tile: ir.Stmt, intrinsics: Mapping[str, Intrinsic]
) -> Kernel:
    """`tile` is the block inside the `grid`, with a batch, a part and a tile of rows as axes."""
    name, places, nests = scope.name_hint, axes_of(tile.block), tirx.stmt_list(tile.block.body)
    streams = [n for n, x in enumerate(nests) if isinstance(getattr(x, "body", 0), tirx.SeqStmt)]
    expect(len(streams) == 1 and len(places) == 3, name, "three places and one loop over tiles")
    along, on_cpu = nests[streams[0]], grid[-1].kind != tirx.ForKind.THREAD_BINDING
    reader = _Reader(places, along.loop_var, intrinsics, on_cpu)
    prologue, body, epilogue = (
        list(map(reader.read, each))
        for each in (nests[: streams[0]], tirx.stmt_list(along.body), nests[streams[0] + 1 :])
    )
    expect(bool(reader.iterations), name, "a product that sums over its iterations")
    loop = replace(read_loop(along, reader.iterations[0], _with_fresh_dots(body)), part=places[1])
    shares = ir.same([along.min, along.extent], list(share_of(places[1], loop.extent)))
    expect(shares and bool(loop.dots), name, "an even share of its products' iterations")
    stored = {store.buffer for store in ir.find(tile, tirx.BufferStore)}
    work = replace(
        read_work(grid),
        entering=tuple(zip(places, tile.iter_values, strict=True)),
        counter=next((x.source for x in scope.writes if x.source not in stored), None),
    )
    # Accumulators start from zero as it is.
    sums = {dot.sums for dot in loop.dots}
    prologue = [x for x in prologue if x.body.buffer not in sums or not _clears(x)]
    kernel = Kernel(name, work, loop, tuple(epilogue), tuple(prologue))
    return padded(_with_rows(kernel, loop.dots[0].extent(0), int(grid[-1].annotations[marks.BAND])))


class _Reader:
    def __init__(
        self,
        places: Sequence[Axis],
        iteration: Var,
        intrinsics: Mapping[str, Intrinsic],
        on_cpu: bool,
    ) -> None:
        self._outer = {axis.var: axis.extent for axis in places}
        self._iteration, self._intrinsics, self._on_cpu = iteration, intrinsics, on_cpu
        self._defined: dict[ir.Buffer, Load | Map] = {}
        self.iterations: list[int] = []
        """Along the axis of each dot that has no init."""

    def read(self, nest: ir.Stmt) -> Any:
        loops, realize = peel_loops(nest)
        op, along = read_tile(nest, self._outer, max(3, len(loops)), may_overhang=True)
        if along and marks.INTRINSIC in op.marks:
            return self._dot(op, along, afresh=realize.block.init is not None)
        if along:
            return Reduce(**vars(op), within=along.axis, inits=(), first=along.first)
        if marks.MAP not in op.marks and marks.BULK not in op.marks:
            return Store(**vars(op))
        self._defined[op.body.buffer] = made = (Map if marks.MAP in op.marks else Load)(**vars(op))
        return made

    def _dot(self, op: TileOp, along: Beyond, afresh: bool) -> Dot:
        intrinsic = named_intrinsic(str(op.marks[marks.INTRINSIC]), self._intrinsics)
        reads = [read for read in ir.loads(op.body.value) if read.source in self._defined]
        a, b = reads[-2:]
        rows, columns, depth = intrinsic.shape
        repeats = int(op.marks[marks.REPEATS]) // (rows if self._on_cpu else 1)
        across = max(1, int(op.marks.get(marks.COLUMN_GROUPS, 1)))
        whole = op.columns % (across * columns) == along.length % depth == 0
        expect(whole, op.name, f"whole tiles of {intrinsic.name}")
        if not afresh:
            self.iterations.append(-(-along.axis.extent // along.length))
        return Dot(
            intrinsic,
            op.body.buffer,
            op.origin,
            (self._defined[a.source], self._defined[b.source]),
            (a.indices[1].same_as(along.axis.var), b.indices[1].same_as(along.axis.var)),
            groups=(int(op.marks[marks.GROUPS]), across),
            repeats=(repeats, op.columns // across // columns),
            steps=along.length // depth,
            last_steps=along.length // depth,
            unroll=1,
            iteration=self._iteration,
            afresh=afresh,
        )


def _clears(op: TileOp) -> bool:
    return ir.is_constant(op.body.value, 0)


def _with_fresh_dots(body: list[Any]) -> list[Any]:
    """A dot whose sums are cleared in each iteration does that itself."""
    sums = {op.sums for op in body if isinstance(op, Dot)}
    clearing = [x for x in body if isinstance(x, Map) and x.body.buffer in sums and _clears(x)]
    fresh = {op.body.buffer for op in clearing}
    kept = (op for op in body if not any(op is each for each in clearing))
    return [replace(x, afresh=True) if isinstance(x, Dot) and x.sums in fresh else x for x in kept]


def _with_rows(kernel: Kernel, rows: int, band: int) -> Kernel:
    """Tiled anew, if the schedule took a plug-in's intrinsic to have other rows than it has."""
    store, work = kernel.store, kernel.work
    if store is None or store.rows == rows:
        return kernel
    expect(
        len(kernel.loop.dots) == len(kernel.loop.firsts) + 1, kernel.name, "its intrinsic's rows"
    )
    (batch, _), (part, _), (row_tile, _) = work.entering
    row_tile = row_tile._replace(extent=-(-store.axes[1].extent // rows))
    corner = row_tile.var * rows
    turned = {dot.operands[0].name: dot.transposed[0] for dot in kernel.loop.dots[:-1]}

    def retiled(op: TileOp) -> TileOp:
        if turned.get(op.name):
            return replace(op, origin=(*op.origin[:2], corner), columns=rows)
        if isinstance(op, Load) and op.name not in turned:
            return op
        return replace(op, origin=(op.origin[0], corner, op.origin[2]), rows=rows)

    tiles = work.bound_loop()._replace(extent=batch.extent * part.extent * row_tile.extent)
    places = tile_places(tiles.var, part.extent, row_tile.extent, band)
    entering = tuple(zip((batch, part, row_tile), places, strict=True))
    kernel = kernel.with_ops(
        retiled, lambda x: replace(x, origin=(x.origin[0], corner, x.origin[2]))
    )
    return replace(kernel, work=replace(work, loops=(tiles,), entering=entering))
