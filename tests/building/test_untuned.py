"""An untuned build when the assembler refuses its best guesses, or spills in them."""

from dataclasses import replace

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


@pytest.mark.parametrize(("spills", "taken"), [([900, 500, 0], 2), ([900, 300, 700, 400, 800], 1)])
def test_it_passes_over_kernels_that_spill(spills, taken, log, monkeypatch):
    def spilling(*given):
        made.append(replace(compiled(*given), spilled=spills[len(made)]))
        return made[-1]

    compiled, made = untuned.static_binary, []
    monkeypatch.setattr(untuned, "static_binary", spilling)
    source = autosched.build(workloads.softmax(512, 512), H100, log=log).source
    assert [each.source for each in made].index(source) == taken and len(made) == len(spills)
