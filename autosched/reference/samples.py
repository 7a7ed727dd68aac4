"""Choosing the slices to evaluate, when all of them would take too long."""

from collections.abc import Iterator, Mapping, Set

import numpy as np

from autosched.reference.estimates import Array

Slice = list[Array]
"""For each cut axis, the positions along it."""


def choose_slices(
    live: Array, size: int, most: int, notable: Mapping[int, Set[int]], rng: np.random.Generator
) -> list[Slice]:
    """`live` says, over the cut axes, where anything is stored. A slice is `size` rows of the last
    axis in one cell of the others. If `most` slices cannot hold all the rows, the edges and the
    `notable` positions of each axis come first."""
    lengths = live.sum(-1).reshape(-1)
    cells, rows_each = np.flatnonzero(lengths), live.shape[-1]
    if (-(-lengths // size)).sum() > most:
        edges = list(dict.fromkeys(_edges(lengths, live.shape[:-1], notable)))
        rest = _spread(np.setdiff1d(cells, edges), live.shape[:-1], rng)
        cells = np.array([*edges, *rest[: max(0, most - len(edges))]])
        rows_each = size * max(1, most // len(cells))
    slices = []
    for cell in cells:
        at = np.unravel_index(cell, live.shape[:-1]) if live.ndim > 1 else ()
        rows = _some_of(np.flatnonzero(live[at]), rows_each, rng)
        rows = np.union1d(rows, list(notable.get(live.ndim - 1, ()))).astype("int64")
        for start in range(0, len(rows), size):
            # A short slice is filled up with repeats.
            slices.append([*(np.array([n]) for n in at), np.resize(rows[start:][:size], size)])
    return slices


def _edges(
    lengths: Array, shape: tuple[int, ...], notable: Mapping[int, Set[int]]
) -> Iterator[int]:
    cells = np.flatnonzero(lengths)
    yield from (cells[0], cells[-1], lengths.argmax(), cells[lengths[cells].argmin()])
    # What is wrongly stored for an empty segment lands in the next one.
    yield from cells[1:][np.diff(cells) > 1][:1]
    for axis, positions in enumerate(np.unravel_index(cells, shape) if shape else ()):
        for position in (positions.min(), positions.max(), *notable.get(axis, ())):
            yield from cells[positions == position][:1]


def _spread(cells: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Shuffled, with each position of the first axis once before any comes again."""
    if not len(cells):
        return cells
    cells = rng.permutation(cells)
    first: Array = np.unravel_index(cells, shape)[0]
    order = np.argsort(first, kind="stable")
    repeats = np.empty(len(cells), "int64")
    repeats[order] = np.arange(len(cells)) - np.searchsorted(first[order], first[order])
    return cells[np.argsort(repeats, kind="stable")]


def _some_of(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Both ends, and one from each of many equal stretches between, so that no tile is missed."""
    if len(rows) <= count:
        return rows
    ends = max(1, count // 16)
    between = np.linspace(ends, len(rows) - ends, max(0, count - 2 * ends) + 1).astype("int64")
    return np.concatenate(
        [rows[:ends], rows[rng.integers(between[:-1], between[1:])], rows[-ends:]]
    )
