"""A product that reads overlapping windows, and the axis along which it could read them in runs."""

from math import prod
from typing import NamedTuple

from tvm.ir import TensorLoad

from autosched.analysis.access import main_load, peel_zero_guards
from autosched.analysis.contraction import Contraction, Factor, find_factors
from autosched.analysis.stage import Axis, Stage, take_digits
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_RUN_BYTES, _LEAST_RUN_BYTES = 16, 4
_REUSE = 256
"""Weights that are read so many times are worth a launch that lays them out."""


class Channels(NamedTuple):
    """Where a factor's main load has them."""

    load: TensorLoad
    dimension: int
    digits: list[Axis]
    """Of that index. Any before the channels pick a group."""


class Packing(NamedTuple):
    """The arguments of `pack_channels`. Sides count the factors as they are written."""

    axis: int
    padded: int
    windowed: int
    copied: list[bool]


def find_channels(stage: Stage, factor: ir.Expr, axis: Axis) -> Channels | None:
    """If the axis ends one index, and the factor could be worked out for each element that it
    loads."""
    condition, value = peel_zero_guards(factor)
    if (load := main_load(value)) is None or axis.var in ir.variables(condition):
        return None
    places = [n for n, index in enumerate(load.indices) if axis.var in ir.variables(index)]
    if len(places) != 1:
        return None
    digits = take_digits(load.indices[places[0]], {x.var: x.extent for x in stage.axes})
    if not digits or not digits[-1].var.same_as(axis.var):
        return None
    own = {each.var for each in digits}
    others = [x for n, x in enumerate(load.indices) if n != places[0]]
    steering = {y for x in ir.loads(value) if not ir.same(x, load) for y in ir.variables(x)}
    steering |= ir.unloaded_variables(value)
    fits = prod(x.extent for x in digits) <= ir.shape_of(load.source)[places[0]]
    is_free = steering.isdisjoint({x.var for x in stage.axes} - own)
    is_alone = own.isdisjoint(ir.variables(others))
    return Channels(load, places[0], digits) if fits and is_free and is_alone else None


def find_packing(stage: Stage, contraction: Contraction) -> Packing | None:
    """Of a stage `in_int32`. None if its operands are fine as they lie."""
    factors, order = find_factors(stage), -1 if contraction.swapped else 1
    described, sizes = (contraction.a, contraction.b)[::order], contraction.shape[:2][::order]
    windowed = min(range(2), key=lambda n: described[n].bytes_each)
    if factors is None or stage.init is None or described[windowed].compact:
        return None
    mine, theirs = described[windowed], described[1 - windowed]
    fitting = [
        n for n in contraction.depth if find_channels(stage, factors[windowed], stage.axes[n])
    ]
    if not fitting or len(contraction.depth) < 2:
        return None
    axis = max(fitting, key=lambda n: sampled(stage.axes[n].extent))
    extent, size = stage.axes[axis].extent, dtypes.size(mine.dtype)
    unit = min(_RUN_BYTES // size, max(_LEAST_RUN_BYTES // size, 1 << (extent - 1).bit_length()))
    is_reused = sampled(sizes[windowed]) >= _REUSE
    if not _has_whole_runs(mine):
        copied = [True, True]
    elif is_reused and not theirs.box_dimensions:
        copied, unit = [side != windowed for side in range(2)], 1
    else:
        return None
    return Packing(axis, -(-extent // unit) * unit, windowed, copied)


def _has_whole_runs(factor: Factor) -> bool:
    return factor.run * dtypes.size(factor.dtype) >= _RUN_BYTES
