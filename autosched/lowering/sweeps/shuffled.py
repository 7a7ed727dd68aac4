"""A CPU's loads whose lanes are not neighbours in memory, as whole vectors and shuffles."""

from collections.abc import Mapping
from itertools import product

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.layout.panels import LONGEST_STRIDE, turned_side
from autosched.lowering.tiles.emitter import registers
from autosched.lowering.tiles.shuffles import Bound, named, regroup
from autosched.tir import dtypes, ir, shields


def with_dense_loads(body: ir.Stmt) -> ir.Stmt:
    """After vectorising. LLVM would load every second element one by one."""

    def dense(load: TensorLoad) -> ir.Expr:
        *others, ramp = load.indices or [None]
        if ramp is None or not _held_as(load) == ir.element_of(load) != "bool":
            return load
        if not (isinstance(ramp, tirx.Ramp) and isinstance(ramp.stride, tirx.IntImm)):
            return _repeated(load)
        stride, lanes = ramp.stride.value, int(ramp.lanes)
        if not 1 < stride <= min(LONGEST_STRIDE, lanes):
            return load
        # The last vector moves back, so that nothing past the last lane is read.
        one, back = ir.constant_like(ramp.base, 1), stride - 1
        starts = [n * lanes - back * (n == back) for n in range(stride)]
        runs = (tirx.Ramp(ramp.base + start, one, lanes) for start in starts)
        picked = [n + back * (n >= back * lanes) for n in range(0, lanes * stride, stride)]
        return tirx.Shuffle([tirx.BufferLoad(load.source, [*others, x]) for x in runs], picked)

    return ir.rewrite(body, TensorLoad, dense)


def _repeated(load: TensorLoad) -> ir.Expr:
    """Where neighbouring lanes share an element, as packed weights do."""
    *others, index = load.indices
    terms = ir.operands(index, tirx.Add)
    moving = [x for x in terms if not isinstance(x, tirx.Broadcast)]
    if len(moving) != 1 or not isinstance(moving[0], tirx.FloorDiv):
        return load
    ramp, share = moving[0].a, getattr(moving[0].b, "value", None)
    if not (isinstance(ramp, tirx.Ramp) and ir.is_constant(ramp.stride, 1)):
        return load
    if not (
        isinstance(ramp.base, tirx.IntImm) and isinstance(share, tirx.IntImm) and share.value > 0
    ):
        return load
    places = [(ramp.base.value + n) // share.value for n in range(int(ramp.lanes))]
    if (count := places[-1] - places[0] + 1) == 1:
        return load
    first = ir.constant_like(ramp.base, places[0])
    start = sum((x.value for x in terms if isinstance(x, tirx.Broadcast)), first)
    run = tirx.BufferLoad(load.source, [*others, tirx.Ramp(start, ramp.stride, count)])
    # TVM lets no shuffle be longer than its sources.
    unused = tirx.Broadcast(tirx.const(0, ir.element_of(load)), len(places))
    return tirx.Shuffle([run, unused], [n - places[0] for n in places])


class Turner:
    """Reads a patch along the rows of its source, and transposes it in registers."""

    def __init__(self, sizes: Mapping[Var, int], vector: Var, analyzer: shields.Analyzer) -> None:
        self._sizes, self._vector, self._analyzer = sizes, vector, analyzer
        self.statements: list[ir.Stmt] = []
        self.allocated: list[ir.Buffer] = []

    def turned(self, values: list[ir.Expr]) -> list[ir.Expr]:
        choices = [x.args[1:] for x in ir.find(values, Call) if ir.is_choice(x)]
        guarded, done = {x.source for x in ir.loads(choices)}, list[tuple[ir.Expr, ir.Expr]]()

        def from_tile(load: TensorLoad) -> ir.Expr:
            if load.source in guarded or load.source.scope() == "local" or ir.loads(load.indices):
                return load
            if (tile := next((y for x, y in done if ir.same(x, load)), None)) is None:
                done.append((load, tile := self._tile_of(load)))
            return tile

        return list(ir.rewrite(values, TensorLoad, from_tile))

    def _tile_of(self, load: TensorLoad) -> ir.Expr:
        sizes, vector, dtype = self._sizes, self._vector, _held_as(load)
        used = [x for x in sizes if x in ir.variables(load) and sizes[x] > 1 and x is not vector]
        along = next((x for x in used if self._is_dense(load, x)), None)
        if along is None or vector not in ir.variables(load) or self._is_dense(load, vector):
            return load
        if dtype == "bool" or not (side := turned_side(sizes[along], sizes[vector])):
            return load
        others = [x for x in used if x is not along]
        places = list(product(*(range(sizes[x]) for x in others)))
        area, start = sizes[along] * sizes[vector], tirx.const(0, "int32")
        self.allocated.append(tile := registers("turned", len(places) * area, dtype))
        corners = list(product(range(0, sizes[along], side), range(0, sizes[vector], side)))
        for (n, place), (top, left) in product(enumerate(places), corners):
            rows = []
            for row in range(left, left + side):
                at = dict.fromkeys(sizes, 0) | dict(zip(others, place, strict=True)) | {vector: row}
                offsets = [n * area + (top + x) * sizes[vector] + row for x in range(side)]
                rows.append(Bound(self._run(load, at, along, top, side), offsets))
            for column in regroup(rows, self.statements):
                span = tirx.Ramp(column.offsets[0], 1, len(column.offsets))
                self.statements.append(tirx.BufferStore(tile, column.value, [span]))
        for var in others:
            start = start * sizes[var] + var
        return ir.cast(ir.dtype_of(load), tile[start * area + along * sizes[vector] + vector])

    def _run(
        self, load: TensorLoad, at: dict[Var, int], along: Var, first: int, length: int
    ) -> ir.Expr:
        lane, dtype = Var("lane", "int32"), _held_as(load)
        self.allocated.append(run := registers("run", length, dtype))
        value = ir.cast(dtype, ir.substitute(load, {**at, along: first + lane}))
        put = tirx.BufferStore(run, value, [lane])
        self.statements.append(tirx.For(lane, 0, length, tirx.ForKind.VECTORIZED, put))
        return named(tirx.BufferLoad(run, [tirx.Ramp(0, 1, length)]), self.statements)

    def _is_dense(self, load: TensorLoad, var: Var) -> bool:
        offset = ir.merged_offset(load.source, load.indices, self._analyzer)
        step = ir.substitute(offset, {var: 1}) - ir.substitute(offset, {var: 0})
        return ir.is_constant(self._analyzer.simplify(step), 1)


def _held_as(load: TensorLoad) -> str:
    """TVM shuffles no narrow floats."""
    dtype = ir.element_of(load)
    return "float32" if dtypes.is_float(dtype) and dtypes.size(dtype) < 4 else dtype
