"""Reductions that find where a float is largest or smallest, as argmax does."""

from collections.abc import Mapping

import numpy as np
from tvm import tirx

from autosched import dtypes, ir
from autosched.reference.as_written import run_as_written
from autosched.reference.estimates import Array, Estimate
from autosched.reference.expressions import Points
from autosched.reference.guards import operands
from autosched.reference.loops import Update, require
from autosched.reference.tables import Tables, Tally


def locate_extremes(
    nest: ir.Stmt, updates: list[Update], buffers: Mapping[ir.Buffer, Estimate]
) -> dict[ir.Buffer, Estimate]:
    """The loop as written settles ties. A position is in doubt as far as the terms that rounding
    could make win in its place."""
    require(len(updates) == 2 and updates[0].spatial == updates[1].spatial)
    where, best = sorted(updates, key=lambda each: dtypes.is_float(ir.element_type(each.buffer)))
    index_type, dtype = ir.element_type(where.buffer), ir.element_type(best.buffer)
    require(dtypes.is_float(dtype) and not dtypes.is_float(index_type) and best.init is not None)
    label, term, own = _candidate(where), _candidate(best), {where.buffer, best.buffer}
    require(not ir.variables([label, term, where.init, best.init]) & own)
    require(ir.variables([where.value, best.value]) <= {*own, *ir.variables(term), *best.extents})

    results = run_as_written(nest, buffers, nudge=False)
    tables, shape = (
        Tables(best, buffers, False, "float64"),
        [best.extents[var] for var in best.spatial],
    )
    chosen, won = (results[each.buffer].value.reshape(shape) for each in (where, best))
    first = Points(dict.fromkeys(best.extents, slice(0, 1)), buffers, False)
    if first.evaluate(term).error is None:
        return {buffer: Estimate(each.value) for buffer, each in results.items()}

    def rivals(at: Points, margin: Array) -> list[Tally]:
        terms = at.evaluate(term)
        gap = np.abs(terms.value - tables.spread(won, at))
        near = ~(gap > terms.slack + tables.spread(margin, at))
        away = np.abs(at.evaluate(label).value.astype("float64") - tables.spread(chosen, at))
        return [(np.maximum, np.where(near, each, 0.0)) for each in (terms.slack, away)]

    def tally(margin: Array) -> Estimate:
        def compute(at: Points) -> Estimate:
            return Estimate(*tables.fold(at, lambda inner: rivals(inner, margin)))

        return tables.tabulate(best.spatial, "float64", compute, best.terms)

    winners_slack = tally(np.zeros(shape)).value
    slack, reach = tally(2 * winners_slack)
    errors = {best.buffer: 2 * slack, where.buffer: np.where(slack == 0, 0.0, reach)}
    return {
        buffer: Estimate(each.value, errors[buffer].reshape(each.value.shape))
        for buffer, each in results.items()
    }


def _candidate(update: Update) -> ir.Expr:
    """What may replace the stored value."""
    value = update.value
    require(isinstance(value, tirx.Select | tirx.Max | tirx.Min) or ir.is_choice(value))
    others = [each for each in operands(value)[-2:] if not update.is_own(each)]
    require(len(others) == 1)
    return others[0]
