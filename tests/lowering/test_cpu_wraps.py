"""Indices that keep only their low bits, which LLVM's loop vectoriser takes for consecutive."""

from random import Random

import numpy as np
import pytest
from tvm import te, tirx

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
