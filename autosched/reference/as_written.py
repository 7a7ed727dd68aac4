"""Running a nest that arrays cannot express, compiled as it was written."""

from collections.abc import Callable, Mapping

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir import Var

from autosched import cpu_floats, dtypes, effects, ir
from autosched.errors import summary
from autosched.reference.estimates import Array, Estimate, unit, working_type
from autosched.reference.guards import Guarded
from autosched.reference.hazards import Hazard

_MOST_TURNS = 1 << 26
_UNITS = 32
_SENSITIVITY = 8


def run_as_written(
    nest: ir.Stmt, buffers: Mapping[ir.Buffer, Estimate], nudge: bool = True
) -> dict[ir.Buffer, Estimate]:
    """What it stores. Inexact inputs are nudged for a second run, to see how far results move."""
    mentioned = [var for var in dict.fromkeys(ir.find(nest, Var)) if var in buffers]
    used = [var for var in mentioned if tirx.is_buffer_var(var)]
    scalars = {
        var: tirx.const(buffers[var].value.item(), ir.dtype_of(var))
        for var in mentioned
        if not tirx.is_buffer_var(var)
    }
    given = [buffers[buffer] for buffer in used]
    guarded = Guarded(nest, max([_MOST_TURNS, *(4 * each.value.size for each in given)]))
    compiled = _compile(ir.substitute(guarded.nest, scalars), [*used, guarded.report])
    stored, exposed = effects.stored(nest), effects.exposed(nest)

    def run(values: list[Array]) -> dict[ir.Buffer, Array]:
        arrays = [
            np.asarray(value).astype(dtypes.as_numpy(ir.element_type(buffer)), "C", copy=False)
            for value, buffer in zip(values, used, strict=True)
        ]
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        report = tvm.runtime.tensor(np.zeros(ir.shape_of(guarded.report), "int64"))
        try:
            compiled(*tensors, report)
        except (RuntimeError, ValueError, TypeError) as error:
            check, value = report.numpy()[:2].tolist()
            hazard = guarded.hazards[check - 1](value) if check else None
            raise hazard or Hazard(f"fails: {summary(error)}") from None
        return {
            buffer: tensor.numpy().astype(working_type(ir.element_type(buffer)))
            for buffer, tensor, array in zip(used, tensors, arrays, strict=True)
            if buffer in stored
            or (buffer in exposed and tensor.numpy().tobytes() != array.tobytes())
        }

    results = nudged = run([each.value for each in given])
    if nudge and any(each.error is not None for each in given):
        nudged = run([_nudge(each, np.random.default_rng(0)) for each in given])
    return {
        buffer: _estimate(value, nudged.get(buffer, value), ir.element_type(buffer))
        for buffer, value in results.items()
    }


def _compile(nest: ir.Stmt, used: list[ir.Buffer]) -> Callable[..., None]:
    params = [ir.new_buffer(each.name, each.shape, ir.element_type(each)) for each in used]
    body = ir.rewrite(ir.substitute(nest, dict(zip(used, params, strict=True))), tirx.For, _serial)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", cpu_floats.respell(body)))
    func = tirx.PrimFunc(params, root).with_attr({"global_symbol": "main", "s_tir": True})
    # Blocks that no longer reduce may store to the report without declaring it.
    opaque = [s_tir.transform.LowerInitBlock(), s_tir.transform.ConvertBlocksToOpaque()]
    module = tvm.transform.Sequential(opaque)(tvm.IRModule({"main": func}))
    compiled: Callable[..., None] = tirx.build(module, target="llvm")
    return compiled


def _serial(loop: ir.Stmt) -> ir.Stmt:
    serial = tirx.ForKind.SERIAL
    return tirx.For(loop.loop_var, loop.min, loop.extent, serial, loop.body, step=loop.step)


def _nudge(estimate: Estimate, rng: np.random.Generator) -> Array:
    if estimate.error is None or estimate.value.dtype.kind != "f":
        return estimate.value
    error = np.nan_to_num(estimate.error, nan=0, posinf=0)
    return estimate.value + error * rng.choice([-1, 1], estimate.value.shape)


def _estimate(value: Array, nudged: Array, dtype: str) -> Estimate:
    if not dtypes.is_float(dtype):
        same = value == nudged
        return Estimate(value, None if same.all() else np.where(same, 0, np.inf))

    def typical(array: Array) -> float:
        finite = np.abs(array[np.isfinite(array) & (array != 0)])
        return float(np.median(finite)) if finite.size else 0.0

    moved = np.where(nudged == value, 0.0, np.abs(nudged - value))
    error = _UNITS * unit(dtype) * (np.abs(value) + typical(value))
    return Estimate(value, np.asarray(error + _SENSITIVITY * (moved + typical(moved))))
