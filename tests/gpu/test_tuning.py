import numpy as np
import psutil
import pytest
import tvm

import autosched
from tests.support import awkward, checking, faults, programs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["gelu", "tn_bfloat16", "int8_nt", "accumulate", "softmax"])
def test_tuned_kernels_replay_and_match_numpy(name, log):
    example = programs.EXAMPLES[name]
    result = autosched.tune(example.func, "cuda", trials=4, log=log)
    assert [trial.error for trial in result.trials] == [None] * 4
    kernel = autosched.build(example.func, "cuda", log=log)
    assert kernel.tuned
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))


def test_a_list_shares_one_budget(log):
    examples = [programs.EXAMPLES[name] for name in ("gelu", "softmax", "int8_nt")]
    results = autosched.tune([each.func for each in examples], "cuda", trials=12, log=log)
    assert [trial.error for result in results for trial in result.trials] == [None] * 12
    for example, result in zip(examples, results, strict=True):
        example.check(programs.on_tvm_tensors(result.kernel, tvm.cuda(0)))


def test_each_faulty_kernel_costs_one_trial(log):
    kinds = ["wrong_result", "run_error", "timeout"]
    result = faults.tune_with_faults(programs.EXAMPLES["float32"].func, "cuda", kinds, log)
    assert [trial.status for trial in result.trials] == ["ok"] * 2 + kinds + ["ok"] * 3
    assert not psutil.Process().children(recursive=True)


def test_killed_workers_cost_no_trial(log):
    faults.check_killed_workers_cost_no_trial("cuda", log)


@pytest.mark.parametrize(("where", "message"), faults.STRAY_WRITES)
def test_a_stray_write_is_caught(where, message):
    assert message in faults.stray_write_verdict("cuda", where)


def test_in_place_arguments_are_restored_before_each_timed_run():
    faults.check_timed_runs_start_afresh("cuda")


def test_launches_in_a_row_share_only_small_inputs():
    faults.check_launches_in_a_row_share_only_small_inputs("cuda")


AWKWARD = {
    **{dtype: awkward.scaled(dtype) for dtype in ("float16", "bool", "int8", "uint64", "float64")},
    "tiled with a scalar": awkward.scaled_matmul("float16"),
    "empty input": awkward.joined(0, 4),
    "all empty": awkward.joined(0, 0),
    "extern block": awkward.only_an_extern_block(),
    "matched": awkward.matched_rows,
    "segments": awkward.segment_sums,
    "reused workspace": awkward.chain(8),
    "many outputs": awkward.chain(14, outputs=14),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_functions_match_their_reference(name):
    func = AWKWARD[name]
    assert checking.fault_in(checking.compiled(func, "cuda"), func, "cuda") is None


def test_each_part_is_timed(log):
    result = autosched.tune(programs.two_layers().func, "cuda", trials=6, log=log)
    for trial in result.trials:
        assert trial.status == "ok" and len(trial.parts) == 2 and min(trial.parts.values()) > 0


@pytest.mark.parametrize("library", ["torch", "cupy", "tvm"])
def test_inputs_may_be_on_the_gpu_and_the_reference_gets_their_kind(library, log):
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    make, kind = {
        "torch": lambda: (lambda array: module.from_numpy(array).cuda(), module.Tensor),
        "cupy": lambda: (module.asarray, module.ndarray),
        "tvm": lambda: (lambda array: tvm.runtime.tensor(array, tvm.cuda(0)), np.ndarray),
    }[library]()
    given, seen = rng.standard_normal((48, 32)).astype("float16"), []

    def reference(a, b, alpha):
        seen.append(a)
        return (a @ b) * alpha

    options = {"inputs": [make(given), None, 2.0], "reference": reference, "atol": 0.1}
    result = autosched.tune(awkward.scaled_matmul("float16"), "cuda", trials=2, log=log, **options)
    assert [trial.status for trial in result.trials] == ["ok"] * 2
    assert isinstance(seen[0], kind) and seen[0].tolist() == given.tolist()


def test_tensors_too_large_for_the_gpu_are_refused(log):
    with pytest.raises(autosched.WorkloadError, match=r"too large.*of the memory of the"):
        autosched.tune(awkward.scaled(count=2**36), "cuda", log=log)
