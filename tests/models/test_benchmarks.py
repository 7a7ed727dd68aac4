"""The benchmarks' table: its references agree with its functions, and the docs with its columns."""

import shutil
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import autosched  # noqa: E402
from autosched.analysis import accept  # noqa: E402
from autosched.logs import Workload, read_log  # noqa: E402
from benchmarks import helion_peers  # noqa: E402
from benchmarks.__main__ import run  # noqa: E402
from benchmarks.columns import OF_A_RACE, OF_A_SEARCH  # noqa: E402
from benchmarks.suites import SUITES, fused, sparse  # noqa: E402
from benchmarks.tables import PAGE, read_table  # noqa: E402
from tests.support.checking import compiled  # noqa: E402
from tests.support.logged import H100_LOGS, case_of  # noqa: E402

SMALL = fused.cases(128, 128, 256) | {"sparse": sparse.case(16, 32, 64)}


@pytest.mark.parametrize("name", SMALL)
def test_a_fused_case_passes_its_own_function_and_no_idle_kernel(name, monkeypatch):
    monkeypatch.setattr("benchmarks.timing.DEVICE", "cpu")
    SMALL[name].checked(compiled(SMALL[name].func()))
    with pytest.raises(AssertionError):
        SMALL[name].checked(lambda *arguments: None)


@pytest.mark.parametrize("name", fused.CASES)
def test_a_fused_case_has_no_cliff(name):
    assert not autosched.explain(fused.CASES[name].func(), "nvidia/nvidia-h100").cliffs


@pytest.mark.parametrize("name", SUITES)
def test_a_suites_table_has_its_rows_and_columns(name):
    suite, rows = SUITES[name], read_table(name)
    assert set(suite.columns) <= {*OF_A_RACE, *OF_A_SEARCH} and set(rows) <= set(suite.cases)
    header = f"<!-- {name} -->\n| workload | {' | '.join(suite.columns)} |"
    assert not rows or header in PAGE.read_text()


def test_each_shipped_log_is_of_a_case_that_can_check_its_winner():
    for log in H100_LOGS:
        assert set(read_log(log).workloads) == {Workload.of(accept(case_of(log).func())).key}


def test_a_helion_peer_gets_our_inputs_and_must_agree_with_our_result(tmp_path):
    (folder := tmp_path / "pretuned_kernels/rms_norm").mkdir(parents=True)
    (folder / "rms_norm.py").write_text(
        "def rms_norm(x, weight, eps):\n"
        "    return x * weight * (x.square().mean(1, True) + eps).rsqrt()\n"
    )
    x, weight = torch.randn(8, 16), torch.randn(16)
    want = torch.nn.functional.rms_norm(x, [16], weight, 1e-6)
    call = helion_peers.call_of(tmp_path, "rmsnorm", 0, [x, weight, want])
    torch.testing.assert_close(call(), want)
    with pytest.raises(AssertionError, match="Helion's result differs"):
        helion_peers.call_of(tmp_path, "rmsnorm", 0, [x, weight, x])
    assert helion_peers.call_of(tmp_path, "conv3x3", 0, [x, weight, want]) is None


def test_all_of_a_suites_searches_end_before_its_first_race(tmp_path, monkeypatch):
    events, page = [], shutil.copy(PAGE, tmp_path)

    def search(name, log, options):
        time.sleep(0.1 * (name == "bmm"))
        events.append("search")
        return {"trials": f"{name}'s trials"}

    def race(name, log, options):
        events.append("race")
        return {"ours, µs": f"{name}'s time"}, len(name)

    monkeypatch.setattr("benchmarks.tables.PAGE", Path(page))
    monkeypatch.setattr("benchmarks.searches.sharing_cores", ThreadPoolExecutor)
    monkeypatch.setattr("benchmarks.rows.search", search)
    monkeypatch.setattr("benchmarks.rows.race", race)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H100")
    ratios = run(Namespace(suite="mma", workloads=["int8", "bmm"], together=2), tmp_path)
    assert events == ["search", "search", "race", "race"] and ratios == {"int8": 4, "bmm": 3}
    assert read_table("mma")["bmm"] == ["bmm's time", "", "", "", "bmm's trials"]
