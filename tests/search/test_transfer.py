"""Learning from other workloads' records, on a made-up device that has no prior."""

from math import log2
from random import Random

import pytest

import autosched
from autosched import workloads
from autosched.logs import Device, LogWriter, Record, Trial, Workload
from autosched.search.setup import make_search
from autosched.search.transfer import Library
from tests.support.pinning import space_of

TARGET = "nvidia/nvidia-a100"
IDEAL = {"repeat_rows": 2, "repeat_columns": 3, "group_rows": 4, "steps": 2, "stages": 5}


def slowdown(trace):
    taken = {name.partition(".")[2]: value for name, value in trace.decisions.items()}
    return 1 + sum(abs(log2(taken[name] / ideal)) for name, ideal in IDEAL.items())


def write(log, func, device=None):
    space, rng = space_of(func, TARGET), Random(0)
    ideal = {f"0.{name}": value for name, value in IDEAL.items()} | {"0.split_k": 1}
    traces = [space.sample(rng) for _ in range(150)]
    traces += filter(None, (space.generate(ideal, rng) for _ in range(20)))
    workload, device = Workload.of(space.func), device or Device.of(space.hardware)
    trials = (Trial("ok", 1e-4 * slowdown(x), x.decisions, x.steps) for x in traces)
    records = (Record(workload.key, device, "run", trial, {}) for trial in trials)
    LogWriter(log, device).append(workload, *records)


def first_picks(log, func):
    space = space_of(func, TARGET)
    experience = Library(log, Device.of(space.hardware)).experience(space)
    return make_search(space, 0, experience).propose(4)


@pytest.mark.parametrize(
    "func", [workloads.matmul(1536, 960, 1024, layout="nt"), workloads.linear_gelu(1024, 768, 512)]
)
def test_a_similar_workloads_records_steer_the_first_picks(func, log):
    before = min(map(slowdown, first_picks(log, func)))
    write(log, workloads.matmul(1024, 768, 1024, layout="nt"))
    assert slowdown(first_picks(log, func)[0]) < 2 < before


def test_unlike_workloads_and_other_architectures_steer_nothing(log):
    func = workloads.softmax(512, 512)
    product = workloads.matmul(512, 512, 512)
    before = [[trace.key for trace in first_picks(log, each)] for each in (func, product)]
    write(log, workloads.matmul(512, 512, 256), Device("cuda", "sm_89", "other", 100))
    assert [trace.key for trace in first_picks(log, product)] == before[1]
    write(log, workloads.matmul(512, 512, 256))
    assert [trace.key for trace in first_picks(log, func)] == before[0]


def test_build_without_a_record_follows_the_nearest(log):
    func = workloads.matmul(1000, 768, 1024, layout="nt")
    write(log, workloads.matmul(1024, 768, 1024, layout="nt"))
    with pytest.warns(autosched.AutoschedWarning, match="not tuned"):
        kernel = autosched.build(func, TARGET, log=log)
    first = first_picks(log, func)[0]
    assert slowdown(first) < 2 and not kernel.tuned
    assert f"__launch_bounds__({first.usages['0'].threads}" in kernel.source
