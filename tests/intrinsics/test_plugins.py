"""Rules and intrinsics from outside: installed, in a script, or in a notebook's cell."""

import os
import platform
import re
import runpy
import subprocess
import sys
import threading
import tomllib
from dataclasses import replace

import pytest

import autosched
from autosched.intrinsics.catalog import SHIPPED, select
from tests.support import programs
from tests.support.logged import ROOT

pytestmark = pytest.mark.slow


EXAMPLE = ROOT / "examples" / "pmaddwd"
DEFINITIONS = """
from autosched.intrinsics import Intrinsic, Operand
from autosched.layout import Layout
from autosched.rules import Declined

def product(a, b, n):
    return a[n] * b[n]

def emit(c, a, b):
    return c.store(c[0] + product(a, b, 0) + product(a, b, 1))

pair = Operand("float32", Layout.of(1, 2, lambda lane, value: (0, value)))
one = Operand("float32", Layout((), ()))
dot2 = Intrinsic("mine.dot2", (1, 1, 2), pair, pair, one, emit, frozenset({"cpu"}), 2)

class UnrollRows:
    def apply(self, draft):
        if draft.stage.reduces:
            return Declined("it reduces")
        draft.unroll(draft.split(draft.loops[0], draft.choose("rows", [2, 4, 8]))[1])

rule = UnrollRows()
"""
TUNING = """
import autosched
from tvm import te

x, k = te.placeholder((16, 16)), te.reduce_axis((0, 16))
square = te.compute(x.shape, lambda i, j: te.sum(x[i, k] * x[k, j], k), "Square")
func = te.create_prim_func([x, square, te.compute(x.shape, lambda i, j: x[j, i] * 2, "Twice")])
rules = [rule, *autosched.default_rules()]
result = autosched.tune(func, "cpu", trials=2, log=log, intrinsics=[dot2], rules=rules, rows=4)
for trial in result.trials:
    assert trial.status == "ok", trial
    assert (trial.decisions["0.intrinsic"], trial.decisions["1.rows"]) == ("mine.dot2", 4)
"""


def install(folder, name, groups):
    """What an installer leaves beside a package's modules."""
    (info := folder / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = (
        line
        for group, points in groups.items()
        for line in (f"[{group}]", *(f"{key} = {value}" for key, value in points.items()))
    )
    (info / "entry_points.txt").write_text("\n".join(lines))


def test_the_tutorial_shows_the_example_as_it_is():
    blocks = re.findall(r"```(?:py|toml)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    files = [EXAMPLE / name for name in ("autosched_pmaddwd.py", "pyproject.toml", "tune.py")]
    assert blocks == [file.read_text() for file in files]
    assert sum(block.count("\n") for block in blocks) < 80


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs SSE2")
def test_the_tutorial_runs_and_its_log_needs_its_package(tmp_path, monkeypatch, capsys):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(tmp_path, project["name"], project["entry-points"])
    with monkeypatch.context() as installed:
        installed.chdir(tmp_path)
        for folder in (tmp_path, EXAMPLE):
            installed.syspath_prepend(folder)
        runpy.run_path(str(EXAMPLE / "tune.py"))
    assert capsys.readouterr().out.count(" passed ") == 4
    func = autosched.workloads.matmul(128, 128, 128, "int16", "nt")
    named = r"'example\.pmaddwd'.*Install the plug-in.*package autosched-pmaddwd 1\.0"
    with pytest.raises(autosched.ScheduleError, match=named):
        autosched.build(func, "cpu", log=tmp_path / "tuning_logs")


def test_a_package_adds_an_asynchronous_instruction_through_the_api(tmp_path, monkeypatch, capsys):
    example, api = ROOT / "examples" / "half_wgmma", (ROOT / "docs/api.md").read_text()
    source = (example / "autosched_half_wgmma.py").read_text()
    sections = dict(re.findall(r"^## `autosched\.([\w.]+)`\n(.*?)(?=^## )", api, re.S | re.M))
    assert set(re.findall(r"^from autosched\.(\S+)", source, re.M)) <= sections.keys()
    for module, name in re.findall(r"\b(ptx|hopper)\.(\w+)", source):
        assert re.search(rf"`{name}\b", sections[f"intrinsics.{module}"]), name
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    install(tmp_path, project["name"], project["entry-points"])
    for folder in (tmp_path, example):
        monkeypatch.syspath_prepend(folder)
    runpy.run_path(str(example / "sample.py"))
    assert capsys.readouterr().out.count(" passed ") >= 3


def test_a_scripts_own_plugins_reach_the_workers(tmp_path):
    text = f"{DEFINITIONS}\nlog = 'log.jsonl'\n{TUNING}\nprint(len(result.trials))"
    (script := tmp_path / "script.py").write_text(text)
    command, environment = [sys.executable, str(script)], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "2", done.stderr


def test_a_notebooks_plugins_reach_the_workers(log):
    cells = {"__name__": "__main__", "log": log}
    for cell in (DEFINITIONS, TUNING):
        exec(compile(cell, "<cell>", "exec"), cells)
    assert autosched.build(cells["func"], "cpu", log=log, intrinsics=[cells["dot2"]]).tuned
    with pytest.raises(autosched.ScheduleError, match=r"mine\.dot2"):
        autosched.build(cells["func"], "cpu", log=log)


def test_broken_plugins_are_named_and_the_others_work(tmp_path, monkeypatch):
    taken = "from autosched.intrinsics.catalog import SHIPPED\ntaken = SHIPPED['nvidia.mma.int8']"
    (tmp_path / "sound_plugin.py").write_text(DEFINITIONS + taken)
    (tmp_path / "broken_plugin.py").write_text("1 / 0")
    intrinsics = {
        "good": "sound_plugin:dot2",
        "raises": "broken_plugin:x",
        "taken": "sound_plugin:taken",
        "wrong": "sound_plugin:rule",
    }
    rules = {"good": "sound_plugin:rule", "unmade": "sound_plugin:UnrollRows"}
    install(
        tmp_path, "their-package", {"autosched.intrinsics": intrinsics, "autosched.rules": rules}
    )
    monkeypatch.syspath_prepend(tmp_path)
    example = programs.broadcast_add()
    with pytest.warns(autosched.AutoschedWarning) as caught:
        (schedule,) = autosched.sample(example.func, "cpu", 1, rows=8)
    told = sorted(str(each.message) for each in caught)
    causes = [
        "raises .*ZeroDivision",
        "taken .*already",
        "unmade .*not a rule",
        "wrong .*Intrinsic",
    ]
    for message, cause in zip(told, causes, strict=True):
        assert re.search(cause, message) and "their-package" in message
    assert "T.unroll(8)" in schedule.mod.script()
    example.check(autosched.compile(schedule, "cpu"))
    assert {each.name for each in select(None)} == {*SHIPPED, "mine.dot2"}


def test_an_intrinsic_that_cannot_be_pickled_is_refused_by_name(log):
    vector, lock = SHIPPED["cpu.vector.float32"], threading.Lock()
    stuck = replace(vector, name="stuck", emit=lambda *each: lock and vector.emit(*each))
    with pytest.raises(autosched.ArgumentError, match="stuck cannot be sent"):
        autosched.tune(programs.EXAMPLES["float32"].func, "cpu", log=log, intrinsics=[stuck])
    with pytest.raises(autosched.ArgumentError, match="stuck cannot be sent"):
        autosched.relax.ApplyLog("cpu", log, intrinsics=[stuck])
