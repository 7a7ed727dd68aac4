"""One top-level loop nest of a function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Call, Expr, TensorLoad, Var

from autosched.analysis.jagged import told_apart
from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name
from autosched.tir.symbolic import is_symbolic

_MAX_STATEMENTS, _MAX_NODES = 32, 600
"""Of a block whose statements are merged, which copies a value to each of its uses."""
_TAKES_ADDRESS = ("address_of", "buffer_data", "tvm_access_ptr")
_PURE = 1
"""The highest of TVM's kinds of call that has no effect."""


class Axis(NamedTuple):
    var: Var
    extent: int
    reduction: bool


class GuardedMap(NamedTuple):
    condition: ir.Expr
    stage: "Stage"
    """What it does where that holds. Its store may be at a jagged place."""


@dataclass(frozen=True, eq=False)
class Stage:
    """A loop nest. It is regular if it is plain loops around one block with one store, and
    iterations that differ in a spatial axis touch different elements of the stored buffer."""

    name: str
    reads: frozenset[ir.Buffer]
    writes: frozenset[ir.Buffer]
    irregular: str | None = None
    """Why it is not regular. The fields below are set only if it is, or if nothing is amiss
    but that its block has several statements."""
    axes: tuple[Axis, ...] = ()
    """In the order of their loops."""
    stores: tuple[ir.Stmt, ...] = ()
    """To different buffers, and as if all at once."""
    inits: tuple[ir.Expr, ...] = ()
    """What each starts a reduction from, if the block says."""
    guarded: GuardedMap | None = None
    """Of an irregular one, if it is a map under one `if` on its axes and on loaded integers."""

    @property
    def store(self) -> ir.Stmt:
        return self.guarded.stage.store if self.guarded else self.stores[0]

    @property
    def init(self) -> ir.Expr:
        return self.inits[0] if self.inits else None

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

    def commutes_with(self, other: "Stage") -> bool:
        """Whether the two may run in either order."""
        return not (self.writes & (other.reads | other.writes) or self.reads & other.writes)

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
        axes, stores, inits = _read_regular(nest)
    except _Irregular as reason:
        return Stage(*common, str(reason), guarded=_read_guarded(nest, Stage(*common)))
    single = isinstance(blocks[0].body, tirx.BufferStore)
    return Stage(
        *common, None if single else "its block has several statements", axes, stores, inits
    )


def simultaneous_stores(body: ir.Stmt, any_size: bool = False) -> list[ir.Stmt] | None:
    """Straight-line code as stores whose values read only what was there before any of them."""
    statements = tirx.stmt_list(body)
    values: dict[Var, ir.Expr] = {}
    stores: dict[ir.Buffer, ir.Stmt] = {}

    def forwarded(load: TensorLoad) -> ir.Expr:
        store = stores.get(load.source)
        return store.value if store is not None and ir.same(load.indices, store.indices) else load

    for statement in statements:
        if not isinstance(statement, tirx.Bind | tirx.BufferStore):
            return None
        value = statement.value
        if len(statements) > 1:
            value = ir.substitute(ir.rewrite(value, TensorLoad, forwarded), values)
            if not any_size and (
                len(statements) > _MAX_STATEMENTS or len(ir.find(value, Expr)) > _MAX_NODES
            ):
                return None
        if isinstance(statement, tirx.Bind):
            values[statement.var] = value
        elif statement.buffer in stores:
            return None
        else:
            stores[statement.buffer] = tirx.BufferStore(statement.buffer, value, statement.indices)
    return list(stores.values()) or None


def take_digits(index: ir.Expr, unplaced: dict[Var, int]) -> list[Axis] | None:
    """The axes of which an index is the row-major position. They are taken out of `unplaced`."""
    weighted = []
    for term in ir.terms(index):
        factors = ir.operands(term, tirx.Mul)
        variables = [each for each in factors if not isinstance(each, tirx.IntImm)]
        if len(variables) > 1 or (variables and variables[0] not in unplaced):
            return None
        weight = prod(each.value for each in factors if isinstance(each, tirx.IntImm))
        if weight and not variables and not isinstance(index, tirx.IntImm):
            return None
        weighted += [(weight, Axis(var, unplaced.pop(var), False)) for var in variables]
    digits = [axis for _, axis in sorted(weighted, key=lambda pair: -pair[0])]
    weights = [prod(axis.extent for axis in digits[n + 1 :]) for n in range(len(digits))]
    return digits if weights == sorted((weight for weight, _ in weighted), reverse=True) else None


