"""Evaluating one plain loop nest with whole-array operations."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Var

from autosched import dtypes, ir
from autosched.reference import estimates
from autosched.reference.chunks import CHUNK_ELEMENTS, Chunk, map_chunks
from autosched.reference.estimates import Array, Estimate, working_type
from autosched.reference.expressions import Points
from autosched.reference.loops import Update, require
from autosched.reference.tables import Tables, Tally

_REDUCERS: dict[type, np.ufunc] = {
    tirx.Add: np.add, tirx.Mul: np.multiply, tirx.Max: np.maximum, tirx.Min: np.minimum,
    tirx.And: np.logical_and, tirx.Or: np.logical_or, tirx.BitwiseXor: np.bitwise_xor,
    tirx.BitwiseAnd: np.bitwise_and, tirx.BitwiseOr: np.bitwise_or,
}  # fmt: skip
_TF32_UNIT = 2.0**-9
"""Each factor is cut to 10 bits."""
_FLOAT8_UNIT = 2.0**-11
"""Float8 cores cut each product to 13 bits of the largest that they add it to."""


class Nest:
    """One update that reads no other's buffer. Raises Unsupported if arrays cannot express it."""

    def __init__(
        self,
        update: Update,
        buffers: Mapping[ir.Buffer, Estimate],
        whole_numbers: bool,
        tf32: bool,
        of_fractions: bool = False,
    ) -> None:
        self._of_fractions = of_fractions
        """Whether its terms are inexact on any inputs, so that no exact case backs its bounds."""
        self.update, self.whole_numbers, self.tf32 = update, whole_numbers, tf32
        self.extents, self.spatial, self.reduced = update.extents, update.spatial, update.reduced
        self.dtype = ir.element_type(update.buffer)
        error_type = "float64" if dtypes.size(self.dtype) == 8 else "float32"
        self._tables = Tables(update, buffers, whole_numbers, error_type)
        self.hides_a_term = False
        """Whether the tolerance is so wide that a term could go missing."""
        self.saturates = False
        """Whether random terms would give every element the same result."""

    def evaluate(self) -> Estimate:
        """What the stored buffer holds afterwards."""
        if not self.reduced and self.update.init is None:
            value = self.update.value
            result = self._tables.tabulate(self.spatial, self.dtype, lambda at: at.evaluate(value))
        else:
            result = self._reduce()
        shape = ir.shape_of(self.update.buffer)
        return result.map(lambda array: array.reshape(shape))

    def _reduce(self) -> Estimate:
        update, kind, is_float = self.update, type(self.update.value), dtypes.is_float(self.dtype)
        require(kind in _REDUCERS and (kind is not tirx.Add or self.dtype != "bool"))
        start, term = update.value.a, update.value.b
        if update.is_own(term):
            start, term = term, start
        require(update.is_own(start) and update.buffer not in ir.variables(term))
        start = start if update.init is None else update.init
        keeps_count = kind in (tirx.Add, tirx.BitwiseXor)
        compares = kind in (tirx.Max, tirx.Min) and self.dtype != "bool"
        self.saturates = not (is_float or keeps_count or compares)

        total = self._contract(term) if kind is tirx.Add else None
        if total is None:
            total = self._tables.tabulate(
                self.spatial, self.dtype, lambda at: self._fold(at, kind, term), update.terms
            )
        if kind is tirx.Add and ir.is_constant(start, 0):
            return total

        def from_start(at: Points) -> Estimate:
            part, first = total.map(lambda a: self._tables.spread(a, at)), at.evaluate(start)
            if kind is tirx.Add and is_float:
                # Added first, the starting value is part of every partial sum.
                first = Estimate(first.value, first.slack + self._sum_error(first, 0.0))
            return at.binary(kind, first, part, self.dtype)

        return self._tables.tabulate(self.spatial, self.dtype, from_start)

    def _fold(self, at: Points, kind: type, term: ir.Expr) -> Estimate:
        how, is_float = _REDUCERS[kind], dtypes.is_float(self.dtype)

        def fold(tallies: Callable[[Estimate], list[Tally]]) -> list[Array]:
            return self._tables.fold(at, lambda inner: tallies(inner.evaluate(term)))

        if kind in (tirx.Max, tirx.Min):
            value, *ends = fold(lambda terms: [(how, each) for each in _with_ends(terms)])
            moves = [np.where(end == value, 0.0, np.abs(end - value)) for end in ends]
            return Estimate(value, np.maximum(*moves) if moves else None)
        if not is_float:
            value, slack = fold(lambda terms: [(how, terms.value), (np.add, terms.error)])
            total = Estimate(value, slack)
            return total if kind is tirx.Add else estimates.discrete(value, total)
        if kind is tirx.Mul:
            return self._rounded_product(*fold(self._product_tallies))
        value, slack, squares, whole = fold(self._sum_tallies)
        return self._rounded_sum(Estimate(value, slack), np.sqrt(squares), bool(np.all(whole)))

    def _sum_tallies(self, terms: Estimate) -> list[Tally]:
        value = terms.value
        sums = [(np.add, each) for each in (value, terms.error, np.square(value))]
        return [*sums, (np.logical_and, value == np.rint(value) if self.whole_numbers else None)]

    def _product_tallies(self, terms: Estimate) -> list[Tally]:
        largest = np.abs(terms.value) + terms.slack
        factors = [(np.multiply, each) for each in (terms.value, largest, np.maximum(largest, 1))]
        return [*factors, (np.logical_and, estimates.is_whole(terms, np.inf))]

    def _rounded_product(self, value: Array, largest: Array, peak: Array, whole: Array) -> Estimate:
        """`peak` is the most that a partial product can be, in any order. It may overflow, and it
        magnifies what an underflow lost."""
        self.hides_a_term, count = True, self.update.terms
        growth = np.expm1(2 * count * estimates.unit(self.dtype))
        lost = count * estimates.smallest(self.dtype) * peak
        error = largest - np.abs(value) + largest * growth + lost
        error = np.where(peak <= dtypes.limits(self.dtype)[1], error, np.inf)
        exact = whole & (peak <= 2.0 ** dtypes.precision(self.dtype))
        return Estimate(value, np.where(exact, 0.0, error))

    def _contract(self, term: ir.Expr) -> Estimate | None:
        """A sum of products as one matrix multiplication."""
        is_float = dtypes.is_float(self.dtype)
        if is_float and isinstance(term, tirx.Cast) and dtypes.is_float(ir.dtype_of(term.value)):
            term = term.value
        if not isinstance(term, tirx.Mul):
            return None
        in_a, in_b = ir.variables(term.a), ir.variables(term.b)
        batch = [var for var in self.spatial if var in in_a and var in in_b]
        columns = [var for var in self.spatial if var in in_b and var not in in_a]
        rows = [var for var in self.spatial if var not in in_b]
        if not rows or not columns:
            return None
        a, b = self._matrix(term.a, batch, rows), self._matrix(term.b, batch, columns)
        if not is_float:
            exact = a.error is None and b.error is None
            if not exact or _norm(a.value, 2).max() * _norm(b.value, 2).max() >= 2**53:
                return None
        value = a.value @ b.value.mT
        if is_float:
            result = Estimate(value, self._product_error(a, b, value, self._product_unit(term)))
        else:
            result = Estimate(value.astype("int64").astype(working_type(self.dtype)))
        position = {var: n for n, var in enumerate((*batch, *rows, *columns))}
        shape, order = [self.extents[v] for v in position], [position[v] for v in self.spatial]
        return result.map(lambda array: array.reshape(shape).transpose(order))

    def _product_unit(self, product: ir.Expr) -> float:
        """The relative error of one product, on the least exact cores that may compute it."""
        dtype = ir.dtype_of(product)
        if self.tf32 and dtype == "float32":
            return _TF32_UNIT
        factors = (
            each.value if isinstance(each, tirx.Cast) else each for each in (product.a, product.b)
        )
        narrow = all(dtypes.size(ir.dtype_of(each)) == 1 for each in factors)
        return max(estimates.unit(dtype), _FLOAT8_UNIT * narrow)

    def _matrix(self, factor: ir.Expr, batch: list[Var], own: list[Var]) -> Estimate:
        shape = [prod(self.extents[var] for var in axes) for axes in (batch, own, self.reduced)]
        table = self._tables.tabulate(
            [*batch, *own, *self.reduced], "float64", lambda at: at.evaluate(factor)
        )
        return table.map(lambda array: array.reshape(shape))

    def _product_error(self, a: Estimate, b: Estimate, value: Array, product_unit: float) -> Array:
        """By Cauchy-Schwarz, from norms of the rows alone, so that it takes no second product.
        Fractions get one, since masked or peaked weights would make those norms far too wide."""
        pairs, passed_on = [(_norm(a.value, 4), _norm(b.value, 4))], None
        if self._of_fractions and a.error is not None and b.error is None:
            passed_on = a.error @ np.abs(b.value).mT
        elif self._of_fractions and a.error is None and b.error is not None:
            passed_on = np.abs(a.value) @ b.error.mT
        elif a.error is not None or b.error is not None:
            left, right = (0.0 if x.error is None else _norm(x.error, 2) for x in (a, b))
            sizes = _norm(a.value, 2), _norm(b.value, 2)
            pairs += [(left + 0 * sizes[0], sizes[1] + right), (sizes[0], right + 0 * sizes[1])]
        whole = self.whole_numbers and all(
            np.array_equal(each.value, np.rint(each.value)) for each in (a, b)
        )
        error = np.empty(value.shape, self._tables.error_type)

        def work(chunk: Chunk) -> None:
            batch, rows, columns = chunk
            norm, *inherited = (x[batch, rows, None] * y[batch, None, columns] for x, y in pairs)
            inherited += [] if passed_on is None else [passed_on[chunk]]
            products = 0.0 if whole else product_unit * (8 * norm + np.abs(value[chunk]))
            total = Estimate(value[chunk], sum(inherited) + products)
            error[chunk] = self._rounded_sum(total, norm, whole).error

        map_chunks(value.shape, work)
        return error

    def _sum_error(self, total: Estimate, norm: Array) -> Array:
        return estimates.summation_error(self.dtype, self.update.terms, total.value, norm)

    def _rounded_sum(self, total: Estimate, norm: Array, whole_terms: bool) -> Estimate:
        error = self._sum_error(total, norm) + total.slack
        if whole_terms:
            # Whole numbers add exactly while every partial sum, a random walk, stays small.
            room = 2.0 ** dtypes.precision(self.dtype) - 8 * norm
            error = np.where(estimates.is_whole(total, room), 0.0, error)
        typical_term = np.mean(norm) / self.update.terms**0.5
        self.hides_a_term |= bool(np.mean(error) > 0.02 * typical_term)
        fits = np.abs(total.value) + error <= dtypes.limits(self.dtype)[1]
        return Estimate(total.value, np.where(fits, error, np.inf))


def _with_ends(terms: Estimate) -> list[Array]:
    value, error = terms
    return [value] if error is None else [value, value - error, value + error]


def _norm(matrices: Array, power: int) -> Array:
    """Of each row."""
    norms = np.empty(matrices.shape[:2])

    def work(chunk: Chunk) -> None:
        rows = matrices[chunk].astype("float64", copy=False)
        rows = rows if power == 2 else rows * rows
        norms[chunk] = np.einsum("brk,brk->br", rows, rows) ** (1 / power)

    map_chunks(norms.shape, work, CHUNK_ELEMENTS // matrices.shape[2])
    return norms
