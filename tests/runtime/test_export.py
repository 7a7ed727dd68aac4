"""Kernels as shared libraries."""

import lzma
import os
import platform
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tvm

import autosched
from autosched import ArgumentError, TargetError, workloads
from autosched.hardware import describe
from autosched.hardware.targets import missing_here
from autosched.runtime.extensions import extensions_of
from autosched.runtime.prepared import PreparedKernel
from tests.support import exported, programs
from tests.support.checking import compiled
from tests.support.logged import ROOT

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")


@pytest.fixture(scope="module")
def call():
    with exported.deployed("cpu") as call:
        yield call


@pytest.fixture(scope="module")
def kernel():
    return exported.kernel_for("static", "cpu")


@pytest.mark.parametrize("kind", exported.KINDS)
def test_a_library_runs_with_tvm_ffi_alone(kind, call, tmp_path):
    kernel = exported.kernel_for(kind, "cpu")
    assert isinstance(kernel, PreparedKernel) == (kind == "constants")
    assert kind != "workspace" or kernel._binary.workspace_bytes
    kernel.export(path := tmp_path / "kernel.so")
    assert list(tmp_path.iterdir()) == [path]
    exported.check(kind, path, call)
    with pytest.raises(RuntimeError, match=r"TypeError: Expected \d arguments"):
        call(path, np.zeros(3))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86 code")
def test_a_library_that_an_earlier_release_wrote_still_runs(tmp_path):
    stored = (ROOT / "tests/exported/dispatching.so.xz").read_bytes()
    (path := tmp_path / "stored.so").write_bytes(lzma.decompress(stored))
    with exported.deployed("cpu", with_tvm=True) as call:
        exported.check("dispatching", path, call)
        exported.kernel_for("workspace", "cpu").export(new := tmp_path / "new.so")
        exported.check("workspace", new, call)


def test_an_amx_library_asks_for_its_registers_itself(call, tmp_path):
    target = tvm.target.Target({"kind": "llvm", "mcpu": "sapphirerapids"})
    example, pins = programs.matmul(32, 32, 64, "bfloat16"), {"constants": ["B"], "pack_b": True}
    (schedule,) = autosched.sample(example.func, target, 1, intrinsics=["x86.amx"], **pins)
    autosched.compile(schedule, target).export(path := tmp_path / "amx.so")
    code = subprocess.check_output(["objdump", "-d", path], text=True)
    assert all(word in code for word in ("<syscall@plt>", "ldtilecfg", "tdpbf16ps", "tilerelease"))
    if not missing_here(describe(target)):
        example.check(lambda *arrays: call(path, *arrays))


def test_several_kernels_share_a_library(call, tmp_path):
    kernels = {kind: exported.kernel_for(kind, "cpu") for kind in ("workspace", "dispatching")}
    autosched.export(kernels | {"again": kernels["workspace"]}, path := tmp_path / "kernels.so")
    for kind, name in (*zip(kernels, kernels, strict=True), ("workspace", "again")):
        exported.check(kind, path, partial(call, name=name))
    for wrong in ({}, {"a b": kernels["workspace"]}, {"main": print}):
        with pytest.raises(ArgumentError):
            autosched.export(wrong, path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its targets are x86")
@pytest.mark.parametrize("processor", ["bdver2", "graniterapids", "znver4", "haswell"])
def test_a_processor_that_lacks_its_instructions_is_refused(processor, call, tmp_path):
    target = tvm.target.Target({"kind": "llvm", "mcpu": processor})
    example = programs.matmul(32, 32, 32, "float32")
    compiled(example.func, target).export(path := tmp_path / "kernel.so")
    asked = {name for name, *_ in extensions_of(describe(target))}
    if lacking := sorted(asked & set(missing_here(describe(target)).split(", "))):
        with pytest.raises(RuntimeError, match=f"for {processor}; .* lacks {', '.join(lacking)}."):
            example.check(partial(call, path))
    else:
        example.check(partial(call, path))


THREADS = """
import os, sys, threading, numpy as np, tvm_ffi
main = tvm_ffi.load_module(sys.argv[1])["main"]

def is_right(seed):
    a, b = np.random.default_rng(seed).standard_normal((2, 256, 256), "float32")
    main(*map(tvm_ffi.from_dlpack, (a, b, c := np.empty_like(a))))
    return np.allclose(c, a @ b, atol=1e-3)

before = len(os.listdir("/proc/self/task"))
assert is_right(0) and len(os.listdir("/proc/self/task")) == before + 2
outcomes = []
callers = [threading.Thread(target=lambda: outcomes.extend(map(is_right, range(9)))) for _ in "abc"]
[each.start() for each in callers], [each.join() for each in callers]
assert outcomes == [True] * 27
if (child := os.fork()) == 0:
    os._exit(not is_right(1))
assert os.waitpid(child, 0)[1] == 0
"""


def test_its_own_threads_serve_several_callers_and_a_forked_child(tmp_path):
    kernel = compiled(workloads.matmul(256, 256, 256, "float32"))
    assert "TVMBackendParallelLaunch" in kernel.source
    kernel.export(path := tmp_path / "kernel.so")
    settings = os.environ | {"TVM_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", THREADS, path], env=settings, check=True, timeout=60)


@pytest.mark.slow
def test_the_examples_in_c_and_cpp_compile_and_run(tmp_path):
    shutil.copytree(ROOT / "examples/deploy", tmp_path, dirs_exist_ok=True)
    settings = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    said = subprocess.check_output(["sh", "run.sh"], cwd=tmp_path, env=settings, text=True)
    assert said.count("c[0][0] = 64\n") == 2
    for program in ("linked", "loaded", "matmul.so"):
        needs = subprocess.check_output(["ldd", program], cwd=tmp_path, text=True)
        assert set(re.findall(r"libtvm\w*", needs)) <= {"libtvm_ffi"}


def test_an_amd_kernel_is_refused(tmp_path):
    (schedule,) = autosched.sample(workloads.matmul(64, 64, 64), "gfx942", 1)
    with pytest.raises(TargetError, match="no ROCm runtime"):
        autosched.compile(schedule, "gfx942").export(tmp_path / "kernel.so")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler"),
        ({"CC": "no-such-cc -O2"}, "no-such-cc, is missing"),
        ({"CC": "cc -lno_such_library"}, "compiler cc failed: .*no_such_library"),
    ],
)
def test_without_a_working_compiler_the_old_file_stays(
    kernel, settings, cause, tmp_path, monkeypatch
):
    (path := tmp_path / "kernel.so").write_text("old")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TargetError, match=cause):
        kernel.export(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_path_that_cannot_be_written_is_named(kernel, tmp_path):
    with pytest.raises(ArgumentError, match=r"missing/kernel\.so: No such file"):
        kernel.export(tmp_path / "missing" / "kernel.so")
    with pytest.raises(ArgumentError, match="not a plain file"):
        kernel.export(tmp_path)
    with pytest.raises(ArgumentError, match="takes a path"):
        kernel.export(None)
    assert not list(tmp_path.iterdir())
