"""What a user says of a function's symbolic sizes, and the sizes at which to tune and time it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import log, prod
from numbers import Integral
from typing import Any, NamedTuple

from tvm import tirx

from autosched.analysis.sizes import size_variables, sizes_of, specialise
from autosched.errors import ArgumentError, WorkloadError
from autosched.runtime.binary import Box
from autosched.tir import ir

ShapesLike = Mapping[str, int | range | Sequence[int]] | None
Sizes = dict[str, int]

_MOST_CELLS = 128
_FINEST_STEP = 64
"""Few tiles are smaller, so a kernel's time changes little between its multiples."""
_ALIGNED = 16
_SMALL = 96
"""Sizes well below this want the same schedule."""


class ShapesOfEach(NamedTuple):
    """For a model's list of kernels, whose sizes have ranges of their own."""

    listed: Sequence[ShapesLike]


class Hint(NamedTuple):
    least: int
    most: int
    likely: tuple[int, ...] = ()


class Cell(NamedTuple):
    """Sizes that get one schedule, and those among them at which candidates are timed."""

    box: Box
    at: Sizes
    """The largest."""
    ragged: Sizes
    """Smaller ones, aligned alike, at which the last tiles are mostly empty."""


def read_shapes(func: tirx.PrimFunc, shapes: ShapesLike) -> dict[str, Hint]:
    """In the order of the function's sizes, each of which must have one."""
    given = read_hints(names := sizes_of(func), shapes, "function")
    for name, var in size_variables(func).items():
        if name not in given:
            buffers = (each for each in func.params if tirx.is_buffer_var(each))
            owner = next((x.name for x in buffers if var in ir.variables(list(x.shape))), None)
            raise WorkloadError(
                f"{f'Buffer {owner}' if owner else 'The function'} has the symbolic size {name}. "
                f'Give its range, as in shapes={{"{name}": (1, 4096)}}, or a list of likely values.'
            )
    hints = {name: given[name] for name in names}
    if hints:
        specialise(func, {name: hint.most for name, hint in hints.items()})
    return hints


