"""The logged winners at full size. Also run this file under compute-sanitizer."""

import pytest

import autosched
from autosched.hardware import describe
from tests.support.logged import H100_LOGS, case_of, name_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("log", H100_LOGS, ids=name_of)
def test_winner_matches_float64(log):
    pytest.importorskip("torch")
    if describe("cuda").arch != "sm_90":
        pytest.skip("the logs are for sm_90")
    kernel = autosched.build((case := case_of(log)).func(), "cuda", log=log)
    assert kernel.tuned
    case.checked(kernel)
