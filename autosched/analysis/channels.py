"""The axis of a product along which a copy would let it read its operands in aligned runs."""

from math import prod
from typing import NamedTuple

from tvm.ir import TensorLoad

from autosched.analysis.access import VECTOR_BYTES, main_load, peel_zero_guards
from autosched.analysis.contraction import Contraction, find_factors, is_consecutive
from autosched.analysis.stage import Axis, Stage, take_digits
from autosched.tir import dtypes, ir
from autosched.tir.symbolic import sampled

_LINE_BYTES, _LEAST_RUN_BYTES = 128, 4
_REUSE = 256
"""An operand that is read so many times is worth a launch that lays it out."""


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
    if factors is None or stage.init is None:
        return None
    mine, theirs, factor = described[windowed], described[1 - windowed], factors[windowed]
    fitting = [n for n in contraction.depth if find_channels(stage, factor, stage.axes[n])]
    if not fitting:
        return None
    axis = max(fitting, key=lambda n: sampled(stage.axes[n].extent))
    extent, size = stage.axes[axis].extent, dtypes.size(mine.dtype)
    run, is_reused = VECTOR_BYTES // size, [sampled(n) >= _REUSE for n in sizes]
    has_runs = is_consecutive(stage, factor, [stage.axes[axis]], run)
    if len(contraction.depth) == 1:
        # Rows of odd length are copied onto whole lines.
        is_odd = not has_runs and all(x.plain and x.depth_major for x in described)
        unit = _LINE_BYTES // size if extent >= _REUSE else run
        copied = [is_odd and all(is_reused)] * 2
    elif not (has_runs or mine.compact):
        unit = min(run, max(_LEAST_RUN_BYTES // size, 1 << (extent - 1).bit_length()))
        copied = [True, True]
    else:
        is_awkward = not (mine.compact or theirs.box_dimensions) and is_reused[windowed]
        unit, copied = 1, [is_awkward and side != windowed for side in range(2)]
    return Packing(axis, -(-extent // unit) * unit, windowed, copied) if any(copied) else None
