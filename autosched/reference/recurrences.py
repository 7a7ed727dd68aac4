"""Bounds on carried values that hold however a kernel groups their steps.

The steps run in order, and each is given room for what a grouping adds. A tree of partial results
has one node for each step, and none is much larger than the states at its two ends.
"""

from tvm import tirx

from autosched.reference import intervals
from autosched.reference.code import Code, Number
from autosched.reference.cycles import Operation
from autosched.reference.expressions import Expressions
from autosched.reference.formats import format_of
from autosched.reference.intervals import Interval, all_of, either
from autosched.reference.nests import Nest
from autosched.reference.plan import Plan
from autosched.tir import dtypes, ir

_GROUPING_UNITS = 8
_FACTOR_UNITS, _FACTOR_FLOORS = 2.5, 256
"""Of a matrix state's terms and of those that read it, whose factors a kernel scales and rounds."""
_TF32_UNIT = 2.0**-10
_ROOM, _MATRIX_ROOM = 4, 2.0**12
"""By which a partial result, or a scaled factor, may exceed the state."""


class Carrying(Expressions):
    def __init__(self, code: Code, plan: Plan, nest: Nest, thread: Number) -> None:
        super().__init__(code, plan, nest, thread)
        self._operations = nest.cycles.operations if nest.steps > 1 else {}
        self._operands: dict[ir.Expr, Interval] = {}
        zero = code.number(0, "float64")
        cycles = dict.fromkeys(each.cycle for each in self._operations.values())
        self._peaks = {cycle: (code.cell(zero), code.cell(zero)) for cycle in cycles}
        """The largest state so far, and the largest product of the latest factors."""
        self._narrowest = _narrowest_from(plan, nest) if nest.cycles.matrices else None

    def __call__(self, expr: ir.Expr) -> Interval:
        value = super().__call__(expr)
        if not self._operations:
            return value
        if (operation := self._operations.get(expr)) is not None:
            value = self._regrouped(value, expr, operation)
        if self._narrowest and expr in self._nest.cycles.terms:
            form = format_of(self._narrowest)
            unit = max(form.unit, _TF32_UNIT * self.plan.leeway.tf32)
            units = _FACTOR_UNITS * unit / format_of(value.dtype).unit
            value = intervals.widened(value, units, _FACTOR_FLOORS * form.smallest)
        self._operands[expr] = value
        return value

    def _regrouped(self, value: Interval, node: ir.Expr, operation: Operation) -> Interval:
        own, cycles = format_of(value.dtype), self._nest.cycles
        wide = own if dtypes.size(value.dtype) >= 4 else format_of("float32")
        operands = [self._operands[each] for each in (node.a, node.b)]
        limit, size = own.largest / _ROOM, _size(value)
        if self._narrowest and operation.cycle in cycles.matrices:
            limit = format_of(self._narrowest).largest / _MATRIX_ROOM
        is_safe, is_whole = ~(size > limit), size <= 2.0 ** (own.precision - 2)
        floor = _size(operands[0]).max(_size(operands[1])) * (_GROUPING_UNITS * wide.unit)
        if isinstance(node, tirx.Mul | tirx.Div):
            floor = size * (_GROUPING_UNITS * wide.unit)
            if operation.other is not None and not self._narrowest:
                # A product of factors alone may overflow, or lose what a large state would keep.
                peak, growth = self._peaks[operation.cycle]
                other = intervals.magnitude(self._operands[operation.other])
                factor = other.high if isinstance(node, tirx.Mul) else 1 / other.low
                peak[0] = peak[0].max(_size(self._operands[operation.carried]))
                growth[0] = factor * growth[0].max(1)
                floor += peak[0] * (_ROOM * wide.smallest)
                is_safe &= growth[0] <= wide.largest / _ROOM
                is_whole &= factor <= 1
        is_exact = cycles.is_linear and not isinstance(node, tirx.Div)
        is_exact = is_exact and all_of(is_whole, *map(self._is_whole, operands))
        loose = intervals.widened(value, floor=floor.is_nan().where(0, floor))
        return either(is_exact, value, loose).unless(~is_safe)

    def _is_whole(self, x: Interval) -> Number:
        return self.code.call("rint", x.low).equals(x.high) & x.is_single()


def _size(x: Interval) -> Number:
    return abs(x.low).max(abs(x.high))


def _narrowest_from(plan: Plan, nest: Nest) -> str:
    """The coarsest float of 16 bits or more to which the function rounds, from this nest on."""
    later = [each.statement for each in plan.nests[plan.nests.index(nest) :]]
    results = ir.find(later, (tirx.BufferStore, tirx.Mul))
    kinds = {ir.dtype_of(x.value if isinstance(x, tirx.BufferStore) else x) for x in results}
    floats = sorted(x for x in kinds if dtypes.is_float(x) and dtypes.size(x) > 1)
    return min(floats, key=dtypes.precision, default="float32")
