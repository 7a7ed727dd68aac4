"""Products whose factors are stored in a form that an instruction may decode by itself: 2:4 sparse,
packed into words, or with a scale for each block along K.

A format is recognised by what the loop nest makes of every pattern of its bits, however that is
spelled. So the instruction agrees with the nest on any input.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis.contraction import (
    Contraction,
    Factor,
    describe,
    describe_factor,
    find_factors,
    narrowest,
    summed_term,
    unfuse,
)
from autosched.analysis.fields import only_load, read_words, same_values, with_simple_divisions
from autosched.analysis.stage import Axis, Stage
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import is_symbolic

_PACKED = "float4_e2m1fn", "int4", "uint4"
_SCALES = {"float8_e8m0fnu": 0xFF, "float8_e4m3fn": 0x7F}
"""With the bits that an instruction may be given. It takes no negative scale."""
_WORDS = "int8", "uint8", "int16", "uint16", "int32", "uint32"
_UNORDERED = (
    "its positions are not the four-bit fields of a word, or not in ascending order for every "
    "value of those bits"
)


class Stored(NamedTuple):
    """One array that an instruction reads."""

    value: ir.Expr
    """An element, with the variable of K counting elements."""
    format: str
    """The dtype of what it holds, which may be several fields."""
    span: Fraction
    """The terms of the sum that an element serves."""


class Side(NamedTuple):
    """A factor, with the arrays that it comes from."""

    values: Stored
    further: Stored | None
    """Its positions, or its scales."""
    decoded: ir.Expr
    """In terms of K, and of `Encoded.elements`."""


class Encoded(NamedTuple):
    stage: Stage
    """With the first reduced axis standing for them all."""
    depth: Axis
    sides: tuple[Side, Side]
    """As written."""
    elements: tuple[Var, ...]
    """Stand for an element of each side's values, and then of each side's further array."""
    scale: ir.Expr | None
    """The factors that are the same along K."""
    position: ir.Expr = None
    """If it is sparse: which of four elements of the dense side a term takes."""
    recoding: tuple[int, ...] = ()
    """For each code of a pair of positions, the one that an instruction takes."""

    def stage_of(self, stored: Stored) -> Stage:
        """In which K counts its elements."""
        along = self.depth._replace(extent=-(-self.depth.extent // stored.span))
        axes = (along if x.var.same_as(along.var) else x for x in self.stage.axes)
        return replace(self.stage, axes=tuple(axes))


def find_encoded(stage: Stage, block: int) -> Encoded | str:
    """With scales for so many terms each, or none if that is 0; or why it is no such product."""
    reduced = [axis for axis in stage.axes if axis.reduction]
    if (term := summed_term(stage)) is None or is_symbolic(*(axis.extent for axis in reduced)):
        return "it is no sum of products over a fixed K"
    is_exact = ir.dtype_of(term) == "float32" and isinstance(term, tirx.Mul)
    written = _factors(term) if is_exact else list(find_factors(stage) or ())
    depth = Axis(Var("k", "int32"), prod(axis.extent for axis in reduced), True)
    units = {axis.var: axis._replace(extent=1) for axis in reduced} | {reduced[0].var: depth}
    fused = replace(stage, axes=tuple(units.get(axis.var, axis) for axis in stage.axes))
    analyzer = ir.analyzer_over({axis.var: axis.extent for axis in fused.axes})
    placed = ir.narrow_indices(ir.substitute(written, unfuse(depth.var, reduced)), analyzer)
    factors = [narrowest(each) for each in placed if depth.var in ir.variables(each)]
    steady = [x for x, y in zip(written, placed, strict=True) if depth.var not in ir.variables(y)]
    if len(factors) != (4 if block else 2) or not all(map(ir.loads, factors)):
        return f"its term has not two factors{' and two scales' * bool(block)} that change along K"
    reader = _Reader(fused, depth, reduce(tirx.Mul, steady) if steady else None)
    return reader.scaled(factors, block) if block else reader.unscaled(factors)


def encoded_contraction(stage: Stage, encoded: Encoded) -> Contraction:
    """Its factors are the arrays as they are stored."""
    first, second = encoded.sides
    plain = describe(encoded.stage, (first.values.value, second.values.value))
    along = [encoded.stage.position_of(encoded.depth.var) or 0]

    def factor(stored: Stored, own: Sequence[int]) -> Factor:
        found = describe_factor(encoded.stage_of(stored), stored.value, plain.batch, own, along)
        return replace(found, format=stored.format, span=stored.span)

    a, b = (
        replace(factor(side.values, own), further=side.further and factor(side.further, own))
        for side, own in zip(
            encoded.sides[:: -1 if plain.swapped else 1], plain.roles[1:], strict=False
        )
    )
    depth = tuple(n for n, axis in enumerate(stage.axes) if axis.reduction and axis.extent != 1)
    return replace(plain, a=a, b=b, depth=depth)


def _factors(term: ir.Expr) -> list[ir.Expr]:
    """A function of one load is one factor, even if it multiplies."""
    if not isinstance(term, tirx.Mul) or only_load(term) is not None:
        return [term]
    return _factors(term.a) + _factors(term.b)


class _Reader:
    def __init__(self, stage: Stage, depth: Axis, scale: ir.Expr | None) -> None:
        self._stage, self._depth, self._scale = stage, depth, scale

    def unscaled(self, factors: list[ir.Expr]) -> Encoded | str:
        gathering = [n for n, x in enumerate(factors) if _steered(x)]
        if len(gathering) == 1:
            return self._sparse(factors, gathering[0])
        elements, sides = zip(*map(self._values, factors), strict=True)
        if any(side.values.span == 1 for side in sides):
            return "its factors are neither sparse nor packed four-bit numbers"
        return Encoded(self._stage, self._depth, sides, elements, self._scale)

    def scaled(self, factors: list[ir.Expr], block: int) -> Encoded | str:
        scales = [self._block_scale(each, block) for each in factors]
        found = [each for each in scales if each]
        if len(found) != 2:
            return (
                f"its scales are not two bytes for each {block} steps that mean what e8m0 does, "
                "with NaN for 255, or what e4m3 does without its sign"
            )
        values = [self._values(x) for x, scale in zip(factors, scales, strict=True) if not scale]
        for ordered in (found, found[::-1]):
            pairs = [(x, y) for (_, x), (_, y) in zip(values, ordered, strict=True)]
            if all(self._goes_with(y.values, x.values) for x, y in pairs):
                a, b = (Side(x.values, y.values, _times(x.decoded, y.decoded)) for x, y in pairs)
                elements = tuple(var for var, _ in (*values, *ordered))
                return Encoded(self._stage, self._depth, (a, b), elements, self._scale)
        return "its scales do not go one with each factor"

    def _goes_with(self, further: Stored, values: Stored) -> bool:
        spatial = {axis.var for axis in self._stage.spatial}
        return ir.variables(further.value) & spatial <= ir.variables(values.value)

    def _values(self, factor: ir.Expr) -> tuple[Var, Side]:
        """As packed words if it is that, and else as it is."""
        load, depth = only_load(factor), self._depth
        if load is not None and ir.dtype_of(load) in _WORDS and not isinstance(factor, TensorLoad):
            span = dtypes.bits(ir.dtype_of(load)) // 4
            words = read_words(factor, self._stage.axes, depth, span)
            table = words.table(4) if words and depth.extent % span == 0 else None
            for name in _PACKED:
                if (
                    words
                    and table is not None
                    and same_values(table[:, 0], dtypes.values_by_code(name))
                ):
                    stored = Stored(words.load, name, Fraction(span))
                    return words.word, Side(stored, None, words.at(words.word, depth.var))
        return _as_it_is(factor, Fraction(1))

    def _block_scale(self, factor: ir.Expr, block: int) -> tuple[Var, Side] | None:
        words = read_words(factor, self._stage.axes, self._depth, block)
        if words is None or dtypes.bits(dtype := ir.dtype_of(words.word)) != 8:
            return None
        table, codes = words.table(8), np.arange(256)
        for name, mask in _SCALES.items() if table is not None else ():
            meant = np.repeat(dtypes.values_by_code(name)[codes & mask, None], block, 1)
            if same_values(table, meant):
                code, element = tirx.reinterpret("uint8", words.load), Var("scale", "uint8")
                code = code if mask == 0xFF else code & tirx.const(mask, "uint8")
                decoded = words.at(tirx.reinterpret(dtype, element), self._depth.var)
                return element, Side(Stored(code, name, Fraction(block)), None, decoded)
        return None

    def _sparse(self, factors: list[ir.Expr], dense: int) -> Encoded | str:
        depth, axes = self._depth, self._stage.axes
        (load, *others), place = _steered(factors[dense]), Var("position", "int32")
        steered = [n for n, index in enumerate(load.indices) if ir.loads(index)]
        if others or len(steered) != 1 or depth.extent % 2:
            return "it does not take two of every four elements along one axis"
        terms = ir.terms(_narrowed(load.indices[steered[0]]))
        position = reduce(tirx.Add, (ir.cast("int32", x) for x in terms if ir.loads(x)))
        if (word := only_load(position)) is None or ir.dtype_of(word) not in _WORDS:
            return _UNORDERED
        words = read_words(position, axes, depth, dtypes.bits(ir.dtype_of(word)) // 2)
        table = words and words.table(4)
        if words is None or table is None or not all(0 <= x < y < 4 for x, y in table):
            return _UNORDERED

        indices = list(load.indices)
        indices[steered[0]] = sum((ir.cast("int32", x) for x in terms if not ir.loads(x)), place)
        gathered = tirx.BufferLoad(load.source, indices)
        value = ir.rewrite(
            factors[dense], TensorLoad, lambda x: gathered if ir.same(x, load) else x
        )
        if (value := self._without_gaps(value, place)) is None:
            return "it does not take two of every four elements along one axis"
        kept, sparse = _as_it_is(factors[1 - dense], Fraction(1))
        taken, whole = _as_it_is(value, Fraction(1, 2))
        positions = Stored(words.load, "uint2", Fraction(words.span))
        if not self._goes_with(positions, sparse.values):
            return "its positions do not go with its values"
        sparse = sparse._replace(further=positions)
        return Encoded(
            self._stage,
            depth,
            (sparse, whole) if dense else (whole, sparse),
            (*((kept, taken) if dense else (taken, kept)), words.word, words.word),
            self._scale,
            words.at(words.word, depth.var),
            tuple(int(x) | int(y) << 2 for x, y in table),
        )

    def _without_gaps(self, gathered: ir.Expr, position: Var) -> ir.Expr | None:
        """The dense factor, with K counting all of its elements, four for each pair of terms."""
        depth, second = self._depth, Var("second", "int32")
        known = {axis.var: axis.extent for axis in self._stage.axes}

        def simplified(
            values: dict[Var, ir.Expr], extents: dict[Var, int], expr: ir.Expr
        ) -> ir.Expr:
            analyzer = ir.analyzer_over(known | extents)
            expr = with_simple_divisions(ir.substitute(expr, values), set(extents), analyzer)

            def tidy(load: TensorLoad) -> ir.Expr:
                indices = (x if ir.loads(x) else analyzer.simplify(x) for x in load.indices)
                return tirx.BufferLoad(load.source, list(indices))

            return ir.rewrite(expr, TensorLoad, tidy)

        pairs = {depth.var: depth.extent // 2 + 1, second: 2, position: 4}
        by_pairs = simplified({depth.var: 2 * depth.var + second}, pairs, gathered)
        if second in ir.variables(by_pairs):
            return None
        digits = {depth.var: depth.var // 4, position: depth.var % 4}
        return simplified(digits, {depth.var: 2 * depth.extent}, by_pairs)


def _as_it_is(factor: ir.Expr, span: Fraction) -> tuple[Var, Side]:
    element = Var("element", dtype := ir.dtype_of(factor))
    return element, Side(Stored(factor, dtype, span), None, element)


def _steered(factor: ir.Expr) -> list[TensorLoad]:
    return [load for load in ir.loads(factor) if ir.loads(list(load.indices))]


def _narrowed(index: ir.Expr) -> ir.Expr:
    is_widened = isinstance(index, tirx.Cast) and ir.dtype_of(index.value) == "int32"
    return index.value if is_widened else index


def _times(value: ir.Expr, scale: ir.Expr) -> ir.Expr:
    return tirx.Mul(ir.cast("float32", value), ir.cast("float32", scale))
