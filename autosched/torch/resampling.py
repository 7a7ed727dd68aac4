"""Interpolations and irregular poolings, as lookups at indices that are integer arithmetic.

Each gives NotImplemented where there is a better definition.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional as F

from autosched.torch.nodes import sides_of

_ATEN = torch.ops.aten


def nearest(op: Any, x: Tensor, size: Sequence[int], *scales: float | None) -> Any:
    """PyTorch's indices are products of floats, which no rule could see through."""
    given = x.shape[2:]
    if not _is_plain_ratio(given, size, scales) or not all(map(_floors_agree, given, size)):
        return decomposition_table[op](x, size, *scales)
    for axis, (old, new) in enumerate(zip(given, size, strict=True), 2):
        x = _picked(x, axis, _counts(x, new) * old // new)
    return x


def _floors_agree(old: int, new: int) -> bool:
    counts = np.arange(new)
    rounded = counts.astype("float32") * (np.float32(old) / np.float32(new))
    return bool(np.array_equal(np.floor(rounded), counts * old // new))


def linear(op: Any, x: Tensor, size: Sequence[int], aligned: bool, *scales: float | None) -> Any:
    """One axis at a time, the innermost first."""
    given, dtype = x.shape[2:], x.dtype
    if not (x.is_floating_point() and _is_plain_ratio(given, size, () if aligned else scales)):
        return decomposition_table[op](x, size, aligned, *scales)
    x = _widened(x)
    for axis, (old, new) in reversed(list(enumerate(zip(given, size, strict=True), 2))):
        counts, unit = _counts(x, new), max(1, new - 1) if aligned else 2 * new
        position = counts * (old - 1) if aligned else counts * (2 * old) + (old - new)
        before, weight = position // unit, (position % unit).to(x.dtype) * (1 / unit)
        weight = weight.view(-1, *[1] * (x.ndim - axis - 1))
        low, high = (_picked(x, axis, each.clamp(0, old - 1)) for each in (before, before + 1))
        x = low * (1 - weight) + high * weight
    return x.to(dtype)


def _is_plain_ratio(given: Sequence[int], size: Sequence[int], scales: Sequence[Any]) -> bool:
    if not all(isinstance(n, int) for n in (*given, *size)):
        return False
    return all(not x or old * x == new for old, new, x in zip(given, size, scales, strict=False))


def adaptive_average(x: Tensor, size: Sequence[int]) -> Any:
    given = x.shape[-len(size) :]
    if all(old % new == 0 for old, new in zip(given, size, strict=True)):
        return NotImplemented
    windows = [_adaptive_windows(x, *pair) for pair in zip(given, size, strict=True)]
    inside = [places < ends for places, ends in windows]
    taken = _windows(_widened(x), [torch.minimum(places, ends - 1) for places, ends in windows])
    total = torch.where(_together(inside, torch.logical_and), taken, 0).sum(_taps(size))
    counts = _together([ends - places[:, :1] for places, ends in windows], torch.mul)
    return (total / counts.reshape(size)).to(x.dtype)


def adaptive_maximum(x: Tensor, size: Sequence[int]) -> Any:
    """A window that is short has its last element again."""
    windows = (
        _adaptive_windows(x, *pair) for pair in zip(x.shape[-len(size) :], size, strict=True)
    )
    places = [torch.minimum(places, ends - 1) for places, ends in windows]
    return _maxima(_windows(x, places), places, x.shape[-len(size) :])


def _adaptive_windows(x: Tensor, old: int, new: int) -> tuple[Tensor, Tensor]:
    """The places of each window's taps, and where it ends."""
    longest = max(-(-(n + 1) * old // new) - n * old // new for n in range(new))
    counts = _counts(x, new)[:, None]
    return counts * old // new + _counts(x, longest), ((counts + 1) * old + new - 1) // new


def maximum_with_indices(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    named, sides = _named(op, x, args, kwargs)
    places = []
    for old, size, stride, pad, gap in zip(x.shape[-sides:], *sides_of(named, sides), strict=True):
        count = _count_windows(old, (size - 1) * gap + 1, stride, pad, named["ceil_mode"])
        place = _counts(x, count)[:, None] * stride - pad + _counts(x, size) * gap
        # A tap outside stands for the nearest one inside.
        below, above = ((each + gap - 1) // gap * gap for each in (-place, place - old + 1))
        places.append(place + below.clamp(min=0) - above.clamp(min=0))
    return _maxima(_windows(x, places), places, x.shape[-sides:])


def _maxima(taken: Tensor, places: Sequence[Tensor], given: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Also where the first of each lies in its plane."""
    values = taken.amax(_taps(given))
    tap = taken.flatten(-len(given)).argmax(-1)
    position = torch.zeros_like(tap)
    for n, place in enumerate(places):
        own = tap // prod(each.shape[1] for each in places[n + 1 :]) % place.shape[1]
        window = _counts(tap, len(place)).view(-1, *[1] * (len(given) - n - 1))
        position = position * given[n] + _ATEN._unsafe_index(place, [window, own])
    return values, position


def average(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With a divisor of its own, or a last window that overhangs."""
    named, sides = _named(op, x, args, kwargs)
    if not (named["ceil_mode"] or named["divisor_override"]):
        return NotImplemented
    counts, widths, lengths = [], list[int](), []
    size, stride, padding, _ = sides_of(named, sides)
    for old, taps, step, pad in zip(x.shape[-sides:], size, stride, padding, strict=True):
        count = _count_windows(old, taps, step, pad, named["ceil_mode"])
        widths[:0] = pad, (count - 1) * step + taps - old - pad
        low, high = (-pad, old + pad) if named["count_include_pad"] else (0, old)
        starts = _counts(x, count)[:, None] * step - pad
        lengths.append((starts + taps).clamp(max=high) - starts.clamp(min=low))
        counts.append(count)
    total = op(F.pad(_widened(x), widths), size, stride) * prod(size)
    divisor = named["divisor_override"] or _together(lengths, torch.mul).reshape(counts)
    return (total / divisor).to(x.dtype)


def _count_windows(extent: int, reach: int, stride: int, pad: int, overhangs: bool) -> int:
    """None starts in the padding at the end."""
    count = (extent + 2 * pad - reach + (stride - 1) * overhangs) // stride + 1
    return count - ((count - 1) * stride >= extent + pad)


def _named(op: Any, x: Tensor, args: Any, kwargs: Any) -> tuple[dict[str, Any], int]:
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), (x, *args), strict=False))
    sides = 3 if "3d" in op.__name__ else 2
    return {each.name: each.default_value for each in declared} | given | kwargs, sides


def _windows(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Given each side's places by window and tap, the windows' axes and then the taps'."""
    return _ATEN._unsafe_index(x, [*[None] * (x.ndim - len(places)), *_spread(places)])


def _spread(tables: Sequence[Tensor]) -> list[Tensor]:
    sides = range(len(tables))
    shapes = (
        [x if n == k else 1 for x in each.shape for n in sides] for k, each in enumerate(tables)
    )
    return [each.reshape(shape) for each, shape in zip(tables, shapes, strict=True)]


def _together(tables: Sequence[Tensor], combine: Any) -> Tensor:
    total, *others = _spread(tables)
    for each in others:
        total = combine(total, each)
    return total


def _taps(sides: Sequence[int]) -> list[int]:
    return list(range(-len(sides), 0))


def _picked(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return _ATEN._unsafe_index(x, [*[None] * axis, index])


def _counts(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=like.device)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
