"""Arguments, and the range that each element of each output must fall in."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from autosched import dtypes, ir
from autosched.errors import WorkloadError
from autosched.reference import inputs
from autosched.reference.as_written import run_as_written
from autosched.reference.chunks import Chunk, for_each_chunk
from autosched.reference.estimates import Array, Estimate
from autosched.reference.expressions import Unsupported
from autosched.reference.nests import Nest


class Bounds(NamedTuple):
    """In the output's own dtype. Both are NaN where any value is allowed."""

    low: Array
    high: Array

    def first_miss(self, got: Array) -> int | None:
        """The flat position of the first element out of bounds."""
        low, high, got = (_comparable(each) for each in (self.low, self.high, got))
        with np.errstate(invalid="ignore"):
            misses = ~((low <= got) & (got <= high)) & (low == low)
        return int(misses.argmax()) if misses.any() else None

    def describe(self, name: str, position: int, got: object) -> str:
        at = ", ".join(str(index) for index in np.unravel_index(position, self.low.shape))
        low, high = self.low.flat[position], self.high.flat[position]
        return f"{name}[{at}] is {got}, but should be from {low} to {high}"


@dataclass(frozen=True)
class Case:
    arguments: list[Array]
    bounds: dict[int, Bounds]
    """By the position of each argument that is written."""
    checked: float
    """The share of the outputs that have bounds."""
    hides_a_term: bool


def make_cases(func: tirx.PrimFunc, seed: int, tf32: bool = False) -> list[Case]:
    """Realistic data first, on which kernels are also timed; then exact data, if that is needed."""
    case = _make_case(func, inputs.normal, seed, tf32)
    if case.checked < 0.75:
        case = max(
            case, _make_case(func, inputs.positive, seed, tf32), key=lambda each: each.checked
        )
    if case.checked == 0:
        raise WorkloadError(
            "On random inputs every output is NaN or overflows, so no kernel could be checked."
        )
    return [case, _make_case(func, inputs.signs, seed, tf32)] if case.hides_a_term else [case]


def _make_case(func: tirx.PrimFunc, floats: inputs.Floats, seed: int, tf32: bool) -> Case:
    arguments = inputs.make_arguments(func, floats, seed)
    with np.errstate(all="ignore"):
        results, hides_a_term = _evaluate(func, arguments, floats is inputs.signs, tf32)
    bounds, unbounded = {}, 0
    for position, param in enumerate(func.params):
        if param in results:
            bounds[position], free = _bounds(results.pop(param), ir.element_type(param))
            unbounded += free
    total = sum(each.low.size for each in bounds.values())
    return Case(arguments, bounds, 1 - unbounded / max(total, 1), hides_a_term)


def _evaluate(
    func: tirx.PrimFunc, arguments: list[Array], whole_numbers: bool, tf32: bool
) -> tuple[dict[ir.Buffer, Estimate], bool]:
    """The arguments that are written, and whether any sum's tolerance hides a term."""
    root, params = func.body.block, set(func.params)
    buffers = {param: Estimate(given) for param, given in zip(func.params, arguments, strict=True)}
    for buffer in root.alloc_buffers:
        nothing = np.zeros((), dtypes.as_numpy(ir.element_type(buffer)))
        buffers[buffer] = Estimate(np.broadcast_to(nothing, ir.shape_of(buffer)))
    nests = ir.top_level_nests(root.body)
    last_use = {var: n for n, nest in enumerate(nests) for var in ir.variables(nest)}
    written: set[ir.Buffer] = set()
    hides_a_term = False
    for number, nest in enumerate(nests):
        try:
            plain = Nest(nest, buffers, whole_numbers, tf32)
            results = {plain.buffer: plain.evaluate()}
            hides_a_term |= plain.hides_a_term
        except Unsupported:
            results = run_as_written(nest, buffers)
        written |= results.keys() & params
        buffers = {
            buffer: estimate
            for buffer, estimate in (buffers | results).items()
            if buffer in params or last_use.get(buffer, -1) > number
        }
    return {buffer: buffers[buffer] for buffer in written}, hides_a_term


def _bounds(estimate: Estimate, dtype: str) -> tuple[Bounds, int]:
    """Also counts the elements that are left unbounded."""
    value, kind = estimate.value, dtypes.as_numpy(dtype)
    if estimate.error is None and not dtypes.is_float(dtype):
        exact = np.array(value, kind, order="C")
        return Bounds(exact, exact), 0
    bounds = Bounds(np.empty(value.shape, kind), np.empty(value.shape, kind))
    error = np.broadcast_to(estimate.slack, value.shape)
    anything = (np.nan, np.nan) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    counts = []

    def work(chunk: Chunk) -> None:
        at: Array = (*chunk, ...)
        middle, slack = value[at], error[at]
        free = ~np.isfinite(slack) | np.isnan(middle)
        if dtypes.is_float(dtype):
            bounds.low[at], bounds.high[at] = middle - slack, middle + slack
        else:
            ends = (np.clip(middle + sign * slack, *anything) for sign in (-1, 1))
            bounds.low[at], bounds.high[at] = (
                np.where(slack == 0, middle, e.astype(kind)) for e in ends
            )
        if count := int(free.sum()):
            bounds.low[at][free], bounds.high[at][free] = anything
            counts.append(count)

    for_each_chunk(value.shape, work)
    return bounds, sum(counts)


def _comparable(array: Array) -> Array:
    """NumPy compares its small floats slowly."""
    small = array.itemsize < 4 and array.dtype.kind not in "biu"
    return array.astype("float32") if small else array
