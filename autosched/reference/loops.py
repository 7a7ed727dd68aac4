"""Recognising the nests that whole-array operations can evaluate."""

from dataclasses import dataclass
from math import prod

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched import ir
from autosched.reference.expressions import Unsupported


@dataclass(frozen=True)
class Update:
    """One store of a nest, which covers its buffer."""

    buffer: ir.Buffer
    value: ir.Expr
    init: ir.Expr
    extents: dict[Var, int]
    spatial: list[Var]
    """In the order of the buffer's axes."""

    @property
    def reduced(self) -> list[Var]:
        return [v for v, n in self.extents.items() if n > 1 and v not in set(self.spatial)]

    @property
    def terms(self) -> int:
        """That go into each element."""
        return prod(self.extents[var] for var in self.reduced)

    @property
    def expressions(self) -> list[ir.Expr]:
        return [self.value] if self.init is None else [self.init, self.value]

    def is_own(self, expr: ir.Expr) -> bool:
        return isinstance(expr, TensorLoad) and expr.source.same_as(self.buffer)


def read_block(nest: ir.Stmt) -> tuple[dict[Var, int], ir.Stmt, dict[Var, ir.Expr]]:
    """The extents of plain loops, the one block inside them, and the values of its axes."""
    extents: dict[Var, int] = {}
    while isinstance(nest, tirx.For):
        counted = isinstance(nest.extent, tirx.IntImm) and nest.extent.value > 0
        require(counted and ir.is_constant(nest.min, 0) and nest.step is None)
        extents[nest.loop_var] = int(nest.extent)
        nest = nest.body
    require(isinstance(nest, s_tir.SBlockRealize) and ir.is_constant(nest.predicate, 1))
    block, units = nest.block, {var: 0 for var, extent in extents.items() if extent == 1}
    require(not block.match_buffers and not block.alloc_buffers)
    values = {
        axis.var: ir.substitute(value, units)
        for axis, value in zip(block.iter_vars, nest.iter_values, strict=True)
    }
    return extents, block, values


def read_updates(nest: ir.Stmt) -> list[Update]:
    """Of plain loops around one block. Raises Unsupported for anything else."""
    extents, block, values = read_block(nest)
    stores = _stores(block.body, dict(values))
    inits = [] if block.init is None else _stores(block.init, dict(values))
    require(not inits or [each.buffer for each in inits] == [each.buffer for each in stores])
    updates = []
    for number, store in enumerate(stores):
        spatial = [index for index in store.indices if not ir.is_constant(index, 0)]
        require(all(isinstance(index, Var) and index in extents for index in spatial))
        covered = tuple(extents[index] if isinstance(index, Var) else 1 for index in store.indices)
        require(covered == ir.shape_of(store.buffer) and len(set(spatial)) == len(spatial))
        own = [load for load in ir.loads([*stores, *inits]) if load.source.same_as(store.buffer)]
        require(all(ir.same(each.indices, store.indices) for each in (*own, *inits[number:][:1])))
        init = inits[number].value if inits else None
        updates.append(Update(store.buffer, store.value, init, extents, spatial))
    return updates


def require(condition: bool) -> None:
    if not condition:
        raise Unsupported("not a plain loop nest")


def _stores(body: ir.Stmt, values: dict[Var, ir.Expr]) -> list[ir.Stmt]:
    """Each to a buffer of its own, in terms of what was there before any of them."""
    stores: list[ir.Stmt] = []
    for statement in tirx.stmt_list(body):
        require(not ir.variables(statement) & {store.buffer for store in stores})
        if isinstance(statement, tirx.Bind):
            values[statement.var] = ir.substitute(statement.value, values)
        else:
            require(isinstance(statement, tirx.BufferStore))
            stores.append(ir.substitute(statement, values))
    require(bool(stores))
    return stores
