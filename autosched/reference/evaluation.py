"""Evaluating a whole function, nest by nest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from tvm import s_tir, tirx

from autosched import dtypes, ir
from autosched.reference.as_written import run_as_written
from autosched.reference.estimates import Array, Estimate
from autosched.reference.expressions import Unsupported, calls_library
from autosched.reference.extremes import locate_extremes
from autosched.reference.hazards import Hazard
from autosched.reference.loops import Update, read_updates
from autosched.reference.nests import Nest
from autosched.reference.scatters import Scatter, read_scatter


@dataclass
class Results:
    written: dict[int, Estimate] = field(default_factory=dict)
    """By the argument's position."""
    hides_a_term: bool = False
    """Whether a sum's or a product's tolerance is so wide that a term could go missing."""
    saturates_over: int = 0
    """The terms of the longest reduction that a few of them decide, as in `any` and `all`."""


class Evaluator:
    def __init__(self, func: tirx.PrimFunc, tf32: bool) -> None:
        self.func, self._tf32 = func, tf32
        self.nests = ir.top_level_nests(func.body.block.body)
        self.updates = [_updates_of(nest) for nest in self.nests]
        self.scatters = [_scatter_of(nest) for nest in self.nests]
        self._mentioned = [ir.variables(nest) for nest in self.nests]
        self._last_use = {var: n for n, seen in enumerate(self._mentioned) for var in seen}
        self._adds_fractions = self._find_fractions()
        """The nests whose terms are inexact even on whole inputs, so that those show no more."""
        self.overwritten = self._overwritten()
        """The buffers of which every element is stored before any is read."""

    def evaluate(self, arguments: list[Array], whole_numbers: bool) -> Results:
        positions = {param: number for number, param in enumerate(self.func.params)}
        buffers = {param: Estimate(arguments[number]) for param, number in positions.items()}
        for buffer in self.func.body.block.alloc_buffers:
            nothing = np.zeros((), dtypes.as_numpy(ir.element_type(buffer)))
            buffers[buffer] = Estimate(np.broadcast_to(nothing, ir.shape_of(buffer)))
        results = Results()
        for number, nest in enumerate(self.nests):
            with blamed_on(nest), np.errstate(all="ignore"):
                stored = self._evaluate_nest(number, buffers, whole_numbers, results)
            buffers |= stored
            results.written |= {positions[b]: each for b, each in stored.items() if b in positions}
            for var in self._mentioned[number]:
                if self._last_use[var] == number:
                    buffers.pop(var, None)
        return results

    def peak_bytes(self) -> int:
        """The least that it holds at once beside the arguments."""
        params, live, peak = set(self.func.params), 0, 0
        sizes: dict[ir.Buffer, int] = {}
        for number, nest in enumerate(self.nests):
            stored = {store.buffer for store in ir.find(nest, tirx.BufferStore)}
            for buffer in stored & {*params, *self.func.body.block.alloc_buffers} - sizes.keys():
                dtype = ir.element_type(buffer)
                # A float is held in 8 bytes, and its bound in 4 more.
                each = 12 if dtypes.is_float(dtype) else dtypes.size(dtype)
                sizes[buffer] = ir.bytes_of(buffer) // dtypes.size(dtype) * each
                live += sizes[buffer]
            peak = max(peak, live)
            dying = (var for var in self._mentioned[number] if self._last_use[var] == number)
            live -= sum(sizes.get(var, 0) for var in dying if var not in params)
        return peak

    def evaluate_plain(
        self,
        number: int,
        updates: list[Update],
        buffers: Mapping[ir.Buffer, Estimate],
        whole: bool,
        results: Results,
    ) -> dict[ir.Buffer, Estimate]:
        """The updates are those of a nest, or of a slice of it."""
        fractions = number in self._adds_fractions
        plain = [Nest(update, buffers, whole, self._tf32, fractions) for update in updates]
        stored = {each.update.buffer: each.evaluate() for each in plain}
        if not fractions and any(each.hides_a_term for each in plain):
            results.hides_a_term = True
        lengths = (each.update.terms for each in plain if each.saturates)
        results.saturates_over = max([results.saturates_over, *lengths])
        return stored

    def _evaluate_nest(
        self, number: int, buffers: Mapping[ir.Buffer, Estimate], whole: bool, results: Results
    ) -> dict[ir.Buffer, Estimate]:
        nest, updates = self.nests[number], self.updates[number]
        with suppress(Unsupported):
            if _are_coupled(updates):
                return locate_extremes(nest, updates, buffers)
            if updates:
                return self.evaluate_plain(number, updates, buffers, whole, results)
            if (scatter := self.scatters[number]) is not None:
                scatter.footprint(buffers)
                dense = self.evaluate_plain(number, [scatter.dense], buffers, whole, results)
                return {scatter.buffer: scatter.apply(dense[scatter.dense.buffer], buffers)}
        return run_as_written(nest, buffers)

    def _find_fractions(self) -> set[int]:
        fractions: set[ir.Buffer] = set()
        found = set()
        for number, (nest, mentioned) in enumerate(zip(self.nests, self._mentioned, strict=True)):
            if mentioned & fractions and all(
                isinstance(u.value, tirx.Add) for u in self.updates[number]
            ):
                found.add(number)
            if mentioned & fractions or calls_library(nest):
                fractions |= {store.buffer for store in ir.find(nest, tirx.BufferStore)}
        return found

    def _overwritten(self) -> set[ir.Buffer]:
        seen: set[ir.Buffer] = set()
        found = set()
        for updates, mentioned in zip(self.updates, self._mentioned, strict=True):
            read = ir.variables([u.value if u.init is None else u.init for u in updates])
            found |= {update.buffer for update in updates} - read - seen
            seen |= mentioned
        return found


@contextmanager
def blamed_on(nest: ir.Stmt) -> Iterator[None]:
    """Puts the block's name in a hazard's message."""
    try:
        yield
    except Hazard as hazard:
        names = [f"block {block.name_hint}" for block in ir.find(nest, s_tir.SBlock)]
        hazard.args = (f"{(names or ['a loop'])[0]} {hazard}",)
        raise


def _scatter_of(nest: ir.Stmt) -> Scatter | None:
    try:
        return read_scatter(nest)
    except Unsupported:
        return None


def _updates_of(nest: ir.Stmt) -> list[Update]:
    try:
        return read_updates(nest)
    except Unsupported:
        return []


def _are_coupled(updates: list[Update]) -> bool:
    stored = {update.buffer for update in updates}
    return any(ir.variables(each.value) & stored - {each.buffer} for each in updates)
