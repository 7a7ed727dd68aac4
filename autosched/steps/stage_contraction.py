"""The rewrite that turns any contraction into a padded, batched matrix product.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched import dtypes, ir
from autosched.analysis import Program, Stage
from autosched.analysis.contraction import find_factors, unfuse
from autosched.analysis.function import unused_name
from autosched.analysis.program import Fused
from autosched.errors import ScheduleError
from autosched.steps import marks

_BATCH, _ROWS, _COLUMNS, _DEPTH = range(4)
_RESULT = _BATCH, _ROWS, _COLUMNS
_AXIS_NAMES = ("batch", "row", "column", "depth")


class Staged(NamedTuple):
    func: tirx.PrimFunc
    blocks: dict[str, str]
    """The name of each new block, by its role; the product keeps the name of its stage."""


def stage_contraction(
    func: tirx.PrimFunc,
    name: str,
    epilogue: Sequence[str],
    *,
    axes: Sequence[Sequence[int]],
    padded: Sequence[int],
    swapped: bool,
    transposed: Sequence[bool],
    types: Sequence[str],
    parts: int = 1,
    packed: Sequence[bool] = (False, False),
) -> Staged:
    """Replace a stage and its epilogue by four blocks:

        a[batch, row, depth]    = the first factor, or zero past its edge
        b[batch, column, depth] = the second factor, or zero past its edge
        sum[batch, row, column] += a * b
        out: the stage's own store and the epilogue's, from `sum`

    `axes` lists the stage's axes that make up batch, row, column and depth. `padded` is the
    extent of the last three. A `transposed` operand has depth before its own axis. `types` are
    the dtypes of a, b and sum.

    With several `parts`, each batch becomes so many, each with its own stretch of the padded
    depth. `out` then stores partial sums, and a fifth block, `finish`, adds them up in order and
    does what `out` would have done.

    A `packed` operand is first written out whole, by a block `pack_a` or `pack_b`, in the order
    and dtype of its tile, with rows padded to a multiple of 16 elements.
    """
    program = Program(func)
    stage = program.stage(name)
    factors = find_factors(stage)
    if factors is None:
        raise ScheduleError(f"block {name} is not a contraction")
    factors = factors[::-1] if swapped else factors
    grid = _Grid(stage, axes, padded, parts)
    _check_types(stage, factors, types)
    fused: Fused = {stage: {}}
    for later in map(program.stage, epilogue):
        if (renamed := program.join(fused, later)) is None:
            raise ScheduleError(f"block {later.name} cannot be fused with {name}")
        fused[later] = renamed

    taken = {block.name_hint for block in ir.find(func.body, s_tir.SBlock)}
    names = {role: unused_name(f"{name}_{role}", taken) for role in ("a", "b", "out", "tiles")}
    orders = [
        (_BATCH, _DEPTH, own) if flip else (_BATCH, own, _DEPTH)
        for own, flip in zip((_ROWS, _COLUMNS), transposed, strict=True)
    ]
    a, b = (grid.buffer(names[role], orders[n], types[n]) for n, role in enumerate("ab"))
    total = grid.buffer(f"{name}_sum", _RESULT, types[2])
    stored = program.stored(fused)
    internal = {each.store.buffer for each in fused if each not in stored}
    kept = [buffer for buffer in func.body.block.alloc_buffers if buffer not in internal]

    def drain(at: dict[int, Var]) -> ir.Stmt:
        value = tirx.BufferLoad(total, list(at.values()))
        if parts == 1:
            return _drain(grid, at, value, fused, stored)
        return grid.guarded(at, tirx.BufferStore(kept[-1], value, list(at.values())))

    after = []
    if parts > 1:
        whole = _Grid(stage, axes, grid.sizes[1:])
        shape = grid.extents[_BATCH], grid.sizes[_ROWS], -(-grid.sizes[_COLUMNS] // 4) * 4
        kept.append(ir.new_buffer(f"{name}_parts", shape, types[2]))

        def finish(at: dict[int, Var]) -> ir.Stmt:
            batch, *element = at.values()
            each = (tirx.BufferLoad(kept[-1], [batch * parts + n, *element]) for n in range(parts))
            return _drain(whole, at, reduce(tirx.Add, each), fused, stored)

        names["finish"] = unused_name(f"{name}_finish", taken)
        after.append(whole.nest(names["finish"], _RESULT, finish))
    before, fills = [], []
    for role, tile, order, factor, packs in zip("ab", (a, b), orders, factors, packed, strict=True):
        if not packs:
            fills.append(grid.fill(names[role], tile, order, factor))
            continue
        names[f"pack_{role}"] = pack = unused_name(f"{name}_pack_{role}", taken)
        sizes = [packed_row(size) if n == order[-1] else size for n, size in enumerate(grid.sizes)]
        aligned = _Grid(stage, axes, sizes[1:])
        kept.insert(0, aligned.buffer(pack, order, ir.element_type(tile)))
        before.append(aligned.fill(pack, kept[0], order, factor))
        fills.append(grid.refill(names[role], tile, order, kept[0]))
    nests = [
        *fills,
        grid.multiply(name, total, (a, b), orders),
        grid.nest(names["out"], _RESULT, drain),
    ]
    staged = [*before, _tile_scope(names["tiles"], nests, [a, b, total]), *after]
    body = [
        ir.sequence(staged) if each is stage else nest
        for each, nest in zip(program.stages, program.nests, strict=True)
        if each is stage or each not in fused
    ]
    return Staged(ir.with_root(func, body=ir.sequence(body), alloc_buffers=kept), names)


def packed_row(elements: int) -> int:
    return -(-elements // 16) * 16


def _tile_scope(name: str, nests: list[ir.Stmt], tiles: list[ir.Buffer]) -> ir.Stmt:
    """A block of their own, inside which TVM's primitives see no other writer of their result."""

    def outside(buffers: Iterable[ir.Buffer]) -> list[Any]:
        return [_whole(buffer) for buffer in dict.fromkeys(buffers) if buffer not in set(tiles)]

    reads = outside(load.source for load in ir.loads(nests))
    writes = outside(store.buffer for store in ir.find(nests, tirx.BufferStore))
    notes = {marks.TILES: 1}
    scope = s_tir.SBlock([], reads, writes, name, ir.sequence(nests), None, tiles, None, notes)
    return s_tir.SBlockRealize([], True, scope)


