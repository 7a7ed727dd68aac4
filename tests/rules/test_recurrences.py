"""Scans and chunked recurrences, against NumPy."""

from random import Random

import numpy as np
import pytest
from tvm import te, topi
from tvm.target import Target

import autosched
from autosched.analysis import Program, accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import permitted, select
from autosched.rules.dividing import serial_blocks
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from benchmarks.checks.programs import first_fault
from benchmarks.functions.recurrences import gated_linear_attention, retention
from benchmarks.functions.scans import generate_scan
from tests.support import recurrences
from tests.support.emulator import emulate, emulator_of
from tests.support.programs import without_threads
from tests.support.recurrences import MATRICES, SCANS

H100, EXACT = "nvidia/nvidia-h100", permitted(select(None), tf32=False)


def sampled(func, target=H100, seed=0, **pins):
    return make_space(accept(func), describe(target), None, EXACT, pins).sample(Random(seed)).steps


def scheduled(func, target=H100, seed=0, **pins):
    return apply_steps(accept(func), sampled(func, target, seed, **pins))


def emulated(schedule, target=H100):
    return lambda *arrays: emulate(schedule, arrays, target)


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_one_kernel_whose_threads_share_its_steps(name):
    case = SCANS[name]
    steps = sampled(case.func, **({} if name == "not_affine" else {"across": 8}))
    kernels = [x for x in steps if x[0] not in ("inline_stages", "launch_early")]
    assert [x[0] for x in kernels] == ["sweep"] * (name == "two_nests") + ["scan"]
    case.check(emulated(apply_steps(accept(case.func), steps)))


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.slow
def test_a_cpu_shares_out_a_scans_rows(name):
    schedule = scheduled(SCANS[name].func, "cpu")
    assert "T.parallel" in schedule.mod.script()
    SCANS[name].check(autosched.compile(schedule, "cpu"))


@pytest.mark.parametrize("name", ["rows", "gated", "returns", "flattened", "resumed"])
@pytest.mark.slow
def test_blocks_pass_the_state_on_through_several_levels(name):
    schedule = scheduled(SCANS[name].func, look_back=True, across=8, width=1, passes=1, threads=32)
    SCANS[name].check(emulated(schedule))
    assert "poll_word" in autosched.compile(schedule, H100).source


@pytest.mark.slow
def test_a_scan_runs_on_wider_warps():
    target = "gfx942"
    SCANS["gated"].check(emulated(scheduled(SCANS["gated"].func, target, across=32), target))


@pytest.mark.parametrize("target", ["cpu", H100])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_generated_scan_gives_the_functions_result(target, seed):
    func = generate_scan(seed := seed + 100 * (target == "cpu"), elements=1500)
    assert "scan" in (step[0] for step in sampled(func, target, seed))
    schedule = scheduled(func, target, seed)
    run = autosched.compile(schedule, "cpu") if target == "cpu" else emulated(schedule)
    assert first_fault(func, seed, run) is None


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.slow
def test_the_chunked_form_equals_the_recurrence(name):
    case, is_exact = MATRICES[name], "float32" in name
    parts = 1 if is_exact else 2 if "strong" in name else [1, 2]
    pins = {"quick_math": not is_exact, "chunk": 32 if is_exact else 16, "threads": 64}
    schedule = scheduled(case.func, split_k=parts, **pins)
    case.check(emulated(schedule))
    assert ("mma.sync" in autosched.compile(schedule, H100).source) != is_exact


@pytest.mark.slow
def test_the_chunked_form_is_right_as_plain_loops():
    case = MATRICES["in_float32"]
    case.check(without_threads(scheduled(case.func)))


@pytest.mark.parametrize("name", ["retention", "packed_backwards"])
@pytest.mark.slow
def test_a_cpu_runs_a_matrix_recurrence_as_written(name):
    MATRICES[name].check(autosched.compile(scheduled(MATRICES[name].func, "cpu"), "cpu"))


@pytest.mark.parametrize("length", [1, 2])
def test_the_rows_of_a_scan_with_no_loop_to_speak_of_are_shared_out(length):
    x = te.placeholder((300, length))
    case = recurrences.Case(te.create_prim_func([x, topi.cumsum(x, 1)]), lambda x: x.cumsum(1), "n")
    case.check(emulated(schedule := scheduled(case.func)))
    assert "blockIdx.x" in schedule.mod.script()


@pytest.mark.slow
def test_a_state_that_no_block_can_hold_runs_as_written():
    func, target = gated_linear_attention(1, 2, 64, 256, 32, "float32"), "nvidia/nvidia-t4"
    assert [step[0] for step in sampled(func, target, dependent_launch=False)] == ["share_loops"]
    assert "shared memory" in serial_blocks(Program(accept(func)), describe(target), EXACT)["Y"]


def test_a_state_is_not_rounded_if_the_results_are_not():
    (stage,) = autosched.explain(retention(1, 64, 16, 32, "float32"), H100).stages.values()
    assert stage.intrinsics == ("nvidia.fma.float32",)


@pytest.mark.slow
def test_one_kernel_serves_any_number_of_rows():
    x = te.placeholder((te.var("rows"), 96))
    func, at = te.create_prim_func([x, topi.cumsum(x, 1)]), {"rows": 40}
    fixed = te.placeholder((40, 96))
    steps = sampled(te.create_prim_func([fixed, topi.cumsum(fixed, 1)]), across=8)
    _, run = emulator_of(accept(func, symbolic=True), steps, at)
    given = np.random.default_rng(0).integers(-9, 9, (23, 96)).astype("float32")
    run({"rows": 23}, [given, got := np.zeros_like(given)])
    np.testing.assert_array_equal(got, given.cumsum(1))


@pytest.mark.parametrize(
    ("func", "target", "words"),
    [
        (SCANS["offsets"].func, H100, None),
        (MATRICES["normalised"].func, H100, None),
        (
            SCANS["offsets"].func,
            Target({"kind": "llvm", "num-cores": 4}),
            "a CPU gives each row one core",
        ),
        (MATRICES["retention"].func, "cpu", "chunks are derived only for a GPU"),
        (recurrences.squashed, H100, "loop t runs in order: the update of Y is neither"),
        (recurrences.second_order, H100, "earlier elements of Y, but are no scan"),
        (recurrences.across_rows, H100, "no loop encloses all of it"),
        (recurrences.delta_rule, H100, "as the delta rule's does"),
    ],
)
def test_what_stays_in_order_is_reported(func, target, words):
    reasons = list(serial_blocks(Program(accept(func)), describe(target), EXACT).values())
    assert len(reasons) == bool(words)
    assert not words or words in reasons[0]


def test_a_value_that_another_loop_carries_too_is_no_scan():
    program = Program(accept(recurrences.across_rows))
    assert program.recurrence(program.stages[0]) is None


def test_a_log_cannot_share_steps_that_do_not_compose():
    (step,) = sampled(recurrences.squashed)
    with pytest.raises(autosched.ScheduleError, match="must be taken in order"):
        apply_steps(accept(recurrences.squashed), [[*step[:3], step[3] | {"across": 2}]])
