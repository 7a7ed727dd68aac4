"""Random arguments for a function."""

from collections.abc import Callable, Iterator, Set
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Call

from autosched.reference.code import Code, Program, scrambled
from autosched.reference.devices import Device, Tensor
from autosched.reference.flow import element_type
from autosched.reference.formats import format_of
from autosched.reference.steering import Range
from autosched.tir import dtypes, effects, ir

Draw = Callable[[np.random.Generator, int, str], Any]
"""So many values for a dtype."""
_POOL = 1 << 18
"""The values that NumPy draws. The device picks among them for a larger tensor."""


class Style(NamedTuple):
    floats: Draw
    integers: Draw | None = None
    """Without it they are small, and not zero."""
    scalars_too: bool = False
    """Otherwise a float scalar is a fraction, as most scales and epsilons are."""
    rarest: int = 1
    """Its rarest kind of value comes once in about so many."""


NORMAL = Style(lambda rng, count, _: rng.standard_normal(count, "float32"))
POSITIVE = Style(lambda rng, count, _: 0.25 + rng.random(count, "float32"))
"""For functions that take roots or logarithms of their inputs."""
FRACTIONS = Style(lambda rng, count, _: 0.05 + 0.9 * rng.random(count, "float32"))
"""For probabilities, and for coordinates that become indices."""
SMALL = Style(lambda rng, count, _: 0.02 * rng.standard_normal(count, "float32"))
"""For a state that would otherwise grow without end."""
USUAL = NORMAL, POSITIVE, FRACTIONS, SMALL
LARGE = Style(lambda rng, count, _: np.append(30 * rng.standard_normal(count), 400)[1:])
"""Their exponentials overflow. The last stands out, for a maximum that ends early."""
SIGNS = Style(lambda rng, count, _: rng.integers(0, 2, count, "int8") * 2 - 1, scalars_too=True)
"""Sums of their products are exact in any order, so that one missing term shows."""
DECAYS = (
    Style(lambda rng, count, _: -0.2 * rng.random(count, "float32")),
    Style(lambda rng, count, _: 1 - 0.2 * rng.random(count, "float32")),
    Style(lambda rng, count, _: -0.02 * 1000 ** rng.random(count, "float32")),
)
"""Of one sign, so that no sum cancels: the logarithms of mild decays, such decays themselves, and
logarithms of strong ones, whose reciprocals overflow within a few steps."""


def mostly(sign: int, terms: int) -> Style:
    """About half of all runs of so many terms hold one of the other sign, or truth value."""

    def draw(rng: np.random.Generator, count: int, dtype: str) -> Any:
        signs = np.where(rng.random(count) < 0.7 / terms, -sign, sign)
        return np.maximum(signs, max(dtypes.limits(dtype)[0], -1))

    return Style(draw, draw, scalars_too=True, rarest=terms)


def extremes(terms: int, is_tame: bool = False) -> Style:
    """Zeros, and values from all over each dtype's range. A sum of so many products of the floats
    has only a few that are not zero, so that a large one seldom hides a tiny one. Tame floats
    are finite and not large, for a function in which one overflow would spoil every result."""

    def floats(rng: np.random.Generator, count: int, dtype: str) -> Any:
        form, signs = format_of(dtype), rng.choice([-1.0, 1.0], count)
        # Rounding to tf32 would take the very largest to infinity.
        largest = 4 if is_tame else form.largest * (0.99 if form.bits >= 32 else 1)
        anywhere = np.exp2(rng.uniform(np.log2(form.smallest), np.log2(largest), count))
        ends = rng.choice([form.smallest, form.least_normal, 1, largest], count)
        usual = np.abs(rng.standard_normal(count))
        sizes = np.choose(rng.choice(3, count, p=[0.6, 0.1, 0.3]), [anywhere, ends, usual])
        sizes = np.where(rng.random(count) < 0.9 * terms**-0.5, sizes, 0)
        is_special = rng.random(count) < min(0.15 / terms, 0.05) * (not is_tame)
        return signs * np.where(is_special, rng.choice([np.inf, np.nan], count), sizes)

    def integers(rng: np.random.Generator, count: int, dtype: str) -> Any:
        kind, (low, high) = dtypes.as_numpy(dtype), dtypes.limits(dtype)
        whole = rng.integers(int(low), int(high), count, kind, endpoint=True)
        if dtype == "bool":
            return whole
        shorter = whole >> rng.integers(0, 8 * kind.itemsize, count).astype(kind)
        ends = rng.choice(np.array([low, high], kind), count)
        return np.choose(
            rng.choice(4, count, p=[0.3, 0.4, 0.1, 0.2]), [whole, shorter, ends, 0 * ends]
        )

    return Style(floats, integers, rarest=terms)


