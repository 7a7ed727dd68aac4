"""Taking branches out of vectors' expressions, since lanes that branch run one by one."""

from collections.abc import Collection, Mapping

import tvm
from tvm import tirx
from tvm.ir import Call, Var

from autosched.tir import ir, shields, symbolic

_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


def with_selects(expr: ir.Expr, lane: Var, analyzer: shields.Analyzer) -> ir.Expr:
    """Where lanes may choose differently, both sides are evaluated if that can do no harm."""

    def selected(call: Call) -> ir.Expr:
        if not (ir.is_choice(call) and _varies(call, lane) and _divides_safely(call)):
            return call
        loads = (x for x in ir.loads(call.args[1:]) if x.source.scope() != "local")
        return tirx.Select(*call.args) if all(is_inside(x, analyzer) for x in loads) else call

    return ir.rewrite(expr, Call, selected)


def is_inside(load: ir.Expr, analyzer: shields.Analyzer) -> bool:
    pairs = zip(load.indices, load.source.shape, strict=True)
    return all(analyzer.can_prove(tirx.all(index >= 0, index < n)) for index, n in pairs)


def _varies(choice: Call, lane: Var) -> bool:
    return bool(ir.loads(choice.args[0])) or lane in ir.variables(choice.args[0])


def _divides_safely(root: ir.Expr) -> bool:
    return all(isinstance(x, tirx.IntImm) and x.value > 0 for x in divisors_in(root))


def divisors_in(root: ir.Expr) -> list[ir.Expr]:
    return [x.b for x in ir.find(root, _DIVISIONS) if "int" in ir.dtype_of(x)]


class Interior:
    """The patches that are far enough from the edges to need no branch for padding."""

    def __init__(
        self,
        origins: Mapping[Var, int],
        within: Mapping[Var, int],
        lane: Var,
        written: Collection[ir.Buffer],
    ) -> None:
        """`origins` place a patch, and the variables `within` it include the `lane`."""
        self.analyzer, self._lane = ir.analyzer_over({**origins, **within}), lane
        self._origins, self._written = set(origins), written
        self._ranges = {
            var: tvm.sym.IntervalSet(tirx.const(0, "int32"), tirx.const(extent - 1, "int32"))
            for var, extent in within.items()
            if not symbolic.is_symbolic(extent)
        }
        self.conditions: list[ir.Expr] = []
        """On the origins, under which all that `unguarded` has given is right."""

    def unguarded(self, expr: ir.Expr) -> ir.Expr:
        """A lane past the end of a row reads the next one, which is dropped."""

        def without_branch(call: Call) -> ir.Expr:
            if not (ir.is_choice(call) and (loads := ir.loads(call.args[1:]))):
                return call
            if self._lane in ir.variables(call.args[0]):
                is_safe = _divides_safely(call) and all(
                    x.source not in self._written for x in loads
                )
                is_safe = is_safe and self._assume([x for y in loads for x in _in_memory(y)])
                return tirx.Select(*call.args) if is_safe else call
            pads = not ir.loads(call.args[2]) and self._assume(ir.conjuncts(call.args[0]))
            return call.args[1] if pads else call

        return ir.rewrite(expr, Call, without_branch)

    def _assume(self, tests: list[ir.Expr]) -> bool:
        conditions = list(map(self._throughout, tests))
        if any(each is None or ir.is_constant(each, 0) for each in conditions):
            return False
        for each in conditions:
            self.conditions += [each] * (not any(ir.same(each, x) for x in self.conditions))
        return True

    def _throughout(self, test: ir.Expr) -> ir.Expr | None:
        """A condition on the origins that makes a test true in the whole patch."""
        is_order = isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE)
        if not is_order or not ir.variables(test) <= {*self._origins, *self._ranges}:
            return None
        # What may overflow wraps around, which reasoning on intervals would miss.
        ends = (self.analyzer.const_int_bound(side) for side in (test.a, test.b))
        is_small = all(max(-x.min_value, x.max_value) < ir.INT32_LIMIT // 2 for x in ends)
        if ir.dtype_of(test.a) != "int32" or not is_small:
            return None
        margin = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
        least = tvm.sym.Analyzer().int_set(margin, self._ranges).min_value
        if not ir.variables(least) <= self._origins:
            return None
        return self.analyzer.simplify(least >= int(isinstance(test, tirx.LT | tirx.GT)))


def _in_memory(load: ir.Expr) -> list[ir.Expr]:
    """That it is within its buffer, though an index may be outside its own dimension."""
    offset = ir.flat_offset(load.source, load.indices)
    size = ir.flat_offset(load.source, [n - 1 for n in load.source.shape])
    return [tirx.GE(offset, ir.constant_like(offset, 0)), tirx.LE(offset, size)]
