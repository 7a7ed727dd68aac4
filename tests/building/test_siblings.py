"""Records on other devices than their own."""

import errno
import fcntl
import platform
from random import Random

import pytest
from tvm import tirx
from tvm.target import Target

import autosched
from autosched import workloads
from autosched.analysis.sizes import specialise
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.logs import Device, Dispatch, LogWriter, Record, Trial, Workload
from autosched.search.setup import make_space
from autosched.steps import marks
from autosched.tir import ir
from tests.support import chains, programs, sized
from tests.support.emulator import emulate
from tests.support.logged import ROOT

TILE = {"repeat_rows": 1, "repeat_columns": 4, "group_rows": 1, "group_columns": 1, "split_k": 1}
MATMUL = programs.matmul(256, 96, 64)
"""Twelve tiles."""


def steps_on(func, target, intrinsics=None, **pins):
    return (
        make_space(func, describe(target), None, select(intrinsics), pins).sample(Random(0)).steps
    )


def record(log, func, target, *arguments, **pins):
    device, workload = Device.of(describe(target)), Workload.of(func)
    trial = Trial("ok", 1e-5, {}, steps_on(func, target, *arguments, **pins))
    LogWriter(log, device).append(workload, Record(workload.key, device, "run", trial, {}))


def grids(schedule):
    notes = (loop.annotations for loop in ir.find(schedule.mod["main"].body, tirx.For))
    return [int(each[marks.GRID]) for each in notes if marks.GRID in each]


@pytest.mark.parametrize(
    ("pins", "sms", "blocks"),
    [
        ({"persistent": True, "resident": 1, "cluster": 1}, 5, 5),
        ({"persistent": True, "resident": 2, "cluster": 1}, 3, 6),
        ({"persistent": True, "resident": 1, "cluster": 2}, 3, 2),
        ({"persistent": True, "resident": 1, "cluster": 1}, 100, 12),
        ({"persistent": False, "resident": 1, "cluster": 1}, 3, 12),
    ],
)
def test_persistent_blocks_fill_the_target_and_stay_right(pins, sms, blocks, log):
    record(log, MATMUL.func, "sm_90,sms=4", ["nvidia.wgmma.shared"], swap=False, **TILE, **pins)
    schedule = autosched.replay(MATMUL.func, f"sm_90,sms={sms}", log=log)
    assert grids(schedule) == [blocks]
    MATMUL.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.slow
def test_attention_with_a_work_queue_does_too(log):
    example = chains.attention(1, 5, 64, 64, 64, causal=True)
    pins = {"persistent": True, "on_demand": True, "resident": 1, "split_k": 1}
    record(log, example.func, "sm_90,sms=2", ["nvidia.wgmma"], **pins)
    schedule = autosched.replay(example.func, "sm_90,sms=3", log=log)
    assert grids(schedule) == [3]
    example.check(lambda *arrays: emulate(schedule, arrays))


def test_so_do_the_schedules_of_a_dispatch(log):
    func, at = sized.linear(200).func, {"m": 2048}
    pins = {"persistent": True, "resident": 1, "cluster": 1, "split_k": 1}
    fixed = specialise(func, at)
    variants = [{"at": at, "steps": steps_on(fixed, "sm_90,sms=4", ["nvidia.wgmma"], **pins)}]
    device, shapes = Device.of(describe("sm_90,sms=4")), {"m": {"least": 1, "most": 2048}}
    dispatch = Dispatch(Workload.of(func).key, device, "run", shapes, variants, [[{}, 0]])
    LogWriter(log, device).append(dispatch)
    assert grids(autosched.replay(func, "sm_90,sms=3", log=log)) == [3]


def test_a_shipped_record_builds_for_a_pcie_card_and_says_whose_it_is():
    func, log = workloads.NAMED["gemm_4k"](), ROOT / "tuning_logs/h100-gemm_4k.jsonl"
    assert grids(autosched.replay(func, "nvidia/nvidia-h100", log=log)) == [132]
    kernel = autosched.build(func, "nvidia/nvidia-h100-pcie", log=log)
    assert kernel.tuned_on == "NVIDIA H100 80GB HBM3, 132 SMs"
    assert "store i64 114," in kernel._binary.host_code
    assert "store i64 132," not in kernel._binary.host_code


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its targets are x86")
@pytest.mark.parametrize(
    ("logged", "wanted", "is_used"),
    [
        ("haswell", "znver3", True),
        ("icelake-server", "sapphirerapids", True),
        ("sapphirerapids", "icelake-server", False),
        ("znver3", "znver4", False),
    ],
)
def test_a_cpu_takes_the_record_of_one_whose_vectors_it_has(logged, wanted, is_used, log):
    func = workloads.matmul(32, 32, 32, "float32")
    logged, wanted = (Target({"kind": "llvm", "mcpu": x, "num-cores": 4}) for x in (logged, wanted))
    record(log, func, logged)
    if is_used:
        assert autosched.build(func, wanted, log=log).tuned_on == f"{logged.attrs['mcpu']}, 4 cores"
    else:
        with pytest.raises(autosched.LogError, match="no record of main"):
            autosched.build(func, wanted, log=log, require_tuned=True)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_log_is_written_where_files_cannot_be_locked(code, log, monkeypatch):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    record(log, func := workloads.matmul(32, 32, 32, "float32"), "cpu")
    assert autosched.replay(func, "cpu", log=log)
