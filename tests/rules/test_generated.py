"""Sampled schedules of random programs, against the unscheduled function."""

import pytest
from hypothesis import given, settings, strategies
from tvm import tirx

import autosched
from autosched.inspection.interpreter import interpret
from autosched.reference import Leeway
from autosched.tir import ir
from benchmarks.checks.programs import first_fault
from benchmarks.functions.generator import generate
from benchmarks.functions.groups import generate_group
from tests.support.emulator import emulate


@pytest.mark.parametrize("target", ["cpu", "nvidia/nvidia-h100"])
@settings(max_examples=30)
@given(seed=strategies.integers(0, 10**6))
@pytest.mark.slow
def test_a_sampled_schedule_gives_the_functions_result(target, seed):
    func = generate(seed, elements=6000 if target == "cpu" else 1000)
    (schedule,) = autosched.sample(func, target, 1, seed)
    run = autosched.compile(schedule, "cpu") if target == "cpu" else lambda *x: emulate(schedule, x)
    assert first_fault(func, seed, run, Leeway(flushes_bfloat16=target == "cpu")) is None


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_the_tile_ir_of_several_products_gives_the_functions_result(seed):
    func = generate_group(seed, elements=2000)
    (schedule,) = autosched.sample(func, "nvidia/nvidia-h100", 1, seed)
    assert first_fault(func, seed, lambda *arrays: interpret(schedule, arrays)) is None


@pytest.mark.parametrize("seed", [573, 852, 1372])
@pytest.mark.slow
def test_an_argmax_of_integers_that_may_wrap_is_shared_among_threads(seed):
    func = generate(seed, elements=400_000)
    (schedule,) = autosched.sample(func, "nvidia/nvidia-h100", 1, seed)
    assert first_fault(func, seed, lambda *arrays: emulate(schedule, arrays)) is None


def test_a_wrong_kernel_is_noticed():
    assert "should be" in first_fault(generate(0, 1000), 0, lambda *arrays: None)


def test_a_refusal_deep_in_an_expression_keeps_its_class():
    """Looking for a chain, analysis gives up inside one of TVM's traversals."""
    func = generate(54, 2_000)
    (schedule,) = autosched.sample(func, "nvidia/nvidia-h100", 1)
    assert first_fault(func, 0, lambda *arrays: emulate(schedule, arrays)) is None

    def refuse(_):
        raise autosched.WorkloadError("no")

    with pytest.raises(autosched.WorkloadError):
        ir.rewrite(func.body, tirx.For, refuse)
