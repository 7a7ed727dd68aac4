"""Sets of arguments, each with what the function must make of it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from tvm import tirx

from autosched import dtypes, effects, ir
from autosched.errors import ArgumentError, WorkloadError
from autosched.reference import inputs
from autosched.reference.bounds import Bounds, Tolerance, bounds_of
from autosched.reference.estimates import Array, Estimate
from autosched.reference.evaluation import Evaluator, Results
from autosched.reference.expressions import Unsupported
from autosched.reference.flow import element_type
from autosched.reference.hazards import Hazard
from autosched.reference.sliced import Sampled, sliced_evaluator
from autosched.reference.steering import Range, Steering

_ENOUGH_CHECKED = 0.75
_MOST_ATTEMPTS = 48
_POINTER = "Pass tensors that it is meant for, as in tune(..., inputs=[...])."


@dataclass(frozen=True)
class Given:
    """What the user supplies."""

    inputs: Mapping[int, Array] = field(default_factory=dict)
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Case:
    arguments: list[Array]
    """A scalar argument is a NumPy scalar."""
    bounds: dict[int, Bounds]
    """By the position of each argument that is written."""
    checked: float
    """The share of the evaluated outputs that have bounds."""
    in_place: frozenset[int]
    """The written arguments whose earlier contents may matter."""
    is_users: bool = False
    """Whether the bounds are the user's own, which a correct kernel may miss."""


def make_cases(
    func: tirx.PrimFunc, seed: int, tf32: bool = False, given: Given | None = None
) -> list[Case]:
    """The first is the one to time on. The others show what it might hide."""
    try:
        cases = _Maker(func, seed, tf32, given or Given()).cases()
    except MemoryError as error:
        raise WorkloadError(
            "This machine's memory cannot hold the function's reference. Tune smaller tensors."
        ) from error
    if not any(case.checked for case in cases):
        raise WorkloadError(
            f"On the inputs tried every output is NaN or overflows, so no kernel could be "
            f"checked. {_POINTER}"
        )
    return cases


class _Maker:
    def __init__(self, func: tirx.PrimFunc, seed: int, tf32: bool, given: Given) -> None:
        self._func, self._tolerance = func, given.tolerance
        self._evaluator, self._steering = Evaluator(func, tf32), Steering(func)
        self._sliced, self._seed = sliced_evaluator(self._evaluator), seed
        self._inputs = inputs.Inputs(func, self._evaluator.overwritten, seed)
        outputs = self._evaluator.overwritten
        self._given = {n: each for n, each in given.inputs.items() if func.params[n] not in outputs}
        self._ranges: dict[int, Range] = {}
        """The last that proved safe."""
        self._weaknesses = Results()

    def cases(self) -> list[Case]:
        try:
            first = self._realistic(self._given)
        except Hazard as hazard:
            if self._given:
                raise ArgumentError(f"With the given inputs, {hazard}.") from None
            raise WorkloadError(
                f"No safe inputs could be generated: {hazard}. {_POINTER}"
            ) from None
        if not self._given:
            return [first, *self._exact({})]
        # The user's data may be all zeros, say. It is kept only as far as the function needs it.
        integers = {n: each for n, each in self._given.items() if each.dtype.kind in "iu"}
        steering = {n: each for n, each in integers.items() if n in self._steering.first_guess}
        # Nothing is known of what a call does with an integer.
        choices = [integers] if effects.exposed(self._func.body) else [{}, steering, integers]
        for number, kept in enumerate(choices):
            if len(kept) < len(self._given) and not (
                number and len(kept) == len(choices[number - 1])
            ):
                with suppress(Hazard):
                    return [first, self._realistic(kept), *self._exact(kept)]
        return [first, *self._exact(integers)]

    def _realistic(self, kept: Mapping[int, Array]) -> Case:
        """On the first kind of float that leaves enough to check."""
        floats = (n for n, param in enumerate(self._func.params) if "float" in element_type(param))
        drawn = any(
            n not in kept and self._func.params[n] not in self._evaluator.overwritten
            for n in floats
        )
        best, hazards = None, []
        for style in (inputs.NORMAL, inputs.POSITIVE, inputs.FRACTIONS)[: 3 if drawn else 1]:
            try:
                case = self._safe_case(style, kept, self._steering.first_guess)
            except Hazard as hazard:
                hazards.append(hazard.with_traceback(None))
                continue
            best = case if best is None or case.checked > best.checked else best
            if best.checked >= _ENOUGH_CHECKED:
                break
        if best is None:
            raise hazards[0]
        return best

    def _exact(self, kept: Mapping[int, Array]) -> list[Case]:
        styles = [inputs.SIGNS] * self._weaknesses.hides_a_term
        if (terms := self._weaknesses.saturates_over) > 1:
            styles += [inputs.mostly(1, terms), inputs.mostly(-1, terms)]
        cases = []
        for style in styles:
            with suppress(Hazard):
                cases.append(self._safe_case(style, kept, self._ranges))
        return cases

    def _safe_case(
        self, style: inputs.Style, kept: Mapping[int, Array], ranges: dict[int, Range]
    ) -> Case:
        arguments = [
            kept[n] if n in kept else self._inputs.make(n, style, ranges.get(n))
            for n in range(len(self._func.params))
        ]
        attempts = 0
        while True:
            try:
                results = self._evaluate(arguments, style.whole_numbers)
                break
            except Hazard as hazard:
                changed, attempts = self._steering.avoid(hazard, ranges, kept.keys()), attempts + 1
                if not changed or attempts == _MOST_ATTEMPTS:
                    raise
            ranges = ranges | changed
            for position, within in changed.items():
                arguments[position] = self._inputs.make(position, style, within)
        self._ranges, weak = ranges, self._weaknesses
        weak.hides_a_term |= results.hides_a_term
        weak.saturates_over = max(weak.saturates_over, results.saturates_over)
        return self._case(arguments, results)

    def _evaluate(self, arguments: list[Array], whole_numbers: bool) -> Results:
        if self._sliced is not None:
            with suppress(Unsupported):
                return self._sliced.evaluate(arguments, whole_numbers, self._tolerance, self._seed)
        return self._evaluator.evaluate(arguments, whole_numbers)

    def _case(self, arguments: list[Array], results: Results) -> Case:
        params, overwritten = self._func.params, self._evaluator.overwritten
        if isinstance(results, Sampled):
            bounds, checked = results.bounds, results.checked
            for position, written in results.footprints.items():
                before = arguments[position]
                if params[position] not in overwritten and dtypes.is_float(str(before.dtype)):
                    # Outside the sample, only NaN shows that a store is missing.
                    arguments[position] = np.where(written, np.array(np.nan, before.dtype), before)
        else:
            bounds, checked = self._bounds(results.written)
        in_place = frozenset(n for n in bounds if params[n] not in overwritten)
        return Case(arguments, bounds, checked, in_place)

    def _bounds(self, written: dict[int, Estimate]) -> tuple[dict[int, Bounds], float]:
        params, bounds, unbounded = self._func.params, {}, 0
        for position in sorted(written):
            dtype = ir.element_type(params[position])
            bounds[position], free = bounds_of(written.pop(position), dtype, self._tolerance)
            unbounded += free
        total = sum(each.low.size for each in bounds.values())
        return bounds, 1 - unbounded / max(total, 1)
