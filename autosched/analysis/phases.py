"""Axes of a product that are two in one: a group and its members, or a stride and its phases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Var

from autosched.analysis.access import peel_zero_guards
from autosched.analysis.contraction import factors_of, find_factors
from autosched.analysis.folds import Commutative, find_fold
from autosched.analysis.stage import Axis, Stage
from autosched.tir import ir
from autosched.tir.symbolic import is_symbolic

_LONGEST = 32
"""Of strides."""


class Split(NamedTuple):
    """A spatial axis `i` as `(i + shift) // period` and `(i + shift) % period`."""

    axis: int
    period: int
    side: int
    """The factor that divides it."""
    is_strided: bool = False
    """Whether that factor is zero unless `i + offset + gap * y` is a multiple of the period. Either
    way it depends on the quotient alone."""
    offset: int = 0
    tap: int | None = None
    """The reduced axis `y`, if there is one."""
    gap: int = 0


class Joined(NamedTuple):
    """An axis of a reader, which takes two of a product's as one."""

    value: ir.Expr
    edges: list[ir.Expr]
    """The conditions under which the value is within its extent."""


def joined_axes(
    indices: Sequence[ir.Expr], stored: Sequence[tuple[ir.Expr, int]], unplaced: dict[Var, int]
) -> dict[Var, Joined]:
    """Those of which two indices are the quotient and the remainder. `stored` gives the producer's
    index and extent for each. They are taken out of `unplaced`."""
    found = {}
    for var, extent in list(unplaced.items()):
        places = [n for n, index in enumerate(indices) if var in ir.variables(index)]
        if len(places) != 2 or ir.variables([indices[n] for n in places]) != {var}:
            continue
        places.sort(key=lambda n: isinstance(indices[n], tirx.FloorMod))
        (outer, count), (inner, period) = (stored[n] for n in places)
        if is_symbolic(extent, count, period):
            continue
        analyzer = ir.analyzer_over({var: extent})
        high, low = (ir.cast("int32", indices[n]) for n in places)
        shift = analyzer.simplify(high * period + low - ir.cast("int32", var))
        if isinstance(shift, tirx.IntImm) and 0 <= shift.value <= count * period - extent:
            value = ir.cast("int32", outer) * period + ir.cast("int32", inner) - shift
            edges = [value >= 0] * bool(shift.value)
            edges += [value < extent] * (count * period > extent + shift.value)
            found[var] = Joined(value, edges)
            del unplaced[var]
    return found


def in_int32(stage: Stage) -> Stage:
    """With 32-bit axes, and without the casts that would hide its indices from the simplifier."""
    axes = tuple(x._replace(var=Var(x.var.name, "int32")) for x in stage.axes)
    values = {x.var: y.var if x.extent != 1 else 0 for x, y in zip(stage.axes, axes, strict=True)}
    analyzer = ir.analyzer_over({x.var: x.extent for x in axes})
    parts = ir.substitute([list(stage.stores), list(stage.inits)], values)
    stores, inits = map(tuple, ir.with_plain_indices(ir.narrow_indices(parts, analyzer)))
    return replace(stage, axes=axes, stores=stores, inits=inits)


def find_splits(stage: Stage) -> list[Split]:
    """At most one for each axis, of a stage `in_int32`."""
    if stage.init is None or (factors := find_factors(stage)) is None:
        return []
    found: dict[int, Split] = {}
    for split in (x for side in range(2) for x in _candidates(stage, factors[side], side)):
        is_new = split.tap is None or all(split.tap != each.tap for each in found.values())
        if split.axis not in found and is_new and _holds(stage, factors, split):
            found[split.axis] = split
    return [found[axis] for axis in sorted(found)]


