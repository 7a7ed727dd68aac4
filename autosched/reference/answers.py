"""Checking against the answers of a user's own reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autosched import dtypes
from autosched.errors import ArgumentError
from autosched.reference.bounds import Tolerance, bounds_of
from autosched.reference.cases import Case
from autosched.reference.estimates import Array, Estimate


def with_answers(
    case: Case, answers: Mapping[int, Array], names: Sequence[str], tolerance: Tolerance | None
) -> list[Case]:
    """The answers must agree with the function. With a tolerance, kernels are held to both."""
    bounds = dict(case.bounds)
    for position, answer in answers.items():
        # The reference rounds too, so it gets as much room again.
        if (miss := bounds[position].first_miss(answer, leeway=0.5)) is not None:
            wrong = bounds[position].describe(names[position], miss, answer.flat[miss])
            raise ArgumentError(
                f"The reference disagrees with the function as it is written: its {wrong}. "
                "If it is only less exact, give rtol and atol."
            )
        if tolerance is not None and dtypes.is_float(dtype := str(answer.dtype)):
            bounds[position], _ = bounds_of(Estimate(answer), dtype, tolerance)
    return [case] if tolerance is None else [replace(case, bounds=bounds, is_users=True), case]
