import psutil
import pytest

import autosched
from tests.support import faults, programs

EXAMPLE = programs.EXAMPLES["float32"]


@pytest.mark.parametrize("fault", ["build_error", "wrong_result", "crash", "timeout"])
def test_a_faulty_kernel_costs_one_trial(fault, log):
    result = faults.tune_with_one_fault(EXAMPLE.func, "cpu", fault, log)
    assert [trial.status for trial in result.trials] == ["ok"] * 2 + [fault] + ["ok"] * 5
    assert result.trials[2].latency is None and result.trials[2].error
    assert not psutil.Process().children(recursive=True)
    EXAMPLE.check(autosched.build(EXAMPLE.func, "cpu", log=log))


def test_a_search_with_no_correct_kernel_says_which_element_is_off(log):
    wrong = faults.faulty("cpu", "wrong_result")
    with pytest.raises(autosched.TuningError, match=r"3 wrong_result.*Sum\[0, 1\] is 0.0"):
        autosched.tune(EXAMPLE.func, "cpu", trials=3, log=log, intrinsics=[wrong])
    assert autosched.replay(EXAMPLE.func, "cpu", log=log) is None
