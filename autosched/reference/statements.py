"""Writing the kernel that runs a nest's statements in the order in which they are written."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Call, Var

from autosched.errors import WorkloadError
from autosched.reference import integers, intervals
from autosched.reference.code import Code, Number, Program, digits
from autosched.reference.collisions import is_scattered_sum, scattered_sum
from autosched.reference.expressions import Expressions, View
from autosched.reference.hazards import Hazard
from autosched.reference.intervals import Interval, all_of, either, exactly, hull
from autosched.reference.nests import Nest
from autosched.reference.plan import Plan
from autosched.reference.recurrences import Carrying
from autosched.reference.storage import Storage
from autosched.tir import ir

MOST_TURNS = 1 << 26
_MOST_DOUBTFUL_TURNS = 64


def sizes_in(plan: Plan, nest: Nest, loops: Sequence[Var]) -> list[int]:
    """The loops' extents in one slice."""
    cut = {var: each.size for each in plan.cuts for var in each.loops}
    return [cut.get(var, nest.extents[var]) for var in loops]


def place_loops(state: Expressions, nest: Nest, loops: Sequence[Var], flat: Number) -> None:
    """Give some loops the values that a row-major position in their slice stands for."""
    sizes = sizes_in(state.plan, nest, loops)
    narrow = flat.astype("uint32" if prod(sizes) < 2**32 else "int64")
    for var, digit in zip(loops, digits(narrow, sizes), strict=True):
        starts = (state.code.argument(cut) for cut in state.plan.cuts if var in cut.loops)
        value = sum(starts, digit.astype("int64")).astype(dtype := ir.dtype_of(var))
        state.values[var], state.below[value] = exactly(value, dtype), nest.extents[var]


def run_in_order(plan: Plan, nest: Nest, is_gpu: bool) -> tuple[Program, int]:
    """The kernel, and its threads."""
    code = Code(is_gpu)
    counts = [prod(sizes_in(plan, nest, nest.parallel)), *(each.extent for each in nest.spreads)]
    with code.threads() as thread:
        state = _Statements(code, plan, nest, thread)
        outer, *turns = digits(thread, counts)
        state.turns = dict(zip(nest.spreads, turns, strict=True))
        place_loops(state, nest, nest.parallel, outer)
        state.run(nest.statement)
    return code.finish(), prod(counts)


