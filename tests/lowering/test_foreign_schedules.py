"""GPU schedules that no rule of ours makes: imported ones, and ones made by hand."""

import numpy as np
import pytest
from tvm import s_tir, te
from tvm.script import tirx as T

import autosched
from autosched.steps import apply_steps
from tests.logs.test_import import imported
from tests.support import programs
from tests.support.host_cuda import run_source


@pytest.mark.parametrize("number", [4, 7])
def test_an_unrolled_epilogue_reads_each_tile_of_sums(number, log, tmp_path):
    schedule = apply_steps(*imported("wmma", log)[number])
    programs.matmul(128, 128, 64, "float16").check(lambda *x: run_source(schedule, x, tmp_path))


def unrolled_staging(scope):
    x = te.placeholder((3, 128), "int32", "X")
    out = te.compute((3, 128), lambda i, j: x[i, j].astype("float32"), "Out")
    schedule = s_tir.Schedule(te.create_prim_func([x, out]))
    rows, columns = schedule.get_loops(block := schedule.get_sblock("Out"))
    threads, vector = schedule.split(columns, [32, 4])
    schedule.reorder(threads, rows)
    schedule.compute_at(schedule.cache_read(block, 0, scope), rows)
    schedule.bind(threads, "threadIdx.x")
    schedule.vectorize(vector)
    schedule.annotate(threads, "pragma_auto_unroll_max_step", 64)
    schedule.annotate(threads, "pragma_unroll_explicit", 1)
    return schedule


@pytest.mark.parametrize("scope", ["local", "shared.dyn"])
def test_a_vector_is_read_again_once_its_buffer_is_refilled(scope, tmp_path):
    x, out = np.arange(384, dtype="int32").reshape(3, 128), np.zeros((3, 128), "float32")
    run_source(unrolled_staging(scope), (x, out), tmp_path)
    np.testing.assert_array_equal(out, x)


@T.prim_func(s_tir=True)
def counting(Count: T.Buffer((4,), "int32"), Out: T.Buffer((4, 4), "float32")):
    for _ in T.thread_binding(1, thread="threadIdx.x"):
        with T.sblock("count"):
            for j in T.vectorized(4):
                Out[0, j] = T.Cast("float32", Count[j])
            for i in range(3):
                for j in T.vectorized(4):
                    Out[i + 1, j] = T.Cast("float32", Count[j])
                for j in T.vectorized(4):
                    Count[j] = Count[j] + 1


def test_a_loop_reads_what_its_last_round_wrote(tmp_path):
    count, out = np.arange(4, dtype="int32"), np.zeros((4, 4), "float32")
    run_source(s_tir.Schedule(counting), (count, out), tmp_path)
    np.testing.assert_array_equal(out, np.add.outer([0, 0, 1, 2], range(4)))


def test_warp_memory_is_refused():
    with pytest.raises(autosched.ScheduleError, match='scope "warp"'):
        autosched.compile(unrolled_staging("warp"), "nvidia/nvidia-a100")