def with_tidy_loads(root: Any, axes: Sequence[Axis]) -> Any:
    """With the divisions in their indices simplified, as those of a reshape mostly can be."""
    analyzer = ir.analyzer_over({x.var: x.extent for x in axes if not is_symbolic(x.extent)})

    def tidy(index: ir.Expr) -> ir.Expr:
        divides = ir.find(index, (tirx.FloorDiv, tirx.FloorMod)) and not ir.loads(index)
        return analyzer.simplify(index) if divides else index

    def tidied(load: TensorLoad) -> ir.Expr:
        load = ir.narrow_indices(load, analyzer) if ir.find(load.indices, tirx.Cast) else load
        return tirx.BufferLoad(load.source, list(map(tidy, load.indices)))

    return ir.with_plain_indices(ir.rewrite(root, TensorLoad, tidied))


def has_hidden_effects(root: ir.Stmt) -> bool:
    """Whether it may touch memory other than by plain loads and stores."""

    def is_opaque(call: Call) -> bool:
        name = call_name(call)
        effect = call.op.get_attr("TCallEffectKind") if name else None
        return name in _TAKES_ADDRESS or effect is None or int(effect) > _PURE

    return any(map(is_opaque, ir.find(root, Call)))


class _Irregular(Exception):
    pass


def _read_regular(
    nest: ir.Stmt,
) -> tuple[tuple[Axis, ...], tuple[ir.Stmt, ...], tuple[ir.Expr, ...]]:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize):
        raise _Irregular("its loops hold more than one block")
    block = nest.block
    stores = simultaneous_stores(block.body)
    if stores is None or block.match_buffers or block.alloc_buffers or has_hidden_effects(block):
        raise _Irregular("its block is not plain stores")
    if not ir.is_constant(nest.predicate, 1):
        raise _Irregular("its block has a predicate")
    axes, unlooped = _read_axes(loops, nest)
    stores = list(ir.substitute(stores, unlooped))
    for store in stores:
        _check_independent(store, axes, [each.value for each in stores])
    if block.init is None:
        return axes, tuple(stores), ()
    inits = {
        init.buffer: ir.substitute(init, unlooped) for init in simultaneous_stores(block.init) or []
    }
    reductions, stored = {axis.var for axis in axes if axis.reduction}, {s.buffer for s in stores}
    if not (
        inits.keys() == stored
        and all(ir.same(inits[store.buffer].indices, store.indices) for store in stores)
        and reductions
        and not ir.variables([init.value for init in inits.values()]) & (stored | reductions)
    ):
        raise _Irregular("its init is not a plain starting value")
    return axes, tuple(stores), tuple(inits[store.buffer].value for store in stores)


def _read_guarded(nest: ir.Stmt, named: Stage) -> GuardedMap | None:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not ir.is_constant(nest.predicate, 1):
        return None
    block, body = nest.block, nest.block.body
    if not isinstance(body, tirx.IfThenElse) or body.else_case is not None:
        return None
    try:
        axes, unlooped = _read_axes(loops, nest)
    except _Irregular:
        return None
    store, guard = ir.substitute([body.then_case, body.condition], unlooped)
    extras = block.match_buffers or block.alloc_buffers or block.init or has_hidden_effects(block)
    if extras or not isinstance(store, tirx.BufferStore) or any(x.reduction for x in axes):
        return None
    spanned, steering = {x.var for x in axes if x.extent != 1}, ir.loads([guard, store.indices])
    own = (load for load in ir.loads(store.value) if load.source.same_as(store.buffer))
    is_map = (
        spanned == set().union(*(told_apart(x, guard, spanned) for x in store.indices))
        and not any(dtypes.is_float(ir.dtype_of(x)) or x.source in named.writes for x in steering)
        and all(ir.same(load.indices, store.indices) for load in own)
    )
    return GuardedMap(guard, replace(named, axes=axes, stores=(store,))) if is_map else None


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
        counted = (extent := ir.as_extent(loop.extent)) is not None and extent > 0
        if not (plain and counted and ir.is_constant(loop.min, 0)):
            raise _Irregular(f"loop {loop.loop_var.name} does not count from 0 to a constant")
        iter_var = bound.get(loop.loop_var)
        if iter_var is None or ir.as_extent(iter_var.dom.extent) != extent:
            raise _Irregular(f"loop {loop.loop_var.name} is not an axis of its block")
        reduction = iter_var.iter_type == tirx.IterVar.CommReduce
        axes.append(Axis(iter_var.var, extent, reduction))
    return tuple(axes), unlooped


def _check_independent(store: ir.Stmt, axes: tuple[Axis, ...], values: list[ir.Expr]) -> None:
    indexing = {index for index in store.indices if isinstance(index, Var)}
    if not all(isinstance(index, Var | tirx.IntImm) for index in store.indices):
        raise _Irregular("it stores at computed indices")
    for axis in axes:
        if axis.extent != 1 and (axis.var in indexing) == axis.reduction:
            raise _Irregular(f"axis {axis.var.name} is declared one way and used the other")
    for load in ir.loads(values):
        if load.source.same_as(store.buffer) and not ir.same(load.indices, store.indices):
            raise _Irregular("it reads elements that other iterations write")
