"""Reading a top-level nest: which of its loops threads can share, and what it reduces."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched.reference.cycles import Cycles
from autosched.reference.flow import decides_by_floats, foreign_calls
from autosched.reference.spreading import Spread, find_spreads
from autosched.tir import dtypes, effects, ir
from autosched.tir.sorts import Sort, read_sort

FOLDS = (
    tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or,
    tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor,
)  # fmt: skip
_MOST_LOCAL_ELEMENTS = 256
_GUESSED_TURNS = 64
"""Of a loop whose length is not a constant."""


class Fold(NamedTuple):
    """A reduction whose terms a kernel may take in any order."""

    store: ir.Stmt
    kind: type
    start: ir.Expr
    terms: list[ir.Expr]
    """That each iteration brings."""
    spatial: list[Var]
    reduced: list[Var]

    @property
    def dtype(self) -> str:
        return ir.element_type(self.store.buffer)

    @property
    def is_float_sum(self) -> bool:
        return self.kind is tirx.Add and dtypes.is_float(self.dtype)


@dataclass(frozen=True, eq=False)
class Nest:
    statement: ir.Stmt
    private: frozenset[ir.Buffer] = frozenset()
    """The function's intermediates that no other nest mentions."""

    @cached_property
    def name(self) -> str:
        blocks = ir.find(self.statement, s_tir.SBlock)
        return f"block {blocks[0].name_hint}" if blocks else "a loop"

    @cached_property
    def mentioned(self) -> set[Var]:
        return ir.variables(self.statement)

    @cached_property
    def written(self) -> set[ir.Buffer]:
        return effects.stored(self.statement) | self.exposed

    @cached_property
    def exposed(self) -> set[ir.Buffer]:
        """The buffers that it hands to a call, which needs them in their own bits."""
        return effects.exposed(self.statement)

    @cached_property
    def may_be_estimated(self) -> bool:
        """Whether intervals may fail it, so that perturbed runs must stand in. They cannot pass
        through a foreign call, and in a recurrence they can grow far faster than its errors."""
        loaded = (load.source for load in ir.loads(self.statement))
        carries = any(x in self.written and dtypes.is_float(ir.element_type(x)) for x in loaded)
        is_recurrence = carries and not (self.folds or self.scattered) and self.steps > 1
        is_smooth = is_recurrence and not decides_by_floats(self.statement)
        return (is_smooth and not self.cycles.are_bounded) or self.has_foreign_calls

    @cached_property
    def cycles(self) -> Cycles:
        return Cycles(self.statement)

    @cached_property
    def is_scan(self) -> bool:
        """Whether it carries floats in a way that a kernel may regroup, other than as a fold."""
        return not self.folds and self.steps > 1 and bool(self.cycles.operations)

    @cached_property
    def has_foreign_calls(self) -> bool:
        return bool(foreign_calls(self.statement))

    @cached_property
    def extents(self) -> dict[Var, int]:
        """Of the counted loops that enclose all of it, outermost first."""
        return {loop.loop_var: int(loop.extent) for loop in self._enclosing}

    @cached_property
    def accesses(self) -> list[tuple[ir.Buffer, list[ir.Expr]]]:
        """With the indices in terms of the loops."""
        found = ir.find(self.statement, (TensorLoad, tirx.BufferStore))
        indices = ir.with_plain_indices(ir.substitute(found, self._axes))
        return [
            (each.source if isinstance(each, TensorLoad) else each.buffer, list(each.indices))
            for each in indices
        ]

    @cached_property
    def parallel(self) -> list[Var]:
        """The loops whose iterations share no element that is written, or are declared not to."""
        own = [buffer for block in self._blocks for buffer in block.alloc_buffers]
        own += [each.buffer for each in ir.find(self.statement, tirx.AllocBuffer)]
        if not all(map(fits_a_thread, own)) or effects.host_calls(self.statement):
            return []
        is_opaque = self.exposed or any(block.match_buffers for block in self._blocks)

        def is_owned(buffer: ir.Buffer, var: Var) -> bool:
            axes = zip(*(at for each, at in self.accesses if each.same_as(buffer)), strict=True)
            return any(all(map(var.same_as, axis)) for axis in axes)

        return [
            loop.loop_var
            for loop in self._enclosing
            if loop.kind in (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING)
            or (not is_opaque and all(is_owned(x, loop.loop_var) for x in self.written - set(own)))
        ]

    @cached_property
    def spreads(self) -> list[Spread]:
        """A recurrence on a matrix is far too long for a thread for each head."""
        own = {buffer for block in self._blocks for buffer in block.alloc_buffers}
        is_plain = not (self.exposed or any(block.match_buffers for block in self._blocks))
        if not (is_plain and self.cycles.matrices and self.cycles.are_bounded) or self.folds:
            return []
        loops = filter(_is_counted, ir.find(self.statement, tirx.For))
        inner = {loop.loop_var: loop for loop in loops if loop.loop_var not in set(self.parallel)}
        return find_spreads(self.statement, self.accesses, inner, own | self.private)

    @cached_property
    def steps(self) -> int:
        """Roughly, how often a thread goes round its busiest loop."""
        spread = {var for each in self.spreads for var in each.loops}
        return _turns(self.statement, spread) // prod(self.extents[var] for var in self.parallel)

    @cached_property
    def reduces(self) -> bool:
        axes = (axis for block in self._blocks for axis in block.iter_vars)
        return any(axis.iter_type == tirx.IterVar.CommReduce for axis in axes)

    @cached_property
    def folds(self) -> list[Fold]:
        """One for each store, if they are all such."""
        stores, inits = self._plain
        found = [self._fold(store, inits.get(store.buffer)) for store in stores]
        return [fold for fold in found if fold is not None] if all(found) else []

    @cached_property
    def overwritten(self) -> set[ir.Buffer]:
        """The buffers of which it stores every element before it reads any."""
        if self.sort:
            return set(self.sort.results)
        stores, inits = self._plain

        def is_covered(store: ir.Stmt) -> bool:
            spanned = tuple(self.extents.get(index, 1) for index in store.indices)
            return spanned == ir.shape_of(store.buffer)

        read = ir.variables([inits.get(store.buffer, store.value) for store in stores])
        return {store.buffer for store in stores if is_covered(store)} - read

    @cached_property
    def sort(self) -> Sort | None:
        return read_sort(self.statement)

    @cached_property
    def scattered(self) -> set[ir.Buffer]:
        """The buffers to which it adds floats, at indices that it loads."""
        binds, values = ir.find(self.statement, tirx.Bind), dict(self._axes)
        for bind in binds:
            values[bind.var] = ir.substitute(bind.value, values)

        def is_scatter(store: ir.Stmt) -> bool:
            is_loaded = bool(ir.loads(ir.substitute(list(store.indices), values)))
            return is_loaded and bool(added_terms(store))

        views = {match.buffer for block in self._blocks for match in block.match_buffers}
        own = {buffer for block in self._blocks for buffer in block.alloc_buffers} | views
        own |= {each.buffer for each in ir.find(self.statement, tirx.AllocBuffer)}
        return {x.buffer for x in ir.find(self.statement, tirx.BufferStore) if is_scatter(x)} - own

    @cached_property
    def _blocks(self) -> list[s_tir.SBlock]:
        return ir.find(self.statement, s_tir.SBlock)

    @cached_property
    def _enclosing(self) -> list[ir.Stmt]:
        return [each for each in self._outline() if isinstance(each, tirx.For)]

    @cached_property
    def _axes(self) -> dict[Var, ir.Expr]:
        values: dict[Var, ir.Expr] = {}
        for realize in ir.find(self.statement, s_tir.SBlockRealize):
            bound = ir.substitute(list(realize.iter_values), values)
            values |= dict(zip((axis.var for axis in realize.block.iter_vars), bound, strict=True))
        return values

    def _outline(self) -> Iterator[ir.Stmt]:
        node = self.statement
        while _is_counted(node) or isinstance(node, s_tir.SBlockRealize):
            yield node
            block = node if isinstance(node, tirx.For) else node.block
            if block is not node and (block.alloc_buffers or block.init is not None):
                return
            node = block.body

    @cached_property
    def _plain(self) -> tuple[list[ir.Stmt], dict[ir.Buffer, ir.Expr]]:
        """The stores and their starting values, if it is loops around one block that stores at
        the loops' own positions. Each is in terms of what was there before any of them."""
        *loops, realize = [*self._outline()] or [None]
        if not isinstance(realize, s_tir.SBlockRealize) or len(loops) < len(self._enclosing):
            return [], {}
        block = realize.block
        is_bare = len(self._blocks) == 1 and not (block.match_buffers or block.alloc_buffers)
        if not (is_bare and ir.is_constant(realize.predicate, 1)) or effects.exposed(block):
            return [], {}
        stores = _stores(block.body, self._axes)
        inits = [] if block.init is None else _stores(block.init, self._axes)
        if block.init is not None and [x.buffer for x in inits] != [x.buffer for x in stores]:
            return [], {}
        for store in stores:
            spatial = [index for index in store.indices if not isinstance(index, tirx.IntImm)]
            own = (at for buffer, at in self.accesses if buffer.same_as(store.buffer))
            is_in_place = all(ir.same(at, list(store.indices)) for at in own)
            if not (is_in_place and len(self.extents.keys() & spatial) == len(spatial)):
                return [], {}
        return stores, {init.buffer: init.value for init in inits}

    def _fold(self, store: ir.Stmt, init: ir.Expr) -> Fold | None:
        kind, spatial = type(store.value), [x for x in store.indices if isinstance(x, Var)]
        reduced = [var for var, n in self.extents.items() if var not in set(spatial) and n > 1]
        declared = [x.var for x in self._blocks[0].iter_vars if x.iter_type == x.CommReduce]
        restarts = init is not None and not set(reduced) <= {self._axes[x] for x in declared}
        if kind not in FOLDS or restarts or not (reduced or declared):
            return None
        own = tirx.BufferLoad(store.buffer, store.indices)
        operands = ir.operands(store.value, kind)
        terms = [each for each in operands if not ir.same(each, own)]
        is_apart = not ir.variables([*terms, *([] if init is None else [init])]) & self.written
        if len(terms) != len(operands) - 1 or not is_apart or "x" in ir.dtype_of(store.value):
            return None
        start = own if init is None else ir.substitute(init, dict.fromkeys(reduced, 0))
        return Fold(store, kind, start, terms, spatial, reduced)


