"""Sparse, packed and block-scaled products, each with its answer in NumPy."""

import ml_dtypes
import numpy as np
from tvm import te, tirx

from autosched import workloads
from tests.support.programs import Example


class Coded(Example):
    """Its integers take every pattern of bits, except that exponents stay near their bias."""

    def arguments(self, seed=0):
        arrays, rng = super().arguments(seed), np.random.default_rng(seed)
        for n, param in enumerate(self.func.params[: self.inputs]):
            if arrays[n].dtype.kind in "iu":
                limits = np.iinfo(arrays[n].dtype)
                ends = (123, 131) if param.name.startswith("Scale") else (limits.min, limits.max)
                arrays[n] = rng.integers(*ends, arrays[n].shape, arrays[n].dtype, endpoint=True)
        return arrays


def fields(words, bits, count):
    """So many of each word of the last axis, lowest first."""
    every = words.astype("int64")[..., None] >> bits * np.arange(count) & (1 << bits) - 1
    return every.reshape(*words.shape[:-1], -1)


def expanded(values, words, in_word=16):
    """The dense rows. A pair of positions is made distinct and ascending."""
    pairs = fields(words, 2, in_word)[..., : values.shape[-1]].reshape(*values.shape[:-1], -1, 2)
    first = np.minimum(pairs[..., 0], 2)
    places = np.stack([first, np.maximum(pairs[..., 1], first + 1)], -1)
    dense = np.zeros((*places.shape[:-1], 4))
    np.put_along_axis(dense, places, values.reshape(places.shape), -1)
    return dense.reshape(*values.shape[:-1], -1)


def sparse_linear(m, n, k, dtype="float16"):
    func = workloads.sparse_linear(m, n, k, dtype)
    return Coded(func, lambda a, values, words: a @ expanded(values, words.T).T, 3)


def position(word, r, in_word):
    """Spelled otherwise than in the workload."""
    code = word.astype("int32") >> r % in_word // 2 * 4
    first = tirx.min(code & 3, 2)
    return tirx.if_then_else(r % 2 == 1, tirx.max((code & 15) // 4, first + 1), first)


def sparse_on_the_left(batch=2, m=72, n=40, k=192):
    """In a batch, with positions row by row in 16 bits, b with K outermost, and an epilogue."""
    values = te.placeholder((batch, m, k // 2), "bfloat16", "Values")
    words = te.placeholder((batch, m, k // 16), "uint16", "Positions")
    x, bias = te.placeholder((batch, k, n), "bfloat16", "X"), te.placeholder((m,), "float32")
    g, s = te.reduce_axis((0, k // 4), "g"), te.reduce_axis((0, 2), "s")

    def element(b, i, j):
        taken = x[b, 4 * g + position(words[b, i, g // 4], 2 * g + s, 8), j]
        return te.sum(values[b, i, 2 * g + s].astype("float32") * taken.astype("float32"), [g, s])

    total = te.compute((batch, m, n), element, "Sum")
    out = te.compute(total.shape, lambda b, i, j: te.max(total[b, i, j] + bias[i], 0.0), "Out")
    return Coded(
        te.create_prim_func([values, words, x, bias, out]),
        lambda v, p, x, bias: np.maximum(expanded(v, p, 8) @ x + bias[:, None], 0),
        4,
    )


def sparse_convolution(length=50, channels=32, filters=24):
    """Three taps, padded, with positions in bytes and a scale for each filter."""
    x = te.placeholder((length, channels), "float16", "X")
    values = te.placeholder((filters, 3, channels // 2), "float16", "Values")
    words = te.placeholder((filters, 3, channels // 8), "uint8", "Positions")
    gain = te.placeholder((filters,), "float32", "Gain")
    t, r = te.reduce_axis((0, 3), "t"), te.reduce_axis((0, channels // 2), "r")

    def element(i, j):
        taken = x[i + t - 1, r // 2 * 4 + position(words[j, t, r // 4], r, 4)]
        inside = tirx.if_then_else(
            tirx.all(i + t >= 1, i + t <= length), taken, tirx.const(0, x.dtype)
        )
        return te.sum(
            inside.astype("float32") * values[j, t, r].astype("float32") * gain[j], [t, r]
        )

    def answer(x, values, words, gain):
        padded, dense = np.pad(x, ((1, 1), (0, 0))), expanded(values, words, 4)
        return sum(padded[t : t + length] @ dense[:, t].T for t in range(3)) * gain

    out = te.compute((length, filters), element, "Sum")
    return Coded(te.create_prim_func([x, values, words, gain, out]), answer, 4)


def float4s(words, in_word=2):
    return fields(words, 4, in_word).astype("uint8").view(ml_dtypes.float4_e2m1fn).astype("float64")


def scaled_matmul(m, n, k, format):
    def dense(values, scales):
        values = values if format == "mxfp8" else float4s(values)
        scales = (
            np.abs(scales).repeat(16, 1) if format == "nvfp4" else 2 ** (scales - 127).repeat(32, 1)
        )
        return values * scales[:, :k]

    func = workloads.scaled_matmul(m, n, k, format)
    return Coded(func, lambda a, x, b, y: dense(a, x) @ dense(b, y).T, 4)


def nvfp4_as_libraries_store_it(batch=2, m=128, n=136, k=128):
    """Words of 32 bits, a's scales in tiles of 128 × 4, b's with K outermost, and one factor."""
    a, b = (te.placeholder((batch, x, k // 8), "int32", name) for x, name in ((m, "A"), (n, "B")))
    tiled = te.placeholder((batch, m // 128, k // 64, 32, 4, 4), "float8_e4m3fn", "TiledScales")
    turned = te.placeholder((batch, k // 16, n), "float8_e4m3fn", "TurnedScales")
    alpha, r = te.placeholder((1,), "float32", "Alpha"), te.reduce_axis((0, k), "k")

    def value(word):
        code, size = word >> r % 8 * 4 & 15, tirx.const(0, "float32")
        for number, each in enumerate([0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0], 1):
            size = tirx.Select(code % 8 == number, each, size)
        return tirx.Select(code >= 8, -size, size)

    def element(p, i, j):
        own = tiled[p, i // 128, r // 64, i % 32, i % 128 // 32, r // 16 % 4], turned[p, r // 16, j]
        x, y = (te.abs(each.astype("float32")) for each in own)
        return te.sum(alpha[0] * y * value(a[p, i, r // 8]) * value(b[p, j, r // 8]) * x, r)

    def answer(a, b, tiled, turned, alpha):
        scales = tiled.transpose(0, 1, 4, 3, 2, 5).reshape(batch, m, -1), turned.mT
        a, b = (
            float4s(x, 8) * np.abs(y).repeat(16, 2) for x, y in zip((a, b), scales, strict=True)
        )
        return alpha * a @ b.mT

    out = te.compute((batch, m, n), element, "Sum")
    return Coded(te.create_prim_func([a, b, tiled, turned, alpha, out]), answer, 5)


def int4_matmul(m=24, n=40, k=192):
    a, b = (te.placeholder((x, k // 8), "int32", name) for x, name in ((m, "A"), (n, "B")))
    r = te.reduce_axis((0, k), "k")

    def signed(code):
        return (code ^ 8) - 8

    out = te.compute(
        (m, n),
        lambda i, j: te.sum(
            signed(a[i, r // 8] >> r % 8 * 4 & 15) * signed(b[j, r // 8] >> r % 8 * 4 & 15), r
        ),
        "Sum",
    )
    return Coded(
        te.create_prim_func([a, b, out]),
        lambda a, b: signed(fields(a, 4, 8)) @ signed(fields(b, 4, 8)).T,
    )
