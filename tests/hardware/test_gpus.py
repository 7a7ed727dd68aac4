"""Naming GPUs, and what is said of those that cannot be used."""

from contextlib import closing

import pytest
from tvm.target import Target

import autosched
from autosched import TargetError, workloads
from autosched.cli import main
from autosched.hardware import describe, describe_local
from autosched.measure import DevicePool, local_pool
from tests.support.logged import ROOT
from tests.support.stub_gpus import StubGpu, plug_in

A100 = StubGpu("NVIDIA A100", 80, 108)
UNUSABLE = {
    "driver is for CUDA 12.4.*580 or later": (StubGpu(), 12040),
    "Tesla V100 is sm_70.*oldest supported is sm_75": (StubGpu("Tesla V100", 70, 80), 13000),
    "exclusive-process compute mode.*nvidia-smi -c DEFAULT": (StubGpu(compute_mode=3), 13000),
}


@pytest.mark.parametrize(
    ("target", "sms"),
    [
        ("sm_90", 132),
        ("nvidia/nvidia-h200", 132),
        ("nvidia/nvidia-h100-pcie", 114),
        ("nvidia/nvidia-h100,sms=60", 60),
        (Target({"kind": "cuda", "arch": "sm_90"}), 132),
    ],
)
def test_every_name_for_a_hopper_has_its_instructions(target, sms):
    hardware = describe(target)
    assert (hardware.arch, hardware.cores) == ("sm_90", sms)
    assert hardware.features == describe("nvidia/nvidia-h100").features


def test_a_plain_sm_90_builds_what_the_device_tuned():
    target, log = Target({"kind": "cuda", "arch": "sm_90"}), ROOT / "tuning_logs/h100-gemm_1k.jsonl"
    kernel = autosched.build(workloads.NAMED["gemm_1k"](), target, log=log, require_tuned=True)
    assert "wgmma" in kernel.source and kernel.tuned_on == "NVIDIA H100 80GB HBM3, 132 SMs"


@pytest.mark.parametrize("target", ["cpu,sms=4", "sm_90,sms=0", "cuda:-1", "sm_60"])
def test_a_target_that_makes_no_sense_is_refused(target):
    with pytest.raises(TargetError):
        describe(target)


def test_a_gpu_is_named_by_its_number_and_tuned_on(monkeypatch):
    plug_in(monkeypatch, A100, StubGpu())
    assert [describe_local(x).cores for x in ("cuda", "cuda:0", "cuda:1")] == [108, 108, 132]
    with pytest.raises(TargetError, match='no GPU "cuda:2": 2 can be seen'):
        describe("cuda:2")
    with closing(local_pool(describe("cuda:1"))) as pool:
        assert isinstance(pool, DevicePool) and len(pool.devices) == 1


@pytest.mark.parametrize("cause", UNUSABLE)
def test_the_cause_is_named_and_the_command_line_takes_the_cpu(cause, log, monkeypatch, capsys):
    gpu, version = UNUSABLE[cause]
    plug_in(monkeypatch, gpu, version=version)
    with pytest.raises(TargetError, match=cause):
        autosched.tune(workloads.matmul(64, 64, 64), "cuda", log=log)
    assert main(["explain", "matmul"]) == 0
    said = capsys.readouterr()
    assert "warning: The target is the CPU." in said.err and describe("cpu").name in said.out


def test_without_any_gpu_the_command_line_says_nothing_of_one(monkeypatch, capsys):
    plug_in(monkeypatch)
    assert main(["explain", "matmul"]) == 0 and not capsys.readouterr().err


def test_an_exclusive_gpu_can_be_built_for_and_with_mps_tuned_on(monkeypatch):
    plug_in(monkeypatch, StubGpu(compute_mode=3), StubGpu(compute_mode=3, mps=True))
    assert describe("cuda") == describe_local("cuda:1")
