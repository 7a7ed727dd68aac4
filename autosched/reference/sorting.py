"""Bounds on a sort's results, from NumPy's stable sort on the host."""

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from autosched.reference.chunks import map_chunks
from autosched.reference.devices import Device
from autosched.reference.intervals import held_as
from autosched.reference.plan import Plan
from autosched.tir import dtypes, ir
from autosched.tir.sorts import Sort

_ELEMENTS_A_CHUNK, _LONG_ROW = 1 << 18, 2048


def run_sort(plan: Plan, device: Device, sort: Sort, given: Mapping[Any, Any]) -> None:
    dtype, shape = ir.element_type(sort.source), ir.shape_of(sort.source)
    is_native = plan.is_native(sort.source)
    like = ([*shape, 1], dtype) if is_native else ([*shape, 2], held_as(dtype))
    held = np.moveaxis(device.read(device.address(given[sort.source]), *like), sort.axis, -2)
    rows = held.reshape(sort.rows, sort.length, 2 - is_native)
    values = np.empty((sort.rows, sort.kept, 2), held_as(dtype))
    indices = np.empty((sort.rows, sort.kept, 2), "int64")

    @np.errstate(all="ignore")
    def work(chunk: slice) -> None:
        own = _settled(rows[chunk], dtype)
        if sort.length < max(_LONG_ROW, 8 * sort.kept):
            values[chunk], indices[chunk] = _ordered(own, sort)
            return
        for number, row in enumerate(own, chunk.start):
            places = _contenders(row, sort)
            values[number], found = (each[0] for each in _ordered(row[None, places], sort))
            indices[number] = places[found]

    map_chunks(sort.rows, work, _ELEMENTS_A_CHUNK // max(1, sort.length))
    if dtype.startswith("float8"):  # Its bounds saturate, as a cast does.
        values[np.isinf(values).any(-1)] = -inf, inf
    for buffer, ends in ((sort.values, values), (sort.indices, indices)):
        if buffer is not None:
            own = ir.element_type(buffer)
            ends = (
                ends
                if own == dtype and buffer is sort.values
                else ends.astype(dtypes.as_numpy(own))
            )
            ends = np.moveaxis(ends.reshape(*held.shape[:-2], sort.kept, 2), -2, sort.axis)
            ends = ends[..., 0] if plan.is_native(buffer) else ends.astype(held_as(own), copy=False)
            result = device.upload(np.ascontiguousarray(ends))
            device.copy(device.address(given[buffer]), device.address(result), ends.nbytes)


def _settled(ends: Any, dtype: str) -> Any:
    """A product that is not rounded yet is one value if both its ends round alike."""
    ends = ends.astype(held_as(dtype), copy=False)
    if ends.shape[-1] == 1:
        return ends
    near = ends.astype(dtypes.as_numpy(dtype)).astype(ends.dtype)
    return np.where(near[..., :1] == near[..., 1:], near, ends)


def _contenders(row: Any, sort: Sort) -> Any:
    """The positions of the elements that may be kept."""
    low, high = row[:, 0], row[:, -1]
    if sort.ascending:
        return np.flatnonzero(~(low > np.partition(high, sort.kept - 1)[sort.kept - 1]))
    return np.flatnonzero(~(high < np.partition(low, -sort.kept)[-sort.kept]))


def _ordered(rows: Any, sort: Sort) -> tuple[Any, Any]:
    """Both ends of the values, and of the indices. A falling order is the rising one of the
    reversed row, reversed."""
    step, last = 1 if sort.ascending else -1, rows.shape[1] - 1
    rows = rows[:, ::step]
    order = np.argsort(rows[..., 0], kind="stable")
    low, high = (np.take_along_axis(rows[..., end], order, 1) for end in (0, -1))
    indices = np.stack([order if sort.ascending else last - order] * 2, -1)
    if (is_wide := low < high).any():
        # An index is in doubt among neighbours that overlap, unless they are all single values.
        starts = np.ones(low.shape, bool)
        starts[:, 1:] = ~(np.fmax.accumulate(high, 1)[:, :-1] >= low[:, 1:])
        cluster = np.cumsum(starts) - 1
        is_mixed = (np.bincount(cluster, is_wide.ravel()) > 0) & (np.bincount(cluster) > 1)
        indices[is_mixed[cluster].reshape(low.shape)] = 0, last
        is_lost = ((low == -inf) & (high == inf)).any(1)
        high = np.sort(high)
        if is_lost.any():  # What is unknown may be NaN.
            low[is_lost], high[is_lost], indices[is_lost] = -inf, inf, (0, last)
    values = np.stack([low, high], -1)
    return values[:, ::step][:, : sort.kept], indices[:, ::step][:, : sort.kept]
