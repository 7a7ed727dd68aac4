import pytest

import autosched
from autosched.steps import apply_steps
from tests.support import irregular
from tests.support.emulator import emulate
from tests.support.programs import Example

H100 = "nvidia/nvidia-h100"


@pytest.mark.parametrize("name", irregular.PARALLEL)
def test_independent_loops_are_shared_out(name):
    example = irregular.PARALLEL[name]
    (on_cpu,), (on_gpu,) = (autosched.sample(example.func, each, 1) for each in ("cpu", H100))
    assert "T.parallel" in on_cpu.mod.script()
    example.check(autosched.compile(on_cpu, "cpu"))
    example.check(lambda *arrays: emulate(on_gpu, arrays))
    assert "threadIdx.x" in autosched.compile(on_gpu, H100).source


@pytest.mark.parametrize("block", irregular.SERIAL)
def test_what_must_stay_serial_is_named_with_its_reason(block, log):
    example = irregular.SERIAL[block]
    result = autosched.tune(example.func, "cpu", trials=1, log=log)
    assert list(result.serial) == [block]
    assert "iterations of loop i may touch the same element of" in result.serial[block]
    example.check(autosched.build(example.func, "cpu", log=log))
    assert "thread_binding" not in autosched.sample(example.func, H100, 1)[0].mod.script()


def test_large_scratch_goes_to_the_workspace_on_a_gpu():
    (schedule,) = autosched.sample(irregular.large_scratch, H100, 1)
    assert autosched.compile(schedule, H100)._binary.workspace_bytes >= 5000 * 4
    example = Example(irregular.large_scratch, lambda x: x[:, ::-1], 1)
    example.check(lambda *arrays: emulate(schedule, arrays))


def test_a_log_cannot_share_out_a_dependent_loop():
    with pytest.raises(autosched.ScheduleError, match="not independent"):
        apply_steps(
            irregular.PARALLEL["scan"].func, [["share_loops", "0", {"loops": [0], "threads": 32}]]
        )
