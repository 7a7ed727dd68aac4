"""Convolutions, spelled so that the rules recognise them, and the layouts of their inputs."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad

from autosched.graph.nodes import Graph, Reduction, Value, widened
from autosched.graph.products import factor, summed
from autosched.tir import dtypes, ir

_COPY_BYTES = 16


class ConvWindow(NamedTuple):
    """Each sequence has an entry for every spatial dimension."""

    strides: Sequence[int]
    before: Sequence[int]
    """The padding at the start."""
    dilation: Sequence[int]
    groups: int
    transposed: bool
    on_gpu: bool


def convolution(
    graph: Graph, x: Value, w: Value, shape: Sequence[int], dtype: str, window: ConvWindow
) -> Value:
    """Channels come last in the input, the weights and the result. So they do in memory, unless the
    input is better read where it lies. Transposed weights have one group's filters."""
    groups, sides = window.groups, x.shape[1:-1]
    channels, filters = x.shape[-1] // groups, shape[-1] // groups
    is_elsewhere = isinstance(x.expr, TensorLoad) and graph.stored_in(x) is None
    is_stencil = is_elsewhere and channels == 1
    if not (is_stencil or (is_elsewhere and _stays_in_place(graph, x, w, window))):
        x = graph.dense(x)
    if channels == 1 and not (is_stencil or window.transposed or window.on_gpu):
        last = len(w.shape) - 1  # A CPU's vectors run along the filters.
        w = graph.dense(graph.permute(w, [*range(1, last + 1), 0]))
        w = graph.permute(w, [last, *range(last)])
    elif graph.is_fixed(w) or not window.transposed:  # The rules lay the others out by phases.
        w = graph.dense(w)

    def term(n: ir.Expr, *indices: ir.Expr) -> ir.Expr:
        at, (o, *taps, c) = indices[: len(sides)], indices[len(sides) :]
        channel = c if groups == 1 else o // filters * channels + c
        parts = list(zip(at, taps, window.strides, window.before, window.dilation, strict=True))
        if window.transposed:
            spread = [(i + pad - tap * gap, stride) for i, tap, stride, pad, gap in parts]
            places = [place // stride for place, stride in spread]
            hits = [tirx.EQ(place % stride, 0) for place, stride in spread if stride > 1]
            weight = w(o if groups == 1 else o % filters, *taps, channel)
        else:
            places = [i * stride + tap * gap - pad for i, tap, stride, pad, gap in parts]
            hits, weight = [], w(o, *taps, c)
        element = _padded(ir.cast(x.dtype, x(n, *places, channel)), places, sides, hits)
        return ir.cast(widened(dtype), element) * factor(weight, w.dtype, dtype)

    reduction = Reduction((*w.shape[1:-1], channels), is_product=not is_stencil)
    return graph.compute("conv", shape, dtype, term, reduction)


def _stays_in_place(graph: Graph, x: Value, w: Value, window: ConvWindow) -> bool:
    """An argument does if each element is read once, or if a GPU's rules will copy it anyway to pad
    its channels."""
    is_plain = set(window.strides) == set(w.shape[1:-1]) == {1} and not any(window.before)
    is_odd = x.shape[-1] // window.groups * dtypes.size(x.dtype) % _COPY_BYTES != 0
    return graph.owner(x.expr).origin is not None and (is_plain or (is_odd and window.on_gpu))


def has_short_runs(x: Value, window: ConvWindow) -> bool:
    """Whether a pixel's channels are too few to copy together, though a row of taps is not."""
    is_short = x.shape[-1] * dtypes.size(x.dtype) < _COPY_BYTES
    is_plain = window.groups == window.dilation[-1] == 1 and not window.transposed
    return is_short and is_plain


def convolution_by_rows(
    graph: Graph, x: Value, w: Value, shape: Sequence[int], dtype: str, window: ConvWindow
) -> Value:
    """The input is copied with its padding, and with so many more channels that the taps along
    its last side are aligned runs. The weights get zeros to match."""
    run, stride = _COPY_BYTES // dtypes.size(x.dtype), window.strides[-1]
    channels = _rounded_up(x.shape[-1], run // gcd(run, stride))
    pixels = run // gcd(run, channels)
    taps = [*w.shape[1:-2], _rounded_up(w.shape[-2], pixels)]
    parts = zip(shape[1:-1], taps, window.strides, window.dilation, strict=True)
    sides = [(count - 1) * step + (size - 1) * gap + 1 for count, size, step, gap in parts]
    sides[-1] = _rounded_up(sides[-1], pixels)

    def grown(value: Value, extents: Sequence[int], before: Sequence[int]) -> Value:
        def element(first: ir.Expr, *indices: ir.Expr) -> ir.Expr:
            places = [index - pad for index, pad in zip(indices, (*before, 0), strict=True)]
            return _padded(value(first, *places), places, value.shape[1:])

        whole = value.shape[0], *extents, channels
        stored = graph.compute("pad", whole, value.dtype, element, in_order=True)
        return graph.reshape(stored, (*whole[:-2], whole[-2] * channels))

    x, w = grown(x, sides, window.before), grown(w, taps, [0] * len(taps))
    steps = [*window.strides[:-1], stride * channels]

    def term(n: ir.Expr, *indices: ir.Expr) -> ir.Expr:
        at, (o, *offsets) = indices[: len(sides)], indices[len(sides) :]
        parts = zip(at, offsets, steps, window.dilation, strict=True)
        element = x(n, *(i * step + offset * gap for i, offset, step, gap in parts))
        return factor(element, x.dtype, dtype) * factor(w(o, *offsets), w.dtype, dtype)

    return graph.compute("conv", shape, dtype, term, summed(*w.shape[1:]))


def _padded(
    element: ir.Expr,
    places: Sequence[ir.Expr],
    extents: Sequence[int],
    hits: Sequence[ir.Expr] = (),
) -> ir.Expr:
    edges = [edge for at, n in zip(places, extents, strict=True) for edge in (at >= 0, at < n)]
    return tirx.if_then_else(
        ir.every([*hits, *edges]), element, tirx.const(0, ir.dtype_of(element))
    )


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
