"""Evaluating expressions over a nest's loops, in pieces of a bounded size."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from tvm.ir import Var

from autosched import ir
from autosched.reference.chunks import CHUNK_ELEMENTS, Chunk, map_chunks
from autosched.reference.estimates import Array, Estimate, working_type
from autosched.reference.expressions import Points
from autosched.reference.loops import Update

Tally = tuple[np.ufunc, Array]
"""How to reduce an array, and the array; None stands for one that is not needed."""
_SHORT = 128
"""NumPy is slow along a short last axis, so a short reduction's loops go first."""


@dataclass(frozen=True)
class Tables:
    update: Update
    buffers: Mapping[ir.Buffer, Estimate]
    whole_numbers: bool
    error_type: str

    def tabulate(
        self, axes: list[Var], dtype: str, compute: Callable[[Points], Estimate], cost: int = 1
    ) -> Estimate:
        """`compute` over some loops. It works on `cost` elements for each that it gives."""
        shape = [self.update.extents[var] for var in axes]
        value, lock = np.empty(shape, working_type(dtype)), threading.Lock()
        error: Array = None

        def work(chunk: Chunk) -> None:
            nonlocal error
            ranges = dict(zip(axes, chunk, strict=True))
            part = compute(Points(ranges, self.buffers, self.whole_numbers))
            value[chunk] = part.value
            if part.error is not None:
                with lock:
                    error = np.zeros(shape, self.error_type) if error is None else error
                error[chunk] = part.error

        map_chunks(shape, work, CHUNK_ELEMENTS // cost)
        return Estimate(value, error)

    def fold(self, at: Points, tallies: Callable[[Points], list[Tally]]) -> list[Array]:
        """Reduce some arrays over the reduced loops, at some points of the spatial ones."""
        update, reduced = self.update, self.update.reduced

        def work(chunk: Chunk) -> list[Tally]:
            inner = dict(zip(reduced, chunk, strict=True))
            first = update.terms < _SHORT
            ranges = {**inner, **at.ranges} if first else {**at.ranges, **inner}
            shape = [span.stop - span.start for span in ranges.values()]
            axes = tuple(n for n, var in enumerate(ranges) if var in inner)

            def reduced_by(how: np.ufunc, array: Array) -> Array:
                terms = np.broadcast_to(array, shape)
                return how.reduce(terms, axes, dtype=terms.dtype)

            found = tallies(replace(at, ranges=ranges))
            return [(how, None if each is None else reduced_by(how, each)) for how, each in found]

        pieces = map_chunks([update.extents[var] for var in reduced], work)
        return [
            None if first is None else reduce(how, (piece[n][1] for piece in pieces))
            for n, (how, first) in enumerate(pieces[0])
        ]

    def spread(self, table: Array, at: Points) -> Array:
        """A table over the spatial loops, as it lies among some points."""
        spatial = self.update.spatial
        piece = table[(*(at.ranges[var] for var in spatial), ...)]
        return piece[(*(slice(None) if var in set(spatial) else None for var in at.ranges), ...)]
