"""Random arguments for a function."""

from collections.abc import Callable
from math import prod

import numpy as np
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from autosched import dtypes, ir
from autosched.reference.chunks import Chunk, for_each_chunk
from autosched.reference.estimates import Array

Floats = Callable[[np.random.Generator, int], Array]


def normal(rng: np.random.Generator, count: int) -> Array:
    return rng.standard_normal(count, "float32")


def positive(rng: np.random.Generator, count: int) -> Array:
    """For functions that take roots or logarithms of their inputs."""
    return 0.25 + rng.random(count, "float32")


def signs(rng: np.random.Generator, count: int) -> Array:
    """Sums of their products are exact in any order, so that one missing term shows."""
    return rng.integers(0, 2, count, "int8") * 2 - 1


def make_arguments(func: tirx.PrimFunc, floats: Floats, seed: int) -> list[Array]:
    """Every argument. Outputs are poisoned: with NaN, or with random integers."""
    inputs, limits = _read_before_written(func), _index_limits(func)
    # Words that fields are shifted out of need all their bits to vary.
    packed = {
        load.source for shift in ir.find(func.body, tirx.RShift) for load in ir.loads(shift.a)
    }
    arguments = []
    for number, param in enumerate(func.params):
        dtype, shape = ir.element_type(param), ir.shape_of(param)
        if not dtypes.is_float(dtype):
            draw = _integers(dtype, limits.get(param), param in packed)
        else:
            draw = floats if param in inputs else lambda rng, count: np.nan
        arguments.append(_filled(prod(shape), dtype, draw, [seed, number]).reshape(shape))
    return arguments


def _filled(count: int, dtype: str, draw: Floats, seed: list[int]) -> Array:
    array = np.empty(count, dtypes.as_numpy(dtype))

    def work(chunk: Chunk) -> None:
        (span,) = chunk
        array[span] = draw(np.random.default_rng([*seed, span.start]), span.stop - span.start)

    for_each_chunk([count], work)
    return array


def _integers(dtype: str, limit: int | None, packed: bool) -> Floats:
    low, high = dtypes.limits(dtype)

    def draw(rng: np.random.Generator, count: int) -> Array:
        if limit is not None or dtype == "bool":
            return rng.integers(0, min(limit or 2, int(high) + 1), count)
        if packed:
            return rng.integers(int(low), int(high), count, dtypes.as_numpy(dtype), endpoint=True)
        # Zero is left out: it hides terms, and it may be a divisor.
        values = rng.integers(max(int(low), -128), min(int(high), 255), count, "int16")
        return values + (values >= 0)

    return draw


def _read_before_written(func: tirx.PrimFunc) -> set[ir.Buffer]:
    read: set[ir.Buffer] = set()
    written: set[ir.Buffer] = set()
    for nest in tirx.stmt_list(func.body.block.body):
        blocks = ir.find(nest, s_tir.SBlock)
        inits = [block.init for block in blocks if block.init is not None]
        written.update(store.buffer for store in ir.find(inits, tirx.BufferStore))
        read |= {load.source for load in ir.loads(nest)} - written
        read |= {region.source for block in blocks for region in block.reads} - written
        written.update(store.buffer for store in ir.find(nest, tirx.BufferStore))
    return read


def _index_limits(func: tirx.PrimFunc) -> dict[ir.Buffer, int]:
    """A bound for each buffer that an index or a loop's extent is read from."""
    limits: dict[ir.Buffer, int] = {}

    def limit(expr: ir.Expr, extent: int) -> None:
        while isinstance(expr, tirx.Cast):
            expr = expr.value
        bound = extent if isinstance(expr, TensorLoad) else min(extent, 2)
        for load in ir.loads(expr):
            limits[load.source] = max(1, min(bound, limits.get(load.source, bound)))

    for access in ir.find(func.body, (TensorLoad, tirx.BufferStore)):
        buffer = access.source if isinstance(access, TensorLoad) else access.buffer
        for index, extent in zip(access.indices, buffer.shape, strict=True):
            limit(index, int(extent) if isinstance(extent, tirx.IntImm) else 2)
    for loop in ir.find(func.body, tirx.For):
        limit(loop.min, 2)
        limit(loop.extent, 2)
    return limits
