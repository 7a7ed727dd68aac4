"""Arithmetic as it is written, and a check that refuses no right kernel, on the device."""

import pytest
import tvm

import autosched
from autosched.hardware import describe
from autosched.measure.cuda_device import CudaDevice
from autosched.reference import Given, Leeway, Reference
from autosched.reference.bounds import Bounds
from tests.support import arithmetic, checking, formulas, programs, quick

pytestmark = pytest.mark.gpu


def run(schedule, arrays):
    programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0))(*arrays)


@pytest.mark.parametrize("batch", range(4))
def test_random_stages_match_numpy_bit_for_bit(batch):
    for seed in range(25 * batch, 25 * batch + 25):
        arithmetic.check_bits(seed, "cuda", run)


@pytest.mark.parametrize("name", arithmetic.TEMPTING)
def test_what_a_simplifier_would_fold_is_kept(name):
    arithmetic.check_kept(name, "cuda", run)


@pytest.mark.parametrize("name", arithmetic.TRUNCATED)
def test_a_truncated_division_rounds_each_lane_towards_zero(name):
    arithmetic.check_truncation(name, "cuda", run)


@pytest.mark.parametrize("name", arithmetic.UNFOLDED)
def test_an_index_need_not_be_one_that_tvm_can_fold(name):
    arithmetic.check_unfolded(name, "cuda", run)


@pytest.mark.parametrize("name", arithmetic.LONG_SUMS)
def test_a_long_sum_is_as_exact_as_a_pairwise_one(name):
    arithmetic.check_long_sum(name, "cuda", run)


@pytest.mark.parametrize("batch", range(4))
def test_generated_functions_pass_the_devices_own_check(batch):
    checked = 0
    for seed in range(12 * batch, 12 * batch + 12):
        formula, device = formulas.with_loops(seed), CudaDevice(describe("cuda"))
        try:
            cases = Reference(formula.func, device, seed, Leeway(), Given()).cases()
        except autosched.WorkloadError:  # Such as the root of a negative number.
            continue
        checked += 1
        for case in cases:
            plain = formula.plainly(*map(device.download, case.arguments))
            assert Bounds(*map(device.download, case.bounds[2])).first_miss(plain) is None, seed
        bench = checking.bench_for(formula.func, "cuda", cases=cases)
        assert bench.check(checking.compiled(formula.func, "cuda")) is None, seed
    assert checked >= 8


@pytest.mark.parametrize("name", quick.FUNCTIONS)
def test_a_quick_function_is_within_its_bound_everywhere(name):
    quick.check_function(name, run, 1 << 16)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_an_epilogue_reduces_any_angle(name):
    quick.check_function(name, run, 1 << 10, in_epilogue=True)


def test_a_quick_quotient_is_rounded_correctly_unless_it_is_tiny():
    quick.check_division(run, 1 << 16)
