"""Indices that wrap around, which LLVM's loop vectoriser and TVM's flattening both misread."""

from random import Random

import numpy as np
import pytest
from tvm import te, tirx, topi

import autosched

ROWS, COLUMNS = 64, 512
LOW_BITS = {
    "mask": lambda j, period: j & (period - 1),
    "remainder": lambda j, period: j % period,
    "unsigned": lambda j, _: j.astype("uint8").astype("int32"),
    "falling": lambda j, _: (100 - j).astype("uint8").astype("int32"),
    "signed": lambda j, _: j.astype("int8").astype("int32") + 128,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("spelling", LOW_BITS)
def test_a_padded_sum_of_wrapped_elements(spelling, seed):
    random = Random(seed)
    taps = [
        (random.randint(-1, 1), random.choice([-33, -1, 1, 5, 200]), random.choice([16, 64, 512]))
        for _ in range(3)
    ]

    def total(x, i, j):
        wrap = LOW_BITS[spelling]
        return sum(x[(i + down) % 8, wrap(j + across, period)] for down, across, period in taps)

    def element(i, j):
        return total(given, i, j) + tirx.if_then_else(j > 0, given[i, j - 1], 0.0)

    given, shape = te.placeholder((ROWS, COLUMNS)), (32, random.choice([256, 300, 512]))
    func = te.create_prim_func([given, te.compute(shape, element)])
    x = np.random.default_rng(seed).integers(0, 999, (ROWS, COLUMNS)).astype("float32")
    i, j = np.indices(shape)
    want = total(x, i, j) + np.where(j > 0, x[i, j - 1], 0)
    (schedule,) = autosched.sample(func, "cpu", 1, seed, patch_0=32, patch_1=2)
    autosched.compile(schedule, "cpu")(x, got := np.zeros_like(want))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("step, period", [(1, 100), (1, 50), (2, 100)])
def test_a_ring_is_read_backwards_from_a_loaded_position(step, period):
    ring, head = te.placeholder((16, 100)), te.placeholder((1,), "int32")
    weighted = te.compute(
        ring.shape, lambda i, j: ring[i, (head[0] - step * j) % period] * j.astype("float32")
    )
    func = te.create_prim_func([ring, head, topi.sum(weighted, 1)])
    kernel = autosched.compile(*autosched.sample(func, "cpu", 1), "cpu")
    x, j = np.random.default_rng(0).integers(0, 99, (16, 100)).astype("float32"), np.arange(100)
    for at in (-7, 0, 42, 317):
        kernel(x, np.array([at], "int32"), got := np.zeros(16, "float32"))
        np.testing.assert_array_equal(got, x[:, (at - step * j) % period] @ j)


def test_the_distance_from_a_loaded_position_is_a_value():
    head = te.placeholder((1,), "int32")
    func = te.create_prim_func([head, te.compute((8, 64), lambda i, j: (head[0] + (i - j)) % 50)])
    i, j = np.indices((8, 64))
    for schedule in autosched.sample(func, "cpu", 2):
        autosched.compile(schedule, "cpu")(np.array([9], "int32"), got := np.zeros_like(i, "int32"))
        np.testing.assert_array_equal(got, (9 + i - j) % 50)
