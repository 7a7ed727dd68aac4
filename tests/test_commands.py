"""The shell commands in the README and the docs run. Those that need a GPU, a cluster or minutes
run as far as reading their arguments."""

import argparse
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import dropwhile

import pytest

import autosched
from autosched import cli
from tests.support.databases import unpacked
from tests.support.logged import ROOT
from tests.test_docs import PAGES

pytestmark = pytest.mark.slow


SCRIPTS = {
    f"{page.stem}-{number}": text.replace("\\\n", "").splitlines()
    for page in PAGES
    for number, text in enumerate(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
}


class Parsed(Exception):
    pass


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With the files that the commands name."""
    folder = tmp_path_factory.mktemp("checkout")
    autosched.tune(autosched.workloads.matmul(8, 8, 8), "cpu", trials=2, log=folder / "ci_logs/")
    shutil.copy(next((folder / "ci_logs").iterdir()), folder / "laptop.jsonl")
    unpacked("tuned", folder).rename(folder / "work_dir")
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "tuning_logs").mkdir()
    shutil.copy(ROOT / "tuning_logs/h100-gemm_1k.jsonl", folder / "tuning_logs")
    return folder


def until_parsed(run, arguments):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, _=None):
        raise Parsed(parse(parser, arguments))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        run()


def run_module(name, arguments):
    try:
        main = runpy.run_module(name)["main"]
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "matplotlib"):
            raise
        pytest.skip(f"{name} needs {error.name}")
    until_parsed(main, arguments)


def run(words):
    match words:
        case [] | ["ray", "start", *_] | [_, "ray", "start", *_]:
            pass  # The tests on a cluster start one.
        case ["uv", "run", "--with", _, *rest] | ["uv", "run", *rest]:
            run(rest)
        case [setting, "compute-sanitizer", *rest] if "=" in setting:
            run(list(dropwhile("python".__ne__, rest)))
        case ["pytest", *rest] | ["python", "-m", "pytest", *rest]:
            few = [] if any("tests" in each for each in rest) else ["tests/layout"]
            command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *rest, *few]
            subprocess.run(command, cwd=ROOT, check=True)
        case ["python", "-m", name, *rest]:
            run_module(name, rest)
        case ["pip", "install", project]:  # CI installs them.
            folder, extra = re.fullmatch(r"(.*?)(?:\[(.*)\])?", project).groups("")
            assert f"\n{extra}" in (ROOT / folder / "pyproject.toml").read_text()
        case ["autosched", *rest] if "--cluster" in rest or "calibrate" in rest:
            until_parsed(cli.main, rest)
        case ["autosched", *rest]:
            assert cli.main(rest) == 0, words
        case _:
            pytest.fail(f"This test cannot run {words}")


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name, checkout, tmp_path, monkeypatch):
    if name.startswith("tutorial") and platform.machine() != "x86_64":
        pytest.skip("needs SSE2")
    monkeypatch.chdir(shutil.copytree(checkout, tmp_path / "checkout"))
    monkeypatch.setattr("autosched.tuning.api.LONGEST_BY_DEFAULT", 3)
    for line in SCRIPTS[name]:
        run(shlex.split(line, comments=True))
