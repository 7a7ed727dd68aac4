"""Stores of a tile that may reach past the edges of its axes."""

from collections.abc import Mapping
from contextlib import ExitStack

from tvm import tirx
from tvm.ir import Var

from autosched.lowering.sweeps.views import Views
from autosched.lowering.tiles.emitter import Emitter
from autosched.tir import ir


def guarded_store(
    emitter: Emitter, views: Views, store: ir.Stmt, guard: ir.Expr, places: Mapping[Var, ir.Expr]
) -> ir.Stmt:
    """Through a view, which makes vectors, if the buffer's own edges are all that guard it. Its
    value is ready; its indices and its guard are in terms of axes that have the given `places`."""

    def placed(expr: ir.Expr) -> ir.Expr:
        return emitter.simplify(ir.substitute(expr, places))

    tests, indices = ir.conjuncts(guard), list(map(placed, store.indices))
    if all(_follows_from_bounds(x, store) or ir.is_constant(placed(x), 1) for x in tests):
        element = views.element(store.buffer, indices)
        return tirx.BufferStore(element.source, store.value, element.indices)
    offset = emitter.simplify(ir.flat_offset(store.buffer, indices))
    direct = tirx.BufferStore(emitter.view(store.buffer), store.value, [offset])
    return emitter.when(placed(guard), direct)


def _follows_from_bounds(test: ir.Expr, store: ir.Stmt) -> bool:
    analyzer = ir.analyzer_over({})
    with ExitStack() as assumptions:
        for index, size in zip(store.indices, ir.shape_of(store.buffer), strict=True):
            for bound in (index >= 0, index < ir.cast(ir.dtype_of(index), size)):
                assumptions.enter_context(analyzer.constraint_scope(analyzer.simplify(bound)))
        return analyzer.can_prove(test)