def read_hints(names: Sequence[str], shapes: ShapesLike, owner: str) -> dict[str, Hint]:
    shapes = {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise ArgumentError(f'shapes must be like {{"m": (1, 4096)}}, not {shapes!r}.')
    if unknown := [name for name in shapes if name not in names]:
        has = f"its symbolic sizes are {', '.join(names)}" if names else "its sizes are all numbers"
        raise ArgumentError(
            f"shapes has {unknown[0]!r}, but the {owner} has none so called: {has}."
        )
    return {name: _hint(name, given) for name, given in shapes.items()}


def _hint(name: str, given: Any) -> Hint:
    is_range = isinstance(given, tuple) or (isinstance(given, range) and given.step == 1)
    if isinstance(given, range) and is_range:
        given = given.start, given.stop - 1
    values = list(given) if isinstance(given, tuple | list | range) else [given]
    are_sizes = all(
        isinstance(x, Integral) and not isinstance(x, bool) and int(x) > 0 for x in values
    )
    if not (values and are_sizes) or (is_range and (len(values) != 2 or values[0] > values[1])):
        raise ArgumentError(
            f"The size {name} needs a range (least, most) or a list of likely values, in whole "
            f"numbers from 1 up, not {given!r}."
        )
    ordered = tuple(sorted(set(map(int, values))))
    return Hint(ordered[0], ordered[-1], () if is_range else ordered)


def cells_of(func: tirx.PrimFunc, hints: Mapping[str, Hint]) -> list[Cell]:
    """They cover the ranges. Where a size decides the alignment of rows, they cover them again
    with odd sizes, for the calls that the first ones' schedules cannot serve."""
    last = [x.shape[-1] for x in func.params if tirx.is_buffer_var(x) and len(x.shape) > 1]
    inner = {var.name for var in ir.variables(last) if not hints[var.name].likely}
    for in_octave in (16, 8, 4, 2, 1, 1 / 2, 1 / 3, 1 / 5, 1 / 64):
        spans = [list(_spans(hint, in_octave)) for hint in hints.values()]
        if prod(map(len, spans)) * (1 + bool(inner)) <= _MOST_CELLS:
            break
    boxes = [dict(zip(hints, each, strict=True)) for each in product(*spans)]

    def cell(box: Box, step: int, offset: int) -> Cell:
        rounded = {x: high - (high - offset) % step for x, (_, high) in box.items() if x in inner}
        at = {x: rounded[x] if rounded.get(x, 0) >= low else high for x, (low, high) in box.items()}
        steps = {x: step if x in inner else 2 for x in box}
        back = {x: (at[x] - box[x][0]) * 3 // 4 // steps[x] * steps[x] for x in box}
        return Cell(box, at, {x: at[x] - back[x] * (not hints[x].likely) for x in box})

    aligned, odd = ([cell(box, *how) for box in boxes] for how in ((_ALIGNED, 0), (2, 1)))
    seen = [each.at for each in aligned]
    cells = aligned + [each for each in odd if each.at not in seen]
    return [
        each if _is_possible(func, each.ragged) else each._replace(ragged=each.at)
        for each in cells
        if _is_possible(func, each.at)
    ]


def _spans(hint: Hint, in_octave: float) -> Iterator[tuple[int, int]]:
    ends = _thinned(hint.likely, in_octave) if hint.likely else _round_sizes(hint, in_octave)
    ends = sorted({*ends, hint.most})
    return zip([hint.least, *(end + 1 for end in ends)], ends, strict=False)


def _thinned(likely: Sequence[int], in_octave: float) -> list[int]:
    """At most about as many as a range of eight octaves would have."""
    most = 8 * in_octave
    return list(likely if len(likely) <= most + 4 else likely[:: -round(len(likely) / (most + 1))])


def _round_sizes(hint: Hint, in_octave: float) -> list[int]:
    sizes = [8]
    while (last := sizes[-1]) < hint.most:
        octave = 1 << last.bit_length() - 1
        if in_octave >= 1:
            sizes.append(last + max(min(octave, _FINEST_STEP), octave // int(in_octave)))
        else:
            sizes.append(last << round(1 / in_octave))
    return [size for size in sizes if hint.least <= size < hint.most]


def _is_possible(func: tirx.PrimFunc, at: Sizes) -> bool:
    try:
        specialise(func, at)
    except ArgumentError:
        return False
    return True


def distance(one: Mapping[str, int], other: Mapping[str, int]) -> float:
    scale = sum(abs(log((one[x] + _SMALL) / (other[x] + _SMALL))) for x in one)
    return scale + any(one[x] % 2 != other[x] % 2 and min(one[x], other[x]) > _ALIGNED for x in one)


def anchors_of(cells: Sequence[Cell], count: int) -> list[Sizes]:
    """The sizes at which to search: the largest, and then each as far as can be from the rest."""
    left = [cell.at for cell in cells]
    anchors = [max(left, key=lambda at: prod(at.values()))]
    while len(anchors) < count and (left := [at for at in left if at not in anchors]):
        anchors.append(max(left, key=lambda at: min(distance(at, each) for each in anchors)))
    return anchors


def table_of(cells: Sequence[Cell], chosen: Sequence[int | None]) -> list[list[Any]]:
    """Rows of a box and a variant's number. Neighbours along the last size share a row."""
    rows: list[list[Any]] = []
    for cell, number in zip(cells, chosen, strict=True):
        box = {name: list(ends) for name, ends in cell.box.items()}
        *others, last = box
        if rows and rows[-1][1] == number:
            before = rows[-1][0]
            if before[last][1] + 1 == box[last][0] and all(before[x] == box[x] for x in others):
                before[last][1] = box[last][1]
                continue
        rows += [[box, number]] * (number is not None)
    return rows
