"""An exported library asks of the CUDA driver just what TVM's runtime does."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from autosched.hardware.nvidia import has_gpu
from tests.support.logged import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler"),
    pytest.mark.skipif(has_gpu(), reason="the real driver would be loaded first"),
]


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    command = [sys.executable, "-m", "tests.support.stub_driver", tmp_path_factory.mktemp("stub")]
    settings = os.environ | {"PYTHONPATH": str(ROOT)}
    return json.loads(subprocess.check_output(command, env=settings, timeout=300))


@pytest.mark.parametrize(
    "kind", ["static", "workspace", "dispatching", "cluster", "reduce_add", "scalars"]
)
def test_the_launches_are_the_same_and_the_current_device_stays(kind, traces):
    by_tvm, exported = traces[kind]
    assert exported == by_tvm
    for call in exported:
        assert call["current"] == 0 and {each["stream"] for each in call["launches"]} == {7}
    if kind == "cluster":
        assert exported[0]["launches"][-1]["attributes"] == [[4, 2, 1, 1], [6, 1, 0, 0]]


def test_a_whole_function_uploads_its_constants_once_and_passes_its_temporary_on(traces):
    first, second = traces["whole"]
    a, out, workspace, weights = 1 << 32, 2 << 32, 1 << 40, (3 << 40) + 256
    passed = [set(each["parameters"]) for each in first["launches"]]
    assert passed == [{a, weights, workspace}, {workspace, weights, out}] and first == second
    assert traces["uploaded"] == 256 + 2 * 128 * 128 and first["current"] == 0


def test_an_old_driver_and_another_architecture_are_named(traces):
    assert "driver for CUDA 13" in traces["old driver"]["error"]
    assert "for sm_90, and GPU 1 has another architecture" in traces["other GPU"]["error"]
