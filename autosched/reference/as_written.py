"""Running a nest that arrays cannot express, compiled exactly as it was written."""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import s_tir, tirx

from autosched import dtypes, ir
from autosched.reference.estimates import Array, Estimate, unit, working_type

_UNITS = 32
_SENSITIVITY = 8


def run_as_written(
    nest: ir.Stmt, buffers: Mapping[ir.Buffer, Estimate]
) -> dict[ir.Buffer, Estimate]:
    """What it stores. Inexact inputs are nudged for a second run, to see how far results move."""
    mentioned = ir.variables(nest)
    used = [buffer for buffer in buffers if buffer in mentioned]
    params = [ir.new_buffer(each.name, each.shape, ir.element_type(each)) for each in used]
    body = ir.rewrite(ir.substitute(nest, dict(zip(used, params, strict=True))), tirx.For, _serial)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    func = tirx.PrimFunc(params, root).with_attr({"global_symbol": "main", "s_tir": True})
    compiled = tirx.build(func, target="llvm")

    def run(values: list[Array]) -> list[Array]:
        types = [ir.element_type(buffer) for buffer in used]
        tensors = [
            tvm.runtime.tensor(np.asarray(value).astype(dtypes.as_numpy(dtype)))
            for value, dtype in zip(values, types, strict=True)
        ]
        compiled(*tensors)
        return [t.numpy().astype(working_type(d)) for t, d in zip(tensors, types, strict=True)]

    given = [buffers[buffer] for buffer in used]
    results = run([each.value for each in given])
    nudged = results
    if any(each.error is not None for each in given):
        nudged = run([_nudge(each, np.random.default_rng(0)) for each in given])
    written = {store.buffer for store in ir.find(nest, tirx.BufferStore)}
    written.update(r.source for block in ir.find(nest, s_tir.SBlock) for r in block.writes)
    return {
        buffer: _estimate(value, other, ir.element_type(buffer))
        for buffer, value, other in zip(used, results, nudged, strict=True)
        if buffer in written
    }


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
        finite = np.abs(array[np.isfinite(array)])
        return float(np.median(finite)) if finite.size else 0.0

    moved = np.abs(nudged - value)
    error = _UNITS * unit(dtype) * (np.abs(value) + typical(value))
    return Estimate(value, np.asarray(error + _SENSITIVITY * (moved + typical(moved))))
