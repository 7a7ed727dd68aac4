"""Expressions that are a function of one field of bits in a loaded word."""

from typing import Any, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.factors import distinct
from autosched.analysis.stage import Axis
from autosched.tir import dtypes, ir
from autosched.tir.shields import Analyzer
from autosched.tir.tabulating import tabulate

_FEW_BITS = 16
"""Every value of such a word can be tried."""


class Words(NamedTuple):
    """An expression along K, cut into runs of steps that load the same word."""

    load: TensorLoad
    """With the variable of K counting those runs."""
    span: int
    word: Var
    place: Var
    value: ir.Expr
    """In terms of the word, and of the step's place in its run."""

    def at(self, word: ir.Expr, step: ir.Expr) -> ir.Expr:
        return ir.substitute(self.value, {self.word: word, self.place: step % self.span})

    def table(self, bits: int) -> Any:
        """If each field of so many bits decides the value for an equal share of the run, lowest
        first, and all fields alike: the values, by the field's code and the place in its share."""
        dtype = ir.dtype_of(self.word)
        width = dtypes.bits(dtype)
        share, tables = self.span * bits // width, []
        codes = np.arange(1 << (width if width <= _FEW_BITS else bits), dtype=f"uint{width}")
        for field in range(width // bits):
            places, low = field * share + np.arange(share), field * bits
            if width > _FEW_BITS and not self._keeps_to(places, low, low + bits):
                return None
            words = codes << low * (width > _FEW_BITS)
            given = {self.word: words.view(dtypes.as_numpy(dtype))[:, None], self.place: places}
            if (values := tabulate(self.value, given)) is None:
                return None
            table, own = np.zeros((1 << bits, share)), words >> low & (1 << bits) - 1
            table[own] = values = values.astype("float64")
            tables.append(table)
            if not (same_values(table[own], values) and same_values(table, tables[0])):
                return None
        return tables[0]

    def _keeps_to(self, places: Any, low: int, high: int) -> bool:
        """Whether it only ever shifts and masks the word, to bits within these bounds."""

        def without(masked: ir.Expr) -> ir.Expr:
            source, shift = _uncast(masked.a), tirx.const(0, "int32")
            if isinstance(source, tirx.RShift):
                source, shift = _uncast(source.a), source.b
            mask, shifts = tabulate(masked.b, {}), tabulate(shift, {self.place: places})
            if not source.same_as(self.word) or mask is None or shifts is None or mask < 0:
                return masked
            is_inside = low <= shifts.min() and shifts.max() + int(mask).bit_length() <= high
            return Var("field", ir.dtype_of(masked)) if is_inside else masked

        return self.word not in ir.variables(ir.rewrite(self.value, tirx.BitwiseAnd, without))


def only_load(expr: ir.Expr) -> TensorLoad | None:
    loads, _ = distinct(ir.loads(expr))
    return loads[0] if len(loads) == 1 else None


def read_words(expr: ir.Expr, axes: tuple[Axis, ...], along: Axis, span: int) -> Words | None:
    """None unless it loads one word, which is the same for each run of so many steps."""
    if (load := only_load(expr)) is None:
        return None
    word, place = Var("word", ir.dtype_of(load)), Var("place", "int32")
    runs = {along.var: -(-along.extent // span) + 1, place: span}
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in axes} | runs)
    steps = {along.var: along.var * span + place}
    value = ir.substitute(ir.rewrite(expr, TensorLoad, lambda _: word), steps)
    value = with_simple_divisions(value, {along.var, place}, analyzer)
    indices = [analyzer.simplify(each) for each in ir.substitute(list(load.indices), steps)]
    if place in ir.variables(indices) or not ir.variables(value) <= {word, place}:
        return None
    return Words(tirx.BufferLoad(load.source, indices), span, word, place, value)


def with_simple_divisions(expr: ir.Expr, axes: set[Var], analyzer: Analyzer) -> ir.Expr:
    """Those of these axes alone: the simplifier may not be trusted with data."""

    def simple(division: ir.Expr) -> ir.Expr:
        return analyzer.simplify(division) if ir.variables(division) <= axes else division

    return ir.rewrite(expr, (tirx.FloorDiv, tirx.FloorMod), simple)


def same_values(left: Any, right: Any) -> bool:
    return bool(np.array_equal(left, right, equal_nan=True))


def _uncast(expr: ir.Expr) -> ir.Expr:
    """Without the casts between integers that keep every bit."""
    while isinstance(expr, tirx.Cast):
        outer, inner = ir.dtype_of(expr), ir.dtype_of(expr.value)
        if dtypes.is_float(outer) or dtypes.is_float(inner):
            break
        if dtypes.bits(outer) < dtypes.bits(inner):
            break
        expr = expr.value
    return expr
