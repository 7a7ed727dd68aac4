"""Chains that share their first products, and so one kernel."""

from random import Random

import numpy as np
import pytest
from tvm import te

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.building import untuned
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from autosched.intrinsics.catalog import select
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.search.setup import make_search, make_space
from autosched.tir import ir
from autosched.tir.relaxations import Relaxations
from tests.lowering.test_chains import H100, MMA, TILE, WGMMA, schedule_of
from tests.support import programs
from tests.support.backward import BACKWARD
from tests.support.emulator import counted_wgmmas, emulate
from tests.support.gradients import GRADIENTS, Gradient
from tests.support.programs import FLOAT, HALF

ATOMICS = Relaxations(nondeterministic=True)
ATOMIC = {"fusion": "merged_atomic", "allowed": ATOMICS}
PAIR = TILE | {"group_rows": 2}


def chains_in(schedule):
    return schedule.mod.script().count('_chain"')


def both_ways(rows, keys, depth, columns=24):
    """Each result has its own copy of the scores, and no two have the same weights."""
    a, b = te.placeholder((rows, depth), HALF), te.placeholder((keys, depth), HALF)
    values = te.placeholder((keys, columns), HALF)

    def product(shape, length, factors):
        k = te.reduce_axis((0, length))

        def element(i, j):
            left, right = factors(i, j, k)
            return te.sum(left.astype(HALF).astype(FLOAT) * right.astype(FLOAT), axis=k)

        return te.compute(shape, element)

    def weights(function):
        scores = product((rows, keys), depth, lambda i, j, d: (a[i, d], b[j, d]))
        return te.compute(scores.shape, lambda i, j: function(scores[i, j]).astype(HALF))

    x, y, z = map(weights, (te.tanh, te.sigmoid, lambda s: 1 / (s * s)))
    results = (
        product((rows, depth), keys, lambda i, e, j: (x[i, j], b[j, e])),
        product((rows, columns), keys, lambda i, e, j: (y[i, j], values[j, e])),
        product((keys, depth), rows, lambda j, e, i: (z[i, j], a[i, e])),
    )
    return te.create_prim_func([a, b, values, *results])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("causal", PAIR | {"ping_pong": True, "store": "tma", "on_demand": True}),
        ("causal", TILE | {"keys": 128, "tma": False, "persistent": True, "ascending": False}),
        ("capped_window", PAIR | {"keys": 128, "ping_pong": False, "quick_math": False}),
        ("dense", TILE | {"store": "tma", "store_slots": 3}),
        ("grouped", PAIR | {"ping_pong": False}),
    ],
)
def test_a_gradient_is_one_kernel_with_atomics(name, pins):
    example = GRADIENTS[name]
    schedule = schedule_of(example.func, **ATOMIC, **pins)
    assert chains_in(schedule) == 1
    example.check(lambda *arrays: emulate(schedule, arrays))
    example.check(lambda *arrays: interpret(schedule, arrays))
    example.check(programs.without_threads(schedule))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "pins"),
    [("causal", WGMMA, PAIR | {"ping_pong": True, "store": "tma"}), ("grouped", MMA, {"keys": 32})],
)
def test_without_atomics_two_of_its_three_chains_share_a_kernel(name, family, pins):
    example = GRADIENTS[name]
    schedule = schedule_of(example.func, family, fusion="merged", **pins | {"split_k": 1})
    assert chains_in(schedule) == 2
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert "cp.reduce" not in autosched.compile(schedule, H100).source


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKWARD)
def test_a_merged_backward_pass_is_the_slope_of_its_forward_pass(name):
    example = BACKWARD[name]()
    schedule = schedule_of(example.func, **ATOMIC, **PAIR | {"keys": [64, 128]})
    assert chains_in(schedule) == 1
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.slow
def test_five_products_run_on_each_tile_that_the_mask_lets_through(monkeypatch):
    example, issued = Gradient(1, 192, 192, 16), counted_wgmmas(monkeypatch)
    schedule = schedule_of(example.func, **ATOMIC, **TILE)
    example.check(lambda *arrays: emulate(schedule, arrays))
    warps, each_tile, tiles = 4, 2 * 1 + 3 * 4, 1 + 2 + 3
    assert len(issued) == warps * each_tile * tiles


def test_rows_past_the_edge_add_nothing_though_their_weights_are_infinite():
    schedule, rng = schedule_of(both_ways(70, 40, 18), **ATOMIC, **TILE), np.random.default_rng(0)
    a, b, values = (rng.uniform(0.1, 0.4, x).astype(HALF) for x in ((70, 18), (40, 18), (40, 24)))
    results = [np.empty(x, FLOAT) for x in ((70, 18), (70, 24), (40, 18))]
    emulate(schedule, [a, b, values, *results])
    scores = a.astype("float64") @ b.T
    answers = np.tanh(scores) @ b, 1 / (1 + np.exp(-scores)) @ values, (scores**-2).T @ a
    assert chains_in(schedule) == 1
    for got, want in zip(results, answers, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-3)


def test_atomics_are_used_only_if_allowed_and_are_then_declared():
    func, pins = accept(both_ways(70, 40, 16)), {"fusion": ["merged_atomic", "none"]}
    for allowed in (Relaxations(), ATOMICS):
        space, rng = make_space(func, describe(H100), None, select(None), pins, allowed), Random(0)
        traces = [space.sample(rng) for _ in range(10)]
        merged = ["merged_atomic" in each.decisions.values() for each in traces]
        assert [each.needs.nondeterministic for each in traces] == merged
        assert any(merged) == allowed.nondeterministic


@pytest.mark.slow
def test_a_search_soon_tries_it_but_an_untuned_build_does_not():
    func = accept(workloads.attention_backward(1, 32, 2048, 2048, 128, "bfloat16", causal=True))
    for pins, expected in (({}, True), (untuned.UNTUNED, False)):
        space = make_space(func, describe(H100), None, select(None), pins, ATOMICS)
        traces = make_search(space, 0, effort=0.1).propose(8)
        assert any("merged_atomic" in x.decisions.values() for x in traces) == expected


@pytest.mark.slow
def test_heads_of_128_fit_the_registers_and_need_memory_only_for_one_gradient():
    func = workloads.attention_backward(1, 32, 2048, 2048, 128, "bfloat16", causal=True)
    pins = PAIR | {"tma": True, "store": "tma", "quick_math": True, "on_demand": True}
    schedule = schedule_of(func, cores=132, **ATOMIC, **pins)
    source = autosched.compile(schedule, H100).source
    assert compile_cuda(source, "sm_90a").spilled == 0
    sizes = map(ir.bytes_of, schedule.mod["main"].body.block.alloc_buffers)
    sums, delta, counter = 32 * 2048 * 128, 32 * 2048, 1
    assert sum(sizes) == 4 * (sums + delta + counter)
