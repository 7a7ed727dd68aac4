"""Sets of arguments, each with what the function must make of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import Call

from autosched.errors import ArgumentError, WorkloadError
from autosched.reference import functions, inputs
from autosched.reference.bounds import Bounds, Tolerance
from autosched.reference.devices import Device, Host, Tensor
from autosched.reference.evaluation import Evaluator
from autosched.reference.flow import element_type, steering_arguments
from autosched.reference.formats import format_of
from autosched.reference.hazards import Hazard
from autosched.reference.nests import nests_of
from autosched.reference.plan import Leeway
from autosched.reference.steering import Range, Steering, check_segments
from autosched.tir import dtypes, effects, ir

_ENOUGH_CHECKED, _TOO_WILD = 0.75, 0.25
_MOST_ATTEMPTS = 48
_SLOWER_AT_RANDOM = 8
"""A thread waits for each element that it stores at a loaded index."""
_POINTER = "Pass tensors that it is meant for, as in tune(..., inputs=[...])."
_HIDDEN_TERM = 0.05
"""A sum needs an exact case if its bound is this share of a typical term."""
_LONG_FOR_A_GPU, _FEW_THREADS = 1 << 20, 1024
_HOST_STEPS = 256
"""Roughly, those that a host's cores take together while one thread of a GPU takes one."""


@dataclass(frozen=True)
class Given:
    """What the user supplies."""

    inputs: Mapping[int, Any] = field(default_factory=dict)
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Case:
    arguments: list[Tensor]
    """A scalar argument is a NumPy scalar."""
    bounds: dict[int, Bounds]
    """By the position of each argument that is written."""
    checked: float
    """The share of the outputs that have bounds."""
    in_place: frozenset[int]
    """The written arguments whose earlier contents may matter."""
    is_users: bool = False
    """Whether the bounds are the user's own, which a correct kernel may miss."""


def make_cases(
    func: tirx.PrimFunc, seed: int, leeway: Leeway | None = None, given: Given | None = None
) -> list[Case]:
    """On the host."""
    return Reference(func, Host(), seed, leeway or Leeway(), given or Given()).cases()


def device_for(func: tirx.PrimFunc, wanted: Device) -> Device:
    """A long loop that few threads can share is quicker on the host, unless the rest of the
    function would lose more time there."""
    serial = shared = 0
    for nest in nests_of(func) if wanted.is_gpu else ():
        threads = prod(nest.extents[var] for var in nest.parallel)
        threads *= prod(spread.extent for spread in nest.spreads)
        stores = ir.find(nest.statement, tirx.BufferStore)
        is_random = nest.scattered or ir.loads([each.indices for each in stores])
        steps = nest.steps * (_SLOWER_AT_RANDOM if is_random else 1)
        if steps > _LONG_FOR_A_GPU and threads < _FEW_THREADS and not nest.folds:
            serial += steps
        else:
            shared += threads * nest.steps
    return Host() if serial * _HOST_STEPS > shared else wanted


