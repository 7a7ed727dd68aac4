"""Random arguments for a function."""

from collections.abc import Callable, Set
from math import prod
from typing import NamedTuple

import numpy as np
from tvm import tirx

from autosched import dtypes, ir
from autosched.reference.chunks import Chunk, map_chunks
from autosched.reference.estimates import Array
from autosched.reference.flow import element_type
from autosched.reference.steering import Range

Draw = Callable[[np.random.Generator, int], Array]


class Style(NamedTuple):
    floats: Draw
    whole_numbers: bool = False
    integers_too: bool = False


NORMAL = Style(lambda rng, count: rng.standard_normal(count, "float32"))
POSITIVE = Style(lambda rng, count: 0.25 + rng.random(count, "float32"))
"""For functions that take roots or logarithms of their inputs."""
FRACTIONS = Style(lambda rng, count: 0.05 + 0.9 * rng.random(count, "float32"))
"""For probabilities, and for coordinates that become indices."""
SIGNS = Style(lambda rng, count: rng.integers(0, 2, count, "int8") * 2 - 1, whole_numbers=True)
"""Sums of their products are exact in any order, so that one missing term shows."""


def mostly(sign: int, terms: int) -> Style:
    """About half of all runs of so many terms hold one of the other sign, or truth value."""

    def draw(rng: np.random.Generator, count: int) -> Array:
        return np.where(rng.random(count) < 0.7 / terms, -sign, sign)

    return Style(draw, whole_numbers=True, integers_too=True)


class Inputs:
    def __init__(self, func: tirx.PrimFunc, overwritten: Set[ir.Buffer], seed: int) -> None:
        self._params, self._overwritten, self._seed = list(func.params), overwritten, seed
        # Words that fields are shifted out of need all their bits to vary.
        shifts = ir.find(func.body, tirx.RShift)
        self._packed = {load.source for shift in shifts for load in ir.loads(shift.a)}

    def make(self, position: int, style: Style, within: Range | None) -> Array:
        """One argument; a NumPy scalar for a scalar. Outputs are NaN, or random integers."""
        param = self._params[position]
        dtype, is_buffer = element_type(param), tirx.is_buffer_var(param)
        shape = ir.shape_of(param) if is_buffer else ()
        array = np.empty(prod(shape), dtypes.as_numpy(dtype))
        draw = self._draw(position, style, within)

        def work(chunk: Chunk) -> None:
            (span,) = chunk
            rng = np.random.default_rng([self._seed, position, span.start])
            array[span] = draw(rng, span.stop - span.start)

        map_chunks(array.shape, work)
        array = array.reshape(shape)
        if within is not None and within.offsets and array.size:
            array.sort()
            array[..., 0], array[..., -1] = within.low, within.high
            if within.longest is not None:
                _limit_segments(array, within.longest)
        return array if is_buffer else array[()]

    def _draw(self, position: int, style: Style, within: Range | None) -> Draw:
        param = self._params[position]
        dtype, is_buffer = element_type(param), tirx.is_buffer_var(param)
        is_output = param in self._overwritten
        if dtypes.is_float(dtype):
            if is_output:
                return lambda rng, count: np.nan
            # A scalar is most often a scale or an epsilon.
            return style.floats if is_buffer or style.whole_numbers else FRACTIONS.floats
        kind, (low, high) = dtypes.as_numpy(dtype), map(int, dtypes.limits(dtype))
        if within is not None:
            low, high = within.low if is_buffer else within.high, within.high
        elif style.integers_too and not is_output:
            return lambda rng, count: np.maximum(style.floats(rng, count), max(low, -1))
        elif not (dtype == "bool" or is_output or param in self._packed):
            return _small_integers(low, high)
        return lambda rng, count: rng.integers(low, high, count, kind, endpoint=True)


def _limit_segments(offsets: Array, longest: int) -> None:
    """In place. Among enough segments, the shortest becomes empty."""
    lengths = np.minimum(np.diff(offsets), longest)
    if lengths.shape[-1] >= 4:
        np.put_along_axis(lengths, lengths.argmin(-1, keepdims=True), 0, -1)
    offsets[..., 1:] = offsets[..., :1] + np.cumsum(lengths, -1)


def _small_integers(low: int, high: int) -> Draw:
    def draw(rng: np.random.Generator, count: int) -> Array:
        # Zero is left out: it hides terms, and it may be a divisor.
        values = rng.integers(max(low, -128), min(high, 255), count, "int16")
        return values + (values >= 0)

    return draw
