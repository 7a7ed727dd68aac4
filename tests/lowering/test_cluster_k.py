"""Split-K that a cluster adds up in the same kernel, emulated and compiled without a GPU."""

from random import Random

import pytest

import autosched
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.lowering.tiles.cluster_sums import ClusterSums
from autosched.search.setup import make_space
from autosched.steps import apply_steps, marks
from autosched.tir import ir
from tests.lowering.test_hopper_kernels import H100, SHARED, check, schedule_of
from tests.support import programs
from tests.support.emulator import emulate
from tests.support.serving import IN_CLUSTERS

SPLIT = {"cores": 132, "cluster_k": True, "steps": 1}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "few_rows")) for x in IN_CLUSTERS]
)
def test_one_kernel_adds_the_parts_and_runs_the_epilogue(name):
    example, family, pins = IN_CLUSTERS[name]
    source = check(example, family, **SPLIT | pins)
    assert "ld.shared::cluster" in source
    assert "main_kernel_1" not in source and "atomic" not in source


def test_the_emulator_notices_sums_that_are_read_too_early(monkeypatch):
    emit = ClusterSums.emit

    def barrier_last(*given):
        put, barrier, gather = emit(*given).seq
        return ir.sequence([put, gather, barrier])

    monkeypatch.setattr(ClusterSums, "emit", barrier_last)
    example, family, pins = IN_CLUSTERS["few_rows"]
    schedule = schedule_of(example.func, family, **SPLIT | pins)
    with pytest.raises(AssertionError, match="Not equal"):
        example.check(lambda *arrays: emulate(schedule, arrays))


def test_a_gpu_without_clusters_has_no_such_schedule():
    example, family, pins = IN_CLUSTERS["in_place"]
    with pytest.raises(autosched.ScheduleError, match="cluster_k"):
        autosched.sample(example.func, "nvidia/nvidia-a100", 1, cluster_k=True)
    schedule = schedule_of(example.func, family, **SPLIT | pins)
    with pytest.raises(autosched.ScheduleError, match="no clusters"):
        autosched.compile(schedule, "nvidia/nvidia-a100")


@pytest.mark.parametrize("parts", [3, 16])
def test_parts_that_no_cluster_can_run_are_refused(parts):
    func = programs.matmul(8, 64, 256, "float16", "nt").func
    pins = {"cluster_k": True, "split_k": 2, "steps": 1}
    space = make_space(func, describe(H100), None, select([SHARED]), pins)
    steps = [
        [*x[:2], {marks.PARTS: parts}] if x[0] == "annotate" and marks.PARTS in x[2] else x
        for x in space.sample(Random(0)).steps
    ]
    with pytest.raises(autosched.ScheduleError, match="cannot be shared"):
        autosched.compile(apply_steps(func, steps), H100)
