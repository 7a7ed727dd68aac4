"""Kernels compute what was written: no law of the reals is applied, and long sums do not drift."""

import numpy as np
import pytest
from tvm import te, tirx

import autosched
from tests.support import arithmetic, checking
from tests.support.emulator import emulate

H100 = "nvidia/nvidia-h100"


def on_the_cpu(schedule, arrays):
    autosched.compile(schedule, "cpu")(*arrays)


def emulated(schedule, arrays):
    autosched.compile(schedule, H100)
    emulate(schedule, arrays)


WAYS = {"cpu": on_the_cpu, H100: emulated}


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize("batch", range(3))
def test_random_stages_match_numpy_bit_for_bit(batch, target):
    for seed in range(20 * batch, 20 * batch + 20):
        arithmetic.check_bits(seed, target, WAYS[target])


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize("name", arithmetic.TEMPTING)
def test_what_a_simplifier_would_fold_is_kept(name, target):
    arithmetic.check_kept(name, target, WAYS[target])


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize("name", arithmetic.TRUNCATED)
def test_a_truncated_division_rounds_each_lane_towards_zero(name, target):
    arithmetic.check_truncation(name, target, WAYS[target])


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize("name", arithmetic.UNFOLDED)
def test_an_index_need_not_be_one_that_tvm_can_fold(name, target):
    arithmetic.check_unfolded(name, target, WAYS[target])


@pytest.mark.parametrize("target", WAYS)
def test_joined_integers_wrap_inside_a_comparison(target):
    a, b = (te.placeholder((128,), "int32", name) for name in "ab")
    joined = te.compute((256,), lambda i: tirx.if_then_else(i < 128, a[i], b[i - 128]))
    more = te.compute((256,), lambda i: joined[i] + 1)
    grows = te.compute((256,), lambda i: more[i] > joined[i])
    x = np.resize(np.array([2**31 - 1, 5], "int32"), 128)
    (schedule,) = autosched.sample(te.create_prim_func([a, b, grows]), target, 1)
    WAYS[target](schedule, [x, x, got := np.zeros(256, "bool")])
    assert got.tolist() == [False, True] * 128


@pytest.mark.parametrize("name", arithmetic.LONG_SUMS)
def test_a_long_sum_is_as_exact_as_a_pairwise_one(name):
    arithmetic.check_long_sum(name, "cpu", on_the_cpu)


def test_a_sum_onto_another_element_is_no_reduction():
    func = arithmetic.sums_onto_the_row_before
    x, out = np.ones((3, 300), "float32"), np.zeros(3, "float32")
    checking.unscheduled(func)(x, out)
    assert out.tolist() == [300, 301, 302]
