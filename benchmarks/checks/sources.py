"""Compare the kernels that the shipped logs give here with those that they give at another commit.

python -m benchmarks.checks.sources COMMIT [--logs tests/logs/release] [--race]

Both commits' sources and libraries are left in a folder, for `diff -r`. With a GPU, `--race` checks
and times the kernels that differ.
"""

import argparse
import io
import os
import pickle
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tvm
from tvm import tirx

from autosched.logs import read_log
from autosched.logs.rebuilding import hardware_for
from benchmarks.tables import ROOT

# It runs at either commit, so it keeps to the public interface.
_BUILD = """
import pathlib, pickle, sys, autosched
for name, (func, target, log) in pickle.load(sys.stdin.buffer).items():
    kernel = autosched.build(func, target, log=log)
    assert kernel.tuned, name
    pathlib.Path(sys.argv[1], f"{name}.txt").write_text(kernel.source)
    kernel.export(pathlib.Path(sys.argv[1], f"{name}.so"))
"""
Job = tuple[tirx.PrimFunc, object, Path]


def logged_functions(logs: Path) -> Iterator[tuple[str, Job]]:
    for path in sorted(logs.rglob("*.jsonl")) if logs.is_dir() else [logs]:
        log = read_log(path)
        for key, device in dict.fromkeys((x.workload, x.device) for x in log.records):
            target = "nvidia/nvidia-h100" if device.arch == "sm_90" else hardware_for(device).target
            name = path.stem if len(log.workloads) == 1 else f"{path.stem}-{key[:8]}"
            yield name, (log.workloads[key].function(), target, path.resolve())


def start_building(tree: Path, jobs: dict[str, Job], folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True)
    settings = os.environ | {"AUTOSCHED_CACHE": "off", "PYTHONPATH": str(tree)}
    with tempfile.TemporaryFile() as given:
        pickle.dump(jobs, given)
        given.seek(0)
        command = [sys.executable, "-c", _BUILD, str(folder.resolve())]
        return subprocess.Popen(command, stdin=given, cwd=tree, env=settings)


def build_both(commit: str, jobs: dict[str, Job], there: Path, here: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "autosched"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tree, filter="data")
        builders = start_building(Path(tree), jobs, there), start_building(ROOT, jobs, here)
        if any(list(map(subprocess.Popen.wait, builders))):
            sys.exit("A log does not build.")


def source_in(folder: Path, name: str) -> str:
    """TVM names LLVM's alias sets by their addresses."""
    return re.sub(r'!"0x[0-9a-f]+', "", (folder / f"{name}.txt").read_text())


def race(name: str, func: tirx.PrimFunc, libraries: list[Path]) -> str:
    import torch

    from benchmarks.suites.attention import CASES
    from benchmarks.timing import make_arguments, time_in_turns

    kernels = [tvm.runtime.load_module(str(each))["main"] for each in libraries]
    case, results = CASES.get(name.partition("-")[2]), []
    # Its integers may be offsets.
    arguments = case.checked(kernels[0]) if case else make_arguments(func)
    for kernel in kernels:
        kernel(*(own := [each.clone() for each in arguments]))
        results.append(torch.cat([each.flatten().view(torch.uint8) for each in own]))
    before, now = time_in_turns(*(partial(kernel, *arguments) for kernel in kernels))
    bits = "the same" if torch.equal(*results) else "OTHER"
    return f"{before:.1f} µs there, {now:.1f} here, {before / now:.3f}×, {bits} bits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--logs", type=Path, default=ROOT / "tuning_logs")
    parser.add_argument("--folder", type=Path, help="what it already holds is not built again")
    parser.add_argument("--race", action="store_true")
    options = parser.parse_args()
    folder = options.folder or Path(tempfile.mkdtemp())
    jobs, sides = dict(logged_functions(options.logs)), (folder / "there", folder / "here")
    if not sides[0].exists():
        build_both(options.commit, jobs, *sides)
    changed = [x for x in jobs if len({source_in(side, x) for side in sides}) > 1]
    for name in changed:
        func, target, _ = jobs[name]
        sizes = (n for param in func.params for n in param.shape)
        can_race = isinstance(target, str) and all(isinstance(n, tirx.IntImm) for n in sizes)
        libraries = [side / f"{name}.so" for side in sides]
        print(name, race(name, func, libraries) if options.race and can_race else "", flush=True)
    print(f"{len(changed)} of {len(jobs)} sources differ. They are in {folder}.")


if __name__ == "__main__":
    main()
