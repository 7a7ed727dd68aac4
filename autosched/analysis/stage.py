"""One top-level loop nest of a function."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var

from autosched import ir


class Axis(NamedTuple):
    var: Var
    extent: int
    reduction: bool


@dataclass(frozen=True, eq=False)
class Stage:
    """A loop nest. It is regular if it is plain loops around one block with one store, and
    iterations that differ in a spatial axis touch different elements of the stored buffer."""

    name: str
    reads: frozenset[ir.Buffer]
    writes: frozenset[ir.Buffer]
    irregular: str | None = None
    """Why it is not regular. The fields below are set only if it is."""
    axes: tuple[Axis, ...] = ()
    """In the order of their loops."""
    store: ir.Stmt = None
    init: ir.Expr = None

    @property
    def spatial(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduction)

    @property
    def reduces(self) -> bool:
        return any(axis.reduction for axis in self.axes)

    @property
    def iterations(self) -> int:
        return prod(axis.extent for axis in self.axes)

    @property
    def in_place(self) -> bool:
        """Whether its result depends on what the stored buffer held before."""
        return self.init is None and bool(self.reads & self.writes)

    def position_of(self, index: ir.Expr) -> int | None:
        """Which axis an index is, if it is nothing more than one."""
        return next((n for n, axis in enumerate(self.axes) if axis.var.same_as(index)), None)


def read_stage(nest: ir.Stmt) -> Stage:
    blocks = ir.find(nest, s_tir.SBlock)
    reads = {load.source for load in ir.loads(nest)}
    writes = {store.buffer for store in ir.find(nest, tirx.BufferStore)}
    # Declared regions also cover what extern calls and matched buffers touch.
    reads.update(region.source for block in blocks for region in block.reads)
    writes.update(region.source for block in blocks for region in block.writes)
    common = (blocks[0].name_hint if blocks else "", frozenset(reads), frozenset(writes))
    try:
        return Stage(*common, None, *_read_regular(nest))
    except _Irregular as reason:
        return Stage(*common, str(reason))


class _Irregular(Exception):
    pass


def _read_regular(nest: ir.Stmt) -> tuple[tuple[Axis, ...], ir.Stmt, ir.Expr]:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize):
        raise _Irregular("its loops hold more than one block")
    block = nest.block
    if not isinstance(block.body, tirx.BufferStore) or block.match_buffers or block.alloc_buffers:
        raise _Irregular("its block is not a single store")
    if not ir.is_constant(nest.predicate, 1):
        raise _Irregular("its block has a predicate")
    axes, unlooped = _read_axes(loops, nest)
    store = ir.substitute(block.body, unlooped)
    _check_independent(store, axes)
    if block.init is None:
        return axes, store, None
    init = ir.substitute(block.init, unlooped)
    reductions = {axis.var for axis in axes if axis.reduction}
    if not (
        isinstance(init, tirx.BufferStore)
        and init.buffer.same_as(store.buffer)
        and ir.same(init.indices, store.indices)
        and reductions
        and not ir.variables(init.value) & {store.buffer, *reductions}
    ):
        raise _Irregular("its init is not a plain starting value")
    return axes, store, init.value


def _read_axes(
    loops: list[ir.Stmt], realize: ir.Stmt
) -> tuple[tuple[Axis, ...], dict[Var, ir.Expr]]:
    """The axis of each loop, and the axes of extent 1 that have no loop."""
    bound, unlooped = {}, {}
    for iter_var, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        if iter_var.iter_type not in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce):
            raise _Irregular(f"axis {iter_var.var.name} is neither spatial nor a reduction")
        if ir.is_constant(value, 0) and ir.is_constant(iter_var.dom.extent, 1):
            unlooped[iter_var.var] = value
        elif isinstance(value, Var) and value not in bound:
            bound[value] = iter_var
        else:
            raise _Irregular(f"axis {iter_var.var.name} is not a loop of its own")
    axes = []
    for loop in loops:
        plain = loop.kind == tirx.ForKind.SERIAL and not loop.annotations and loop.step is None
        counted = isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 0
        if not (plain and counted and ir.is_constant(loop.min, 0)):
            raise _Irregular(f"loop {loop.loop_var.name} does not count from 0 to a constant")
        iter_var = bound.get(loop.loop_var)
        if iter_var is None or not ir.is_constant(iter_var.dom.extent, loop.extent.value):
            raise _Irregular(f"loop {loop.loop_var.name} is not an axis of its block")
        reduction = iter_var.iter_type == tirx.IterVar.CommReduce
        axes.append(Axis(iter_var.var, int(loop.extent), reduction))
    return tuple(axes), unlooped


def _check_independent(store: ir.Stmt, axes: tuple[Axis, ...]) -> None:
    indexing = {index for index in store.indices if isinstance(index, Var)}
    if not all(isinstance(index, Var | tirx.IntImm) for index in store.indices):
        raise _Irregular("it stores at computed indices")
    for axis in axes:
        if axis.extent > 1 and (axis.var in indexing) == axis.reduction:
            raise _Irregular(f"axis {axis.var.name} is declared one way and used the other")
    for load in ir.loads(store.value):
        if load.source.same_as(store.buffer) and not ir.same(load.indices, store.indices):
            raise _Irregular("it reads elements that other iterations write")
