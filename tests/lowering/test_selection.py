import numpy as np
import pytest
import tvm
from tvm import te

import autosched
from autosched.analysis import accept
from autosched.logs import Workload
from autosched.steps import apply_steps
from tests.support.checking import compiled
from tests.support.emulator import emulate, emulator_of
from tests.support.selections import EXAMPLES, Selection

H100 = "nvidia/nvidia-h100"


def emulated(example, **how):
    schedule = apply_steps(accept(example.func), [["select", "0", [], how]])
    return lambda *arrays: emulate(schedule, arrays)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_a_sampled_schedule_is_right_on_a_gpu_and_a_cpu(name):
    example = EXAMPLES[name]
    (schedule,) = autosched.sample(example.func, H100, 1)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert autosched.compile(schedule, H100).source
    example.check(compiled(example.func))


@pytest.mark.parametrize(
    ("k", "how"),
    [
        (0, {"team": 128, "items": 8}),
        (0, {"team": 32, "items": 4, "ways": 2}),
        (0, {"team": 8, "items": 16, "ways": 4}),
        (300, {"team": 64, "items": 2, "ways": 2}),
        (7, {"team": 32, "items": 2, "ways": 32}),
        (7, {"team": 32, "items": 2, "parts": 2, "ways": 2}),
        (60, {"team": 64, "items": 2, "parts": 1}),
    ],
)
def test_each_way_of_sorting_a_ragged_row(k, how):
    example = Selection((1, 601), k=k)
    example.check(emulated(example, **how))


@pytest.mark.parametrize("row", [np.arange(1100), np.zeros(1100)], ids=["rising", "equal"])
def test_a_stream_keeps_the_best_of_a_row_in_any_order(row):
    example = Selection((1100,), k=20)
    example.check(emulated(example, team=32, items=4, parts=1), row.astype("float32"))


@pytest.mark.parametrize("ascending", [False, True])
def test_ties_are_as_in_tvms_own_function(ascending):
    example = Selection((3, 50), k=20, ascending=ascending)
    x = np.nan_to_num(example.values())
    theirs = [tvm.runtime.empty((3, 20), dtype) for dtype in ("float32", "int32")]
    topk = tvm.get_global_func("tvm.contrib.sort.topk")
    topk(tvm.runtime.tensor(x), *theirs, 20, -1, "both", ascending)
    emulated(example)(x, values := np.empty((3, 20), "float32"), at := np.empty((3, 20), "int32"))
    assert [values.tobytes(), at.tobytes()] == [each.numpy().tobytes() for each in theirs]


def test_the_stage_before_is_computed_as_the_row_is_read():
    example = Selection((4, 128), k=4, staged=True)
    (schedule,) = autosched.sample(example.func, H100, 1, team=32, items=4)
    assert autosched.compile(schedule, H100)._binary.workspace_bytes < 4 * 128 * 4


def test_the_sorted_argument_is_only_read():
    parameters = compiled(Selection((2, 9), k=3).func)._binary.parameters
    assert [each.written for each in parameters] == [False, True, True]


@pytest.mark.slow
def test_one_kernel_serves_many_batches_and_plain_loops_the_rest():
    func = accept(Selection((te.var("m"), 200), k=6).func, symbolic=True)
    for steps in ([["select", "0", [], {"ways": 4}]], None):
        coverage, run = emulator_of(func, steps, {"m": 4})
        assert coverage.holds({"m": 3})
        Selection((3, 200), k=6).check(lambda *arrays, run=run: run({"m": 3}, arrays))


@pytest.mark.parametrize(("k", "how"), [(0, {"ways": 2}), (5, {"parts": 2, "ways": 4})])
@pytest.mark.slow
def test_one_kernel_serves_shorter_rows(k, how):
    func = accept(Selection((1, te.var("m")), k=k).func, symbolic=True)
    coverage, run = emulator_of(func, [["select", "0", [], how]], {"m": 701})
    for m in (7, 514):
        assert coverage.holds({"m": m})
        Selection((1, m), k=k).check(lambda *arrays, m=m: run({"m": m}, arrays))


def test_a_log_rebuilds_a_sort():
    workload = Workload.of(accept(Selection((2, 9), k=3).func))
    assert Workload.of(accept(workload.function())).key == workload.key
