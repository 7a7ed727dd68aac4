"""What holds for all values of some variables, whose extents may be symbolic."""

from collections.abc import Collection, Iterable, Mapping

import tvm
from tvm import tirx
from tvm.ir import Var

from autosched.tir import ir, symbolic

_LIMITS = {"int32": ir.INT32_LIMIT, "int64": 1 << 40}
"""The largest indices that are reasoned about. Their differences and offsets must fit 64 bits."""


class Bounds:
    """Adds intervals to TVM's analyzer, which alone cannot tell that `i < n` for a symbolic `n`."""

    def __init__(self, extents: Mapping[Var, int]) -> None:
        self.analyzer, self._extents = ir.analyzer_over(extents), extents
        self._sizes = domain.known if (domain := symbolic.active()) else {}
        self._spans = {
            var: tvm.sym.IntervalSet(*(ir.cast(ir.dtype_of(var), end) for end in (0, extent - 1)))
            for var, extent in extents.items()
        }

    def is_inside(self, load: ir.Expr) -> bool:
        pairs = zip(load.indices, load.source.shape, strict=True)
        return all(self.proves(index >= 0) and self.proves(index < n) for index, n in pairs)

    def proves(self, test: ir.Expr) -> bool:
        can_prove = self.analyzer.can_prove
        return bool(can_prove(test) or can_prove(self.throughout(test)))

    def sampled(self, expr: ir.Expr, part: float) -> ir.Expr:
        """With each variable at that part of its extent, and the sizes that were scheduled for."""
        values = {var: int(symbolic.sampled(n) * part) for var, n in self._extents.items()}
        values |= {var: symbolic.sampled(size) for var, size in self._sizes.items()}
        return self.analyzer.simplify(ir.substitute(expr, values))

    def holds_in_the_middle(self, condition: ir.Expr) -> bool:
        return ir.is_constant(self.sampled(condition, 0.5), 1)

    def mostly_holds(self, condition: ir.Expr) -> bool:
        """In the middle, or at half of six other places: the middle may be the seam of a wrap."""
        elsewhere = (ir.is_constant(self.sampled(condition, n / 7), 1) for n in range(1, 7))
        return self.holds_in_the_middle(condition) or sum(elsewhere) >= 3

    def throughout(self, test: ir.Expr, kept: Collection[Var] = ()) -> ir.Expr:
        """A condition on the sizes and the `kept` variables that makes a test true."""
        if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return tirx.const(ir.is_constant(test, 1), "bool")
        low, high = (test.a, test.b) if isinstance(test, tirx.LT | tirx.LE) else (test.b, test.a)
        margin = ir.cast("int64", high) - ir.cast("int64", low)
        return self.never_negative(
            margin - int(isinstance(test, tirx.LT | tirx.GT)), [low, high], kept
        )

    def never_negative(
        self, margin: ir.Expr, indices: Iterable[ir.Expr], kept: Collection[Var]
    ) -> ir.Expr:
        """As `throughout`, for `margin >= 0`. The margin is computed from `indices` in 64 bits."""
        free = {*self._sizes, *kept}
        if ir.variables(margin) <= {*free, *self._spans} and all(map(self._is_exact, indices)):
            spans = {var: span for var, span in self._spans.items() if var not in free}
            least = self.analyzer.int_set(margin, spans).min_value
            if ir.variables(least) <= free:
                return self.analyzer.simplify(least >= 0)
        return tirx.const(False, "bool")

    def _is_exact(self, index: ir.Expr) -> bool:
        """What overflows wraps around, which reasoning on intervals would miss."""

        def fits(part: ir.Expr) -> bool:
            ends = self.analyzer.const_int_bound(
                part.value if isinstance(part, tirx.Cast) else part
            )
            return bool(max(-ends.min_value, ends.max_value) < _LIMITS.get(ir.dtype_of(part), 0))

        return all(map(fits, [index, *ir.find(index, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Cast))]))