def added_terms(store: ir.Stmt) -> list[ir.Expr]:
    """The floats that it adds to its element, or takes from it, if that is all that it does."""
    own, value = tirx.BufferLoad(store.buffer, store.indices), store.value
    if not dtypes.is_float(dtype := ir.dtype_of(value)) or "x" in dtype:
        return []
    is_taken = isinstance(value, tirx.Sub)
    summands = [value.a, -value.b] if is_taken else ir.operands(value, tirx.Add)
    terms = [each for each in summands if not ir.same(each, own)]
    return terms if len(terms) == len(summands) - 1 else []


def nests_of(func: tirx.PrimFunc) -> list[Nest]:
    root = func.body.block
    statements = ir.top_level_nests(root.body)
    used = [ir.variables(each) & set(root.alloc_buffers) for each in statements]
    users = Counter(buffer for each in used for buffer in each)
    return [
        Nest(x, frozenset(y for y in own if users[y] == 1))
        for x, own in zip(statements, used, strict=True)
    ]


def fits_a_thread(buffer: ir.Buffer) -> bool:
    """Whether a buffer that a nest allocates can be each thread's own."""
    is_sized = all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)
    return is_sized and prod(ir.shape_of(buffer)) <= _MOST_LOCAL_ELEMENTS


def _is_counted(node: ir.Stmt) -> bool:
    if not (isinstance(node, tirx.For) and isinstance(node.extent, tirx.IntImm)):
        return False
    is_left_early = ir.find(node.body, (tirx.Break, tirx.Continue))
    return (
        node.extent.value > 0 and ir.is_constant(node.min, 0) and not (node.step or is_left_early)
    )


