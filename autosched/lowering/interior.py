"""Taking branches out of vectors' expressions, since lanes that branch run one by one."""

from collections.abc import Collection, Mapping

from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.lowering.bounds import Bounds
from autosched.lowering.index_cases import dense_spellings
from autosched.tir import ir

_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


def with_selects(expr: ir.Expr, lane: Var, bounds: Bounds) -> ir.Expr:
    """Where lanes may choose differently, both sides are evaluated if that can do no harm."""

    def selected(call: Call) -> ir.Expr:
        if not (ir.is_choice(call) and _varies(call, lane) and _divides_safely(call, bounds)):
            return call
        loads = (x for x in ir.loads(call.args[1:]) if x.source.scope() != "local")
        return tirx.Select(*call.args) if all(map(bounds.is_inside, loads)) else call

    return ir.rewrite(expr, Call, selected)


def _varies(choice: Call, lane: Var) -> bool:
    return bool(ir.loads(choice.args[0])) or lane in ir.variables(choice.args[0])


def _divides_safely(root: ir.Expr, bounds: Bounds) -> bool:
    return all(not ir.variables(x) and bounds.proves(x > 0) for x in divisors_in(root))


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
        self.bounds, self._lane = Bounds({**origins, **within}), lane
        self._origins, self._within, self._written = set(origins), set(within), written
        self.conditions: list[ir.Expr] = []
        """On the origins and sizes, under which all that `unguarded` has given is right."""
        self.has_gathers = False
        """Whether `unguarded` has replaced a gather, which the patches at the edges still make."""

    def unguarded(self, expr: ir.Expr) -> ir.Expr:
        """A lane past the end of a row reads the next one, which is dropped."""

        def without_branch(call: Call) -> ir.Expr:
            if not (ir.is_choice(call) and (loads := ir.loads(call.args[1:]))):
                return call
            if self._lane in ir.variables(call.args[0]):
                is_safe = _divides_safely(call, self.bounds) and all(
                    x.source not in self._written for x in loads
                )
                is_safe = is_safe and self._assume([x for y in loads for x in self._in_memory(y)])
                return tirx.Select(*call.args) if is_safe else call
            tests = (self.bounds.throughout(x, self._origins) for x in ir.conjuncts(call.args[0]))
            return call.args[1] if not ir.loads(call.args[2]) and self._assume([*tests]) else call

        return ir.rewrite(ir.rewrite(expr, TensorLoad, self._without_gather), Call, without_branch)

    def _without_gather(self, load: TensorLoad) -> ir.Expr:
        if load.source in self._written or ir.variables(divisors_in(load)):
            return load
        bounds = self.bounds
        for value, needs in dense_spellings(load, self._lane, self._within, bounds):
            if not _divides_safely([value, needs], bounds):
                continue
            conditions = [bounds.throughout(test, self._origins) for test in needs]
            conditions += [x for each in ir.loads(value) for x in self._in_memory(each)]
            if bounds.mostly_holds(ir.every(conditions)) and self._assume(conditions):
                self.has_gathers = True
                return value
        return load

    def _assume(self, conditions: list[ir.Expr]) -> bool:
        if any(ir.is_constant(each, 0) for each in conditions):
            return False
        for each in conditions:
            self.conditions += [each] * (not any(ir.same(each, x) for x in self.conditions))
        return True

    def _in_memory(self, load: ir.Expr) -> list[ir.Expr]:
        """That it is within its buffer, though an index may be outside its own dimension."""
        # `ir.flat_offset` may count in 32 bits, which such an index can overflow.
        offset, size = tirx.const(0, "int64"), tirx.const(1, "int64")
        for index, extent in zip(load.indices, load.source.shape, strict=True):
            wide = ir.cast("int64", extent)
            offset, size = offset * wide + ir.cast("int64", index), size * wide
        return [
            self.bounds.never_negative(margin, load.indices, self._origins)
            for margin in (offset, size - 1 - offset)
        ]
