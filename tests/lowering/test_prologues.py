"""A norm in the kernel of the products after it, emulated and compiled without a GPU."""

from random import Random

import pytest

import autosched
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.logs import read_log
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from autosched.tir import ir
from tests.lowering.test_hopper_kernels import H100, SHARED, check, schedule_of
from tests.support import programs
from tests.support.emulator import emulate
from tests.support.logged import ROOT
from tests.support.normed import NORMED, normed
from tests.support.pinning import space_of

SLOW = pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(x, marks=[SLOW] * (x != "one_row")) for x in NORMED])
def test_the_norm_and_the_products_are_one_kernel(name):
    example, pins = NORMED[name]
    source = check(example, "nvidia.wgmma", cores=132, **pins)
    assert "main_kernel_1" not in source
    assert ("wgmma" in source) == (pins["fusion"] == "prologue")


@SLOW
@pytest.mark.parametrize("ping_pong", [False, True])
def test_persistent_blocks_keep_the_operand_for_all_their_tiles(ping_pong):
    pins = NORMED["one_row"][1] | {"group_rows": 1, "resident": 1, "persistent": True}
    check(normed(6, 320, 64), cores=2, ping_pong=ping_pong, **pins)


@pytest.mark.parametrize("name", ["one_row", "swept"])
def test_the_operand_is_rounded_as_written(name):
    """Unrounded, the sums would be off by a hundred times what is allowed."""
    example = normed(1, 20, 512, dtype="bfloat16")._replace(floors=())
    schedule = schedule_of(example.func, cores=132, **NORMED[name][1])
    example.check(lambda *arrays: emulate(schedule, arrays))


@SLOW
@pytest.mark.parametrize("name", ["joined", "swept"])
def test_the_schedule_is_right_as_plain_loops(name):
    example, pins = NORMED[name]
    example.check(programs.without_threads(schedule_of(example.func, cores=132, **pins)))


@SLOW
def test_a_sweep_starts_to_load_its_weights_before_the_statistics_meet():
    example, pins = NORMED["swept"]
    source = autosched.compile(schedule_of(example.func, cores=132, **pins), H100).source
    before, _, after = compile_cuda(source, "sm_90a").ptx.partition("shfl.sync")
    assert "ld.global" in before and "ld.global" not in after


@pytest.mark.parametrize(
    ("example", "target", "expected"),
    [
        (normed(4, 64, 64), H100, ["prologue", "repeated"]),
        (normed(5, 64, 64), H100, ["prologue"]),
        (normed(65, 64, 64), H100, []),
        (normed(64, 64, 2048), H100, []),
        (normed(1, 64, 72), H100, ["repeated"]),
        (normed(1, 64, 64), "nvidia/nvidia-a100", ["repeated"]),
        (normed(1, 64, 64, also_returned=True), H100, []),
        (normed(1, 64, 64), "cpu", []),
    ],
)
def test_the_forms_are_offered_only_where_they_fit(example, target, expected):
    forms = {name for part in space_of(example.func, target).forms() for name in part}
    assert sorted(forms - {"none"}) == expected


def stored(number):
    log = read_log(ROOT / "tests" / "logs" / "format_1" / "prologues.jsonl")
    record = log.records[number]
    return accept(log.workloads[record.workload].function()), record.trial.steps


@SLOW
@pytest.mark.parametrize(("number", "name"), [(0, "gated_in_a_cluster"), (1, "swept")])
def test_a_stored_record_gives_a_right_kernel(number, name):
    schedule = apply_steps(*stored(number))
    NORMED[name][0].check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize(("name", "message"), [("one_row", "a prologue"), ("swept", "repeated")])
def test_the_steps_refuse_a_result_that_the_caller_needs(name, message):
    example, pins = NORMED[name]
    space = make_space(accept(example.func), describe(H100), None, select([SHARED]), pins)
    n, k = ir.shape_of(example.func.params[2])
    func = accept(normed(1, n, k, also_returned=True).func)
    with pytest.raises(autosched.ScheduleError, match=message):
        apply_steps(func, space.sample(Random(0)).steps)
