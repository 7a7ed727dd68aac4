"""Choices that depend on data, without branches.

A GPU's lanes would take both sides of one anyway, each element after the one before it.
"""

from tvm import tirx
from tvm.ir import Call

from autosched.analysis.access import unconditional_loads
from autosched.lowering.arithmetic.naming import Formula, Keep
from autosched.tir import dtypes, ir
from autosched.tir.effects import call_name


def as_selects(body: ir.Stmt) -> ir.Stmt:
    """Those whose sides load nothing but what their conditions do."""

    def eager(call: ir.Expr) -> ir.Expr:
        if not (ir.is_choice(call) and _is_divergent(*call.args)):
            return call
        sure, sides = unconditional_loads([call.args[0]]), list(call.args[1:])
        is_safe = all(any(ir.same(load, each) for each in sure) for load in ir.loads(sides))
        has_effects = any("extern" in call_name(each) for each in ir.find(sides, Call))
        return tirx.Select(*call.args) if is_safe and not has_effects else call

    return ir.rewrite(body, Call, eager)


def formula_of(node: ir.Expr) -> Formula | None:
    """The compiler makes a branch of a select whose sides are not in registers yet."""
    is_select = isinstance(node, tirx.Select)
    return _selected if is_select and _is_divergent(*ir.choice_parts(node) or ()) else None


def _selected(condition: ir.Expr, one: ir.Expr, other: ir.Expr, _: Keep) -> ir.Expr:
    return tirx.Select(condition, one, other)


def _is_divergent(condition: ir.Expr, *sides: ir.Expr) -> bool:
    tests = ir.find(condition, ir.COMPARISONS)
    on_data = any(dtypes.is_float(ir.dtype_of(test.a)) for test in tests)
    return on_data and bool(ir.find(list(sides), (Call, tirx.Div, tirx.Select)))
