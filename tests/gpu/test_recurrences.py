"""Scans and chunked recurrences on the device, where blocks really do wait for each other."""

from functools import partial

import numpy as np
import pytest
from tvm import te, topi

import autosched
from benchmarks.checks.programs import on_device
from tests.support.recurrences import MATRICES, SCANS

pytestmark = pytest.mark.gpu

CASES = SCANS | MATRICES


@pytest.mark.parametrize("name", CASES)
def test_sampled_schedules_give_the_answer(name):
    for schedule in autosched.sample(CASES[name].func, "cuda", 2):
        CASES[name].check(partial(on_device, autosched.compile(schedule, "cuda")))


def test_a_long_row_gives_the_same_bits_on_every_run(log):
    x = te.placeholder((2, 1 << 22))
    with pytest.warns(autosched.AutoschedWarning):
        kernel = autosched.build(te.create_prim_func([x, topi.cumsum(x, 1)]), "cuda", log=log)
    assert "poll_word" in kernel.source
    given = np.random.default_rng(0).random((2, 1 << 22), "float32")
    results = np.zeros((5, *given.shape), "float32")
    for result in results:
        on_device(kernel, given, result)
    assert (results == results[0]).all()
    np.testing.assert_allclose(results[0], given.cumsum(1, "float64"), rtol=2e-6)
