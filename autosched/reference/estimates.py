"""Arithmetic on values that carry a bound on how far a correct kernel may be from them.

Floats are computed in float64, and each operation adds the rounding of its own dtype.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from autosched import dtypes

Array = Any


class Estimate(NamedTuple):
    value: Array
    error: Array = None
    """None if exact. Infinity or NaN means that anything is allowed."""

    @property
    def slack(self) -> Array:
        return 0.0 if self.error is None else self.error

    def map(self, rearrange: Callable[[Array], Array]) -> "Estimate":
        return Estimate(
            rearrange(self.value), None if self.error is None else rearrange(self.error)
        )


def working_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("float64") if dtypes.is_float(dtype) else dtypes.as_numpy(dtype)


def unit(dtype: str) -> float:
    """The largest relative error of one rounding to nearest."""
    # The reference is itself rounded to float64, so it needs as much room again there.
    return 2.0 ** -dtypes.precision(dtype) * (4 if dtype == "float64" else 1)


@cache
def smallest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.as_numpy(dtype)).smallest_subnormal)


def is_whole(estimate: Estimate, below: Array) -> Array:
    """Where it is exactly an integer of small magnitude."""
    value = estimate.value
    return (estimate.slack == 0) & (value == np.rint(value)) & (np.abs(value) <= below)


def rounded(estimate: Estimate, dtype: str, whole_numbers: bool, units: float = 1) -> Estimate:
    """After rounding to a float dtype. With `whole_numbers`, notice where nothing is lost."""
    magnitude = np.abs(estimate.value)
    error = magnitude * (units * unit(dtype)) + smallest(dtype) + estimate.slack
    if np.max(magnitude, initial=0) > (largest := dtypes.limits(dtype)[1]):
        overflowed = np.where(np.isinf(magnitude), estimate.slack, np.inf)
        error = np.where(magnitude > largest, overflowed, error)
    if whole_numbers:
        error = np.where(is_whole(estimate, 2.0 ** dtypes.precision(dtype)), 0.0, error)
    return Estimate(estimate.value, error)


def add(a: Estimate, b: Estimate, operation: Callable[[Array, Array], Array]) -> Estimate:
    exact = a.error is None and b.error is None
    return Estimate(operation(a.value, b.value), None if exact else a.slack + b.slack)


def multiply(a: Estimate, b: Estimate) -> Estimate:
    error = None
    if a.error is not None:
        error = a.error * (np.abs(b.value) + b.slack)
    if b.error is not None:
        error = b.error * np.abs(a.value) + (0.0 if error is None else error)
    return Estimate(a.value * b.value, error)


def divide(a: Estimate, b: Estimate) -> Estimate:
    value = a.value / b.value
    if a.error is None and b.error is None:
        return Estimate(value)
    return Estimate(
        value, (a.slack + np.abs(value) * b.slack) / np.maximum(np.abs(b.value) - b.slack, 0)
    )


def by_corners(function: Callable[..., Array], *inputs: Estimate) -> Estimate:
    """For a function that is monotonic over the small range of each input."""
    value = function(*(each.value for each in inputs))
    if all(each.error is None for each in inputs):
        return Estimate(value)
    ends = [
        [each.value] if each.error is None else [each.value - each.error, each.value + each.error]
        for each in inputs
    ]
    error: Array = 0.0
    for corner in product(*ends):
        moved = function(*corner)
        gap = np.abs(moved - value)
        # Equal infinities are no distance apart.
        error = np.maximum(
            error, np.where(moved == value, 0.0, gap) if np.isnan(gap).any() else gap
        )
    return Estimate(value, error)


def discrete(value: Array, *inputs: Estimate) -> Estimate:
    """A result about which nothing is known wherever an input is in doubt."""
    doubts = [each.error != 0 for each in inputs if each.error is not None]
    if not doubts:
        return Estimate(value)
    return Estimate(value, np.where(np.any(np.broadcast_arrays(*doubts), axis=0), np.inf, 0.0))


def compare(a: Estimate, b: Estimate, operation: Callable[[Array, Array], Array]) -> Estimate:
    value = operation(a.value, b.value)
    if a.error is None and b.error is None:
        return Estimate(value)
    slack = a.slack + b.slack
    certain = (slack == 0) | (np.abs(np.subtract(a.value, b.value, dtype="float64")) > slack)
    return Estimate(value, np.where(certain, 0.0, np.inf))


def choose(condition: Estimate, taken: Estimate, other: Estimate) -> Estimate:
    value: Array = np.where(condition.value, taken.value, other.value)
    if condition.error is None and taken.error is None and other.error is None:
        return Estimate(value)
    error: Array = np.where(condition.value, taken.slack, other.slack)
    if condition.error is not None:
        gap = np.abs(np.subtract(taken.value, other.value, dtype="float64"))
        error = np.where(condition.error == 0, error, gap + taken.slack + other.slack)
    return Estimate(value, error)


def summation_error(dtype: str, count: int, total: Array, norm: Array) -> Array:
    """What a sum of `count` terms of a given 2-norm may lose, added in any order.

    Roundings to nearest add up like a random walk; matrix cores truncate, which adds up linearly.
    """
    return (8 * count**0.5 + count / 8) * unit(dtype) * (np.abs(total) + norm) + smallest(dtype)
