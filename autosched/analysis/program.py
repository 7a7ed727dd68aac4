"""A function as a list of stages, and the dataflow between them."""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property
from math import prod

from tvm import tirx
from tvm.ir import Var

from autosched.analysis.carrying import read_recurrence
from autosched.analysis.contraction import (
    Contraction,
    find_contraction,
    find_factors,
)
from autosched.analysis.recurrence import Recurrence
from autosched.analysis.scan import is_scan
from autosched.analysis.sizes import is_sampled
from autosched.analysis.stage import Stage, read_stage
from autosched.tir import dtypes, ir

_LOOKAHEAD = 32


class Program:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.func = func
        self.nests = ir.top_level_nests(func.body.block.body)
        self.stages = [read_stage(nest) for nest in self.nests]
        self.position = {stage: n for n, stage in enumerate(self.stages)}
        self.readers: dict[ir.Buffer, list[Stage]] = defaultdict(list)
        self.writers: dict[ir.Buffer, list[Stage]] = defaultdict(list)
        for stage in self.stages:
            for buffer in stage.reads:
                self.readers[buffer].append(stage)
            for buffer in stage.writes:
                self.writers[buffer].append(stage)
        self._arguments, self._by_name = set(func.params), {s.name: s for s in self.stages}
        self._contractions: dict[Stage, Contraction | None] = {}
        self._recurrences: dict[Stage, Recurrence | None] = {}

    def stage(self, name: str) -> Stage:
        return self._by_name[name]

    def contraction(self, stage: Stage) -> Contraction | None:
        if stage not in self._contractions:
            self._contractions[stage] = find_contraction(stage)
        return self._contractions[stage]

    def recurrence(self, stage: Stage) -> Recurrence | None:
        """Of an irregular stage, if one of its loops carries state."""
        if stage.stores or not stage.name:
            return None
        if stage not in self._recurrences:
            self._recurrences[stage] = read_recurrence(
                self.nests[self.position[stage]], lambda x: self.is_seen_outside(x, [stage])
            )
        return self._recurrences[stage]

    def following(self, stage: Stage) -> list[Stage]:
        """The stages near enough to be fused with it. Looking no further keeps analysis linear."""
        first = self.position[stage] + 1
        return self.stages[first : first + _LOOKAHEAD]

    def is_fixed(self, stage: Stage, positions: Iterable[int]) -> bool:
        """Whether none of these axes has its extent from a sample of symbolic sizes."""
        return not any(is_sampled(self.func, stage.name, stage.axes[n].var) for n in positions)

    def is_argument(self, buffer: ir.Buffer) -> bool:
        return buffer in self._arguments

    def is_seen_outside(self, buffer: ir.Buffer, stages: Container[Stage]) -> bool:
        """Whether it must be in memory, if these stages are one kernel."""
        users = (*self.readers[buffer], *self.writers[buffer])
        return self.is_argument(buffer) or any(each not in stages for each in users)

    def bytes_touched(self, stage: Stage, buffer: ir.Buffer) -> int:
        """At most. Lookups may reach just a few rows of a table, or of a cache."""
        nest, whole = self.nests[self.position[stage]], ir.bytes_of(buffer)
        accesses = [x for x in ir.loads(nest) if x.source.same_as(buffer)]
        accesses += (x for x in ir.find(nest, tirx.BufferStore) if x.buffer.same_as(buffer))
        extents = [ir.as_extent(each.extent) for each in ir.find(nest, tirx.For)]
        if None in extents or not (accesses and all(ir.loads(list(x.indices)) for x in accesses)):
            return whole
        return min(whole, len(accesses) * prod(extents) * dtypes.size(ir.element_type(buffer)))

    def ends_in_small_floats(self, stages: Iterable[Stage]) -> bool:
        """Whether every argument that depends on these stages holds floats of 16 bits or fewer."""
        reached = list(stages)
        for stage in reached:
            readers = {x for buffer in stage.writes for x in self.readers[buffer]}
            reached += readers.difference(reached)
        results = (x for stage in reached for x in stage.writes if self.is_argument(x))
        return all(dtypes.is_small_float(ir.element_type(each)) for each in results)

    def settled_before(self, buffer: ir.Buffer, stage: Stage) -> bool:
        """Whether nothing writes to a buffer from `stage` on."""
        return all(self.position[each] < self.position[stage] for each in self.writers[buffer])

    def is_definition(self, stage: Stage) -> bool:
        """Whether its expression can stand for any later load of its buffer."""
        if stage.irregular or stage.reduces or stage.in_place:
            return False
        buffer, indices = stage.store.buffer, stage.store.indices
        extents = {axis.var: axis.extent for axis in stage.axes}
        return (
            self.writers[buffer] == [stage]
            and all(isinstance(index, Var) for index in indices)
            and len(set(indices)) == len(indices) == len(extents)
            and tuple(extents[index] for index in indices) == ir.shape_of(buffer)
            and all(self.settled_before(source, stage) for source in stage.reads)
        )

    def can_inline(self, stage: Stage) -> bool:
        if not self.is_definition(stage) or self.is_argument(buffer := stage.store.buffer):
            return False
        consumers = self.readers[buffer]
        return bool(consumers) and all(
            (x.stores or is_scan(self.recurrence(x))) and self.settled_before(buffer, x)
            for x in consumers
        )

    @cached_property
    def flops(self) -> int:
        """Operations in the contractions."""
        return sum(2 * stage.iterations for stage in self.stages if find_factors(stage))


def pair_axes(
    loaded: list[ir.Expr], stored: list[ir.Expr], extent: dict[Var, int], axes: dict[Var, ir.Expr]
) -> bool:
    """Extend `axes` so that a load reads the very element that was just stored."""

    def fixed(index: ir.Expr) -> int | None:
        if isinstance(index, int | tirx.IntImm):
            return int(index)
        return 0 if isinstance(index, Var) and extent.get(index) == 1 else None

    for mine, theirs in zip(loaded, stored, strict=True):
        if fixed(mine) is not None or fixed(theirs) is not None:
            if fixed(mine) != fixed(theirs):
                return False
        elif not (
            isinstance(mine, Var)
            and extent[mine] == extent[theirs]
            and theirs.same_as(axes.setdefault(mine, theirs))
        ):
            return False
    return True
