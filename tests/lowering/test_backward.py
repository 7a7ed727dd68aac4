"""The backward passes among the workloads."""

import pytest

from tests.lowering.test_chains import H100
from tests.support.backward import BACKWARD
from tests.support.emulator import emulate


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_pass_is_the_slope_of_its_forward_pass(name):
    example = BACKWARD[name]()
    schedule = example.schedule(H100, split_k=1, on_demand=False)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert {each.name for each in schedule.mod["main"].body.block.alloc_buffers} <= {"Delta"}
