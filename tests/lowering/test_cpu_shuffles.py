"""A CPU's transposed and strided loads, its windows, and what it fetches ahead."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from tvm import te, topi

import autosched
from autosched.tir import dtypes


def compiled(tensors, **pins):
    (schedule,) = autosched.sample(te.create_prim_func(tensors), "cpu", 1, **pins)
    return autosched.compile(schedule, "cpu")


def normal(*tensors):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(list(map(int, each.shape)), "f") for each in tensors]


@pytest.mark.parametrize(
    ("shape", "order", "dtype", "patch"),
    [
        ((37, 50), (1, 0), "float32", (8, 8)),
        ((37, 50), (1, 0), "bfloat16", (16, 4)),
        ((3, 20, 5, 7), (0, 2, 3, 1), "int8", (8, 8, 2)),
        ((9, 2, 12), (2, 1, 0), "float64", (4, 2, 4)),
    ],
)
def test_a_transposition_is_shuffled(shape, order, dtype, patch):
    x = te.placeholder(shape, dtype, "X")
    pins = {f"patch_{n}": size for n, size in enumerate(patch)}
    kernel = compiled([x, topi.transpose(x, order)], swap=False, **pins)
    given = np.random.default_rng(0).integers(-99, 99, shape).astype(dtypes.as_numpy(dtype))
    kernel(given, out := np.empty(given.transpose(order).shape, given.dtype))
    np.testing.assert_array_equal(out, given.transpose(order))
    assert "shufflevector" in kernel.source


@pytest.mark.parametrize(("stride", "lanes"), [(2, 8), (3, 4), (4, 21), (4, 2)])
def test_a_strided_load_takes_its_own_elements(stride, lanes):
    x = te.placeholder((20 * stride + 1,), "int32", "X")
    kernel = compiled([x, te.compute((21,), lambda i: x[i * stride] + 1)], patch_0=lanes)
    kernel(given := np.arange(20 * stride + 1, dtype="int32") ** 2, out := np.empty(21, "int32"))
    np.testing.assert_array_equal(out, given[::stride] + 1)


@pytest.mark.parametrize(("taps", "stride", "patch"), [((5, 7), 1, (27, 4)), ((5, 4), 2, (8, 2))])
def test_the_rows_of_a_patch_share_a_large_window(taps, stride, patch):
    x, w = te.placeholder((2, 3, 19, 29), name="X"), te.placeholder((3, 1, *taps), name="W")
    y = topi.nn.depthwise_conv2d_nchw(x, w, stride, 2, 1)
    kernel = compiled([x, w, y], width=1, patch_0=patch[0], patch_1=patch[1])
    given, weights = normal(x, w)
    kernel(given, weights, out := np.empty(list(map(int, y.shape)), "f"))
    windows = sliding_window_view(np.pad(given, [(0, 0), (0, 0), (2, 2), (2, 2)]), taps, (2, 3))
    expected = np.einsum("nchwij,cij->nchw", windows[:, :, ::stride, ::stride], weights[:, 0])
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_later_passes_fetch_the_next_row_of_a_large_input():
    kernel = autosched.compile(
        *autosched.sample(
            autosched.workloads.softmax(301, 1000, "float32"), "cpu", 1, fused=3, width=32
        ),
        "cpu",
    )
    given = np.random.default_rng(0).standard_normal((301, 1000), "f")
    kernel(given, out := np.empty_like(given))
    np.testing.assert_allclose(out, special.softmax(given, 1), rtol=1e-5)
    assert "llvm.prefetch" in kernel.source


@pytest.mark.parametrize(("copy", "seed"), [("none", 0), ("none", 1), ("registers", 2)])
def test_a_convolution_reads_its_windows_in_place_and_stores_channels_first(copy, seed):
    x, w = te.placeholder((2, 9, 10, 32), name="X"), te.placeholder((3, 3, 32, 20), name="W")
    y = topi.transpose(topi.nn.conv2d_nhwc(x, w, 1, 1, 1), (0, 3, 1, 2))
    func, pins = te.create_prim_func([x, w, y]), {"swap": False, "repeat_rows": 4, "copy_a": copy}
    kernel = autosched.compile(*autosched.sample(func, "cpu", 1, seed, **pins), "cpu")
    given, weights = normal(x, w)
    given[0, 0, -1] = np.nan  # It lies just before the padding of the next row.
    kernel(given, weights, out := np.empty((2, 20, 9, 10), "f"))
    windows = sliding_window_view(np.pad(given, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    np.testing.assert_allclose(out, np.einsum("nhwcij,ijcf->nfhw", windows, weights), atol=1e-4)


@pytest.mark.parametrize(("size", "stride", "channels"), [(7, 2, 12), (3, 1, 20), (2, 1, 37)])
def test_windows_whose_rows_are_no_whole_vectors_are_read_in_place(size, stride, channels):
    x, w = te.placeholder((2, 17, 19, channels)), te.placeholder((size, size, channels, 24))
    y = topi.nn.conv2d_nhwc(x, w, stride, size // 2, 1)
    kernel = compiled([x, w, y], swap=False, repeat_rows=4, copy_a="none")
    given, weights = normal(x, w)
    given[0, 0, -1] = np.nan
    kernel(given, weights, out := np.empty(list(map(int, y.shape)), "f"))
    padded = np.pad(given, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)])
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    np.testing.assert_allclose(out, np.einsum("nhwcij,ijcf->nhwf", windows, weights), atol=1e-4)


@pytest.mark.parametrize(
    ("axis", "pins"),
    [
        (1, {"width": 32, "split_k": 1}),
        (0, {"width": 1, "patch_0": 32, "split_k": 1}),
        (0, {"width": 1, "patch_0": 32, "split_k": 8}),
    ],
)
def test_a_lone_pass_fetches_ahead_along_rows_and_down_columns(axis, pins):
    x = te.placeholder((1030, 2050))
    kernel = compiled([x, topi.sum(x, axis)], **pins)
    (given,) = normal(x)
    kernel(given, out := np.empty(given.shape[1 - axis], "f"))
    np.testing.assert_allclose(out, given.sum(axis, "d"), atol=1e-4)
    assert "llvm.prefetch" in kernel.source


@pytest.mark.parametrize("bits", [2, 4])
def test_packed_weights_are_shuffled_out_of_whole_words(bits):
    count, k = 32 // bits, te.reduce_axis((0, 256))
    x, w = te.placeholder((256,)), te.placeholder((5, 256 // count), "int32")

    def weight(i):
        return ((w[i, k // count] >> (k % count * bits)) & (2**bits - 1)).astype("float32")

    kernel = compiled([x, w, te.compute((5,), lambda i: te.sum(x[k] * weight(i), k))], width=32)
    rng = np.random.default_rng(0)
    given, weights = rng.integers(-9, 9, 256).astype("f"), rng.integers(0, 2**bits, (5, 256))
    words = (weights.reshape(5, -1, count) << np.arange(0, 32, bits)).sum(2).astype("int32")
    kernel(given, words, out := np.empty(5, "f"))
    np.testing.assert_array_equal(out, weights @ given)
    assert "insertelement <32 x i32>" not in re.sub(r".*poison.*", "", kernel.source)
