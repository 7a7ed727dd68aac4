"""The rewrites that copy a product's operands, or its result, so that channels lie side by side.

Logs name these rewrites, so what they do for given arguments must never change.
"""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import TensorLoad, Var

from autosched.analysis import Axis, Stage
from autosched.analysis.access import peel_zero_guards
from autosched.analysis.channels import find_channels
from autosched.analysis.contraction import find_factors, order_depth
from autosched.analysis.phases import in_int32, tidied
from autosched.errors import ScheduleError
from autosched.steps.editing import Edit, fresh_nest
from autosched.tir import ir


def pack_channels(
    edit: Edit, name: str, *, axis: int, padded: int, windowed: int, copied: Sequence[bool]
) -> list[str]:
    """New blocks, whose names are returned, copy the factors: the `windowed` one's buffer, and the
    other as the matrix that it is. The axis gets zeros up to `padded` in both."""
    written = edit.program.stage(name)
    stage = in_int32(written)
    factors, channels = list(find_factors(stage) or ()), stage.axes[axis]
    fits = padded == channels.extent or (padded > channels.extent and all(copied))
    if not (factors and stage.init is not None and channels.reduction and fits and any(copied)):
        raise ScheduleError(f"block {name} is no product that sums over the given channels")
    grown = channels._replace(extent=padded)
    depth = [stage.axes[n] for n in order_depth(stage, (factors[0], factors[1])) if n != axis]
    stored = [stage.axes[n] for n in map(stage.position_of, stage.store.indices) if n is not None]
    shared = ir.variables(factors[windowed])
    order = [*sorted(stored, key=lambda x: x.var not in shared), *depth, grown]
    names, nests = [], []
    for side in (n for n in range(2) if copied[n]):
        names.append(edit.new_name(f"{name}_packed"))
        if side == windowed:
            condition, axes, value, indices = _of_buffer(stage, factors[side], grown)
        else:
            axes = [x for x in order if x.var in ir.variables(factors[side]) or x is grown]
            condition, value, indices = ir.every([]), factors[side], [x.var for x in axes]
        buffer = ir.new_buffer(names[-1], [x.extent for x in axes], ir.dtype_of(value))
        value = _guarded(channels.var < channels.extent, value, axes)
        store = tirx.BufferStore(buffer, value, [x.var for x in axes])
        spatial = [x._replace(reduction=False) for x in axes]
        nests.append(fresh_nest(names[-1], spatial, [store], []))
        edit.allocated.append(buffer)
        factors[side] = _guarded(condition, tirx.BufferLoad(buffer, indices), [])
    total = tirx.BufferLoad(stage.store.buffer, stage.store.indices)
    a, b = (ir.cast(ir.dtype_of(total), each) for each in factors)
    update = tirx.BufferStore(total.source, total + a * b, total.indices)
    axes = [grown if each is channels else each for each in stage.axes]
    edit.replace(written, [*nests, fresh_nest(name, axes, [update], list(stage.inits))])
    return names


def store_through(edit: Edit, name: str, *, innermost: int) -> str:
    """A map writes a new buffer, with the given dimension of its result last. A new block,
    whose name is returned, copies that to where it belongs."""
    stage = edit.program.stage(name)
    if not edit.program.is_definition(stage):
        raise ScheduleError(f"block {name} is not a map that writes its whole result")
    store, made = stage.store, edit.new_name(f"{name}_turned")
    shape, indices = list(ir.shape_of(store.buffer)), list(store.indices)
    for each in (shape, indices):
        each.append(each.pop(innermost))
    buffer = ir.new_buffer(made, shape, ir.element_type(store.buffer))
    stores = {
        name: tirx.BufferStore(buffer, store.value, indices),
        made: tirx.BufferStore(store.buffer, tirx.BufferLoad(buffer, indices), store.indices),
    }
    edit.replace(stage, [fresh_nest(x, stage.axes, [each], []) for x, each in stores.items()])
    edit.allocated.append(buffer)
    return made


def _of_buffer(
    stage: Stage, factor: ir.Expr, channels: Axis
) -> tuple[ir.Expr, list[Axis], ir.Expr, list[ir.Expr]]:
    """The factor's guard, the axes and the value of the copy, and where the product reads it."""
    if (found := find_channels(stage, factor, channels)) is None:
        raise ScheduleError(f"block {stage.name} does not read the given axis as channels")
    (load, dimension, digits), (condition, value) = found, peel_zero_guards(factor)
    others = {
        n: Axis(Var(f"i{n}", "int32"), extent, False)
        for n, extent in enumerate(ir.shape_of(load.source))
        if n != dimension
    }
    places = [others[n].var if n in others else x for n, x in enumerate(load.indices)]
    element = tirx.BufferLoad(load.source, places)
    value = ir.rewrite(value, TensorLoad, lambda x: element if ir.same(x, load) else x)
    indices = [*(load.indices[n] for n in others), *(x.var for x in digits)]
    return condition, [*others.values(), *digits[:-1], channels], value, indices


def _guarded(condition: ir.Expr, value: ir.Expr, axes: Sequence[Axis]) -> ir.Expr:
    guarded = tirx.if_then_else(condition, value, tirx.const(0, ir.dtype_of(value)))
    return tidied(guarded, {axis.var: axis.extent for axis in axes})
