"""The rewrite that turns any contraction into a padded, batched matrix product.

Logs name this rewrite, so what it does for given arguments must never change.
"""

from collections.abc import Callable, Sequence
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
_AXIS_NAMES = ("batch", "row", "column", "depth")


class Staged(NamedTuple):
    func: tirx.PrimFunc
    a: str
    """The names of the new blocks; the product keeps the name of its stage."""
    b: str
    out: str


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
) -> Staged:
    """Replace a stage and its epilogue by four blocks:

        a[batch, row, depth]    = the first factor, or zero past its edge
        b[batch, column, depth] = the second factor, or zero past its edge
        sum[batch, row, column] += a * b
        out: the stage's own store and the epilogue's, from `sum`

    `axes` lists the stage's axes that make up batch, row, column and depth. `padded` is the
    extent of the last three. A `transposed` operand has depth before its own axis. `types` are
    the dtypes of a, b and sum.
    """
    program = Program(func)
    stage = program.stage(name)
    factors = find_factors(stage)
    if factors is None:
        raise ScheduleError(f"block {name} is not a contraction")
    factors = factors[::-1] if swapped else factors
    grid = _Grid(stage, axes, padded)
    _check_types(stage, factors, types)
    fused: Fused = {stage: {}}
    for later in map(program.stage, epilogue):
        if (renamed := program.join(fused, later)) is None:
            raise ScheduleError(f"block {later.name} cannot be fused with {name}")
        fused[later] = renamed

    taken = {block.name_hint for block in ir.find(func.body, s_tir.SBlock)}
    names = [unused_name(f"{name}_{part}", taken) for part in ("a", "b", "out", "tiles")]
    orders = [
        (_BATCH, _DEPTH, own) if flip else (_BATCH, own, _DEPTH)
        for own, flip in zip((_ROWS, _COLUMNS), transposed, strict=True)
    ]
    result = (_BATCH, _ROWS, _COLUMNS)
    a, b = (grid.buffer(names[n], orders[n], types[n]) for n in range(2))
    total = grid.buffer(f"{name}_sum", result, types[2])
    stored = [each for each in fused if _is_needed(program, each, fused)]
    nests = [
        grid.fill(names[0], a, orders[0], factors[0]),
        grid.fill(names[1], b, orders[1], factors[1]),
        grid.multiply(name, total, (a, b), orders),
        grid.nest(names[2], result, lambda at: _drain(grid, at, total, fused, stored)),
    ]

    written = [each.store.buffer for each in stored]
    internal = {each.store.buffer for each in fused if each not in stored}
    read = dict.fromkeys(load.source for nest in nests for load in ir.loads(nest))
    scope = s_tir.SBlock(
        [],
        [_whole(buffer) for buffer in read if buffer not in {a, b, total}],
        [_whole(buffer) for buffer in written],
        names[3],
        ir.sequence(nests),
        alloc_buffers=[a, b, total],
        annotations={marks.TILES: 1},
    )
    body = [
        s_tir.SBlockRealize([], True, scope) if each is stage else nest
        for each, nest in zip(program.stages, program.nests, strict=True)
        if each is stage or each not in fused
    ]
    kept = [buffer for buffer in func.body.block.alloc_buffers if buffer not in internal]
    return Staged(ir.with_root(func, body=ir.sequence(body), alloc_buffers=kept), *names[:3])


class _Grid:
    """The fused and padded axes of a stage."""

    def __init__(self, stage: Stage, axes: Sequence[Sequence[int]], padded: Sequence[int]) -> None:
        self.stage = stage
        self.groups = [[stage.axes[n] for n in group] for group in axes]
        self.sizes = [prod(axis.extent for axis in group) for group in self.groups]
        self.extents = [self.sizes[_BATCH], *padded]
        listed = sorted(n for group in axes for n in group)
        if (
            listed != [n for n, axis in enumerate(stage.axes) if axis.extent > 1]
            or any(
                axis.reduction != (role == _DEPTH)
                for role, group in enumerate(self.groups)
                for axis in group
            )
            or any(size > extent for size, extent in zip(self.sizes, self.extents, strict=True))
        ):
            raise ScheduleError(f"the given axes and sizes do not fit block {stage.name}")

    def buffer(self, name: str, roles: Sequence[int], dtype: str) -> ir.Buffer:
        return ir.new_buffer(name, (self.extents[role] for role in roles), dtype)

    def inside(self, at: dict[int, Var]) -> ir.Expr:
        return ir.every(
            var < self.sizes[role]
            for role, var in at.items()
            if self.sizes[role] < self.extents[role]
        )

    def place(self, root: Any, at: dict[int, Var]) -> Any:
        """Write the stage's own axes in terms of the fused ones."""
        values: dict[Var, ir.Expr] = {axis.var: 0 for axis in self.stage.axes if axis.extent == 1}
        for role, var in at.items():
            values |= unfuse(var, self.groups[role])
        placed = ir.substitute(root, values)
        if ir.variables(placed) & {axis.var for axis in self.stage.axes}:
            raise ScheduleError(f"the given axes do not fit the factors of {self.stage.name}")
        analyzer = ir.analyzer_over({var: self.extents[role] for role, var in at.items()})
        return ir.narrow_indices(placed, analyzer)

    def fill(self, name: str, tile: ir.Buffer, roles: Sequence[int], factor: ir.Expr) -> ir.Stmt:
        def body(at: dict[int, Var]) -> ir.Stmt:
            value = ir.cast(ir.element_type(tile), self.place(factor, at))
            if not ir.is_constant(inside := self.inside(at), 1):
                value = tirx.if_then_else(inside, value, tirx.const(0, ir.dtype_of(value)))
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


def _check_types(stage: Stage, factors: Sequence[ir.Expr], types: Sequence[str]) -> None:
    written = [*map(ir.dtype_of, factors), ir.element_type(stage.store.buffer)]
    if not all(dtypes.holds(*pair) for pair in zip(types, written, strict=True)):
        raise ScheduleError(f"{list(types)} cannot hold the {written} of block {stage.name}")


def _is_needed(program: Program, stage: Stage, fused: Fused) -> bool:
    """Whether anything outside the fused stages sees what this one stores."""
    buffer = stage.store.buffer
    users = (*program.readers[buffer], *program.writers[buffer])
    return program.is_argument(buffer) or stage.in_place or any(each not in fused for each in users)


def _drain(
    grid: _Grid, at: dict[int, Var], total: ir.Buffer, fused: Fused, stored: list[Stage]
) -> ir.Stmt:
    first = grid.stage
    target = first.store.buffer
    value = tirx.BufferLoad(total, list(at.values()))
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
    body = grid.place(ir.sequence(reversed(stores)), at)
    inside = grid.inside(at)
    return body if ir.is_constant(inside, 1) else tirx.IfThenElse(inside, body, None)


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