class Inputs:
    def __init__(
        self, func: tirx.PrimFunc, overwritten: Set[ir.Buffer], seed: int, device: Device
    ) -> None:
        self._params, self._overwritten, self._seed = list(func.params), overwritten, seed
        self._device = device
        # Words that fields are shifted out of need all their bits to vary.
        shifts = ir.find(func.body, tirx.RShift)
        self._packed = {load.source for shift in shifts for load in ir.loads(shift.a)}
        self._biases = _exponent_biases(func)

    def programs(self) -> Iterator[Program]:
        for buffer in filter(tirx.is_buffer_var, self._params):
            if prod(ir.shape_of(buffer)) > _POOL:
                yield _picking(dtypes.size(ir.element_type(buffer)), self._device.is_gpu)

    def make(self, position: int, style: Style, within: Range | None) -> Tensor:
        """One argument; a NumPy scalar for a scalar. Outputs are NaN, or random integers."""
        param, device = self._params[position], self._device
        dtype, is_buffer = element_type(param), tirx.is_buffer_var(param)
        shape = ir.shape_of(param) if is_buffer else ()
        is_offsets, count = within is not None and within.offsets, prod(shape)
        drawn = count if is_offsets else min(count, max(_POOL, min(8 * style.rarest, 16 * _POOL)))
        rng = np.random.default_rng([self._seed, position])
        pool = np.empty(drawn, dtypes.as_numpy(dtype))
        with np.errstate(all="ignore"):
            pool[...] = self._draw(position, style, within)(rng, drawn, dtype)
        if drawn < count:
            tensor, seed = device.empty(shape, dtype), int(rng.integers(1 << 62))
            given = {"tensor": tensor, "pool": device.upload(pool), "drawn": drawn, "seed": seed}
            device.launch(_picking(pool.itemsize, device.is_gpu), count, given | {"count": count})
            return tensor
        array = pool.reshape(shape)
        if within is not None and is_offsets and count:
            array.sort()
            array[..., 0], array[..., -1] = within.low, within.high
            if within.longest is not None:
                _limit_segments(array, within.longest)
        return device.upload(array) if is_buffer else array[()]

    def _draw(self, position: int, style: Style, within: Range | None) -> Draw:
        param = self._params[position]
        dtype, is_buffer = element_type(param), tirx.is_buffer_var(param)
        is_output = param in self._overwritten
        if dtypes.is_float(dtype):
            if is_output:
                return lambda *_: np.nan
            return style.floats if is_buffer or style.scalars_too else FRACTIONS.floats
        kind, (low, high) = dtypes.as_numpy(dtype), map(int, dtypes.limits(dtype))
        if within is not None:
            low, high = within.low if is_buffer else within.high, within.high
        elif style.integers is not None and not is_output:
            return style.integers
        elif param in self._biases and not is_output:
            bias = self._biases[param]
            low, high = (min(max(bias + n, low), high) for n in (-3, 3))
        elif not (dtype == "bool" or is_output or param in self._packed):
            return _small_integers
        return lambda rng, count, _: rng.integers(low, high, count, kind, endpoint=True)


def _exponent_biases(func: tirx.PrimFunc) -> dict[ir.Buffer, int]:
    """Of integers that are exponents, as in 2 ** (x - 127). Far from its bias, one overflows."""
    calls = (x for x in ir.find(func.body, Call) if effects.call_name(x) in ("exp2", "pow"))
    differences = (x for call in calls for x in ir.find(call.args[-1], tirx.Sub))
    return {
        load.source: int(each.b.value)
        for each in differences
        if isinstance(each.b, tirx.IntImm | tirx.FloatImm) and abs(each.b.value) < 256
        for load in ir.loads(each.a)
    }


@cache
def _picking(size: int, is_gpu: bool) -> Program:
    code, dtype = Code(is_gpu), f"uint{8 * size}"
    with code.threads() as at:
        bits = scrambled(at + code.argument("seed")) >> 32
        picked = (bits.astype("int64") * code.argument("drawn")) >> 32
        picked = (at + 1 < code.argument("count")).where(picked, code.argument("drawn") - 1)
        code.memory("tensor", dtype)[at] = code.memory("pool", dtype)[picked]
    return code.finish()


def _limit_segments(offsets: Any, longest: int) -> None:
    """In place. Among enough segments, the shortest becomes empty."""
    lengths = np.minimum(np.diff(offsets), longest)
    if lengths.shape[-1] >= 4:
        np.put_along_axis(lengths, lengths.argmin(-1, keepdims=True), 0, -1)
    offsets[..., 1:] = offsets[..., :1] + np.cumsum(lengths, -1)


def _small_integers(rng: np.random.Generator, count: int, dtype: str) -> Any:
    # Zero is left out: it hides terms, and it may be a divisor.
    low, high = map(int, dtypes.limits(dtype))
    values = rng.integers(max(low, -128), min(high, 255), count, "int16")
    return values + (values >= 0)