class _Grid:
    """The fused and padded axes of a stage."""

    def __init__(
        self, stage: Stage, axes: Sequence[Sequence[int]], padded: Sequence[int], parts: int = 1
    ) -> None:
        self.stage, self.parts = stage, parts
        self.groups = [[stage.axes[n] for n in group] for group in axes]
        self.sizes = [prod(axis.extent for axis in group) for group in self.groups]
        self.covered = [self.sizes[_BATCH], *padded]
        self.extents = [self.sizes[_BATCH] * parts, *padded[:2], padded[2] // parts]
        listed = sorted(n for group in axes for n in group)
        if (
            listed != [n for n, axis in enumerate(stage.axes) if axis.extent > 1]
            or any(
                axis.reduction != (role == _DEPTH)
                for role, group in enumerate(self.groups)
                for axis in group
            )
            or any(size > extent for size, extent in zip(self.sizes, self.covered, strict=True))
            or padded[2] % parts
        ):
            raise ScheduleError(f"the given axes and sizes do not fit block {stage.name}")

    def buffer(self, name: str, roles: Sequence[int], dtype: str) -> ir.Buffer:
        return ir.new_buffer(name, (self.extents[role] for role in roles), dtype)

    def positions(self, at: dict[int, Var]) -> dict[int, ir.Expr]:
        """Along the fused axes, as they were before the depth was cut into parts."""
        positions: dict[int, ir.Expr] = dict(at)
        if self.parts > 1:
            positions[_BATCH] = at[_BATCH] // self.parts
            if _DEPTH in at:
                positions[_DEPTH] = at[_BATCH] % self.parts * self.extents[_DEPTH] + at[_DEPTH]
        return positions

    def inside(self, at: dict[int, Var]) -> ir.Expr:
        return ir.every(
            position < self.sizes[role]
            for role, position in self.positions(at).items()
            if self.sizes[role] < self.covered[role]
        )

    def guarded(self, at: dict[int, Var], body: ir.Stmt) -> ir.Stmt:
        inside = self.inside(at)
        return body if ir.is_constant(inside, 1) else tirx.IfThenElse(inside, body, None)

    def place(self, root: Any, at: dict[int, Var]) -> Any:
        """Write the stage's own axes in terms of the fused ones."""
        values: dict[Var, ir.Expr] = {axis.var: 0 for axis in self.stage.axes if axis.extent == 1}
        for role, position in self.positions(at).items():
            values |= unfuse(position, self.groups[role])
        placed = ir.substitute(root, values)
        if ir.variables(placed) & {axis.var for axis in self.stage.axes}:
            raise ScheduleError(f"the given axes do not fit the factors of {self.stage.name}")
        analyzer = ir.analyzer_over({var: self.extents[role] for role, var in at.items()})
        return ir.narrow_indices(placed, analyzer)

    def fill(self, name: str, tile: ir.Buffer, roles: Sequence[int], factor: ir.Expr) -> ir.Stmt:
        def body(at: dict[int, Var]) -> ir.Stmt:
            value = ir.cast(ir.element_type(tile), self.place(factor, at))
            return tirx.BufferStore(tile, _zero_outside(self.inside(at), value), list(at.values()))

        return self.nest(name, roles, body)

    def refill(
        self, name: str, tile: ir.Buffer, roles: Sequence[int], source: ir.Buffer
    ) -> ir.Stmt:
        """From a packed copy of its factor."""

        def body(at: dict[int, Var]) -> ir.Stmt:
            positions = self.positions(at)
            limits = zip(positions.items(), ir.shape_of(source), strict=True)
            inside = ir.every(
                x < limit for (role, x), limit in limits if limit < self.covered[role]
            )
            value = _zero_outside(inside, tirx.BufferLoad(source, list(positions.values())))
            return tirx.BufferStore(tile, value, list(at.values()))

        return self.nest(name, roles, body)

    def multiply(
        self,
        name: str,
        total: ir.Buffer,
        operands: Sequence[ir.Buffer],
        orders: Sequence[Sequence[int]],
    ) -> ir.Stmt:
        dtype = ir.element_type(total)

        def body(at: dict[int, Var]) -> ir.Stmt:
            left, right = (
                ir.cast(dtype, tirx.BufferLoad(tile, [at[role] for role in order]))
                for tile, order in zip(operands, orders, strict=True)
            )
            element = [at[_BATCH], at[_ROWS], at[_COLUMNS]]
            return tirx.BufferStore(total, tirx.BufferLoad(total, element) + left * right, element)

        return self.nest(name, range(4), body, reduces=True)

    def nest(
        self,
        name: str,
        roles: Sequence[int],
        make_body: Callable[[dict[int, Var]], ir.Stmt],
        reduces: bool = False,
    ) -> ir.Stmt:
        at = {role: Var(f"v_{_AXIS_NAMES[role]}", "int32") for role in roles}
        body = make_body(at)
        stores = ir.find(body, tirx.BufferStore)
        written = {store.buffer for store in stores}
        # An element that is read only to be replaced is no dependence between iterations.
        reads = [load for load in ir.loads(body) if load.source not in written]
        init = None
        if reduces:
            init = tirx.BufferStore(body.buffer, tirx.const(0, body.buffer.dtype), body.indices)
        iter_vars = [
            tirx.IterVar(
                tvm.ir.Range(0, self.extents[role]),
                var,
                tirx.IterVar.CommReduce if reduces and role == _DEPTH else tirx.IterVar.DataPar,
            )
            for role, var in at.items()
        ]
        writes = _regions([(store.buffer, store.indices) for store in stores])
        regions = _regions([(load.source, load.indices) for load in reads])
        block = s_tir.SBlock(iter_vars, regions, writes, name, body, init)
        loop_vars = [Var(_AXIS_NAMES[role], "int32") for role in at]
        nest = s_tir.SBlockRealize(loop_vars, True, block)
        for role, var in reversed(list(zip(at, loop_vars, strict=True))):
            nest = tirx.For(var, 0, self.extents[role], tirx.ForKind.SERIAL, nest)
        return nest


def _zero_outside(inside: ir.Expr, value: ir.Expr) -> ir.Expr:
    if ir.is_constant(inside, 1):
        return value
    return tirx.if_then_else(inside, value, tirx.const(0, ir.dtype_of(value)))


def _check_types(stage: Stage, factors: Sequence[ir.Expr], types: Sequence[str]) -> None:
    written = [*map(ir.dtype_of, factors), ir.element_type(stage.store.buffer)]
    if not all(dtypes.holds(*pair) for pair in zip(types, written, strict=True)):
        raise ScheduleError(f"{list(types)} cannot hold the {written} of block {stage.name}")


def _drain(
    grid: _Grid, at: dict[int, Var], value: ir.Expr, fused: Fused, stored: list[Stage]
) -> ir.Stmt:
    first = grid.stage
    target = first.store.buffer
    start = tirx.BufferLoad(target, first.store.indices) if first.in_place else first.init
    if not ir.is_constant(start, 0):
        value = value + ir.cast(ir.dtype_of(value), start)
    values = {target: ir.cast(ir.element_type(target), value)}
    stores = []
    for stage, renamed in fused.items():
        store = ir.substitute(stage.store, renamed)
        if stage is not first:
            values[store.buffer] = ir.rewrite(
                store.value, TensorLoad, lambda load: values.get(load.source, load)
            )
        if stage in stored:
            stores.append(tirx.BufferStore(store.buffer, values[store.buffer], store.indices))
    # Last stage first: a later value may spell out an earlier one that reads its own old element.
    return grid.guarded(at, grid.place(ir.sequence(reversed(stores)), at))


def _whole(buffer: ir.Buffer) -> Any:
    return tirx.BufferRegion(
        buffer, [tvm.ir.Range.from_min_extent(extent * 0, extent) for extent in buffer.shape]
    )


def _regions(accesses: list[tuple[ir.Buffer, list[ir.Expr]]]) -> list[Any]:
    """One region a buffer: a point if it is touched at one known place, or else all of it."""
    places: dict[ir.Buffer, list[ir.Expr] | None] = {}
    for buffer, indices in accesses:
        earlier = places.get(buffer, indices)
        known = earlier is not None and ir.same(earlier, indices) and not ir.loads(indices)
        places[buffer] = indices if known else None
    return [
        _whole(buffer)
        if indices is None
        else tirx.BufferRegion(
            buffer,
            [tvm.ir.Range.from_min_extent(each, ir.cast(ir.dtype_of(each), 1)) for each in indices],
        )
        for buffer, indices in places.items()
    ]
