"""Making a nest stop and say where, in place of going out of bounds, trapping or never ending."""

from collections.abc import Callable, Iterator
from functools import partial

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, StringImm, TensorLoad, TensorRegion

from autosched import effects, ir
from autosched.reference.hazards import Hazard, division_by_zero, out_of_bounds

_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_EVALUATED_FIRST = {
    tirx.Bind: ("value",),
    tirx.Evaluate: ("value",),
    tirx.IfThenElse: ("condition",),
    tirx.For: ("min", "extent"),
}
_Conditions = tuple[ir.Expr, ...]


class Guarded:
    """On stopping, the nest leaves the number of the check, from 1, and a value in `report`."""

    def __init__(self, nest: ir.Stmt, most_turns: int) -> None:
        self.hazards: list[Callable[[int], Hazard]] = []
        """For each check, what it means that it failed with a value."""
        self.report = ir.new_buffer("report", [2 + len(ir.find(nest, tirx.While))], "int64")
        """After the first two, the turns that each while loop has taken."""
        self._most_turns, self._whiles = most_turns, 0
        self.nest = ir.rewrite(nest, tirx.Stmt, self._guard)

    def _guard(self, node: ir.Stmt) -> ir.Stmt:
        if isinstance(node, tirx.SeqStmt):
            return ir.sequence(node.seq)
        if isinstance(node, tirx.While):
            return self._guard_while(node)
        if isinstance(node, s_tir.SBlock):
            checks = [each for match in node.match_buffers for each in self._region(match.source)]
            return ir.with_fields(node, body=ir.sequence([*checks, node.body])) if checks else node
        if isinstance(node, s_tir.SBlockRealize):
            checks = [*self._within([node.predicate], ())]
            checks += self._within(node.iter_values, (node.predicate,))
        elif isinstance(node, tirx.BufferStore):
            checks = [*self._within([node.value], ()), *self._access(node.buffer, node.indices, ())]
        else:
            fields = _EVALUATED_FIRST.get(type(node), ())
            checks = [*self._within([getattr(node, name) for name in fields], ())]
        return ir.sequence([*checks, node]) if checks else node

    def _guard_while(self, loop: ir.Stmt) -> ir.Stmt:
        slot, self._whiles = [2 + self._whiles], self._whiles + 1
        turns, most = tirx.BufferLoad(self.report, slot), self._most_turns
        endless = Hazard(f"is still in a while loop after {most:,} turns", loop.condition, 1)
        count = [
            tirx.BufferStore(self.report, turns + 1, slot),
            self._check(turns < most, turns, (), lambda _: endless),
        ]
        checks = list(self._within([loop.condition], ()))
        guarded = tirx.While(loop.condition, ir.sequence([*count, loop.body, *checks]))
        start = tirx.BufferStore(self.report, tirx.const(0, "int64"), slot)
        return ir.sequence([start, *checks, guarded])

    def _within(self, exprs: list[ir.Expr], taken: _Conditions) -> Iterator[ir.Stmt]:
        """The checks for some expressions, each after those that make it safe to evaluate."""
        for expr in exprs:
            if isinstance(expr, TensorLoad):
                yield from self._access(expr.source, expr.indices, taken)
            elif isinstance(expr, tirx.Let):
                inlined = ir.substitute(expr.body, {expr.var: expr.value})
                yield from self._within([expr.value, inlined], taken)
            elif isinstance(expr, tirx.Select) or ir.is_choice(expr):
                condition, chosen, other = operands(expr)
                yield from self._within([condition], taken)
                yield from self._within([chosen], (*taken, condition))
                yield from self._within([other], (*taken, tirx.Not(condition)))
            elif isinstance(expr, tirx.And | tirx.Or):
                yield from self._within([expr.a], taken)
                undecided = expr.a if isinstance(expr, tirx.And) else tirx.Not(expr.a)
                yield from self._within([expr.b], (*taken, undecided))
            elif not (isinstance(expr, Call) and effects.call_name(expr) == "address_of"):
                yield from self._within(operands(expr), taken)
                if isinstance(expr, _DIVISIONS) and _is_variable_integer(expr.b):
                    nonzero, hazard = tirx.NE(expr.b, expr.b * 0), division_by_zero(expr.b)
                    yield self._check(nonzero, expr.b, taken, partial(_always, hazard))

    def _access(
        self, buffer: ir.Buffer, indices: list[ir.Expr], taken: _Conditions
    ) -> Iterator[ir.Stmt]:
        yield from self._within(indices, taken)
        for axis, index in enumerate(indices):
            ends = [index]
            if isinstance(index, tirx.Ramp):
                ends = [index.base, index.base + index.stride * (index.lanes - 1)]
            for end in ends:
                if "x" not in ir.dtype_of(end):
                    wide, extent = (ir.cast("int64", each) for each in (end, buffer.shape[axis]))
                    inside = tirx.And(wide >= 0, wide < extent)
                    yield self._check(inside, end, taken, partial(out_of_bounds, buffer, axis, end))

    def _region(self, region: TensorRegion) -> Iterator[ir.Stmt]:
        filled = tuple(span.extent > 0 for span in region.region)
        yield from self._access(region.source, [span.min for span in region.region], filled)
        last = [span.min + span.extent - 1 for span in region.region]
        yield from self._access(region.source, last, filled)

    def _check(
        self, safe: ir.Expr, value: ir.Expr, taken: _Conditions, hazard: Callable[[int], Hazard]
    ) -> ir.Stmt:
        self.hazards.append(hazard)
        # The Python class passes its arguments on in the wrong order.
        stop = tvm.get_global_func("tirx.AssertStmt")(
            tirx.const(False, "bool"), StringImm("ValueError"), [StringImm("stopped")], None
        )
        notes = tirx.const(len(self.hazards), "int64"), ir.cast("int64", value)
        stores = [tirx.BufferStore(self.report, note, [n]) for n, note in enumerate(notes)]
        check = ir.sequence([*stores, stop])
        for condition in (tirx.Not(safe), *reversed(taken)):
            check = tirx.IfThenElse(condition, check, None)
        return check


def operands(expr: ir.Expr) -> list[ir.Expr]:
    """What an expression is computed from; not a load's indices."""
    if isinstance(expr, Call):
        return list(expr.args)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast | tirx.Broadcast):
        return [expr.value]
    return [getattr(expr, name) for name in ("a", "b", "base", "body") if hasattr(type(expr), name)]


def _is_variable_integer(expr: ir.Expr) -> bool:
    dtype = ir.dtype_of(expr)
    return "int" in dtype and "x" not in dtype and not isinstance(expr, tirx.IntImm)


def _always(hazard: Hazard, _: int) -> Hazard:
    return hazard
