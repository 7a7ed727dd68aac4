"""Checking a stage's indices at every iteration, without computing its values."""

from collections.abc import Iterator, Mapping
from math import prod

from tvm import tirx
from tvm.ir import TensorLoad

from autosched import ir
from autosched.reference.chunks import Chunk, map_chunks
from autosched.reference.estimates import Estimate
from autosched.reference.expressions import Points
from autosched.reference.guards import operands
from autosched.reference.loops import Update

_MOST_POINTS = 1 << 26
_Conditions = tuple[ir.Expr, ...]


def check_accesses(update: Update, arguments: Mapping[ir.Buffer, Estimate]) -> None:
    """Raises a Hazard. An index takes only the few loops that it and its conditions mention. Those
    that depend on an earlier stage are left out."""

    def check(load: TensorLoad, axis: int, conditions: _Conditions) -> None:
        mentioned = ir.variables([load.indices[axis], *conditions])
        loops = {var: extent for var, extent in update.extents.items() if var in mentioned}
        if mentioned - loops.keys() - arguments.keys() or prod(loops.values()) > _MOST_POINTS:
            return

        def work(chunk: Chunk) -> None:
            at = Points(dict(zip(loops, chunk, strict=True)), arguments, False)
            for condition in conditions:
                at = at.where(at.evaluate(condition).value)
            at.inside(load, axis, at.evaluate(load.indices[axis]))

        map_chunks(list(loops.values()), work)

    for load, conditions in _loads(update.expressions, ()):
        for axis in range(len(load.indices)):
            check(load, axis, conditions)


def _loads(exprs: list[ir.Expr], taken: _Conditions) -> Iterator[tuple[TensorLoad, _Conditions]]:
    """Each with the conditions under which it is reached."""
    for expr in exprs:
        if isinstance(expr, TensorLoad):
            yield from _loads(list(expr.indices), taken)
            yield expr, taken
        elif isinstance(expr, tirx.Select) or ir.is_choice(expr):
            condition, chosen, other = operands(expr)
            yield from _loads([condition], taken)
            yield from _loads([chosen], (*taken, condition))
            yield from _loads([other], (*taken, tirx.Not(condition)))
        elif isinstance(expr, tirx.And | tirx.Or):
            undecided = expr.a if isinstance(expr, tirx.And) else tirx.Not(expr.a)
            yield from _loads([expr.a], taken)
            yield from _loads([expr.b], (*taken, undecided))
        else:
            yield from _loads(operands(expr), taken)
