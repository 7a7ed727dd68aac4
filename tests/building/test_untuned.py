"""An untuned build when the assembler refuses its best guesses."""

import pytest

import autosched
from autosched import workloads
from autosched.building import untuned
from tests.support.sized import H100

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The log")]


def test_it_falls_back_on_instructions_that_may_spill(log, monkeypatch):
    def refusing(func, steps, *rest):
        if "wgmma" in str(steps):
            raise autosched.ScheduleError("serialized")
        return compiled(func, steps, *rest)

    compiled = untuned.static_binary
    monkeypatch.setattr(untuned, "static_binary", refusing)
    source = autosched.build(workloads.matmul(4096, 4096, 4096), H100, log=log).source
    assert "mma.sync" in source