class Reference:
    def __init__(
        self, func: tirx.PrimFunc, device: Device, seed: int, leeway: Leeway, given: Given
    ) -> None:
        self._func, self._tolerance, self.device = func, given.tolerance, device_for(func, device)
        self._evaluator, self._steering = Evaluator(func, leeway, self.device), Steering(func)
        self._plan = self._evaluator.plan
        outputs, only_exposed = (
            self._plan.overwritten,
            self._plan.written - effects.stored(func.body),
        )
        self._only_exposed = [n for n, param in enumerate(func.params) if param in only_exposed]
        self._inputs = inputs.Inputs(func, outputs, seed, self.device)
        self._given = {n: each for n, each in given.inputs.items() if func.params[n] not in outputs}

    def compile(self) -> None:
        self.device.compile([*self._evaluator.programs(), *self._inputs.programs()])

    def cases(self) -> list[Case]:
        """The first is the one to time on. The others show what it might hide."""
        try:
            cases = self._usual_cases()
            cases += self._further_cases(cases[-1])
        except MemoryError as error:
            raise WorkloadError(
                "This machine's memory cannot hold the function's reference. Tune smaller tensors."
            ) from error
        if not any(case.checked for case in cases):
            raise WorkloadError(
                f"On the inputs tried every output may be NaN or overflow, so no "
                f"kernel could be checked. {_POINTER}"
            )
        return [cases[0], *(case for case in cases[1:] if case.checked)]

    def check_answers(self, case: Case, answers: Mapping[int, Any]) -> None:
        """Those of the user's own reference must agree with the function."""
        leeway, device = self._plan.leeway._replace(rounds_freely=True), self.device
        evaluated = Evaluator(self._func, leeway, device).evaluate(case.arguments, self._tolerance)
        for position, answer in answers.items():
            bounds = Bounds(*map(device.download, evaluated.bounds[position]))
            if (miss := bounds.first_miss(answer, leeway=2)) is not None:
                wrong = bounds.describe(self._func.params[position].name, miss, answer.flat[miss])
                raise ArgumentError(
                    f"The reference disagrees with the function as it is written: its {wrong}. "
                    "If it is only less exact, give rtol and atol."
                )

    def held_to(self, case: Case, answers: Mapping[int, Any]) -> list[Case]:
        """With a tolerance, a case in which kernels must come that near the user's answers."""
        if (tolerance := self._tolerance) is None:
            return []
        floats = {n: x for n, x in answers.items() if dtypes.is_float(str(x.dtype))}
        own = {n: self._evaluator.around(n, x, tolerance) for n, x in floats.items()}
        return [replace(case, bounds=case.bounds | own, is_users=True)]

    def _usual_cases(self) -> list[Case]:
        given: dict[int, Any] = {
            n: x if np.isscalar(x) else self.device.upload(x) for n, x in self._given.items()
        }
        try:
            check_segments(self._func, self._given)
            first = self._realistic(given)
        except Hazard as hazard:
            if given:
                raise ArgumentError(f"With the given inputs, {hazard}.") from None
            raise WorkloadError(
                f"No safe inputs could be generated: {hazard}. {_POINTER}"
            ) from None
        # The user's data may be all zeros, say. It is kept only as far as the function needs it.
        integers = {n: each for n, each in given.items() if each.dtype.kind in "iu"}
        steering = {n: each for n, each in integers.items() if n in self._steering.first_guess}
        # Nothing is known of what a call does with an integer.
        choices = [integers] if effects.exposed(self._func.body) else [{}, steering, integers]
        for number, kept in enumerate(choices):
            if len(kept) < len(given) and not (number and len(kept) == len(choices[number - 1])):
                with suppress(Hazard):
                    return [first, self._realistic(kept)]
        return [first]

    def _realistic(self, kept: Mapping[int, Tensor]) -> Case:
        """On the first kind of float that leaves enough to check."""
        floats = (n for n, param in enumerate(self._func.params) if "float" in element_type(param))
        drawn = any(
            n not in kept and self._func.params[n] not in self._plan.overwritten for n in floats
        )
        best, hazards = None, []
        for style in inputs.USUAL[: None if drawn else 1]:
            try:
                case = self._safe_case(style, kept, self._steering.first_guess, estimate=True)
            except Hazard as hazard:
                hazards.append(hazard.with_traceback(None))
                continue
            best = case if best is None or case.checked > best.checked else best
            if best.checked >= _ENOUGH_CHECKED:
                break
        if best is None:
            raise hazards[0]
        return best

    def _further_cases(self, usual: Case) -> list[Case]:
        """They keep what steers the function, which is known to be safe, and its outputs' start."""
        params, steering = self._func.params, steering_arguments(self._func)
        steering |= self._steering.first_guess.keys()
        steering |= {n for n, param in enumerate(params) if param in self._plan.overwritten}
        kept, cases = {n: usual.arguments[n] for n in steering}, []
        for style in self._further_styles() if len(kept) < len(params) else ():
            with suppress(Hazard):
                cases.append(self._safe_case(style, kept, {}, estimate=False))
        if cases and cases[0].checked < _TOO_WILD:
            with suppress(Hazard):
                tame = inputs.extremes(self._plan.longest, is_tame=True)
                cases[0] = self._safe_case(tame, kept, {}, estimate=False)
        return cases

    def _further_styles(self) -> Iterator[inputs.Style]:
        plan, hides_a_term, saturates = self._plan, False, 1
        scans = [nest.cycles for nest in plan.nests if nest.is_scan]
        # Within a chunk, a product takes later steps too, by factors of zero.
        has_chunks = any(each.matrices for each in scans)
        yield from inputs.DECAYS if has_chunks else [inputs.extremes(plan.longest)]
        hides_a_term |= any(each.is_linear and not each.matrices for each in scans)
        fractions: set[ir.Buffer] = set()
        for nest in plan.nests:
            names = map(effects.call_name, ir.find(nest.statement, Call))
            if is_inexact := nest.mentioned & fractions or functions.INEXACT.intersection(names):
                fractions |= nest.written
            kinds = [(fold.kind, fold.dtype) for fold in nest.folds]
            for kind, dtype in kinds or [(tirx.Add, ir.element_type(x)) for x in nest.written]:
                if not dtypes.is_float(dtype):
                    compares = kind in (tirx.Max, tirx.Min) and dtype != "bool"
                    if not (compares or kind in (tirx.Add, tirx.BitwiseXor)):
                        saturates = max(saturates, nest.steps)
                elif kind in (tirx.Add, tirx.Mul) and not is_inexact:
                    is_wide = 4 * nest.steps**1.5 * format_of(dtype).unit > _HIDDEN_TERM
                    is_narrow = dtypes.size(dtype) < 4
                    hides_a_term |= kind is tirx.Mul or (is_wide and bool(nest.folds or is_narrow))
        if fractions and any(nest.folds for nest in plan.nests):
            yield inputs.LARGE
        sums = [(nest, fold) for nest in plan.nests for fold in nest.folds if fold.is_float_sum]
        if any(nest.steps * format_of(fold.dtype).unit > _HIDDEN_TERM for nest, fold in sums):
            yield inputs.extremes(plan.longest, is_tame=True)
        if hides_a_term:
            yield inputs.SIGNS
        if saturates > 1:
            yield from (inputs.mostly(sign, saturates) for sign in (1, -1))

    def _safe_case(
        self,
        style: inputs.Style,
        kept: Mapping[int, Tensor],
        ranges: dict[int, Range],
        estimate: bool,
    ) -> Case:
        params = self._func.params
        arguments = [
            kept[n] if n in kept else self._inputs.make(n, style, ranges.get(n))
            for n in range(len(params))
        ]
        attempts = 0
        while True:
            try:
                bounds, checked = self._evaluator.evaluate(arguments, self._tolerance, estimate)
                break
            except Hazard as hazard:
                changed, attempts = self._steering.avoid(hazard, ranges, kept.keys()), attempts + 1
                if not changed or attempts == _MOST_ATTEMPTS:
                    raise
            ranges = ranges | changed
            for position, within in changed.items():
                arguments[position] = self._inputs.make(position, style, within)
        for position in self._only_exposed:
            # Whether a call writes to it shows only now.
            before, *ends = map(self.device.download, (arguments[position], *bounds[position]))
            if all(np.array_equal(before, end) for end in ends):
                del bounds[position]
        in_place = frozenset(n for n in bounds if params[n] not in self._plan.overwritten)
        return Case(arguments, bounds, checked, in_place)
