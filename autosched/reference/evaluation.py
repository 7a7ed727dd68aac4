"""Running a whole function on a device, for bounds on what it writes."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from tvm import tirx

from autosched.errors import summary
from autosched.reference import results
from autosched.reference.bounds import Bounds, Tolerance
from autosched.reference.code import Program
from autosched.reference.collisions import clearing
from autosched.reference.devices import Device, Report, Tensor
from autosched.reference.folds import FoldKernels
from autosched.reference.hazards import Hazard
from autosched.reference.nests import Nest
from autosched.reference.plan import Leeway, Plan
from autosched.reference.slices import Cut, runs_of
from autosched.reference.sorting import run_sort
from autosched.reference.statements import run_in_order, sizes_in
from autosched.reference.storage import NOISE, ROUGH, bytes_each
from autosched.tir import ir

_PERTURBED_RUNS = 6
_MOSTLY = 0.5
_FRAMES = 3000


class _Launch(NamedTuple):
    program: Program
    threads: int
    scratch: Mapping[Hashable, int]


class Evaluated(NamedTuple):
    bounds: dict[int, Bounds]
    """By the position of each argument that is written."""
    checked: float
    """The share of their elements that are known to be near some finite value."""


class Evaluator:
    def __init__(self, func: tirx.PrimFunc, leeway: Leeway, device: Device) -> None:
        self.plan, self.device = Plan(func, leeway, device.slice_elements), device
        self._params = list(func.params)
        self._outputs = {x: n for n, x in enumerate(self._params) if x in self.plan.written}
        nests = enumerate(self.plan.nests)
        self._last_use = {var: number for number, nest in nests for var in nest.mentioned}

    def programs(self) -> Iterator[Program]:
        """Those that every evaluation launches."""
        yield from (launch.program for each in self._launches.values() for launch in each)
        helpers = [(results.bounding, buffer) for buffer in self._outputs]
        helpers += [(results.entering, x) for x in self._outputs.keys() - self.plan.overwritten]
        for nest in (each for each in self.plan.nests if each.may_be_estimated):
            helpers += [(results.counting_loose, buffer) for buffer in self._results_of(nest)]
        for make, buffer in helpers:
            if not self.plan.is_native(buffer):
                yield make(ir.element_type(buffer), self.device.is_gpu)

    def peak_bytes(self) -> int:
        """The least that it holds at once beside the arguments."""
        held, peak = set(self._outputs), 0
        for number, nest in enumerate(self.plan.nests):
            held |= nest.mentioned & set(self.plan.intermediates)
            peak = max(peak, sum(map(self._bytes_of, held)))
            held -= set(self._spent(number))
        return peak

    def evaluate(
        self, arguments: Sequence[Tensor], tolerance: Tolerance | None = None, estimate: bool = True
    ) -> Evaluated:
        """Raises a Hazard. With `estimate`, perturbed runs stand in where intervals say little."""
        plan = self.plan
        given: dict[Any, Any] = dict(zip(self._params, arguments, strict=True))
        given |= {buffer: self._started(buffer, given[buffer]) for buffer in self._outputs}
        for number, starts in self._runs:
            nest = plan.nests[number]
            given |= starts
            for buffer in plan.intermediates:
                if buffer in nest.mentioned and buffer not in given:
                    given[buffer] = self._allocated(buffer)
            if nest.sort:
                run_sort(plan, self.device, nest.sort, given)
            elif nest.may_be_estimated and (estimate or nest.has_foreign_calls):
                self._run_or_estimate(nest, given)
            else:
                self._run(nest, given, 0)
            for buffer in self._spent(number):
                del given[buffer]
        return self._bounded({buffer: given[buffer] for buffer in self._outputs}, tolerance)

    def around(self, position: int, values: Tensor, tolerance: Tolerance) -> Bounds:
        buffer = self._params[position]
        held = {buffer: self._started(buffer, self.device.upload(values), is_read=True)}
        return self._bounded(held, tolerance).bounds[position]

    @cached_property
    def _runs(self) -> list[tuple[int, dict[Cut, int]]]:
        return list(runs_of(self.plan.nests, self.plan.cuts))

    @cached_property
    def _launches(self) -> dict[Nest, list[_Launch]]:
        # Writing an expression takes a few frames for each of its levels.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        launches: dict[Nest, list[_Launch]] = {}
        for nest in self.plan.nests:
            folds = [FoldKernels(self.plan, nest, fold, self.device) for fold in nest.folds]
            launches[nest] = [_Launch(*x, fold.scratch) for fold in folds for x in fold.kernels()]
            if not (folds or nest.sort):
                is_gpu = self.device.is_gpu
                launches[nest] = [_Launch(*clearing(self.plan, x, is_gpu)) for x in nest.scattered]
                launches[nest].append(_Launch(*run_in_order(self.plan, nest, is_gpu), {}))
        return launches

    def _run_or_estimate(self, nest: Nest, given: Mapping[Any, Any]) -> None:
        written = self._results_of(nest)
        before = {buffer: self._copied(given[buffer]) for buffer in written}
        is_rough = self._run(nest, given, 0)
        counts = (self._helper(results.counting_loose, x, intervals=given[x]) for x in written)
        loose = sum(each.get("loose", 0) for each in counts)
        if not is_rough and loose <= _MOSTLY * sum(prod(self.plan.shape_of(x)) for x in written):
            return
        seen: dict[ir.Buffer, Tensor] = {}
        for seed in range(1, _PERTURBED_RUNS + 1):
            own = {buffer: self._copied(each) for buffer, each in before.items()}
            self._run(nest, {**given, **own}, seed)
            for buffer, each in own.items():
                self._helper(
                    results.observing, buffer, intervals=each, seen=seen.setdefault(buffer, each)
                )
        for buffer, each in seen.items():
            facts = {"seen": each, "is_rough": is_rough, "steps": nest.steps}
            self._helper(results.estimating, buffer, intervals=given[buffer], **facts)

    def _run(self, nest: Nest, given: Mapping[Any, Any], noise: int) -> bool:
        """Whether the results are rough."""
        exposed, is_rough, given = nest.exposed - self.plan.locals, False, {**given, NOISE: noise}
        own = {x: self.device.empty(self.plan.shape_of(x), ir.element_type(x)) for x in exposed}
        for buffer, values in own.items():
            places = {"intervals": given[buffer], "values": values, NOISE: noise}
            is_rough |= ROUGH in self._helper(results.leaving, buffer, **places)
        is_rough |= self._launch(nest, given | own)
        for buffer, values in own.items():
            self._helper(results.entering, buffer, intervals=given[buffer], values=values)
        return is_rough

    def _launch(self, nest: Nest, given: Mapping[Any, Any]) -> bool:
        launches, report = self._launches[nest], Report()
        work = nest.steps * prod(sizes_in(self.plan, nest, nest.parallel))
        work *= prod(spread.extent for spread in nest.spreads)
        sizes = sorted((x for each in launches for x in each.scratch.items()), key=itemgetter(1))
        room = {key: self.device.empty([size], "uint8") for key, size in dict(sizes).items()}
        given = {**given, **room}
        for program, threads, _ in launches:
            try:
                report |= self.device.launch(program, threads, given, max(1, work // threads))
            except (RuntimeError, ValueError, TypeError) as error:
                if not nest.has_foreign_calls:
                    raise
                raise Hazard(f"{nest.name} fails: {summary(error)}") from None
            for make, value in report.items():
                if callable(make):
                    found = make(value)
                    raise Hazard(f"{nest.name} {found}", found.cause, found.excess)
        return ROUGH in report

    def _spent(self, number: int) -> list[ir.Buffer]:
        """The intermediates that are no longer needed after a nest."""
        ended = (x for x in self.plan.intermediates if self._last_use[x] == number)
        return [] if self.plan.cuts else list(ended)

    def _results_of(self, nest: Nest) -> set[ir.Buffer]:
        return nest.written & {*self._outputs, *self.plan.intermediates}

    def _bytes_of(self, buffer: ir.Buffer) -> int:
        each = bytes_each(ir.element_type(buffer), self.plan.is_native(buffer))
        copies = prod(spread.extent for spread in self.plan.copies_of(buffer))
        return copies * prod(self.plan.shape_of(buffer)) * each

    def _allocated(self, buffer: ir.Buffer) -> Tensor:
        tensor = self.device.empty([self._bytes_of(buffer)], "uint8")
        if buffer not in self.plan.overwritten:
            self.device.clear(tensor)
        return tensor

    def _started(self, output: ir.Buffer, before: Tensor, is_read: bool = False) -> Tensor:
        if self.plan.is_native(output):
            return self._copied(before)
        held = self.device.empty([self._bytes_of(output)], "uint8")
        if is_read or output not in self.plan.overwritten:
            self._helper(results.entering, output, intervals=held, values=before)
        return held

    def _copied(self, tensor: Tensor) -> Tensor:
        device, copy = self.device, self.device.empty(tensor.shape, str(tensor.dtype))
        device.copy(device.address(copy), device.address(tensor), tensor.nbytes)
        return copy

    def _bounded(self, held: Mapping[ir.Buffer, Tensor], tolerance: Tolerance | None) -> Evaluated:
        bounds, unknown = {}, 0
        for buffer, each in held.items():
            low = high = each
            if not self.plan.is_native(buffer):
                like = ir.shape_of(buffer), ir.element_type(buffer)
                low, high = self.device.empty(*like), self.device.empty(*like)
                ends = {"low": low, "high": high, **(tolerance or Tolerance(0, 0))._asdict()}
                counts = self._helper(results.bounding, buffer, intervals=each, **ends)
                unknown += counts.get("unchecked", 0)
            bounds[self._outputs[buffer]] = Bounds(low, high)
        total = max(1, sum(each.low.size for each in bounds.values()))
        return Evaluated(bounds, 1 - unknown / total)

    def _helper(self, make: Any, buffer: ir.Buffer, **given: Any) -> Report:
        """On a buffer's intervals, if it has them."""
        if self.plan.is_native(buffer):
            return {}
        program = make(ir.element_type(buffer), self.device.is_gpu)
        return self.device.launch(program, prod(self.plan.shape_of(buffer)), given)
