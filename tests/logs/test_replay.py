import json
from pathlib import Path

import pytest
from tvm import IRModule, te, tirx
from tvm.script import tirx as T
from tvm.target import Target

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.logs import Device, LogWriter, Record, Trial, Workload, read_log
from autosched.logs.rebuilding import hardware_for
from autosched.steps import apply_steps
from autosched.steps.replay import VERBS
from benchmarks.checks.programs import first_fault
from benchmarks.checks.sources import logged_functions
from tests.support import chains, irregular, programs, streaming
from tests.support.emulator import emulate
from tests.support.logged import RELEASED_LOGS, SHIPPED_LOGS, name_of

FORMAT_1 = Path(__file__).parent / "format_1"


def key(func):
    return Workload.of(accept(func)).key


def product(names="ABC", depth=8, dtype="float32", index="int32", turned=False, scale=1.0):
    m, n, count, zero = (tirx.const(each, index) for each in (4, 8, depth, 0))
    a, b = te.placeholder((m, count), dtype, names[0]), te.placeholder((count, n), dtype, names[1])
    k = te.reduce_axis((zero, count), names)
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, k] * b[(k, j)[:: 1 - 2 * turned]], axis=k), names[2]
    )
    out = c if scale == 1 else te.compute((m, n), lambda i, j: c[i, j] * scale)
    return te.create_prim_func([a, b, out])


def test_the_key_is_what_a_function_computes_and_not_how_it_is_spelt():
    @T.prim_func(s_tir=True)
    def script(
        X: T.Buffer((4, 8), "float32"),
        W: T.Buffer((8, 8), "float32"),
        Y: T.Buffer((4, 8), "float32"),
    ):
        for row, column, step in T.grid(4, 8, 8):
            with T.sblock("product"):
                r, c, s = T.axis.remap("SSR", [row, column, step])
                with T.init():
                    Y[r, c] = T.float32(0)
                Y[r, c] = Y[r, c] + X[r, s] * W[s, c]

    alike = [product("XYZ"), product(index="int64"), IRModule({"other": product()}), script]
    assert {key(each) for each in alike} == {key(product())}
    unlike = [product(depth=9), product(dtype="float64"), product(turned=True)]
    unlike += [product(), product(scale=2.0), product(scale=3.0)]
    assert len({key(each) for each in unlike}) == len(unlike)


@pytest.mark.parametrize("name", ["conv", "several_outputs", "softmax"])
@pytest.mark.parametrize("target", ["nvidia/nvidia-a100", {"kind": "llvm", "mcpu": "x86-64"}])
def test_a_log_of_format_1_gives_the_schedules_it_always_gave(name, target):
    example, target = programs.EXAMPLES[name], Target(target)
    schedule = autosched.replay(example.func, target, log=FORMAT_1 / "log.jsonl")
    expected = json.loads((FORMAT_1 / "schedules.json").read_text())[f"{name} {target.kind.name}"]
    assert key(schedule.mod) == expected
    if target.kind.name == "cuda":
        example.check(lambda *arrays: emulate(schedule, arrays))
    else:
        example.check(programs.without_threads(schedule))


@pytest.mark.parametrize("name", ["primes", "accumulate"])
def test_packed_and_split_hopper_records_of_format_1_replay_unchanged(name):
    example = programs.EXAMPLES[name]
    schedule = autosched.replay(example.func, "nvidia/nvidia-h100", log=FORMAT_1 / "hopper.jsonl")
    assert (
        key(schedule.mod) == json.loads((FORMAT_1 / "schedules.json").read_text())[f"{name} hopper"]
    )
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize("name", ["softmax", "first_argmin", "transpose", "scan", "late_softmax"])
def test_fused_and_shared_records_of_format_1_still_give_right_kernels(name):
    example = (streaming.STREAMING | irregular.PARALLEL | chains.CHAINS)[name]
    schedule = autosched.replay(example.func, "nvidia/nvidia-h100", log=FORMAT_1 / "fused.jsonl")
    example.check(lambda *arrays: emulate(schedule, arrays))


def test_some_stored_record_has_each_verb():
    records = read_log(FORMAT_1).records
    assert {step[0] for each in records for step in each.trial.steps} == set(VERBS)


STORED = read_log(FORMAT_1 / "verbs.jsonl")


@pytest.mark.parametrize("number", range(len(STORED.records)))
@pytest.mark.slow
def test_a_stored_record_gives_a_right_kernel(number):
    record = STORED.records[number]
    func = accept(STORED.workloads[record.workload].function())
    schedule, hardware = apply_steps(func, record.trial.steps), hardware_for(record.device)
    if hardware.is_gpu:
        assert first_fault(func, 0, lambda *arrays: emulate(schedule, arrays)) is None
    else:
        assert key(schedule.mod) in json.loads((FORMAT_1 / "schedules.json").read_text()).values()
        assert first_fault(func, 0, autosched.compile(schedule, "cpu")) is None


@pytest.mark.slow
def test_a_dispatch_record_of_format_1_gives_the_table_it_always_gave():
    func = workloads.matmul(te.var("rows"), 4096, 4096, layout="nt")
    kernel = autosched.build(func, "nvidia/nvidia-h100", log=FORMAT_1 / "dispatch.jsonl")
    (dispatch,) = read_log(FORMAT_1 / "dispatch.jsonl").dispatches
    served = {}
    for box, variant in dispatch.table:
        for rows in box["m"]:
            served.setdefault(kernel._binary.chosen({"rows": rows}).entry, set()).add(variant)
    assert kernel.tuned and sorted(map(list, served.values())) == [[n] for n in range(8)]


@pytest.mark.parametrize(
    "log", sorted([*SHIPPED_LOGS.rglob("*.jsonl"), *RELEASED_LOGS.rglob("*.jsonl")]), ids=name_of
)
@pytest.mark.slow
def test_the_benchmarks_logs_replay_and_compile_without_their_device(log):
    jobs = dict(logged_functions(log))
    assert jobs
    for func, target, _ in jobs.values():
        binary = autosched.build(func, target, log=log, require_tuned=True)._binary
        assert not binary.hardware.is_gpu or "__global__" in binary.source


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (["__import__", "os"], "unknown to this release"),
        (["_restart", "x"], "unknown to this release"),
        (["annotate", "0", {"pragma_import_llvm": "x.ll"}], "not allowed"),
        (["loops", "__import__('os').abort()"], "Step 1"),
        (["split", 7], "Step 1"),
    ],
)
def test_a_log_can_only_name_steps(log, step, message):
    device, trial = Device.of(describe("cpu")), Trial("ok", 1.0, {}, [step])
    LogWriter(log, device).append(Record(key(product()), device, "run", trial, {}))
    with pytest.raises(autosched.ScheduleError, match=message):
        autosched.build(product(), "cpu", log=log)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([["split", 0, [None] + [1] * 100_000]], "over 16 loops"),
        ([["split", 0, [None, 10**6]], ["unroll", 4]], "padded|unroll"),
        ([["loops", "0"]] * 100_000, "too long"),
        ([["annotate", "0", {"autosched.stages": 10**9}]], "far too large"),
    ],
)
def test_absurd_steps_are_refused(log, steps, message):
    device, trial = Device.of(describe("cpu")), Trial("ok", 1.0, {}, [["loops", "0"], *steps])
    LogWriter(log, device).append(Record(key(product()), device, "run", trial, {}))
    with pytest.raises(autosched.ScheduleError, match=message):
        autosched.build(product(), "cpu", log=log)
