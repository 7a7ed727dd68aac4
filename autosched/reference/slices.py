"""Cutting a function with large intermediates into slices that do not depend on each other."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from math import prod

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched import ir
from autosched.reference.loops import Update, require

LARGE_ELEMENTS = 1 << 22
"""An intermediate is large from this size, if it is also twice that of any argument."""
SLICE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Cut:
    """One axis that runs through the stages, along which no element depends on another."""

    loops: frozenset[Var]
    extent: int
    size: int
    """How many of its positions a slice has."""
    positions: ir.Buffer
    """Which they are."""


@dataclass(frozen=True)
class Slicing:
    cuts: list[Cut]
    """From the outermost. Only the last has a size above 1."""
    updates: list[Update]
    """The stages of one slice."""
    elements: int
    """In the largest array that a slice needs."""


def slicing_of(updates: list[Update], outputs: Set[ir.Buffer], largest_argument: int) -> Slicing:
    """Each update stores to a buffer of its own. Raises Unsupported if there is nothing to gain."""
    least = max(LARGE_ELEMENTS, 2 * largest_argument)
    large = [u for u in updates if u.buffer not in outputs and _elements(u) >= least]
    require(bool(large))
    needed = [*large, *(update for update in updates if update.buffer in outputs)]
    largest = max(large, key=_elements)
    joined, tangled = _join_loops(updates)
    axes = [
        (joined[var], largest.extents[var])
        for var in largest.spatial
        if not joined[var] & tangled
        and all(len(joined[var] & update.extents.keys()) <= 1 for update in updates)
        and all(joined[var] & update.extents.keys() for update in needed)
    ]
    require(bool(axes))
    # Slices that are smaller than what each of them must read again would save nothing.
    shared = _largest_shared(updates, {var for loops, _ in axes for var in loops})
    wanted, elements, cuts = max(SLICE_ELEMENTS, shared), _elements(largest), []
    for loops, extent in axes:
        elements //= extent
        size = min(extent, max(1, wanted // elements))
        cuts.append(Cut(loops, extent, size, ir.new_buffer("positions", [size], "int64")))
        if elements <= wanted:
            break
    return Slicing(cuts, _cut_down(updates, cuts), max(elements * cuts[-1].size, shared))


def _elements(update: Update) -> int:
    return prod(ir.shape_of(update.buffer))


def _join_loops(updates: list[Update]) -> tuple[dict[Var, frozenset[Var]], set[Var]]:
    """For each loop, all that run along the same axis of some stored buffer. Also the loops along
    which elements are combined, or read from elsewhere."""
    joined = {var: frozenset([var]) for update in updates for var in update.extents}
    tangled = {var for update in updates for var in update.reduced}
    producers = {update.buffer: update for update in updates}
    for update in updates:
        for load in ir.loads(update.expressions):
            if (producer := producers.get(load.source)) is None:
                continue
            for var, index in zip(_loops_by_axis(producer), load.indices, strict=True):
                if var is None:
                    continue
                if isinstance(index, Var) and update.extents.get(index) == producer.extents[var]:
                    both = joined[var] | joined[index]
                    joined |= dict.fromkeys(both, both)
                else:
                    tangled.add(var)
    return joined, tangled


def _loops_by_axis(update: Update) -> list[Var | None]:
    loops = iter(var for var in update.spatial if update.extents[var] > 1)
    return [next(loops) if extent > 1 else None for extent in ir.shape_of(update.buffer)]


def _largest_shared(updates: list[Update], cut: Set[Var]) -> int:
    """The most elements that a load reads at one position of the cut axes."""
    sizes = [1]
    for update in updates:
        for load in ir.loads(update.expressions):
            loops = ir.variables(list(load.indices)) - cut
            sizes.append(prod(update.extents.get(var, 1) for var in loops))
    return max(sizes)


def _cut_down(updates: list[Update], cuts: Sequence[Cut]) -> list[Update]:
    """Stored buffers shrink to a slice. Everything else sees the loops' true positions."""
    cut_of = {var: cut for cut in cuts for var in cut.loops}
    local = {var: Var(var.name, ir.dtype_of(var)) for var in cut_of}
    true = {var: tirx.BufferLoad(cut.positions, [local[var]]) for var, cut in cut_of.items()}
    pieces = {}
    for update in updates:
        loops = _loops_by_axis(update)
        extents = zip(loops, ir.shape_of(update.buffer), strict=True)
        shape = [cut_of[var].size if var in cut_of else n for var, n in extents]
        piece = ir.new_buffer(update.buffer.name, shape, ir.element_type(update.buffer))
        pieces[update.buffer] = piece, loops

    def from_piece(load: TensorLoad) -> TensorLoad:
        if load.source not in pieces:
            return load
        piece, loops = pieces[load.source]
        indices = zip(loops, load.indices, strict=True)
        return tirx.BufferLoad(piece, [local[at] if var in cut_of else at for var, at in indices])

    def within(expr: ir.Expr) -> ir.Expr:
        return ir.substitute(ir.rewrite(expr, TensorLoad, from_piece), true)

    return [
        Update(
            pieces[update.buffer][0],
            within(update.value),
            None if update.init is None else within(update.init),
            {
                local.get(var, var): cut_of[var].size if var in cut_of else extent
                for var, extent in update.extents.items()
            },
            [local.get(var, var) for var in update.spatial],
        )
        for update in updates
    ]
