"""Checking and timing kernels, in terms of a few things that any device can do."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import tvm_ffi

from autosched.reference import Case, Device
from autosched.reference.bounds import describe_miss
from autosched.runtime.binary import PROBE
from autosched.runtime.kernel import Kernel
from autosched.runtime.prepared import forget_constants
from autosched.runtime.views import view_at
from autosched.tir.symbolic import evaluate

_FENCE = np.random.default_rng(0).integers(0, 256, 4096, "uint8")
"""Lies on both sides of each argument."""
_IN_A_ROW = 4
_MOST_BYTES_IN_A_ROW = 256 << 20
"""A kernel with more bytes is too long for its neighbours to matter."""
_COLD_BYTES = 1 << 20
"""From this size on, an input is taken to come from main memory in every launch."""


class Inexact(str):
    """Describes a result that is correct, but outside the user's own tolerance."""


class Bench(ABC):
    """A device with the cases on it. Its memory is known by addresses."""

    def __init__(
        self, cases: list[Case], names: list[str], device: Device, place: tvm_ffi.Device
    ) -> None:
        """`place` is the device as TVM knows it."""
        self._cases, self._names, self._device, self._place = cases, names, device, place
        self.sizes: Mapping[str, int] = {}
        """The symbolic ones."""
        self.checked_runs: list[float] = []
        """The seconds of the last check's runs, but for its first, which loads the kernel."""
        arrays = {n: a for n, a in enumerate(cases[0].arguments) if not np.isscalar(a)}
        self._held: dict[int, tuple[Any, Any]] = {}
        self._fence = self._hold(_FENCE)
        self._fresh = [{n: self._hold(case.arguments[n]) for n in arrays} for case in cases]
        self._bounds = [
            {n: (self._hold(low), self._hold(high)) for n, (low, high) in case.bounds.items()}
            for case in cases
        ]
        self._live = {
            n: self._hold(device.empty([array.nbytes + 2 * _FENCE.size], "uint8")) + _FENCE.size
            for n, array in arrays.items()
        }
        self._tensors = {
            n: view_at(self._live[n], array.shape, str(array.dtype), place)
            for n, array in arrays.items()
        }
        self._stand_ins: list[dict[int, Any]] = [{}]
        """For each launch of a timed run, the tensors that replace some arguments."""
        # A bench that replaces another may time finalists before it has checked any.
        self._restore(0, list(self._live))

    def time_in_a_row(self) -> None:
        """From now on a time is that of one launch among several, as in a model, where each starts
        while the last ends. They share small inputs, and each has its own copy of large ones."""
        case = self._cases[0]
        sizes = {n: case.arguments[n].nbytes for n in self._live}
        if case.in_place or sum(sizes.values()) > _MOST_BYTES_IN_A_ROW:
            return

        def copied(n: int) -> Any:
            address = self._hold(self._device.empty([sizes[n]], "uint8"))
            self._device.copy(address, self._fresh[0][n], sizes[n])
            return view_at(
                address, case.arguments[n].shape, str(case.arguments[n].dtype), self._place
            )

        cold = [n for n in sizes if sizes[n] >= _COLD_BYTES and n not in case.bounds]
        self._stand_ins += ({n: copied(n) for n in cold} for _ in range(_IN_A_ROW - 1))

    def check(self, kernel: Kernel, every_case: bool = True) -> str | None:
        """Run the cases from fresh arguments, and describe the first thing that is wrong."""
        for position in self._live:
            for address in self._fences(position).values():
                self._device.copy(address, self._fence, _FENCE.size)
        # The first case goes last, since its data stays in place for timing.
        cases, self.checked_runs = self._cases if every_case else self._cases[:1], []
        for number, case in reversed(list(enumerate(cases))):
            self._restore(number, list(self._live))
            forget_constants(kernel)
            self._spoil_workspace(kernel)
            started = time.perf_counter()
            kernel(*self._arguments(kernel, case, probing=False))
            self._finish()
            self.checked_runs += [time.perf_counter() - started] * (case is not cases[-1])
            for position in self._live:
                if wrong := self._wrong_element(number, position):
                    return Inexact(wrong) if case.is_users else wrong
        return self._stray_write()

    def keep_results(self) -> None:
        """Those of the check that has just ended."""
        for position, kept in self._kept.items():
            self._device.copy(kept, self._live[position], self._cases[0].arguments[position].nbytes)

    def changed(self) -> str | None:
        """Where the check that has just ended gave other bits than those that are kept."""
        for position, kept in self._kept.items():
            if place := self._first_change(position, kept):
                return f"{place} differs from run to run, which needs deterministic=False"
        return None

    @cached_property
    def _kept(self) -> dict[int, int]:
        sizes = {n: self._cases[0].arguments[n].nbytes for n in self._cases[0].bounds}
        return {n: self._hold(self._device.empty([size], "uint8")) for n, size in sizes.items()}

    def resize(self, kernel: Kernel, sizes: Mapping[str, int]) -> bool:
        """View the arguments' memory at other sizes, if they fit. Nothing can be checked after."""
        parameters, held = kernel._binary.parameters, self._cases[0].arguments
        shapes = {n: [evaluate(x, sizes) for x in parameters[n].shape] for n in self._live}
        if any(prod(shape) > held[n].size for n, shape in shapes.items()):
            return False
        for n, shape in shapes.items():
            self._tensors[n] = view_at(self._live[n], shape, parameters[n].dtype, self._place)
        self.sizes = sizes
        return True

    def time(self, kernel: Kernel, runs: int) -> list[float]:
        return [seconds for (seconds,) in self._intervals(kernel, runs, probing=False)]

    def time_parts(self, kernel: Kernel, runs: int) -> dict[int, float]:
        """The median time of each part of a probed kernel."""
        probes, totals = kernel._binary.probes, []
        for _, *intervals in self._intervals(kernel, runs, probing=True):
            totals.append(dict.fromkeys(probes, 0.0))
            for part, seconds in zip(probes, intervals, strict=True):
                totals[-1][part] += seconds
        return {part: statistics.median(run[part] for run in totals) for part in totals[0]}

    def _intervals(self, kernel: Kernel, runs: int, probing: bool) -> list[list[float]]:
        """For each run, the seconds from its start to its first probe, and so on to its end."""
        marks: list[list[Any]] = []
        if probing:
            tvm_ffi.register_global_func(PROBE, lambda _: marks[-1].append(self._mark()), True)
        arguments = self._arguments(kernel, self._cases[0], probing)
        stand_ins = self._stand_ins[: 1 if probing else None]
        launches = [[own.get(n, x) for n, x in enumerate(arguments)] for own in stand_ins]
        for _ in range(runs):
            self._restore(0, sorted(self._cases[0].in_place))
            self._prepare(len(kernel._binary.probes) if probing else 0)
            marks.append([self._mark()])
            for each in launches:
                kernel(*each)
            marks[-1].append(self._mark())
        self._finish()
        return [[self._between(*pair) / len(launches) for pair in pairwise(run)] for run in marks]

    def _arguments(self, kernel: Kernel, case: Case, probing: bool) -> list[Any]:
        arguments = [
            self._tensors[n] if n in self._tensors else each.item()
            for n, each in enumerate(case.arguments)
        ]
        for n, parameter in enumerate(kernel._binary.parameters):
            if parameter.is_size:
                arguments[n] = self.sizes[parameter.name]
        return [*arguments, int(probing)] if kernel._binary.probes else arguments

    def _restore(self, number: int, positions: Sequence[int]) -> None:
        for position in positions:
            if size := self._cases[number].arguments[position].nbytes:
                self._device.copy(self._live[position], self._fresh[number][position], size)

    def _wrong_element(self, number: int, position: int) -> str | None:
        case, got, name = self._cases[number], self._live[position], self._names[position]
        like = case.arguments[position]
        if position in case.bounds:
            miss = self._first_miss(got, *self._bounds[number][position], like.size, like.dtype)
            if miss is None:
                return None
            places = (
                each + miss * like.itemsize for each in (got, *self._bounds[number][position])
            )
            values = (self._device.read(each, [1], str(like.dtype))[0] for each in places)
            return describe_miss(name, like.shape, miss, *values)
        place = self._first_change(position, self._fresh[number][position])
        return place and f"{place} was written, but {name} is an input"

    def _first_change(self, position: int, before: int) -> str | None:
        """The element of an argument whose bits are not as at that address."""
        like = self._cases[0].arguments[position]
        bits = np.dtype(f"uint{8 * like.itemsize}")
        miss = self._first_miss(self._live[position], before, before, like.size, bits)
        if miss is None:
            return None
        return f"{self._names[position]}[{', '.join(map(str, np.unravel_index(miss, like.shape)))}]"

    def _stray_write(self) -> str | None:
        for position in self._live:
            for side, address in self._fences(position).items():
                fence = self._fence
                if self._first_miss(address, fence, fence, _FENCE.size, _FENCE.dtype) is not None:
                    return f"memory just {side} {self._names[position]} was written"
        return None

    def _fences(self, position: int) -> dict[str, int]:
        start, size = self._live[position], self._cases[0].arguments[position].nbytes
        return {"before": start - _FENCE.size, "after": start + size}

    def _hold(self, array: Any) -> int:
        """Where the device has it. Cases share arrays, and so do exact bounds."""
        if id(array) not in self._held:
            self._held[id(array)] = array, self._device.upload(array)
        return self._device.address(self._held[id(array)][1])

    @abstractmethod
    def _spoil_workspace(self, kernel: Kernel) -> None:
        """What an earlier run left there could stand in for a result that this one forgets."""

    @abstractmethod
    def _first_miss(self, got: int, low: int, high: int, count: int, dtype: Any) -> int | None: ...

    @abstractmethod
    def _prepare(self, probes: int) -> None:
        """Before each timed run."""

    @abstractmethod
    def _mark(self) -> Any:
        """The moment at which the device has done what it has been given so far."""

    @abstractmethod
    def _finish(self) -> None:
        """After some timed runs, and before their marks are read."""

    @abstractmethod
    def _between(self, start: Any, end: Any) -> float:
        """Seconds, above zero."""
