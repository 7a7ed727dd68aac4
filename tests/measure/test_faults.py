import resource
import tempfile
from pathlib import Path

import psutil
import pytest
from tvm import te, tirx

import autosched
from autosched.logs import read_log
from autosched.tuning.task import TaskSearch
from tests.support import checking, faults, programs

pytestmark = pytest.mark.slow


EXAMPLE = programs.EXAMPLES["float32"]


def test_each_faulty_kernel_costs_one_trial(log):
    kinds = ["build_error", "wrong_result", "crash", "timeout"]
    result = faults.tune_with_faults(EXAMPLE.func, "cpu", kinds, log)
    assert [trial.status for trial in result.trials] == ["ok"] * 2 + kinds + ["ok"] * 2
    assert all(trial.latency is None and trial.error for trial in result.trials[2:6])
    assert sum(not record.supersedes for record in read_log(log).records) == 8
    assert not psutil.Process().children(recursive=True)
    EXAMPLE.check(autosched.build(EXAMPLE.func, "cpu", log=log))


def test_a_search_of_few_trials_goes_on_until_one_compiles(log):
    result = faults.tune_with_faults(EXAMPLE.func, "cpu", ["build_error"] * 3, log, 0, trials=2)
    assert [trial.status for trial in result.trials] == ["build_error"] * 3 + ["ok"]
    EXAMPLE.check(result.kernel)


def test_killed_workers_cost_no_trial(log):
    faults.check_killed_workers_cost_no_trial("cpu", log)


def test_a_function_that_crashes_as_written_is_reported(log):
    x = te.placeholder((4,), "int32")
    y = te.compute((4,), lambda i: x[i] + tirx.call_extern("int32", "raise", 9))
    with pytest.raises(autosched.TuningError, match="reference keeps dying"):
        autosched.tune(te.create_prim_func([x, y]), "cpu", trials=1, log=log)
    assert not psutil.Process().children(recursive=True)


@pytest.mark.parametrize(("where", "message"), faults.STRAY_WRITES)
def test_a_stray_write_is_caught(where, message):
    assert message in faults.stray_write_verdict("cpu", where)


def test_in_place_arguments_are_restored_before_each_timed_run():
    faults.check_timed_runs_start_afresh("cpu")


def test_launches_in_a_row_share_only_small_inputs():
    faults.check_launches_in_a_row_share_only_small_inputs("cpu")


@pytest.fixture
def limit_files():
    """Sets how large this process may make any file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=before[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_loses_no_record(log, limit_files, monkeypatch, tmp_path):
    finish, finished = TaskSearch._finish, []
    # So long that the limit leaves room for any other file.
    log.write_text(
        '{"version":1,"kind":"workload","key":"","signature":""}' + " " * (1 << 20) + "\n"
    )

    def with_disk_filling(self, *arguments):
        finished.append(arguments)
        if len(finished) in (2, 5):
            limit_files(log.stat().st_size + 100)
        elif len(finished) == 4:
            limit_files()
        finish(self, *arguments)

    monkeypatch.setattr(TaskSearch, "_finish", with_disk_filling)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(autosched.LogError, match="records are missing") as caught:
        autosched.tune(EXAMPLE.func, "cpu", trials=6, log=log)
    limit_files()
    error, (copy,) = caught.value, tmp_path.glob("autosched-*.jsonl")
    assert str(copy) in str(error) and copy.read_text() == error.unwritten
    assert len(read_log(log).records) == 4 and not psutil.Process().children()
    log.write_text(log.read_text() + error.unwritten)
    logged = [record.trial for record in read_log(log).records if not record.supersedes]
    assert len(logged) == 6 and all(trial in logged for trial in error.result.trials)
    EXAMPLE.check(autosched.compile(error.result.schedule, "cpu"))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs files in memory")
def test_a_kernel_loads_without_a_disk_or_says_why_not(limit_files, monkeypatch, tmp_path):
    kernel = checking.compiled(EXAMPLE.func)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(autosched.TargetError, match="no temporary file"):
        try:
            limit_files(100)
            EXAMPLE.check(kernel)
        finally:
            limit_files()
    EXAMPLE.check(kernel)


def test_a_search_with_no_correct_kernel_says_which_element_is_off(log):
    wrong = faults.faulty("cpu", "wrong_result")
    with pytest.raises(autosched.TuningError, match=r"3 wrong_result.*Sum\[0, \d\] is 0.0"):
        autosched.tune(EXAMPLE.func, "cpu", trials=3, log=log, intrinsics=[wrong])
    assert autosched.replay(EXAMPLE.func, "cpu", log=log) is None
