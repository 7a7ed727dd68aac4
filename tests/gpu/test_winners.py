"""The logged winners at full size. Also run this file under compute-sanitizer."""

import pytest

import autosched
from autosched.hardware import describe
from tests.support.logged import H100_LOGS, workload_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("log", H100_LOGS, ids=lambda log: log.stem)
def test_winner_matches_float64(log):
    pytest.importorskip("torch")
    if describe("cuda").arch != "sm_90":
        pytest.skip("the logs are for sm_90")
    from benchmarks import attention, gpu

    if (name := workload_of(log)) in attention.NAMES:
        kernel = autosched.build(attention.problem(name)[0], "cuda", log=log)
        kernel(*(arguments := attention.arguments(name)))
        attention.check(name, arguments)
    else:
        kernel, _ = gpu.checked_call(name, log)
    assert kernel.tuned
