"""The logged winners at full size. Also run this file under compute-sanitizer."""

import pytest

import autosched
from autosched.hardware import describe
from autosched.workloads import NAMED
from tests.support.logged import LOGGED

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", LOGGED["h100"])
def test_winner_matches_float64(name):
    pytest.importorskip("torch")
    if describe("cuda").arch != "sm_90":
        pytest.skip("the logs are for sm_90")
    from benchmarks.gpu import check, make_arguments

    kernel = autosched.build(NAMED[name](), "cuda", log=LOGGED["h100"][name])
    assert kernel.tuned
    *inputs, out = make_arguments(name)
    kernel(*inputs, out)
    check(name, inputs, out)
