"""How a sweep walks through memory: which of its axes fuse, and each access's stride along them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf, prod
from typing import NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from autosched.analysis.contraction import stride_along
from autosched.analysis.costs import count_operations
from autosched.analysis.folds import Commutative
from autosched.analysis.phases import stride_tests
from autosched.analysis.stage import Axis
from autosched.analysis.sweep import Member, Sweep
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_NEAR_BYTES = 32
"""Rows that start no further apart are read as one run."""


class Slide(NamedTuple):
    """How the columns of neighbouring rows overlap in one index, as a stencil's do."""

    taps: int = 1
    step: float = 1
    """Of the index, from one row to the next."""
    span: int = 1
    """Of the index, over the taps."""
    period: int = 1
    """By which the sum of the row and the tap is divided, as in a transposed convolution."""

    def share(self, rows: int) -> float:
        """Of so many rows' accesses, the part that is distinct and known to be so."""
        if rows % self.period:
            return 1
        return min(1, ceil((rows - 1) * self.step + self.span) / (rows * self.taps))


@dataclass(frozen=True)
class Stream:
    """One access. Its directions are the groups of rows, and then the columns."""

    size: int
    """Bytes an element."""
    bytes: int
    strides: tuple[float, ...]
    """0 along a direction that it ignores."""
    slides: tuple[Slide, ...]
    """For each group of rows."""
    stored: bool
    choices: int
    """The operations of its indices, if they choose among others, as those of phases do."""

    @cached_property
    def taps(self) -> tuple[int, ...]:
        return tuple(each.taps for each in self.slides)

    @cached_property
    def closest(self) -> int | None:
        """The direction in which it is dense, if there is one."""
        dense = (n for n, stride in enumerate(self.strides) if 0 < stride <= 2)
        return min(
            dense,
            key=lambda n: not (n < len(self.taps) and self.taps[n] > 1) and self.strides[n],
            default=None,
        )

    @cached_property
    def closest_rows(self) -> int | None:
        """The group of rows in which it is dense, if each row's columns count as one element."""
        if self.closest != len(self.slides):
            return self.closest
        near = (n for n, x in enumerate(self.strides[:-1]) if 0 < x * self.size <= _NEAR_BYTES)
        return min(near, key=self.strides.__getitem__, default=None)


class Walk:
    def __init__(self, sweep: Sweep, private: list[ir.Buffer], last: int = -1) -> None:
        """The `private` results never reach memory. One group of rows may be moved `last`."""
        self._private = private
        self.sweep, axes = sweep, sweep.axes
        stores = [store for member in sweep.members for store in member.stores]
        values = [
            [store.value for store in stores],
            [list(member.inits) for member in sweep.members],
        ]
        written = {store.buffer for store in stores}
        loads = {
            tvm_ffi.StructuralKey(x): x for x in ir.loads(values) if x.source not in written
        }.values()
        results = [tirx.BufferLoad(store.buffer, store.indices) for store in stores]
        self.rows = _fused_rows(sweep, [*results, *loads], values)
        self.rows += [self.rows.pop(last)] if self.rows else []
        self.columns = sorted(sweep.columns)
        if loads and all(isinstance(member.fold, Commutative) for member in sweep.reductions):
            largest = max(loads, key=lambda load: ir.bytes_of(load.source))
            self.columns.sort(key=lambda n: -stride_along(sweep.basis, largest, n))
        self.columns.sort(key=lambda n: n in sweep.inner and n + 1)
        self.extents = [prod(axes[n].extent for n in group) for group in self.rows]
        self.length = prod(axes[n].extent for n in self.columns)
        self.streams = [self._stream(load, False) for load in loads]
        self.streams += [self._stream(x, True) for x in results if x.source not in set(private)]
        self._counts: dict[tuple[bool, bool], int] = {}
        self.operations = [0, 0]
        """Roughly, for each row and for each of its columns."""
        for member in sweep.members:
            self.operations[sweep.is_wide(member)] += sum(
                count_operations(x.value) for x in member.stores
            )

    @cached_property
    def swapped(self) -> "Walk | None":
        """With its rows in the order of the largest input, if that is not the result's."""
        inputs = (stream for stream in self.streams if not stream.stored)
        main = max(inputs, key=lambda stream: stream.bytes, default=None)
        if main is None or main.closest is None or main.closest >= len(self.rows) - 1:
            return None
        return Walk(self.sweep, self._private, main.closest)

    @cached_property
    def transposed(self) -> list[Stream]:
        """The accesses that are dense along another group of rows than the result is. A window's
        smaller inputs do not count, since they stay in the cache."""
        last = len(self.rows) - 1
        most = max((x.bytes for x in self.streams if not x.stored), default=0)
        large = (x for x in self.streams if self.length == 1 or x.bytes >= most)
        return [x for x in large if x.closest_rows not in (None, last) and x.strides[last]]

    @cached_property
    def periods(self) -> list[int]:
        """For each group of rows: one tap in so many is not zero, and the others are skipped."""
        if not any(stride_tests(member.stores) for member in self.sweep.reductions):
            return [1] * len(self.rows)
        return [max(x.slides[n].period for x in self.streams) for n in range(len(self.rows))]

    @cached_property
    def passes(self) -> int:
        """How often a row is walked."""
        return max(self._passes.values(), default=0) + 1

    @cached_property
    def _passes(self) -> dict[Member, int]:
        """Of each member that runs over the columns."""
        ready: dict[ir.Buffer, int] = {}
        found: dict[Member, int] = {}
        for member in self.sweep.members:
            level = max((ready.get(buffer, 0) for buffer in member.stage.reads), default=0)
            ready |= dict.fromkeys(member.stage.writes, level + (member in self.sweep.reductions))
            found |= {member: level} if self.sweep.is_wide(member) else {}
        return found

    def element_operations(self, quick: bool, is_held: bool) -> int:
        """Unless a row is held in registers, each pass evaluates the maps that it needs again."""
        if (quick, is_held) not in self._counts:
            groups = [list(self._passes) or list(self.sweep.members)]
            if self._passes and not is_held:
                groups = [self._needed_in(n) for n in range(self.passes)]
            values = ([x.value for member in group for x in member.stores] for group in groups)
            self._counts[quick, is_held] = sum(count_operations(each, quick) for each in values)
        return self._counts[quick, is_held]

    def _needed_in(self, number: int) -> list[Member]:
        needed = [member for member, n in self._passes.items() if n == number]
        for member, n in reversed(self._passes.items()):
            is_read = any(member.stage.writes & each.stage.reads for each in needed)
            needed += [member] * (n < number and is_read and not member.stage.reduces)
        return needed

    def _stream(self, access: TensorLoad, stored: bool) -> Stream:
        stage, seen = self.sweep.basis, [ir.variables(x) for x in access.indices]

        def uses(positions: list[int], variables: set[Var]) -> list[int]:
            return [n for n in positions if stage.axes[n].var in variables]

        strides = []
        for group in (*self.rows, self.columns):
            used = uses(group, set().union(*seen))
            strides.append(stride_along(stage, access, used[-1]) if used else 0)
        slides = []
        for group, stride in zip(self.rows, strides, strict=False):
            each = (
                _slide(index, stage.axes, uses(group, x)[-1], uses(self.columns, x))
                for index, x in zip(access.indices, seen, strict=True)
                if stride != inf and uses(group, x) and uses(self.columns, x)
            )
            slides.append(max(each, default=Slide()))
        size, indices = dtypes.size(ir.dtype_of(access)), list(access.indices)
        chooses = any(map(ir.choice_parts, ir.find(indices, (tirx.Select, Call))))
        choices = count_operations(indices) if chooses else 0
        reach = ir.bytes_of(access.source)
        if ir.loads(indices):
            reach = min(sampled(reach), sampled(stage.iterations) * size)
        return Stream(size, reach, tuple(strides), tuple(slides), stored, choices)


