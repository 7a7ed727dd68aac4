"""What no hardware has confirmed is searched, but is in no untuned kernel."""

from dataclasses import replace

import pytest

import autosched
from autosched import workloads
from autosched.building.untuned import Guesser
from autosched.cli import main
from autosched.cost_model import Prior
from autosched.hardware import calibration, describe
from autosched.intrinsics.catalog import select
from autosched.logs import Device
from autosched.search.transfer import Library
from autosched.tir.relaxations import STRICT

B200 = "nvidia/nvidia-b200"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(calibration.VARIABLE, str(tmp_path / "calibration"))


def untuned(func, target, log, intrinsics=None):
    hardware = describe(target)
    guesser = Guesser(hardware, select(intrinsics), Library(log, Device.of(hardware), STRICT))
    return str(guesser.guesses(func)[0].decisions.get("0.intrinsic"))


@pytest.mark.slow
def test_an_untuned_kernel_keeps_to_what_is_confirmed(log):
    func = workloads.matmul(4096, 4096, 4096, layout="nt")
    with pytest.warns(autosched.AutoschedWarning):
        source = autosched.build(func, B200, log=log).source
    assert "mma.sync" in source and "tcgen05" not in source
    assert "tcgen05" in untuned(func, B200, log, ["nvidia.tcgen05"])
    assert "_sp." in untuned(workloads.sparse_linear(512, 512, 512), "sm_80", log)
    calibration.save_confirmed(describe(B200), [x.name for x in select("nvidia.tcgen05")])
    assert "tcgen05" in untuned(func, B200, log) and "tcgen05" not in untuned(func, "sm_103", log)


def test_a_search_has_the_unconfirmed_beside_the_best_of_the_others():
    scripts = [x.mod.script() for x in autosched.sample(workloads.matmul(256, 64, 64), B200, 12)]
    assert any("nvidia.tcgen05" in x for x in scripts) and any("mma.float16" in x for x in scripts)


@pytest.mark.parametrize("path", [calibration.confirmed_path, calibration.prior_path])
def test_a_damaged_calibration_is_named(path, log):
    calibration.folder().mkdir()
    path(describe(B200)).write_text("rubbish")
    with pytest.raises(autosched.ArgumentError, match=r"sm_100\..* run autosched calibrate"):
        untuned(workloads.matmul(64, 64, 64), B200, log)


@pytest.mark.slow
def test_calibrating_confirms_what_runs_right_and_trains_a_prior(tmp_path, monkeypatch, capsys):
    right = next(x for x in select("cpu.vector") if x.c.dtype == "float32")
    wrong = replace(right, name="mine.wrong", emit=lambda c, a, b: c.store(c[0] + 1))
    monkeypatch.setattr("autosched.cli.calibrating.select", lambda _: (right, wrong))
    (file := tmp_path / "small.py").write_text(
        "import autosched\nfunc = autosched.workloads.matmul(96, 96, 96, 'float32')"
    )
    options = ["--target", "cpu", "--time-limit", "20", "--log", str(tmp_path / "log.jsonl")]
    assert main(["calibrate", f"{file}:func", *options]) == 1
    assert "mine.wrong fails the emulation check" in capsys.readouterr().out
    assert calibration.confirmed_names(describe("cpu")) == {right.name}
    assert len(Prior.of(describe("cpu")).layers) == 1
