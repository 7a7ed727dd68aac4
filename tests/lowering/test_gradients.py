"""Chains whose weights come from several products, as those of attention's gradient do."""

import numpy as np
import pytest

import autosched
from autosched.inspection.interpreter import interpret
from benchmarks.checks.programs import first_fault
from tests.lowering.test_chains import H100, MMA, TILE, WGMMA, schedule_of
from tests.support import programs
from tests.support.chains import LOWEST
from tests.support.emulator import counted_wgmmas, emulate
from tests.support.gradients import GRADIENTS, OF_PRODUCTS, Gradient

RECOMPUTED = {"fusion": "recomputed"}


@pytest.mark.parametrize("name", OF_PRODUCTS)
@pytest.mark.parametrize(
    ("family", "pins"),
    [
        (WGMMA, {"overlap": True, "tma": True}),
        pytest.param(WGMMA, {"overlap": False, "tma": False}, marks=pytest.mark.slow),
        pytest.param(MMA, {}, marks=pytest.mark.slow),
    ],
)
def test_no_product_of_a_chain_reaches_memory(name, family, pins):
    example = OF_PRODUCTS[name]
    schedule = schedule_of(example.func, family, **TILE, persistent=False, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert autosched.compile(schedule, H100)._binary.workspace_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_matches_float64_and_stores_no_scores(name):
    example, family = GRADIENTS[name], MMA if name == "dense" else WGMMA
    schedule = schedule_of(example.func, family, split_k=1, on_demand=False, **RECOMPUTED)
    example.check(lambda *arrays: emulate(schedule, arrays))
    example.check(lambda *arrays: interpret(schedule, arrays, H100))
    example.check(programs.without_threads(schedule))
    assert [each.name for each in schedule.mod["main"].body.block.alloc_buffers] == ["Delta"]


@pytest.mark.slow
def test_masked_tiles_are_skipped_unless_a_log_sum_exp_is_as_low_as_they(monkeypatch):
    example, issued = Gradient(1, 128, 128, 16), counted_wgmmas(monkeypatch)
    schedule = schedule_of(example.func, **TILE, overlap=False, **RECOMPUTED)
    example.check(lambda *arrays: emulate(schedule, arrays))
    warps, each_tile = 4, 3 * 4 + 5
    assert len(issued) == warps * each_tile * 3

    # The first query then gives every later key a weight of one.
    arrays = example.arguments()
    arrays[4][0, 0, 0] = LOWEST
    emulate(schedule, arrays)
    np.testing.assert_allclose(arrays[-1][0, 0, -1], arrays[5][0, 0, 0], atol=0.3)


@pytest.mark.slow
def test_an_added_minus_infinity_is_a_mask(monkeypatch):
    example, issued = OF_PRODUCTS["added_mask"], counted_wgmmas(monkeypatch)
    schedule = schedule_of(example.func, **TILE, overlap=False)
    example.check(lambda *arrays: emulate(schedule, arrays))
    warps, each_tile, batches, tiles = 4, 2 + 4, 2, 3
    assert len(issued) == warps * each_tile * batches * tiles


@pytest.mark.slow
def test_a_gradient_passes_the_check():
    func = GRADIENTS["causal"].func
    schedule = schedule_of(func, **TILE, **RECOMPUTED)
    assert first_fault(func, 0, lambda *arrays: emulate(schedule, arrays)) is None


@pytest.mark.slow
def test_a_cpu_reads_a_further_product_from_memory():
    example = OF_PRODUCTS["gated"]
    (schedule,) = autosched.sample(example.func, "cpu", 1, fusion="none")
    assert "_chain" in schedule.mod.script()
    example.check(autosched.compile(schedule, "cpu"))
