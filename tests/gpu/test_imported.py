import pytest

import autosched
from autosched.cli import main
from autosched.hardware import describe
from autosched.steps import apply_steps
from tests.logs.test_import import RECORDS, edit, imported
from tests.support.checking import bench_for
from tests.support.databases import unpacked

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["cuda", "wmma"])
def test_metaschedules_traces_give_right_kernels(name, log):
    for func, steps in imported(name, log):
        kernel = autosched.compile(apply_steps(func, steps), "cuda")
        assert bench_for(func, "cuda").check(kernel) is None


def test_verify_runs_the_winners_of_this_gpu(tmp_path, log, capsys):
    database, arch = unpacked("wmma", tmp_path), describe("cuda").arch
    edit(database / RECORDS, lambda lines: [line[1][2].update(arch=arch) for line in lines])
    autosched.import_metaschedule(database, log=log)
    assert main(["log", "verify", "--log", str(log)]) == 0
    assert capsys.readouterr().out.endswith("\n3 correct\n")
