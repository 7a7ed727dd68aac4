"""LLVM's generator evaluates both sides of `and` and `or`, though the first may guard the second.

TVM itself makes such a condition of two nested choices, as of a padding around a mask.
"""

from collections.abc import Callable
from functools import cache

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.analysis.access import unconditional_loads
from autosched.lowering.interior import divisors_in
from autosched.tir import ir, shields


def with_short_circuits(body: ir.Stmt, nest: ir.Stmt | None = None) -> ir.Stmt:
    """Lanes that branch run one by one. So given the `nest` that it was lowered from, whose blocks
    still know their axes, the buffers that need no guard there are spared."""
    unguarded = cache(lambda: set() if nest is None else _never_read_outside(nest))

    def is_safe(buffer: ir.Buffer) -> bool:
        return buffer.scope() == "local" or buffer in unguarded()

    return ir.rewrite(body, (tirx.And, tirx.Or), lambda logic: _lazy(logic, is_safe))


def _lazy(logic: ir.Expr, is_safe: Callable[[ir.Buffer], bool]) -> ir.Expr:
    if ir.dtype_of(logic) != "bool":
        return logic
    is_and = isinstance(logic, tirx.And)

    def choice(first: ir.Expr, rest: ir.Expr) -> ir.Expr:
        return tirx.if_then_else(first, *((rest, False) if is_and else (True, rest)))

    # `(a and b) and c` becomes `a and (b and c)`, which keeps choices out of conditions. There
    # TVM takes exponential time to simplify them.
    if ir.is_choice(logic.a):
        first, if_true, if_false = logic.a.args
        rest, decided = (if_true, if_false) if is_and else (if_false, if_true)
        if ir.is_constant(decided, 0 if is_and else 1):
            return choice(first, _lazy(type(logic)(rest, logic.b), is_safe))
    is_harmless = all(is_safe(load.source) for load in ir.loads(logic.b))
    is_harmless &= all(ir.as_extent(each) is not None for each in divisors_in(logic.b))
    return logic if is_harmless else choice(logic.a, logic.b)


def _never_read_outside(nest: ir.Stmt) -> set[ir.Buffer]:
    doubtful = ir.loads(ir.rewrite(nest, tirx.BufferStore, lambda _: ir.sequence([])))
    for store in ir.find(nest, tirx.BufferStore):
        sure = [tirx.BufferLoad(store.buffer, store.indices), *unconditional_loads([store.value])]
        doubtful += (x for x in ir.loads(store) if not any(_is_alike(x, y) for y in sure))
    analyzer = ir.analyzer_within(nest)
    guarded = {load.source for load in doubtful if not _is_inside(load, analyzer)}
    return {load.source for load in ir.loads(nest)} - guarded


def _is_inside(load: TensorLoad, analyzer: shields.Analyzer) -> bool:
    pairs = zip(load.indices, load.source.shape, strict=True)
    return all(analyzer.can_prove(tirx.all(index >= 0, index < n)) for index, n in pairs)


def _is_alike(one: TensorLoad, other: TensorLoad) -> bool:
    shapes = (list(map(ir.as_extent, each.source.shape)) for each in (one, other))
    return ir.same(one.indices, other.indices) and all(
        x is not None and x == y for x, y in zip(*shapes, strict=True)
    )