def stride_tests(stores: Sequence[ir.Stmt]) -> list[ir.Expr]:
    """Of a sum of products: the tests of a position and a tap that fail between two pixels."""
    if not isinstance(fold := find_fold(stores), Commutative) or fold.kinds != (tirx.Add,):
        return []
    factors = factors_of(fold.terms[0]) or ()
    return [
        test
        for pixel, weight in permutations(factors, 2)
        for test in ir.conjuncts(peel_zero_guards(pixel).condition)
        if isinstance(test, tirx.EQ) and isinstance(test.a, tirx.FloorMod) and not ir.loads(test)
        if ir.variables(test) - ir.variables(weight) and ir.variables(test) & ir.variables(weight)
    ]


def at_residue(stage: Stage, factor: ir.Expr, split: Split, quotient: Var, residue: int) -> ir.Expr:
    """The factor where its strided index is `quotient * period + residue`."""
    own, tap = stage.axes[split.axis].var, 0 if split.tap is None else stage.axes[split.tap].var
    place = quotient * split.period + (residue - split.offset) - tap * split.gap
    return tidied(ir.substitute(factor, {own: place}), {})


def tidied(factor: ir.Expr, extents: dict[Var, int]) -> ir.Expr:
    """With its guards gathered and its indices simplified."""
    analyzer = ir.analyzer_over({x: n for x, n in extents.items() if not is_symbolic(n)})
    condition, value = peel_zero_guards(factor)

    def with_tidy_indices(load: ir.Expr) -> ir.Expr:
        return tirx.BufferLoad(load.source, list(map(analyzer.simplify, load.indices)))

    tests: list[ir.Expr] = []
    for test in (y for x in ir.conjuncts(condition) for y in ir.conjuncts(analyzer.simplify(x))):
        tests += [] if ir.is_constant(test, 1) or any(ir.same(test, x) for x in tests) else [test]
    zero = tirx.const(0, ir.dtype_of(value))
    if any(ir.is_constant(test, 0) for test in tests):
        return zero
    value = ir.rewrite(value, tvm.ir.TensorLoad, with_tidy_indices)
    return tirx.if_then_else(ir.every(tests), value, zero) if tests else value


def _candidates(stage: Stage, factor: ir.Expr, side: int) -> Iterator[Split]:
    variables = [axis.var for axis in stage.axes]
    for division in ir.find(factor, tirx.FloorDiv):
        linear = list(tvm.sym.detect_linear_equation(division.a, variables))
        if not (linear and all(isinstance(x, tirx.IntImm) for x in (*linear, division.b))):
            continue
        *weights, offset = map(int, linear)
        own, taps = (
            [n for n, axis in enumerate(stage.axes) if weights[n] and axis.reduction == kind]
            for kind in (False, True)
        )
        period, extents = int(division.b), (stage.axes[n].extent for n in (*own, *taps))
        if [weights[n] for n in own] != [1] or is_symbolic(*extents):
            continue
        if len(taps) == 1 and period > 1:
            yield Split(own[0], period, side, True, offset, taps[0], weights[taps[0]])
        elif not taps and 1 < period < stage.axes[own[0]].extent:
            yield from (Split(own[0], period, side, True, n) for n in range(min(period, _LONGEST)))
            yield Split(own[0], period, side)


def _holds(stage: Stage, factors: tuple[ir.Expr, ir.Expr], split: Split) -> bool:
    mine, other, own = factors[split.side], factors[1 - split.side], stage.axes[split.axis]
    outer, inner = Var("outer", "int32"), Axis(Var("inner", "int32"), split.period, False)
    if not split.is_strided:
        placed = ir.substitute(mine, {own.var: outer * split.period + inner.var})
        is_steady = inner.var not in ir.variables(tidied(placed, {inner.var: inner.extent}))
        return is_steady and own.var in ir.variables(other)
    if own.var in ir.variables(other) or split.period > _LONGEST:
        return False
    dense = at_residue(stage, mine, split, outer, 0)
    between = (at_residue(stage, mine, split, outer, n) for n in range(1, split.period))
    return (
        (split.tap is None or stage.axes[split.tap].var not in ir.variables(dense))
        and not any(ir.loads(load.indices) for load in ir.loads(dense))
        and all(ir.is_constant(each, 0) for each in between)
    )
