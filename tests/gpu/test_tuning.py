import pytest
import tvm

import autosched
from tests.support import faults, programs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["gelu", "tn_bfloat16", "int8_nt", "accumulate", "softmax"])
def test_tuned_kernels_replay_and_match_numpy(name, log):
    example = programs.EXAMPLES[name]
    result = autosched.tune(example.func, "cuda", trials=4, log=log)
    assert [trial.error for trial in result.trials] == [None] * 4
    kernel = autosched.build(example.func, "cuda", log=log)
    assert kernel.tuned
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))


@pytest.mark.parametrize("fault", ["wrong_result", "run_error", "timeout"])
def test_a_faulty_kernel_costs_one_trial(fault, log):
    example = programs.EXAMPLES["float32"]
    result = faults.tune_with_one_fault(example.func, "cuda", fault, log)
    assert [trial.status for trial in result.trials] == ["ok"] * 2 + [fault] + ["ok"] * 5
