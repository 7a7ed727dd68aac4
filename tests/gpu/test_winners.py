"""The logged winners at full size. Also run this file under compute-sanitizer."""

import pytest

from autosched.hardware import describe
from tests.support.logged import H100_LOGS, workload_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("log", H100_LOGS, ids=lambda log: log.stem)
def test_winner_matches_float64(log):
    pytest.importorskip("torch")
    if describe("cuda").arch != "sm_90":
        pytest.skip("the logs are for sm_90")
    from benchmarks.gpu import checked_call

    assert checked_call(workload_of(log), log)[0].tuned