def _turns(root: ir.Stmt, spread: set[Var]) -> int:
    def own(loop: ir.Stmt) -> int:
        if isinstance(loop, tirx.For) and loop.loop_var in spread:
            return 1
        extent = getattr(loop, "extent", None)
        return max(1, int(extent)) if isinstance(extent, tirx.IntImm) else _GUESSED_TURNS

    turns: dict[ir.Stmt, int] = {}
    for loop in reversed(ir.find(root, (tirx.For, tirx.While))):
        inner = ir.find(loop.body, (tirx.For, tirx.While))
        turns[loop] = own(loop) * max((turns[each] for each in inner), default=1)
    return max(turns.values(), default=1)


def _stores(body: ir.Stmt, axes: Mapping[Var, ir.Expr]) -> list[ir.Stmt]:
    """Nothing, unless each is to a buffer of its own that no later statement mentions."""
    values, stores = dict(axes), list[ir.Stmt]()
    for statement in tirx.stmt_list(body):
        is_simple = isinstance(statement, tirx.Bind | tirx.BufferStore)
        if not is_simple or ir.variables(statement) & {store.buffer for store in stores}:
            return []
        if isinstance(statement, tirx.Bind):
            values[statement.var] = ir.substitute(statement.value, values)
        else:
            stores.append(ir.with_plain_indices(ir.substitute(statement, values)))
    return stores