class _Statements(Carrying):
    """Where a condition is in doubt both branches run, and their stores widen what is there."""

    _is_doubtful: Any = False

    def run(self, node: ir.Stmt) -> None:
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self.run(each)
        elif is_scattered_sum(self._nest, node):
            self._store(*scattered_sum(self, node))
        elif isinstance(node, tirx.BufferStore):
            lanes = ir.dtype_of(node.value).partition("x")[2] or 1
            stores = [self._prepared(node, lane) for lane in range(int(lanes))]
            for each in stores:
                self._store(*each)
        elif isinstance(node, tirx.For):
            self._for(node)
        elif isinstance(node, tirx.While):
            self._while(node)
        elif isinstance(node, s_tir.SBlockRealize):
            with self._branch(self(node.predicate)):
                self._block(node.block, node.iter_values)
        elif isinstance(node, tirx.IfThenElse):
            condition = self(node.condition)
            with self._branch(condition):
                self.run(node.then_case)
            if node.else_case is not None:
                with self._branch(intervals.inverted(condition)):
                    self.run(node.else_case)
        elif isinstance(node, tirx.Bind):
            self.values[node.var] = self(node.value)
        elif isinstance(node, tirx.AllocBuffer):
            self._allocate(node.buffer)
        elif isinstance(node, tirx.AttrStmt):
            self.run(node.body)
        elif isinstance(node, tirx.AssertStmt):
            failure = Hazard("fails an assertion", node.condition)
            self.require(self(node.condition).high, lambda _: failure)
        elif isinstance(node, tirx.Break | tirx.Continue):
            self.is_lost[0] = self.is_lost[0] | self._is_doubtful
            with self.code.when(self.is_reached):
                self.code.emit(type(node)())
        elif not isinstance(node, tirx.Evaluate):
            raise WorkloadError(f"The check cannot run a {type(node).__name__}.")
        elif isinstance(node.value, Call):
            self.code.emit(tirx.Evaluate(self.foreign(node.value)))

    def _prepared(self, store: ir.Stmt, lane: int) -> tuple[ir.Buffer, list[Interval], Interval]:
        self.lane = lane
        value = self(store.value)
        return *self.places(store.buffer, store.indices), value

    def _store(self, buffer: ir.Buffer, at: list[Interval], value: Interval) -> None:
        if self.plan.has_doubts:
            value = value.unless(self.is_lost[0])
        is_sure = all_of(*(index.is_single() for index in at))
        is_weak = self._is_doubtful if is_sure is True else ~is_sure | self._is_doubtful
        with ExitStack() as loops:
            place = [
                x.low if x.is_exact else loops.enter_context(self.code.loop(x.low, x.high + 1))
                for x in at
            ]
            if is_weak is not False:
                before = self.load(buffer, [exactly(index, "int64") for index in place])
                value = either(is_weak, hull(before, value), value)
            self.store(buffer, place, value)

    @contextmanager
    def _branch(self, condition: Interval) -> Iterator[None]:
        before = self._is_doubtful
        with self.code.when(condition.high), ExitStack() as stack:
            if not condition.is_exact:
                self._is_doubtful = ~condition.low | before
                stack.enter_context(self.only_if(condition.low))
            yield
        self._is_doubtful = before

    def _block(self, block: Any, values: Sequence[ir.Expr]) -> None:
        for axis, value in zip(block.iter_vars, values, strict=True):
            self.values[axis.var] = self(ir.cast(ir.dtype_of(axis.var), value))
        for buffer in block.alloc_buffers:
            self._allocate(buffer)
        for match in block.match_buffers:
            self._match(match.buffer, match.source)
        if block.init is not None:
            reduced = (x for x in block.iter_vars if x.iter_type == x.CommReduce)
            with self._branch(self(ir.every(tirx.EQ(x.var, x.dom.min) for x in reduced))):
                self.run(block.init)
        self.run(block.body)

    def _allocate(self, buffer: ir.Buffer) -> None:
        if buffer in self.plan.locals:
            count, dtype = max(1, prod(ir.shape_of(buffer))), ir.element_type(buffer)
            self.storages[buffer] = Storage(
                dtype, self.is_native(buffer), lambda kind, n: self.code.local(count * n, kind)
            )

    def _match(self, buffer: ir.Buffer, region: Any) -> None:
        source, spans = region.source, list(region.region)
        self.views[buffer] = View(source, [(self(span.min), span.min) for span in spans])
        with self.only_if(self(ir.every(span.extent > 0 for span in spans)).low):
            self.places(source, [span.min + span.extent - 1 for span in spans])
            root, corner = self.resolved(source, self.views[buffer].corner)
        shape = self.plan.shape_of(root)
        start = exactly(self.offset(root, [index.low for index in corner]), "int64")
        strides = [prod(shape[n + 1 :]) for n in range(len(shape))]
        facts = [
            (buffer.elem_offset, start),
            *((x, self(y.extent)) for x, y in zip(buffer.shape[::-1], spans[::-1], strict=False)),
            *(
                (x, intervals.constant(self.code, y, "int64"))
                for x, y in zip(buffer.strides[::-1], strides[::-1], strict=False)
            ),
        ]
        for var, value in facts:
            if isinstance(var, Var):
                self.values.setdefault(var, integers.convert(value, ir.dtype_of(var)))

    def _for(self, loop: ir.Stmt) -> None:
        var, dtype = loop.loop_var, ir.dtype_of(loop.loop_var)
        if var in set(self._nest.parallel):
            self.run(loop.body)
        elif taken := [turn for spread, turn in self.turns.items() if var in spread.loops]:
            self.values[var] = exactly(taken[0].astype(dtype), dtype)
            self.run(loop.body)
        elif var in self._nest.extents:
            with self.code.loop(0, sizes_in(self.plan, self._nest, [var])[0]) as turn:
                place_loops(self, self._nest, [var], turn)
                self.run(loop.body)
        else:
            first, extent = (integers.convert(self(x), "int64") for x in (loop.min, loop.extent))
            step = integers.convert(self(loop.step or tirx.const(1)), "int64").low.max(1)
            self.is_lost[0] = (
                self.is_lost[0] | ~first.low.equals(first.high) | ~extent.low.equals(extent.high)
            )
            end = extent.high.min(extent.low.max(0) + _MOST_DOUBTFUL_TURNS)
            turns = self.code.cell(-step)
            with self.code.repeat() as again:
                turns[0] = (turn := turns[0] + step)
                again[0] = (goes_on := (turn < end) & ~self.has_failed[0])
                with self.code.when(goes_on), self.only_if((turn < extent.low) & first.is_single()):
                    self.values[var] = exactly((first.low + turn).astype(dtype), dtype)
                    self.run(loop.body)

    def _while(self, loop: ir.Stmt) -> None:
        """Once its end is in doubt, one more turn spoils what it stores."""
        endless = Hazard(f"is still in a while loop after {MOST_TURNS:,} turns", loop.condition, 1)
        turns = self.code.cell(self.code.number(0, "int64"))
        with self.code.repeat() as again:
            turns[0] = (turn := turns[0] + 1)
            self.require(turn <= MOST_TURNS, lambda _: endless)
            condition = self(loop.condition)
            is_safe = ~self.has_failed[0] & (turn <= MOST_TURNS)
            again[0] = condition.low & is_safe
            self.is_lost[0] = self.is_lost[0] | (condition.high & ~condition.low)
            with self.code.when(is_safe), self._branch(condition):
                self.run(loop.body)
