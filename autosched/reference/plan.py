"""What is settled about a function before any of the reference's code is written."""

from functools import cached_property
from math import prod
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx

from autosched.errors import WorkloadError
from autosched.reference.flow import decides_by_floats, foreign_calls
from autosched.reference.nests import Nest, fits_a_thread, nests_of
from autosched.reference.slices import Cut, find_cuts, held_shape
from autosched.reference.spreading import Spread
from autosched.tir import dtypes, ir

_MOST_ELEMENTS = 1 << 40


class Leeway(NamedTuple):
    """What a right kernel may do beyond what every one may."""

    tf32: bool = False
    flushes_bfloat16: bool = False
    """A CPU's matrix instructions read bfloat16 denormals as zero, and a GPU's reduce-add flushes
    the denormal sums that only such factors can give."""
    rounds_freely: bool = False
    """A user's reference need not round where the function does."""
    quick: bool = True
    """Whether it may use `quick_math`, as on a GPU."""


class Plan:
    def __init__(self, func: tirx.PrimFunc, leeway: Leeway, slice_elements: int) -> None:
        self.func, self.leeway, root = func, leeway, func.body.block
        self.nests = nests_of(func)
        self.written = {buffer for nest in self.nests for buffer in nest.written}
        self.has_doubts = bool(foreign_calls(root.body)) or decides_by_floats(root.body)
        """Whether an integer or a condition may be in doubt."""
        used = {var for nest in self.nests for var in nest.mentioned}
        self.intermediates = [buffer for buffer in root.alloc_buffers if buffer in used]
        self.cuts: list[Cut] = find_cuts(self.nests, set(self.intermediates), slice_elements)
        inner = [buffer for x in ir.find(root.body, s_tir.SBlock) for buffer in x.alloc_buffers]
        inner += [each.buffer for each in ir.find(root.body, tirx.AllocBuffer)]
        self.locals = set(filter(fits_a_thread, inner))
        self.intermediates += [buffer for buffer in inner if buffer not in self.locals]

    def copies_of(self, buffer: ir.Buffer) -> list[Spread]:
        """There is one in memory for each combination of their iterations."""
        spreads = (each for nest in self.nests for each in nest.spreads)
        return [each for each in spreads if buffer in each.repeated and buffer not in self.locals]

    def is_native(self, buffer: ir.Buffer) -> bool:
        """Whether it holds single values in their own dtype, rather than intervals."""
        is_exact = not (dtypes.is_float(ir.element_type(buffer)) or self.has_doubts)
        return is_exact or buffer not in self.written

    def shape_of(self, buffer: ir.Buffer) -> list[int]:
        """As it is held: a slice of it, or as much as its loops can ask for."""
        if all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
            return held_shape(buffer, self.cuts)
        analyzer = tvm.sym.Analyzer()
        for loop in ir.find(self.func.body, tirx.For):
            analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent), True)
        for axis in ir.find(self.func.body, tirx.IterVar):
            analyzer.bind(axis.var, axis.dom, True)
        shape = [int(analyzer.const_int_bound(extent).max_value) for extent in buffer.shape]
        if prod(shape) > _MOST_ELEMENTS:
            raise WorkloadError(f"Buffer {buffer.name} has no greatest size. Give it a constant.")
        return shape

    @cached_property
    def overwritten(self) -> set[ir.Buffer]:
        """The buffers of which every element is stored before any is read."""
        seen: set[ir.Buffer] = set()
        found = set()
        for nest in self.nests:
            found |= nest.overwritten - seen
            seen |= nest.mentioned
        return found

    @cached_property
    def after_sums(self) -> set[Nest]:
        """The nests that depend on an earlier sum of floats."""
        reached: set[ir.Buffer] = set()
        found = set()
        for nest in self.nests:
            found.update([nest] if nest.mentioned & reached else [])
            reached |= nest.written if nest in found or _sums(nest) else set()
        return found

    @cached_property
    def between_sums(self) -> set[Nest]:
        """Those that also feed one. A fused kernel shifts, scales and approximates their values."""
        needed: set[ir.Buffer] = set()
        found = set()
        for nest in reversed(self.nests):
            if _sums(nest) or nest.written & needed:
                found.add(nest)
                needed |= nest.mentioned
        return found & self.after_sums

    @cached_property
    def before_rounding(self) -> set[Nest]:
        """Those that feed a result of 16 bits or fewer, and so may use `quick_math`."""
        results = self.written.intersection(self.func.params)
        needed = {each for each in results if dtypes.is_small_float(ir.element_type(each))}
        found = set()
        for nest in reversed(self.nests):
            if nest.written & needed:
                found.add(nest)
                needed |= nest.mentioned
        return found

    @cached_property
    def longest(self) -> int:
        """The most inputs that one nest gathers into an element."""
        return max(nest.steps for nest in self.nests)


def _sums(nest: Nest) -> bool:
    return any(fold.is_float_sum for fold in nest.folds)
