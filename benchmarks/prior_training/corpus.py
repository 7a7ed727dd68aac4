"""The workloads that the prior is trained on: seeded, with sizes as models have them, or odd."""

from collections.abc import Callable
from functools import partial
from math import gcd, prod
from random import Random

from tvm import te, tirx, topi

from autosched import workloads
from benchmarks.functions import fused
from benchmarks.functions.convolutions import ACTIVATIONS, Convolution, activated, stored
from benchmarks.functions.operators import (
    contraction,
    laplacian,
    layer_norm,
    log_sum_exp,
    unary,
    widened,
)

_MOST_PRODUCTS = 2**35.5
_MOST_ELEMENTS = 2**24.5
_USUAL = "none", "none", "relu", "relu", "silu", "gelu", "mish"
_WIDTHS = 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512


def workload(number: int) -> tirx.PrimFunc:
    """From 1000 on come other layouts, groups, long epilogues and wide floats; from 2000 on fused
    products, and more strides; from 3000 on, runs of activations; from 4000 on, PyTorch's; from
    5000 on, weights' gradients, and from 6000 on, convolutions for tf32."""
    if number // 1000 == 4:
        from benchmarks.prior_training import layers  # The others need no PyTorch.

        return layers.workload(number)
    thousands = {0: _KINDS, 1: _LAYOUTS, 2: _FUSED, 3: _ACTIVATED}
    kinds = (thousands | {5: [_weights_gradient], 6: [_single]})[number // 1000]
    return kinds[number % len(kinds)](Random(number))


def _size(rng: Random, least: float, most: float, units=(1, 8, 8, 64, 64, 64, 256, 256)) -> int:
    size = 2 ** rng.uniform(least, most)
    unit = rng.choice([unit for unit in units if unit <= size] or [1])
    return round(size / unit) * unit


def _sides(rng: Random, rows=(7, 14), batch: int = 1) -> tuple[int, int, int]:
    while True:
        aligned = (1, 2, 8) if rng.random() < 0.12 else (16, 64, 64, 128, 256, 256)
        m, n, k = _size(rng, *rows), _size(rng, 6, 14, aligned), _size(rng, 6, 13.5, aligned)
        largest = batch * max(m * n, m * k / 2, n * k / 2)
        if 2**25 < batch * m * n * k < _MOST_PRODUCTS and largest < _MOST_ELEMENTS:
            return m, n, k


def _product(rng: Random, rows=(7, 14), batches=(1,)) -> tirx.PrimFunc:
    batch, dtype = rng.choice(batches), rng.choice(["float16", "bfloat16"])
    layout = rng.choice(["nt", "nt", "nt", "nn", "nn", "tn", "tt"])
    epilogue = rng.choice(["none", "none", "bias", "bias, relu", "residual"])
    return contraction(batch, *_sides(rng, rows, batch), dtype, layout, epilogue)


def _weights_gradient(rng: Random) -> tirx.PrimFunc:
    """About one wave of tiles, each with a long sum over the tokens."""
    m, n = (_size(rng, 9, 11.2, (128, 256)) for _ in range(2))
    layout = rng.choice(["tn", "tn", "tn", "nt"])
    return contraction(1, m, n, _size(rng, 12, 14.2, (1024,)), "bfloat16", layout, "none")


def _other_types(rng: Random) -> tirx.PrimFunc:
    dtype = rng.choice(["int8", "float8_e4m3fn", "float32", "int4"])
    if dtype == "int4":
        sides = _size(rng, 0, 8), _size(rng, 11, 13, [256]), _size(rng, 10, 12, [256])
        return workloads.quantized_linear(*sides, bits=rng.choice([4, 4, 8]))
    layout = rng.choice(["nt", "nt", "nn"])
    return workloads.matmul(*_sides(rng, (5, 12)), dtype, layout)


def _gelu(rng: Random) -> tirx.PrimFunc:
    return workloads.linear_gelu(*_sides(rng, (5, 13)))


def _convolution(rng: Random) -> tirx.PrimFunc:
    side, channels = rng.choice([(112, 32), (56, 64), (28, 128), (17, 192), (14, 256), (7, 512)])
    size, stride = rng.choice([(3, 1), (3, 1), (3, 2), (1, 1), (1, 2), (5, 1)])
    filters = channels * rng.choice([1, 1, 2, 4 if size == 1 else 1])
    if rng.random() < 0.1:
        side, channels, filters, size, stride = 128, rng.choice([3, 4]), 64, 7, 2
    batch = rng.choice([1, 4, 8, 24, 32])
    return workloads.conv2d(batch, side, side, channels, filters, size, stride, size // 2)


def _attention(rng: Random) -> tirx.PrimFunc:
    keys = _size(rng, 7.5, 12, [1, 64, 128, 256])
    queries = keys if rng.random() < 0.8 else _size(rng, 0, 8)
    heads = rng.choice([8, 12, 16, 32])
    batch = max(1, min(16, int(2 ** rng.uniform(24, 27.5) / (heads * keys * max(queries, 256)))))
    mask = rng.choice([{}, {}, {"causal": True}, {"causal": True}, {"padded": True}])
    layout = rng.choice(["bhsd", "bshd"])
    head = rng.choice([64, 64, 128, 128, 80, 32])
    return workloads.attention(batch, heads, queries, keys, head, layout=layout, **mask)


def _plane(rng: Random, columns=(6, 15.5)) -> tuple[int, int]:
    length = _size(rng, *columns)
    return max(1, _size(rng, 19.5, 24.5) // length), length


def _norm(rng: Random) -> tirx.PrimFunc:
    shape, dtype = _plane(rng), rng.choice(["float16", "bfloat16", "float32"])
    return rng.choice(
        [
            partial(workloads.softmax, *shape, dtype),
            partial(workloads.rms_norm, *shape, dtype),
            partial(unary, shape, widened(layer_norm), dtype),
        ]
    )()


def _reduction(rng: Random) -> tirx.PrimFunc:
    shape, axis = _plane(rng, (5, 19)), rng.choice([0, 1, 1])
    sums = widened(partial(topi.sum, axis=axis))
    operator = rng.choice([sums, sums, widened(log_sum_exp), partial(topi.argmax, axis=axis)])
    if rng.random() < 0.25:
        return workloads.matmul(1, *_plane(rng, (10, 13)), layout=rng.choice(["nt", "nn"]))
    return unary(shape, operator)


def _map(rng: Random) -> tirx.PrimFunc:
    operator = rng.choice([lambda x: x * 2 + 1, widened(topi.tanh), topi.transpose, laplacian])
    return unary(_plane(rng, (8, 13)), operator, rng.choice(["float16", "float32"]))


def _window(rng: Random) -> tirx.PrimFunc:
    side, channels = rng.choice([(112, 32), (56, 96), (28, 192), (14, 576), (7, 960)])
    batch, size, stride = rng.choice([2, 8, 32]), rng.choice([3, 3, 5]), rng.choice([1, 1, 2])
    if rng.random() < 0.6:
        return workloads.depthwise_conv2d(batch, side, side, channels, size, stride, size // 2)
    layout = rng.choice(["NHWC", "NCHW"])
    shape = [{"N": batch, "C": channels}.get(letter, side) for letter in layout]
    window = (3, 3), (2, 2), (1, 1), (1,) * 4
    return unary(shape, lambda x: topi.nn.pool2d(x, *window, "max", layout=layout))


def _image(rng: Random, widths=_WIDTHS) -> tuple[int, ...]:
    rank = rng.choice([1, 2, 2, 2, 3])
    side = _size(rng, *[(9, 14), (4, 7.6), (3.2, 5.5)][rank - 1], units=(1, 1, 8))
    return rng.choice([1, 4, 8, 16, 32]), rng.choice(widths), *[side] * rank


def _any_convolution(
    rng: Random, transposed=False, depthwise=False, dtype="bfloat16", activations=_USUAL
):
    """Its input lies as a model's graph leaves it, and its result either way."""
    most = 2**32 if dtype == "float32" else _MOST_PRODUCTS
    while True:
        shape, filters = _image(rng), rng.choice(_WIDTHS[1:])
        groups = rng.choice([1, 1, 1, gcd(shape[1] // 8, filters // 4, 8)])
        last = rng.choice(["xw", "xw", "xwy"])
        if depthwise:
            filters, groups, last = shape[1], shape[1], ""
        taps = rng.choice([3, 3, 3, 4, 5, 7][: 9 - 2 * (len(shape) - 2)])
        window = taps, 2 if transposed else rng.choice([1, 1, 1, 2]), rng.choice([0, taps // 2])
        activation = rng.choice(activations)
        kind = Convolution(shape, filters, *window, 1, groups, transposed, last, dtype, activation)
        results = shape[0] * filters * prod(kind.sides)
        products = results * shape[1] // groups * taps ** len(kind.sides)
        if 2**21.5 < max(results, prod(shape)) < _MOST_ELEMENTS and products < most:
            return kind.func()


def _channels_last(rng: Random) -> tirx.PrimFunc:
    while not 2**21 < prod(shape := _image(rng)) < _MOST_ELEMENTS:
        pass
    return unary(shape, lambda x: topi.transpose(x, stored(range(len(shape)), True)))


def _linear(rng: Random, dtypes=("bfloat16",), most=_MOST_PRODUCTS) -> tirx.PrimFunc:
    """Of odd sizes, or with a long epilogue."""
    activation = rng.choice(["none", "relu", "silu", "gelu", "mish"])
    units = (1, 1, 2, 64) if activation in ("none", "relu") else (64,)
    while prod(sides := [_size(rng, 9, 12.7, units) for _ in range(3)]) > most:
        pass
    (m, n, k), dtype = sides, rng.choice(dtypes)
    x, w, bias = (te.placeholder(shape, dtype) for shape in ((m, k), (n, k), (n,)))
    r, wide = te.reduce_axis((0, k)), dtype if dtype == "float64" else "float32"
    sums = te.compute((m, n), lambda i, j: te.sum(x[i, r].astype(wide) * w[j, r].astype(wide), r))
    y = te.compute((m, n), lambda i, j: ACTIVATIONS[activation](sums[i, j] + bias[j]).astype(dtype))
    return te.create_prim_func([x, w, bias, y])


def _block_scaled(rng: Random) -> tirx.PrimFunc:
    sides = (_size(rng, 10.5, 12.6, [256]) for _ in range(3))
    return fused.block_scaled(*sides, rng.choice(["float8_e4m3fn", "float8_e4m3fn", "int8"]))


def _gated(rng: Random) -> tirx.PrimFunc:
    kind = rng.choice([fused.gated_linear, fused.gated_linear, fused.linear_cross_entropy])
    return kind(*(_size(rng, *bounds, [256]) for bounds in ((9, 12), (11, 13), (9.5, 11.5))))


def _activations(rng: Random, x: te.Tensor, counts=(1, 1, 2, 3)) -> te.Tensor:
    return activated(x, rng.sample(list(ACTIVATIONS)[1:], rng.choice(counts)))


def _activated_linear(rng: Random) -> tirx.PrimFunc:
    m, n = _size(rng, 10.5, 12.7), _size(rng, 9.5, 12.5, (1, 64))
    k = _size(rng, 8, 12, [64])
    x, w, bias = (te.placeholder(shape, "bfloat16") for shape in ((m, k), (n, k), (n,)))
    r = te.reduce_axis((0, k))
    sums = te.compute(
        (m, n), lambda i, j: te.sum(x[i, r].astype("float32") * w[j, r].astype("float32"), r)
    )
    y = _activations(rng, te.compute((m, n), lambda i, j: sums[i, j] + bias[j]))
    return te.create_prim_func([x, w, bias, topi.cast(y, "bfloat16")])


def _activated_rows(rng: Random, across_channels=False) -> tirx.PrimFunc:
    """Norms among activations. Across an image's channels, they may also change its layout."""
    shape, axis, order = _plane(rng, (7, 14)), 1, None
    if across_channels:
        while not 2**22 < prod(shape := _image(rng)) < _MOST_ELEMENTS:
            pass
        shape, axis = (shape[0], shape[1], prod(shape[2:])), rng.choice([1, 2])
        shape = shape if axis == 1 else stored(shape, True)
        order = rng.choice([None, (0, 2, 1)])

    def centred(x):
        return x - topi.sum(x, axis, keepdims=True) * (1 / shape[axis])

    def scaled(x):
        return x * topi.rsqrt(topi.sum(x * x, axis, keepdims=True) + 1e-5)

    def layers(x):
        norms = centred, scaled, lambda x: scaled(centred(x)), partial(topi.nn.softmax, axis=axis)
        for norm in rng.sample(norms, rng.choice([1, 1, 2])):
            x = norm(_activations(rng, x, (0, 0, 1, 2)))
        x = _activations(rng, x, (0, 1, 2))
        return topi.transpose(x, order) if order else x

    return unary(shape, widened(layers), rng.choice(["bfloat16", "bfloat16", "float32"]))


def _activated_map(rng: Random) -> tirx.PrimFunc:
    return unary(_plane(rng), widened(partial(_activations, rng, counts=(2, 3, 5))), "bfloat16")


_transposed, _depthwise = (
    partial(_any_convolution, **{x: True}) for x in ("transposed", "depthwise")
)
_wide = partial(_linear, dtypes=("float32", "float32", "float64"), most=2**33)
_LAYOUTS: list[Callable[[Random], tirx.PrimFunc]] = [
    _any_convolution, _transposed, _linear, _any_convolution, _channels_last, _any_convolution,
    _depthwise, _transposed, _linear, _any_convolution, _wide,
]  # fmt: skip
_single = partial(_any_convolution, dtype="float32")
_FUSED: list[Callable[[Random], tirx.PrimFunc]] = [
    _transposed, _block_scaled, _transposed, _linear, _transposed, _gated, _transposed, _single,
    _any_convolution,
]  # fmt: skip
_ACTIVATED: list[Callable[[Random], tirx.PrimFunc]] = [
    _activated_linear, _activated_rows, partial(_any_convolution, activations=list(ACTIVATIONS)),
    partial(_activated_rows, across_channels=True), _activated_linear,
    partial(_transposed, activations=list(ACTIVATIONS)), _activated_rows, _activated_map,
    partial(_activated_rows, across_channels=True), _activated_linear,
    partial(_any_convolution, activations=list(ACTIVATIONS)),
]  # fmt: skip
_few_rows = partial(_product, rows=(1, 8))
_KINDS: list[Callable[[Random], tirx.PrimFunc]] = [
    _product, _few_rows, _norm, _convolution, _attention, _product, _reduction, _other_types,
    partial(_product, rows=(5, 10), batches=(4, 12, 32, 128)), _map, _product, _few_rows, _norm,
    _convolution, _window, _gelu, _attention,
]  # fmt: skip
