"""A scatter or a sort, with the stages before it that its kernels can take in."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from tvm import tirx

from autosched.analysis.program import Program
from autosched.analysis.scatters import Scatter, inlined, read_scatters
from autosched.analysis.stage import Stage, read_stage
from autosched.tir import ir
from autosched.tir.sorts import Sort, read_sort

_MOST_COUNTED = 1 << 30
"""Elements or iterations, so that a kernel can round a count up in 32 bits."""


class Indexed(NamedTuple):
    """What some nests compute. It has a sort, or else scatters."""

    sort: Sort | None
    scatters: list[Scatter]
    """With the fills among them, in order."""
    definitions: dict[ir.Buffer, ir.Stmt]
    """Of the buffers that never exist. The scatters have them inlined."""

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        """Of the sort's source."""
        assert self.sort is not None
        return inlined([tirx.BufferLoad(self.sort.source, list(indices))], self.definitions)[0]


class IndexedGroup(NamedTuple):
    stages: list[Stage]
    """The scatter or the sort comes last."""
    hidden: list[ir.Buffer]
    indexed: Indexed


def read_indexed(nests: Sequence[ir.Stmt], hidden: Collection[ir.Buffer]) -> Indexed | None:
    definitions, scatters = {}, []
    for nest in nests[:-1]:
        if (stage := read_stage(nest)).store.buffer in set(hidden):
            definitions[stage.store.buffer] = stage.store
        else:
            scatters += read_scatters(nest)
    if sort := read_sort(nests[-1]):
        return Indexed(sort, [], definitions)
    own = read_scatters(nests[-1])
    scatters = [each.inlining(definitions) for each in (*scatters, *own)]
    # A lone store that cannot collide has only independent loops, which any rule can share out.
    is_needed = any(not x.is_fill and (x.colliding or len(own) > 1) for x in own)
    return Indexed(None, scatters, definitions) if is_needed else None


def find_indexed(program: Program, stage: Stage, free: Collection[Stage]) -> IndexedGroup | None:
    """The group that ends with this stage, and takes in as many of the `free` ones as it can."""
    is_plain = not (stage.irregular or stage.reduces)
    if is_plain or stage.guarded or not group_of(program, [stage]):
        return None
    earlier = {each for buffer in stage.reads | stage.writes for each in program.writers[buffer]}
    taken = (x for x in earlier if x in free and can_take_in(program, stage, x))
    return group_of(program, [*sorted(taken, key=program.position.__getitem__), stage])


def group_of(program: Program, stages: list[Stage]) -> IndexedGroup | None:
    last = stages[-1]
    hidden = [x.store.buffer for x in stages[:-1] if x.store.buffer not in last.writes]
    if not (found := read_indexed([program.nests[program.position[x]] for x in stages], hidden)):
        return None
    counts = [prod(ir.shape_of(buffer)) for x in stages for buffer in x.reads | x.writes]
    counts += [each.iterations for each in found.scatters]
    is_countable = all(0 < count <= _MOST_COUNTED for count in counts)
    return IndexedGroup(stages, hidden, found) if is_countable else None


def can_take_in(program: Program, stage: Stage, earlier: Stage) -> bool:
    """Whether that is a map which only `stage` reads, or which gives its result a start."""
    first, last = program.position[earlier], program.position[stage]
    if first >= last or earlier.irregular or earlier.reduces or earlier.in_place:
        return False
    buffer = earlier.store.buffer
    if buffer not in stage.writes:
        is_own = program.readers[buffer] == [stage] and not program.is_argument(buffer)
        return is_own and program.is_definition(earlier)
    users = (*program.readers[buffer], *program.writers[buffer])
    return (
        not any(first < program.position[each] < last for each in users)
        and all(program.settled_before(source, earlier) for source in earlier.reads)
        and bool(read_scatters(program.nests[first]))
        and read_sort(program.nests[last]) is None
    )
