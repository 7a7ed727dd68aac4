"""Stores whose place depends on offsets, as in `out[starts[b] + i]` for `i` below a length."""

from collections.abc import Collection

from tvm import tirx
from tvm.ir import Var

from autosched.tir import ir


def slack(condition: ir.Expr) -> ir.Expr | None:
    """What is positive exactly where a comparison of integers holds."""
    kind = type(condition)
    if kind not in (tirx.LT, tirx.LE, tirx.GT, tirx.GE):
        return None
    if ir.dtype_of(condition.a) not in ("int32", "int64"):
        return None
    gap = condition.b - condition.a if kind in (tirx.LT, tirx.LE) else condition.a - condition.b
    return gap if kind in (tirx.LT, tirx.GT) else gap + 1


def told_apart(index: ir.Expr, guard: ir.Expr, axes: Collection[Var]) -> set[Var]:
    """The axes whose values an index determines. One that the guard keeps from `starts[b]` up to
    `starts[b + 1]` determines `b`: declaring it spatial promises that the starts are sorted."""
    analyzer = ir.analyzer_over({})
    slacks = [each for each in map(slack, ir.conjuncts(guard)) if each is not None]
    for each in slacks:
        place = ir.cast(ir.dtype_of(each), index)
        end = analyzer.simplify(each + place)
        if len(steering := ir.variables(end) & set(axes)) != 1:
            continue
        (batch,) = steering
        within = analyzer.simplify(place - ir.substitute(end, {batch: batch - 1}))
        if (own := within.value if isinstance(within, tirx.Cast) else within) in axes:
            return {batch, own}
        alike = (x for x in slacks if ir.dtype_of(x) == ir.dtype_of(each))
        if index in axes and any(analyzer.can_prove_equal(x, within + 1) for x in alike):
            return {batch, index}
    return {index} if index in axes else set()
