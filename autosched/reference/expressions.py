"""Writing the code that bounds an expression, and that checks its indices and divisors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Call, PrimType, StringImm, TensorLoad, Var

from autosched.errors import WorkloadError
from autosched.reference import functions, hazards, integers, intervals
from autosched.reference.code import Code, Number
from autosched.reference.flow import DIVISIONS, SHIFTS
from autosched.reference.formats import decoded, stored_as
from autosched.reference.hazards import Hazard
from autosched.reference.intervals import Interval, all_of, either, exactly, settled
from autosched.reference.nests import Nest
from autosched.reference.plan import Plan
from autosched.reference.spreading import Spread
from autosched.reference.storage import Storage, native, perturbed
from autosched.tir import dtypes, effects, ir

_QUICK_FLOOR = 2.0**-60


class View(NamedTuple):
    """A matched region."""

    source: ir.Buffer
    corner: list[tuple[Interval, ir.Expr]]


class Expressions:
    """One thread's state as its code is written. Both sides of a choice are computed, with indices
    and divisors made safe; they are at fault only where the function would have reached them."""

    def __init__(self, code: Code, plan: Plan, nest: Nest, thread: Number) -> None:
        self.code, self.plan, self._nest = code, plan, nest
        self.values: dict[Var, Interval] = {}
        self.views: dict[ir.Buffer, View] = {}
        self.storages: dict[ir.Buffer, Storage] = {}
        self.below: dict[Number, int] = {}
        """The end of each loop counter, which spares it a check."""
        self.turns: dict[Spread, Number] = {}
        """The iteration that the thread takes of each."""
        self.is_reached: Any = True
        self.lane = 0
        self.is_lost = code.cell(code.number(False, "bool"))
        """Whether nothing is known of what the thread stores from here on."""
        self.has_failed = code.cell(code.number(False, "bool"))
        self._draws = code.cell(thread << 24)

    def __call__(self, expr: ir.Expr) -> Interval:
        value = self._evaluate(expr, type(expr), ir.dtype_of(expr).partition("x")[0])
        rounds = isinstance(expr, Call | tirx.Cast) or type(expr) in integers.OPERATIONS
        is_free = self.plan.leeway.rounds_freely and rounds and dtypes.is_float(value.dtype)
        return intervals.widened(value, units=2) if is_free else value

    def _evaluate(self, expr: ir.Expr, kind: type, dtype: str) -> Interval:
        if kind in (tirx.IntImm, tirx.FloatImm):
            with np.errstate(over="ignore"):
                value = np.asarray(expr.value).astype(dtypes.as_numpy(dtype)).item()
            return intervals.constant(self.code, value, dtype)
        if kind is Var:
            return self.values.get(expr) or self._scalar(expr, dtype)
        if kind is TensorLoad:
            return self.load(*self.places(expr.source, expr.indices))
        if kind is tirx.Cast:
            is_inside = self._nest in self.plan.between_sums and dtypes.size(dtype) < 4
            return integers.convert(self.settled(expr.value), dtype, not is_inside, _QUICK_FLOOR)
        if parts := ir.choice_parts(expr):
            condition = self(parts[0])
            taken = self._given(condition.low, parts[1])
            return intervals.choose(condition, taken, self._given(~condition.high, parts[2]))
        if kind is Call:
            return self._call(expr, dtype)
        if kind is tirx.Let:
            self.values[expr.var] = self(expr.value)
            return self(expr.body)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return intervals.inverted(self(expr.a))
        if kind is tirx.Broadcast:
            return self(expr.value)
        if kind is tirx.Ramp:
            return self(expr.base + expr.stride * self.lane)
        if kind in ir.COMPARISONS:
            return self._compare(kind, self.settled(expr.a), self.settled(expr.b))
        if kind in integers.OPERATIONS:
            return (self._on_floats if dtypes.is_float(dtype) else self._on_integers)(expr)
        raise WorkloadError(f"The check cannot evaluate a {kind.__name__}, in {self._nest.name}.")

    @property
    def _may_be_quick(self) -> bool:
        return self.plan.leeway.quick and self._nest in self.plan.before_rounding

    def settled(self, expr: ir.Expr) -> Interval:
        return settled(self(expr))

    @contextmanager
    def only_if(self, condition: Any) -> Iterator[None]:
        before, self.is_reached = self.is_reached, self.is_reached & condition
        yield
        self.is_reached = before

    def _given(self, condition: Number, expr: ir.Expr) -> Interval:
        with self.only_if(condition):
            return self(expr)

    def _scalar(self, var: Var, dtype: str) -> Interval:
        if not any(map(var.same_as, self.plan.func.params)):
            raise WorkloadError(f"The variable {var.name} of {self._nest.name} has no value.")
        given = self.code.argument(var, "float64" if dtypes.is_float(dtype) else "int64")
        return exactly(given.astype(intervals.held_as(dtype)), dtype)

    def _compare(self, kind: type, a: Interval, b: Interval) -> Interval:
        if self._nest.reduces and not self._nest.folds and dtypes.is_float(a.dtype):
            # Which term wins against a NaN depends on the order in which they meet.
            met = intervals.any_of(*(x.low.is_nan() | x.is_unknown() for x in (a, b)))
            self.is_lost[0] = self.is_lost[0] | met
        if kind in (tirx.EQ, tirx.NE):
            equal = intervals.equal(a, b)
            return equal if kind is tirx.EQ else intervals.inverted(equal)
        a, b = (a, b) if kind in (tirx.LT, tirx.LE) else (b, a)
        return intervals.less(a, b, or_equal=kind in (tirx.LE, tirx.GE))

    def _on_floats(self, expr: ir.Expr) -> Interval:
        kind, a, b = type(expr), self(expr.a), self(expr.b)
        if kind in (tirx.Add, tirx.Sub):
            return intervals.add(a, b, 1 if kind is tirx.Add else -1)
        # A compiler makes a sign or an addition of these, and may then fuse the product before.
        constants = (abs(x.value) for x in (expr.a, expr.b) if isinstance(x, tirx.FloatImm))
        if kind not in (tirx.Mul, tirx.Div) or {0.5, 1, 2}.isdisjoint(constants):
            a, b = settled(a), settled(b)
        if kind in (tirx.Min, tirx.Max):
            return intervals.extreme(Number.min if kind is tirx.Min else Number.max, a, b)
        if kind is tirx.Div and self._may_be_quick:
            return functions.nearly(intervals.divide(a, b), ~(a.is_single() & a.low.equals(0)))
        if kind in (tirx.Mul, tirx.Div):
            return (intervals.multiply if kind is tirx.Mul else intervals.divide)(a, b)
        if kind is tirx.Mod:
            return functions.apply("fmod", [a, b])
        whole = functions.apply("floor", [intervals.divide(a, b)])
        return (
            whole if kind is tirx.FloorDiv else intervals.add(a, intervals.multiply(whole, b), -1)
        )

    def _on_integers(self, expr: ir.Expr) -> Interval:
        kind, a = type(expr), self(expr.a)
        if kind in (tirx.And, tirx.Or):
            return integers.binary(
                kind, a, self._given(a.low if kind is tirx.And else ~a.high, expr.b)
            )
        b, bits = self(expr.b), 8 * dtypes.size(a.dtype)
        is_plain = isinstance(expr.b, tirx.IntImm) and expr.b.value > 0
        if kind in SHIFTS and not (is_plain and expr.b.value < bits):
            b = self._within(b, bits, partial(hazards.shift_too_far, expr.b))
        elif kind in DIVISIONS and not is_plain:
            by_zero, lowest = b.holds(0), dtypes.limits(a.dtype)[0]
            overflows = a.low.equals(lowest) & b.holds(-1) if lowest else False
            self.require(~(by_zero & b.is_single()), lambda _: hazards.division_by_zero(expr.b))
            if lowest:
                is_sure = overflows & a.is_single() & b.is_single()
                self.require(~is_sure, lambda _: hazards.overflowing_division(expr.a))
            safe = either(by_zero | overflows, intervals.constant(self.code, 1, b.dtype), b)
            result = integers.binary(kind, a, safe)
            return result if result.is_exact else result.unless(by_zero | overflows)
        return integers.binary(kind, a, b)

    def require(self, holds: Number, hazard: Callable[[int], Hazard], value: Any = 1) -> None:
        """The hazard is made from the largest value for which it does not hold."""
        with self.code.when(~holds & self.is_reached):
            self.has_failed[0] = True
            self.code.note(hazard, self.code.number(value, "int64"))

    def _within(self, x: Interval, end: int, hazard: Callable[[int], Hazard]) -> Interval:
        """Brought into [0, end)."""
        if x.is_exact and self.below.get(x.low, end + 1) <= end:
            return x
        wide = integers.convert(x, "int64")
        self.require(wide.low < end, lambda excess: hazard(excess + end - 1), wide.low - (end - 1))
        self.require(wide.high >= 0, lambda excess: hazard(-excess), -wide.high.max(-(2**62)))
        return wide.map(lambda each: each.min(end - 1).max(0).astype(x.dtype), x.dtype)

    def places(
        self, buffer: ir.Buffer, indices: Sequence[ir.Expr]
    ) -> tuple[ir.Buffer, list[Interval]]:
        """The buffer that an access reaches, and safe indices into it."""
        return self.resolved(buffer, [(self(index), index) for index in indices])

    def resolved(
        self, buffer: ir.Buffer, at: list[tuple[Interval, ir.Expr]]
    ) -> tuple[ir.Buffer, list[Interval]]:
        view = self.views.get(buffer)
        is_sized = all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)
        if is_sized or view is None:
            shape = ir.shape_of(buffer) if is_sized else self.plan.shape_of(buffer)
            at = [
                (self._within(x, end, partial(hazards.out_of_bounds, buffer, axis, index)), index)
                for axis, ((x, index), end) in enumerate(zip(at, shape, strict=True))
            ]
        if view is None:
            return buffer, [integers.convert(x, "int64") for x, _ in at]
        skipped = len(view.corner) - len(at)
        moved = [
            (integers.binary(tirx.Add, start, integers.convert(x, start.dtype)), cause)
            for (start, cause), (x, _) in zip(view.corner[skipped:], at, strict=True)
        ]
        return self.resolved(view.source, [*view.corner[:skipped], *moved])

    def offset(self, buffer: ir.Buffer, at: Sequence[Number]) -> Number:
        starts = {each: cut for cut in self.plan.cuts for each in cut.dimensions}
        flat = self.code.number(0, "int64")
        for axis, (index, extent) in enumerate(zip(at, self.plan.shape_of(buffer), strict=True)):
            cut = starts.get((buffer, axis))
            flat = flat * extent + (index if cut is None else index - self.code.argument(cut))
        for spread in self.plan.copies_of(buffer):
            flat = flat * spread.extent + self.turns[spread]
        return flat

    def storage(self, buffer: ir.Buffer) -> Storage:
        if buffer not in self.storages:
            dtype = ir.element_type(buffer)
            self.storages[buffer] = Storage.at(self.code, buffer, dtype, self.is_native(buffer))
        return self.storages[buffer]

    def is_native(self, buffer: ir.Buffer) -> bool:
        return self.plan.is_native(buffer) or buffer in self._nest.exposed

    def load(self, buffer: ir.Buffer, at: Sequence[Interval]) -> Interval:
        if 0 in self.plan.shape_of(buffer):
            return intervals.constant(self.code, 0, ir.element_type(buffer))
        value = self.storage(buffer)[self.offset(buffer, [index.low for index in at])]
        is_sure = all_of(*(index.is_single() for index in at))
        return value if is_sure is True else value.unless(~is_sure)

    def store(self, buffer: ir.Buffer, at: Sequence[Number], value: Interval) -> None:
        if 0 not in self.plan.shape_of(buffer):
            storage = self.storage(buffer)
            storage[self.offset(buffer, at)] = self._perturbed(value, storage.is_native)

    def _perturbed(self, value: Interval, must_be_single: bool) -> Interval:
        if not self._nest.may_be_estimated:
            return value
        self._draws[0] = (draw := self._draws[0] + 1)
        return perturbed(value, draw, must_be_single)

    def _call(self, call: Call, dtype: str) -> Interval:
        name = effects.call_name(call)
        if name == "likely":
            return self(call.args[0])
        if name == "reinterpret":
            (source,) = call.args
            return integers.reinterpret(self.settled(source), dtype, isinstance(source, TensorLoad))
        if name in functions.KNOWN:
            operands = list(map(self.settled, call.args))
            is_in_chain = self._nest in self.plan.between_sums
            return functions.apply(name, operands, is_in_chain, self._may_be_quick)
        result = self.code.bind(self.foreign(call), dtype)
        if stored_as(dtype) != dtype != "bool":
            result = result.view(stored_as(dtype))
        value = exactly(decoded(result, dtype), dtype)
        return functions.from_a_library(value) if dtypes.is_float(dtype) else value

    def foreign(self, expr: ir.Expr) -> ir.Expr:
        """A call as it is written, on single values and on buffers in their own bits."""
        self.code.has_foreign_calls = True
        if isinstance(expr, tirx.IntImm | tirx.FloatImm | StringImm):
            return expr
        name = effects.call_name(expr) if isinstance(expr, Call) else ""
        if name == "buffer_data":
            return self._address(expr.args[0], tirx.const(0, "int64"))
        if name == "address_of":
            buffer, at = self.places(expr.args[0].source, expr.args[0].indices)
            return self._address(buffer, self.offset(buffer, [index.low for index in at]).expr)
        if name == "tvm_access_ptr":
            return self._address(expr.args[1].args[0], self._argument(expr.args[2]))
        return Call(expr.op, list(map(self._argument, expr.args)), expr.attrs, ret_ty=expr.ty)

    def _argument(self, expr: ir.Expr) -> ir.Expr:
        is_number = isinstance(expr.ty, PrimType) and ir.dtype_of(expr) != "handle"
        is_type = isinstance(expr, Call) and effects.call_name(expr) == "type_annotation"
        if not is_number or is_type or isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return self.foreign(expr)
        bits, dtype = native(self._perturbed(self(expr), True)), ir.dtype_of(expr)
        return (bits.astype(dtype) if dtype in (bits.dtype, "bool") else bits.view(dtype)).expr

    def _address(self, buffer: ir.Buffer, offset: ir.Expr) -> ir.Expr:
        while buffer in self.views:
            buffer = self.views[buffer].source
        return tirx.address_of(tirx.BufferLoad(self.storage(buffer).array.buffer, [offset]))