def _slide(index: ir.Expr, axes: Sequence[Axis], row: int, columns: list[int]) -> Slide:
    origin, analyzer = {axis.var: 0 for axis in axes}, ir.analyzer_over({})

    def distance(moved: Sequence[int]) -> int:
        ends = {axes[n].var: sampled(axes[n].extent) - 1 for n in moved}
        gap = ir.substitute(index, origin | ends) - ir.substitute(index, origin)
        return abs(sampled(ir.as_extent(analyzer.simplify(gap)) or 0))

    own, taps = axes[row], {axes[n].var for n in columns}
    periods = [
        int(x.b)
        for x in ir.find(index, tirx.FloorDiv)
        if isinstance(x.b, tirx.IntImm) and own.var in (used := ir.variables(x.a)) and used & taps
    ]
    count, step = prod(axes[n].extent for n in columns), distance([row]) / sampled(own.extent)
    return Slide(count, step, distance(columns) + 1, max(periods, default=1))


def _fused_rows(sweep: Sweep, accesses: list[TensorLoad], values: list[ir.Expr]) -> list[list[int]]:
    """In the order of the largest result, with neighbours fused if every access has them so."""
    stage = sweep.basis
    widest = max(reversed(accesses[: len(sweep.members)]), key=lambda x: len(x.indices))
    digits = (var for index in widest.indices for var in ir.find(index, Var))
    order = dict.fromkeys(n for n in map(stage.position_of, digits) if n in sweep.rows)
    computed = ir.variables(ir.rewrite(values, TensorLoad, _without_plain_indices))

    def adjacent(outer: int, inner: int, access: TensorLoad) -> bool:
        dimensions = zip(
            map(stage.position_of, access.indices), ir.shape_of(access.source), strict=True
        )
        places = [(n, size) for n, size in dimensions if size > 1]
        found = [k for k, (n, _) in enumerate(places) if n in (outer, inner)]
        whole = [(outer, stage.axes[outer].extent), (inner, stage.axes[inner].extent)]
        return not found or (len(found) == 2 and places[found[0] : found[0] + 2] == whole)

    groups: list[list[int]] = []
    for n in order:
        pair = [groups[-1][-1], n] if groups else []
        plain = bool(pair) and not any(stage.axes[each].var in computed for each in pair)
        if plain and all(adjacent(pair[0], n, access) for access in accesses):
            groups[-1].append(n)
        else:
            groups.append([n])
    return groups


def _without_plain_indices(load: TensorLoad) -> ir.Expr:
    return tirx.BufferLoad(load.source, [0 if isinstance(x, Var) else x for x in load.indices])
