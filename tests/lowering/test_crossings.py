"""Reductions down the rows of a sweep join its kernel, and leave only partial results to add."""

from dataclasses import replace
from random import Random

import pytest
from tvm import te, topi

import autosched
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.support import crossings, programs
from tests.support.emulator import emulate

H100 = "nvidia/nvidia-h100"


def steps_of(func, seed=0, **pins):
    """On a GPU of one SM, so that a few rows are enough for several rounds."""
    hardware = replace(describe(H100), cores=1)
    return make_space(accept(func), hardware, None, select(None), pins).sample(Random(seed)).steps


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", crossings.EXAMPLES)
def test_one_sweep_reads_the_inputs(name, seed):
    func, expected = crossings.EXAMPLES[name](132)
    steps = steps_of(func, seed, cross=True)
    first, *finishing = (step[3] for step in steps if step[0] == "sweep")
    assert len(first["crossing"]) == len(finishing) > 0
    schedule = apply_steps(accept(func), steps)
    crossings.check(func, expected, lambda *arrays: emulate(schedule, arrays))
    if name != "batches":
        crossings.check(func, expected, programs.without_threads(schedule))


def test_they_may_stay_apart():
    func, expected = crossings.EXAMPLES["weights_first"](64)
    (schedule,) = autosched.sample(func, H100, 1, cross=False)
    crossings.check(func, expected, lambda *arrays: emulate(schedule, arrays))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_a_reduction_that_needs_the_others_whole_result_is_right(first):
    x = te.placeholder((80, 72), "float32")
    y = x / topi.sum(x * x, first, keepdims=True)
    func = te.create_prim_func([x, y / topi.sum(y * y, 1 - first, keepdims=True)])

    def expected(x):
        y = x / (x * x).sum(first, keepdims=True)
        return [y / (y * y).sum(1 - first, keepdims=True)]

    for schedule in autosched.sample(func, H100, 3):
        crossings.check(func, expected, lambda *arrays, each=schedule: emulate(each, arrays))
