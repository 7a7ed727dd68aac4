"""The range that each element of an output must fall in."""

from typing import NamedTuple

import numpy as np

from autosched import dtypes
from autosched.reference.chunks import Chunk, map_chunks
from autosched.reference.estimates import Array, Estimate


class Tolerance(NamedTuple):
    """The user's own, for floats."""

    relative: float
    absolute: float

    def around(self, value: Array) -> Array:
        return self.absolute + self.relative * np.abs(value)


class Bounds(NamedTuple):
    """In the output's own dtype. Both are NaN where any value is allowed."""

    low: Array
    high: Array

    def first_miss(self, got: Array, leeway: float = 0) -> int | None:
        """The flat position of the first element that is out of bounds, by more than `leeway`
        times their width."""
        flat = [np.reshape(each, -1) for each in (self.low, self.high, got)]

        def work(chunk: Chunk) -> int | None:
            low, high, value = (_comparable(each[chunk]) for each in flat)
            if leeway:
                room = np.nan_to_num(leeway * np.subtract(high, low, dtype="float64"))
                low, high = low - room, high + room
            misses = ~((low <= value) & (value <= high)) & (low == low)
            return int(chunk[0].start + misses.argmax()) if misses.any() else None

        return next((n for n in map_chunks(flat[0].shape, work) if n is not None), None)

    def describe(self, name: str, position: int, got: object) -> str:
        at = ", ".join(str(index) for index in np.unravel_index(position, self.low.shape))
        low, high = self.low.flat[position], self.high.flat[position]
        return f"{name}[{at}] is {got}, but should be from {low} to {high}"


def bounds_of(
    estimate: Estimate, dtype: str, tolerance: Tolerance | None = None
) -> tuple[Bounds, int]:
    """A tolerance only widens them. Also counts the elements that are left unbounded."""
    value, kind, is_float = estimate.value, dtypes.as_numpy(dtype), dtypes.is_float(dtype)
    if estimate.error is None and not is_float:
        exact = np.asarray(value, kind, order="C")
        return Bounds(exact, exact), 0
    bounds = Bounds(np.empty(value.shape, kind), np.empty(value.shape, kind))
    error = np.broadcast_to(estimate.slack, value.shape)
    anything = (np.nan, np.nan) if is_float else dtypes.limits(dtype)

    def work(chunk: Chunk) -> int:
        at: Array = (*chunk, ...)
        middle, slack = value[at], error[at]
        free = ~np.isfinite(slack) | np.isnan(middle)
        if is_float:
            middle = middle.astype("float64", copy=False)
            if tolerance is not None:
                slack = np.maximum(slack, np.where(np.isinf(middle), 0, tolerance.around(middle)))
            ends = middle - slack, middle + slack
            bounds.low[at], bounds.high[at] = map(_for_half, ends) if dtype == "float16" else ends
        else:
            clipped = (np.clip(middle + sign * slack, *anything) for sign in (-1, 1))
            bounds.low[at], bounds.high[at] = (
                np.where(slack == 0, middle, e.astype(kind)) for e in clipped
            )
        if count := int(np.count_nonzero(free)):
            bounds.low[at][free], bounds.high[at][free] = anything
        return count

    return bounds, sum(map_chunks(value.shape, work))


def _for_half(values: Array) -> Array:
    """With subnormals rounded already, since NumPy is slow to flag each one that underflows."""
    return np.where(np.abs(values) < 2.0**-14, np.rint(values * 2.0**24) * 2.0**-24, values)


def _comparable(array: Array) -> Array:
    """NumPy compares its small floats slowly."""
    small = array.itemsize < 4 and array.dtype.kind not in "biu"
    return array.astype("float32") if small else array
