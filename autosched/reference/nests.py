"""Evaluating one plain loop nest with whole-array operations."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var

from autosched import dtypes, ir
from autosched.reference import estimates
from autosched.reference.chunks import CHUNK_ELEMENTS, Chunk, for_each_chunk
from autosched.reference.estimates import Array, Estimate, working_type
from autosched.reference.expressions import Points, Unsupported

_REDUCERS = {tirx.Add: np.add, tirx.Max: np.maximum, tirx.Min: np.minimum}
_TF32_UNIT = 2.0**-9
"""Each factor is cut to 10 bits."""
_FLOAT8_UNIT = 2.0**-11
"""Float8 cores cut each product to 13 bits of the largest that they add it to."""


class Nest:
    """Loops around one store that covers its buffer. Raises Unsupported for anything else."""

    def __init__(
        self, nest: ir.Stmt, buffers: Mapping[ir.Buffer, Estimate], whole_numbers: bool, tf32: bool
    ) -> None:
        self.buffers, self.whole_numbers, self.tf32 = buffers, whole_numbers, tf32
        self.hides_a_term = False
        """Whether a sum's tolerance is so wide that one of its terms could go missing."""
        self.extents: dict[Var, int] = {}
        while isinstance(nest, tirx.For):
            counted = isinstance(nest.extent, tirx.IntImm) and nest.extent.value > 0
            _require(counted and ir.is_constant(nest.min, 0) and nest.step is None)
            self.extents[nest.loop_var] = int(nest.extent)
            nest = nest.body
        _require(isinstance(nest, s_tir.SBlockRealize) and ir.is_constant(nest.predicate, 1))
        block = nest.block
        _require(isinstance(block.body, tirx.BufferStore) and not block.match_buffers)
        values = dict(zip((axis.var for axis in block.iter_vars), nest.iter_values, strict=True))
        values = {
            v: ir.substitute(e, {u: 0 for u, n in self.extents.items() if n == 1})
            for v, e in values.items()
        }
        self.store = ir.substitute(block.body, values)
        self.init = None if block.init is None else ir.substitute(block.init, values)
        self.buffer, self.dtype = self.store.buffer, ir.element_type(self.store.buffer)

        self.spatial = [index for index in self.store.indices if not ir.is_constant(index, 0)]
        _require(all(isinstance(index, Var) and index in self.extents for index in self.spatial))
        covered = tuple(
            self.extents.get(index, 1) if isinstance(index, Var) else 1
            for index in self.store.indices
        )
        _require(
            covered == ir.shape_of(self.buffer) and len(set(self.spatial)) == len(self.spatial)
        )
        self.reduced = [v for v, n in self.extents.items() if n > 1 and v not in set(self.spatial)]
        own = [load for load in ir.loads(self.store.value) if load.source.same_as(self.buffer)]
        _require(all(ir.same(load.indices, self.store.indices) for load in own))

    def evaluate(self) -> Estimate:
        """What the stored buffer holds afterwards."""
        if not self.reduced and self.init is None:
            result = self._tabulate(
                self.spatial, self.dtype, lambda at: at.evaluate(self.store.value)
            )
        else:
            result = self._reduce()
        shape = ir.shape_of(self.buffer)
        return result.map(lambda array: array.reshape(shape))

    def _reduce(self) -> Estimate:
        kind = type(self.store.value)
        _require(kind in _REDUCERS and self.dtype != "bool")
        start, term = self.store.value.a, self.store.value.b
        if self.buffer in ir.variables(term):
            start, term = term, start
        is_own = isinstance(start, TensorLoad) and start.source.same_as(self.buffer)
        _require(is_own and self.buffer not in ir.variables(term))
        if self.init is not None:
            plain = isinstance(self.init, tirx.BufferStore) and self.init.buffer.same_as(
                self.buffer
            )
            _require(plain and ir.same(self.init.indices, self.store.indices))
            start = self.init.value

        total = self._contract(term) if kind is tirx.Add else None
        if total is None:
            total = self._tabulate(
                self.spatial, self.dtype, lambda at: self._fold(at, kind, term), self.reduced
            )
        if kind is tirx.Add and ir.is_constant(start, 0):
            return total

        def from_start(at: Points) -> Estimate:
            chunk = (*at.ranges.values(), ...)
            part = total.map(lambda array: array[chunk])
            first = at.evaluate(start)
            if kind is tirx.Add and dtypes.is_float(self.dtype):
                # Added first, the starting value is part of every partial sum.
                first = Estimate(first.value, first.slack + self._sum_error(first, 0.0))
            return at.binary(kind, first, part, self.dtype)

        return self._tabulate(self.spatial, self.dtype, from_start)

    def _fold(self, at: Points, kind: type, term: ir.Expr) -> Estimate:
        shape = [span.stop - span.start for span in at.ranges.values()]
        axes = tuple(range(len(self.spatial), len(shape)))
        evaluated = at.evaluate(term)
        terms = np.broadcast_to(evaluated.value, shape)
        value = _REDUCERS[kind].reduce(terms, axes, dtype=terms.dtype)
        slack = None if evaluated.error is None else np.broadcast_to(evaluated.error, shape)
        if kind is not tirx.Add and slack is not None:
            ends = (_REDUCERS[kind].reduce(terms + sign * slack, axes) for sign in (-1, 1))
            return Estimate(value, np.maximum(*(np.abs(end - value) for end in ends)))
        total = Estimate(value, None if slack is None else slack.sum(axes))
        if kind is not tirx.Add or not dtypes.is_float(self.dtype):
            return total
        whole = self.whole_numbers and bool(np.all(terms == np.rint(terms)))
        return self._rounded_sum(total, np.sqrt(np.square(terms).sum(axes)), whole)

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
        table = self._tabulate(
            [*batch, *own, *self.reduced], "float64", lambda at: at.evaluate(factor)
        )
        return table.map(lambda array: array.reshape(shape))

    def _product_error(self, a: Estimate, b: Estimate, value: Array, product_unit: float) -> Array:
        """By Cauchy-Schwarz, from norms of the rows alone, so that it takes no second product."""
        pairs = [(_norm(a.value, 4), _norm(b.value, 4))]
        if a.error is not None or b.error is not None:
            left, right = (0.0 if x.error is None else _norm(x.error, 2) for x in (a, b))
            sizes = _norm(a.value, 2), _norm(b.value, 2)
            pairs += [(left + 0 * sizes[0], sizes[1] + right), (sizes[0], right + 0 * sizes[1])]
        whole = self.whole_numbers and all(
            np.array_equal(each.value, np.rint(each.value)) for each in (a, b)
        )
        error = np.empty(value.shape, _error_type(self.dtype))

        def work(chunk: Chunk) -> None:
            batch, rows, columns = chunk
            norm, *inherited = (x[batch, rows, None] * y[batch, None, columns] for x, y in pairs)
            products = 0.0 if whole else product_unit * (8 * norm + np.abs(value[chunk]))
            total = Estimate(value[chunk], sum(inherited) + products)
            error[chunk] = self._rounded_sum(total, norm, whole).error

        for_each_chunk(value.shape, work)
        return error

    def _sum_error(self, total: Estimate, norm: Array) -> Array:
        count = prod(self.extents[var] for var in self.reduced)
        return estimates.summation_error(self.dtype, count, total.value, norm)

    def _rounded_sum(self, total: Estimate, norm: Array, whole_terms: bool) -> Estimate:
        error = self._sum_error(total, norm) + total.slack
        if whole_terms:
            # Whole numbers add exactly while every partial sum, a random walk, stays small.
            room = 2.0 ** dtypes.precision(self.dtype) - 8 * norm
            error = np.where(estimates.is_whole(total, room), 0.0, error)
        typical_term = np.mean(norm) / prod(self.extents[var] for var in self.reduced) ** 0.5
        self.hides_a_term |= bool(np.mean(error) > 0.02 * typical_term)
        fits = np.abs(total.value) + error <= dtypes.limits(self.dtype)[1]
        return Estimate(total.value, np.where(fits, error, np.inf))

    def _tabulate(
        self,
        axes: list[Var],
        dtype: str,
        compute: Callable[[Points], Estimate],
        inner: list[Var] | None = None,
    ) -> Estimate:
        """`compute` over some loops. It sees the whole of the `inner` ones, and removes them."""
        shape = [self.extents[var] for var in axes]
        whole = {var: slice(0, self.extents[var]) for var in inner or []}
        value = np.empty(shape, working_type(dtype))
        error, inexact = np.zeros(shape, _error_type(self.dtype)), []

        def work(chunk: Chunk) -> None:
            ranges = dict(zip(axes, chunk, strict=True)) | whole
            part = compute(Points(ranges, self.buffers, self.whole_numbers))
            value[chunk] = part.value
            if part.error is not None:
                error[chunk] = part.error
                inexact.append(chunk)

        for_each_chunk(shape, work, CHUNK_ELEMENTS // prod(each.stop for each in whole.values()))
        return Estimate(value, error if inexact else None)


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported("not a plain loop nest")


def _error_type(dtype: str) -> str:
    return "float64" if dtypes.size(dtype) == 8 else "float32"


def _norm(matrices: Array, power: int) -> Array:
    """Of each row."""
    norms = np.empty(matrices.shape[:2])

    def work(chunk: Chunk) -> None:
        rows = matrices[chunk].astype("float64", copy=False)
        rows = rows if power == 2 else rows * rows
        norms[chunk] = np.einsum("brk,brk->br", rows, rows) ** (1 / power)

    for_each_chunk(norms.shape, work, CHUNK_ELEMENTS // matrices.shape[2])
    return norms
