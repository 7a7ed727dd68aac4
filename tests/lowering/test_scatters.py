import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from tvm import te
from tvm.script import tirx as T

import autosched
from autosched.analysis import accept
from autosched.steps import apply_steps
from benchmarks.checks.programs import first_fault
from benchmarks.functions.scatters import generate_scatter
from tests.support import scatters
from tests.support.emulator import emulate, emulator_of

H100 = "nvidia/nvidia-h100"


def emulated(example, **pins):
    (schedule,) = autosched.sample(example.func, H100, 1, deterministic=False, **pins)
    return lambda *arrays: emulate(schedule, arrays)


def methods_of(func, **options):
    scripts = (each.mod.script() for each in autosched.sample(func, H100, 40, **options))
    return {each.split('"autosched.method": "')[1].partition('"')[0] for each in scripts}


@pytest.mark.parametrize("name", scatters.EXAMPLES)
@pytest.mark.slow
def test_a_scatter_is_right_when_sorted_and_by_another_method(name):
    example = scatters.EXAMPLES[name]()
    for method in ("sorted", ["atomic", "fixed_point", "in_order"]):
        (schedule,) = autosched.sample(example.func, H100, 1, deterministic=False, method=method)
        assert "autosched.method" in schedule.mod.script()
        example.check(lambda *arrays, own=schedule: emulate(own, arrays), skew=0.6)
    assert autosched.compile(schedule, H100).source


@pytest.mark.parametrize("private", [False, True])
def test_a_histogram_counts_by_atomics(private):
    example = scatters.histogram(900, 11)
    example.check(emulated(example, method="atomic", private=private), skew=0.9)


@pytest.mark.slow
def test_a_row_that_gets_nearly_every_update_is_folded_in_chunks_of_chunks():
    example = scatters.embedding_gradient(4200, 1, 3)
    example.check(emulated(example, method="sorted", items=16, team=32, ways=4, batch=8), skew=0.95)


def test_floats_are_added_by_atomics_only_when_that_is_allowed():
    func = scatters.embedding_gradient(1000, 8, 50).func
    assert methods_of(func) == {"sorted", "fixed_point"}
    assert methods_of(func, deterministic=False) == {"sorted", "fixed_point", "atomic"}
    assert "atomic" in methods_of(scatters.embedding_gradient(1000, 8, 50, how="max").func)
    with pytest.raises(autosched.ArgumentError, match="deterministic must be True or False"):
        autosched.sample(func, H100, 1, deterministic="no")


def test_a_sum_in_fixed_point_keeps_tiny_huge_and_infinite_terms():
    inf, tiny = np.inf, 2.0**-149
    rows = [[tiny, 3 * tiny], [3e38, -3e38, 2.0**100], [inf, 1], [inf, -inf], [np.nan, 1], [-inf]]
    rows += [[2.0**24, 1, 1, -(2.0**24)], []]
    x = np.concatenate(rows).astype("float32")[:, None]
    ids = np.repeat(np.arange(len(rows), dtype="int32"), list(map(len, rows)))
    y = np.ones((len(rows), 1), "float32")
    emulated(scatters.embedding_gradient(len(x), 1, len(y)), method="fixed_point")(x, ids, y)
    np.testing.assert_array_equal(y[:, 0], [4 * tiny, 2.0**100, inf, np.nan, np.nan, -inf, 2, 0])


def test_the_maps_that_feed_a_scatter_are_no_kernels_of_their_own():
    (schedule,) = autosched.sample(
        scatters.messages(100, 16, 256).func, H100, 1, method="sorted", team=32, items=4
    )
    kernel = autosched.compile(schedule, H100)
    assert kernel._binary.workspace_bytes < 4096
    assert kernel.source.count("main_kernel") == 2 * 3  # The sort, the search and the fold.


@T.prim_func(s_tir=True)
def _argmax(
    X: T.Buffer((99,), "float32"),
    Ids: T.Buffer((99,), "int32"),
    Best: T.Buffer((9,), "float32"),
    Where: T.Buffer((9,), "int32"),
):
    for i in range(99):
        with T.sblock("Update"):
            if X[i] > Best[Ids[i]]:
                Best[Ids[i]] = X[i]
                Where[Ids[i]] = i


@T.prim_func(s_tir=True)
def _tickets(
    Ids: T.Buffer((99,), "int32"), Counts: T.Buffer((9,), "int32"), Y: T.Buffer((99,), "int32")
):
    for i in range(99):
        with T.sblock("Update"):
            Y[i] = Counts[Ids[i]]
            Counts[Ids[i]] += 1


@T.prim_func(s_tir=True)
def _chasing(Ids: T.Buffer((99,), "int32"), Y: T.Buffer((9,), "int32")):
    for i in range(99):
        with T.sblock("Update"):
            Y[Ids[i]] += Y[0]


@T.prim_func(s_tir=True)
def _tested_once(Ids: T.Buffer((99,), "int32"), Y: T.Buffer((9,), "int32")):
    for i in range(99):
        with T.sblock("Update"):
            if Y[Ids[i]] < 5:
                for k in range(4):
                    Y[Ids[i]] += k


@pytest.mark.parametrize("func", [_argmax, _tickets, _chasing, _tested_once])
def test_updates_that_read_each_other_stay_on_one_thread(func):
    assert "threadIdx" not in autosched.compile(autosched.sample(func, H100, 1)[0], H100).source
    with pytest.raises(autosched.ScheduleError, match="no scatter"):
        apply_steps(accept(func), [["scatter", "0", [], {}]])


def test_a_log_cannot_overwrite_by_atomics():
    func = accept(scatters.EXAMPLES["elements_update"]().func)
    with pytest.raises(autosched.ScheduleError, match="cannot use the method 'atomic'"):
        apply_steps(func, [["scatter", "0", [], {"method": "atomic"}]])


@pytest.mark.parametrize("method", ["sorted", "fixed_point", "atomic"])
@pytest.mark.slow
def test_one_kernel_serves_many_numbers_of_updates(method):
    func = accept(scatters.one_hot(te.var("m"), 4, 40).func, symbolic=True)
    steps = [["scatter", "0", [], {"method": method, "run": 4, "batch": 2, "ways": 8}]]
    coverage, run = emulator_of(func, steps, {"m": 300})
    for m in (5, 383):
        assert coverage.holds({"m": m})
        scatters.one_hot(m, 4, 40).check(lambda *arrays, m=m: run({"m": m}, arrays), skew=0.5)


@settings(max_examples=12)
@hypothesis.example(seed=70)  # Its indices repeat along a batch.
@given(seed=strategies.integers(0, 10**6))
@pytest.mark.slow
def test_a_sampled_schedule_of_a_generated_scatter_gives_its_result(seed):
    func = generate_scatter(seed, elements=500)
    (schedule,) = autosched.sample(func, H100, 1, seed, deterministic=False)
    assert first_fault(func, seed, lambda *arrays: emulate(schedule, arrays)) is None
