"""Cutting a function with large intermediates into slices, so that those never exist whole."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import product
from math import prod

from tvm.ir import Var

from autosched.reference.nests import Nest
from autosched.tir import ir

Dimension = tuple[ir.Buffer, int]


@dataclass(frozen=True, eq=False)
class Cut:
    """An axis that runs through the stages, along which no element depends on another."""

    loops: frozenset[Var]
    dimensions: frozenset[Dimension]
    """Of the intermediates, which hold only a slice of it."""
    extent: int
    size: int

    @property
    def starts(self) -> list[int]:
        """The last slice overlaps the one before, so that all are of one size."""
        return [min(at, self.extent - self.size) for at in range(0, self.extent, self.size)]


def find_cuts(nests: Sequence[Nest], intermediates: Set[ir.Buffer], most: int) -> list[Cut]:
    """From the outermost, as many as bring each intermediate down to `most` elements."""
    if not _can_be_repeated(nests, intermediates):
        return []
    cuts: list[Cut] = []
    axes = _axes(nests)
    for buffer in sorted(intermediates, key=lambda each: (-prod(ir.shape_of(each)), each.name)):
        for number, extent in enumerate(ir.shape_of(buffer)):
            elements, members = prod(held_shape(buffer, cuts)), axes.get((buffer, number))
            if elements > most and members and all(members.isdisjoint(x.loops) for x in cuts):
                loops = frozenset(each for each in members if isinstance(each, Var))
                held = frozenset(x for x in members - loops if x[0] in intermediates)
                cuts.append(Cut(loops, held, extent, max(1, most // (elements // extent))))
    return cuts


def runs_of(nests: Sequence[Nest], cuts: Sequence[Cut]) -> Iterator[tuple[int, dict[Cut, int]]]:
    """Each nest's number, and where the slices start. It runs on a slice once, and again only for a
    reader, so chains that are cut apart add their work and do not multiply it."""
    own = [[n for n, cut in enumerate(cuts) if cut.loops & nest.extents.keys()] for nest in nests]
    readers = [
        {n for n, later in enumerate(nests) if n > number and nest.written & later.mentioned}
        for number, nest in enumerate(nests)
    ]
    seen, held = set[tuple[int, ...]](), dict[int, tuple[int, ...]]()
    for starts in product(*(cut.starts for cut in cuts)):
        due: list[int] = []
        for number in reversed(range(len(nests))):
            window = number, *(starts[n] for n in own[number])
            is_needed = window not in seen or not readers[number].isdisjoint(due)
            if is_needed and held.get(number) != window:
                seen.add(window)
                held[number] = window
                due.append(number)
        yield from ((number, dict(zip(cuts, starts, strict=True))) for number in reversed(due))


def held_shape(buffer: ir.Buffer, cuts: Sequence[Cut]) -> list[int]:
    sizes = {dimension: cut.size for cut in cuts for dimension in cut.dimensions}
    return [sizes.get((buffer, n), extent) for n, extent in enumerate(ir.shape_of(buffer))]


def _can_be_repeated(nests: Sequence[Nest], intermediates: Set[ir.Buffer]) -> bool:
    """Whether each buffer has one writer, which comes first and needs nothing that it held."""
    seen: set[Var] = set()
    for nest in nests:
        in_part = nest.written - nest.overwritten
        if nest.sort or nest.written & seen or in_part & intermediates:
            return False
        if in_part & {load.source for load in ir.loads(nest.statement)}:
            return False
        seen |= nest.mentioned
    return True


def _axes(nests: Sequence[Nest]) -> dict[Dimension, frozenset[Var | Dimension]]:
    """For each dimension that can be cut, all the loops and dimensions that go with it."""
    joined: dict[Var | Dimension, frozenset[Var | Dimension]] = {}
    tangled: set[Var | Dimension] = set()
    shared = {x for nest in nests for x in nest.written if sum(x in y.mentioned for y in nests) > 1}
    for nest in nests:
        # Loops that only store may be cut whether or not their stores collide.
        tangled.update(nest.extents.keys() - nest.parallel if nest.overwritten else ())
        for buffer, indices in (each for each in nest.accesses if each[0] in shared):
            if buffer in nest.written - nest.overwritten:
                return {}
            for number, index in enumerate(indices):
                dimension = buffer, number
                if nest.extents.get(index) == ir.shape_of(buffer)[number]:
                    both = joined.get(index, {index}) | joined.get(dimension, {dimension})
                    joined |= dict.fromkeys(both, frozenset(both))
                else:
                    tangled.add(dimension)
    return {
        dimension: members
        for dimension, members in joined.items()
        if isinstance(dimension, tuple)
        and members.isdisjoint(tangled)
        and all(len(members & nest.extents.keys()) <= 1 for nest in nests)
    }
