import base64
import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, tirx
from tvm.s_tir import meta_schedule as ms

import autosched
from autosched import AutoschedWarning, LogError, ScheduleError, import_metaschedule, workloads
from autosched.analysis import accept
from autosched.cli import main
from autosched.hardware import describe
from autosched.logs import Device, LogWriter, Workload, best_record, read_log
from autosched.logs.ranking import imported_seeds
from autosched.steps import apply_steps
from tests.support.checking import bench_for
from tests.support.databases import unpacked
from tests.support.emulator import emulate
from tests.support.programs import Example

A100 = "nvidia/nvidia-a100"
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
MATMUL = Example(workloads.matmul(64, 48, 32, "float32"), np.matmul)


@pytest.fixture
def tuned(tmp_path):
    return unpacked("tuned", tmp_path)


def imported(name, log):
    import_metaschedule(unpacked(name, log.parent), log=log)
    contents = read_log(log)
    functions = {key: accept(each.function()) for key, each in contents.workloads.items()}
    return [(functions[each.workload], each.trial.steps) for each in contents.records]


def edit(path, change):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    change(lines)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def respelt(index="int32"):
    m, n, depth, zero = (tirx.const(each, index) for each in (64, 48, 32, 0))
    x, w = te.placeholder((m, depth), name="x"), te.placeholder((depth, n), name="w")
    k = te.reduce_axis((zero, depth))
    y = te.compute((m, n), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), "y")
    return te.create_prim_func([x, w, y])


@pytest.mark.parametrize("func", [MATMUL.func, respelt("int64")])
def test_build_takes_the_record_that_metaschedule_would(tuned, log, func):
    assert [import_metaschedule(tuned, log=log) for _ in range(2)] == [4, 0]
    database = ms.database.JSONDatabase(work_dir=str(tuned))
    theirs = min(database.get_all_tuning_records(), key=lambda each: float(each.run_secs[0]))
    theirs.trace.apply_to_schedule(schedule := s_tir.Schedule(theirs.workload.mod), False)
    ours = autosched.replay(func, "cpu", log=log).mod["main"]
    assert Workload.of(ours).extents == Workload.of(schedule.mod["main"]).extents
    assert [each.name for each in ours.params] == [each.name for each in func.params]
    kernel = autosched.build(func, "cpu", log=log)
    assert kernel.tuned
    MATMUL.check(kernel)


def test_sampled_cpu_traces_give_right_kernels(log):
    for func, steps in imported("cpu", log)[:18:2]:
        assert bench_for(func).check(autosched.compile(apply_steps(func, steps), "cpu")) is None


def test_threads_do_not_share_a_buffer_that_tvm_would_give_each_its_own(log):
    func, steps = imported("cpu", log)[4]
    assert "ComputeAt" in str(steps) and "Parallel" in str(steps)
    assert not autosched.compile(apply_steps(func, steps), "cpu")._binary.workspace_bytes


def test_sampled_cuda_traces_give_right_kernels(log):
    traces = imported("cuda", log)
    for func, steps in traces[1:6:2]:
        # The emulator has one shared memory.
        with tvm.transform.PassContext(config={"tirx.merge_static_smem": True}):
            schedule = apply_steps(func, steps)
            MATMUL.check(lambda *arrays, schedule=schedule: emulate(schedule, arrays, A100))
    assert autosched.build(workloads.softmax(8, 256, "float32"), A100, log=log).tuned
    assert autosched.replay(MATMUL.func, "nvidia/nvidia-h100", log=log) is None


def test_tensor_core_traces_compile(log):
    traces = imported("wmma", log)
    for func, steps in (traces[6], traces[10]):
        assert "wmma::mma_sync" in autosched.compile(apply_steps(func, steps), A100).source


def test_our_own_times_are_never_compared_with_imported_ones(tuned, log):
    import_metaschedule(tuned, log=log)
    import_metaschedule(tuned, log=log, device="another")
    records, here = read_log(log).records, Device.of(describe("cpu"))
    assert len({each.device for each in records}) == 2
    seeds = imported_seeds(records, key := records[0].workload, here)
    assert [each.latency for each in seeds] == sorted(r.trial.latency for r in records[:4])[:3]
    slow = replace(records[0], device=here._replace(cores=99), trial=replace(seeds[0], latency=9.0))
    LogWriter(log, here).append(slow)
    assert best_record(log, slow.workload, here) == slow
    assert imported_seeds([*records, replace(slow, device=here)], key, here) == seeds[1:]
    assert not imported_seeds(records, key, Device.of(describe(A100)))


def test_an_imported_schedule_that_was_found_wrong_here_is_out(tuned, log):
    import_metaschedule(tuned, log=log)
    first, second, *_ = sorted(read_log(log).records, key=lambda each: each.trial.latency)
    wrong, here = (
        replace(first.trial, status="wrong_result", latency=None),
        Device.of(describe("cpu")),
    )
    LogWriter(log, here).append(replace(first, device=here, trial=wrong))
    assert best_record(log, first.workload, here) == second


@pytest.mark.slow
def test_a_search_measures_the_imported_best_beside_its_own(tuned, log):
    import_metaschedule(tuned, log=log)
    result = autosched.tune(respelt(), "cpu", trials=4, log=log)
    tried = [(each.steps[0][0] == "tvm_trace", each.status) for each in result.trials]
    assert tried == [(True, "ok")] * 3 + [(False, "ok")]
    here = [each for each in read_log(log).records if not each.device.is_imported]
    assert any(each.supersedes and each.trial.steps[0][0] == "tvm_trace" for each in here)
    assert result.latency == min(each.trial.latency for each in here if each.supersedes)
    MATMUL.check(autosched.build(MATMUL.func, "cpu", log=log))


def test_failures_are_kept_and_unreadable_lines_are_named(tuned, log):
    def change(lines):
        lines[0][1][1], lines[1][1][1] = [1e10], [1e-9]
        lines[1][1][0][0][0][2][0] = "no such block"
        lines += [[7, lines[2][1]], [0, [lines[2][1][0], None, None, None]], "rubbish"]

    edit(tuned / RECORDS, change)
    with pytest.warns(AutoschedWarning) as caught:
        import_metaschedule(tuned / RECORDS, log=log)
    said = "\n".join(str(each.message) for each in caught)
    assert all(x in said for x in ("Line 5", "number 7", "never timed", "Line 7", "do not compile"))
    statuses = [each.trial.status for each in read_log(log).records]
    assert statuses == ["run_error", "build_error", "ok", "ok"]
    MATMUL.check(autosched.build(MATMUL.func, "cpu", log=log))


def in_module(old, new):
    def change(lines):
        text = base64.b64decode(lines[0][1])
        assert old in text
        lines[0][1] = base64.b64encode(text.replace(old, new)).decode()

    return lambda folder: edit(folder / WORKLOADS, change)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / WORKLOADS).unlink(), f"Cannot read .*{WORKLOADS}"),
        (lambda folder: (folder / RECORDS).write_text(""), "is empty"),
        (lambda folder: (folder / WORKLOADS).write_text('["1", "AAAA'), "Line 1 .*cut short"),
        (in_module(tvm.__version__.encode(), b"0.14.0"), r"TVM 0\.14\.0 wrote it"),
        (in_module(b"ir.SourceMap", b"ffi.Module"), "'ffi.Module', which is not allowed"),
        (in_module(b"tirx.For", b"tirx.Fore"), "tirx.Fore"),
    ],
)
def test_a_database_that_cannot_be_read_says_why(tuned, log, damage, cause):
    damage(tuned)
    with pytest.raises(LogError, match=cause):
        import_metaschedule(tuned, log=log)
    assert not log.exists()


@pytest.mark.parametrize(
    "instruction",
    [
        ["Annotate", ["l2", '"code.ll"'], ["pragma_import_llvm"], []],
        ["Annotate", ["l2", '"code"'], ["pragma_import_c"], []],
        ["Annotate", ["b0", 1], ["autosched.tiles"], []],
        ["Bind", ["l2"], ["threadIdx.x; abort()"], []],
        ["UnsafeSetDType", ["b0"], [0, "int8"], []],
        ["TransformLayout", ["b0", "CALL"], [0, 0, None, True], []],
        ["TransformLayout", ["b0", "MAP"], [0, 0, "CALL", True], []],
    ],
)
def test_a_trace_cannot_bring_code_in(tuned, log, instruction):
    maps = {
        "CALL": tirx.IndexMap.from_func(lambda i, j: (tirx.call_extern("int64", "abort"), j)),
        "MAP": tirx.IndexMap.from_func(lambda i, j: (i, j)),
    }
    for arguments in instruction[1:3]:
        arguments[:] = [tvm.ir.save_json(maps[x]) if x in maps else x for x in arguments]
    edit(tuned / RECORDS, lambda lines: [line[1][0][0].append(instruction) for line in lines])
    with pytest.raises(LogError, match="not allowed"):
        import_metaschedule(tuned, log=log)
    trace = {"blocks": [], "buffers": [], "instructions": [instruction], "decisions": []}
    with pytest.raises(ScheduleError, match="not allowed"):
        apply_steps(accept(MATMUL.func), [["tvm_trace", trace]])


@pytest.mark.parametrize(
    ("inputs", "decisions"), [([None], []), (["None"], []), (["b0"], [[-1, [1, 2]]])]
)
def test_a_trace_on_which_tvm_would_crash_is_refused(inputs, decisions):
    instructions = [["GetSBlock", [], ["Sum", "main"], ["b0"]], ["GetLoops", inputs, [], []]]
    trace = {"blocks": ["root", "Sum"], "buffers": list("ABC"), "instructions": instructions}
    with pytest.raises(ScheduleError, match=r"lacks an argument|belongs to no instruction"):
        apply_steps(accept(MATMUL.func), [["tvm_trace", trace | {"decisions": decisions}]])


def test_a_trace_cannot_change_the_layout_of_an_argument():
    turn = {"bits": 32, "rank": 2, "indices": [["index", 1], ["index", 0]]}
    instructions = [
        ["GetSBlock", [], ["Sum", "main"], ["b0"]],
        ["TransformLayout", ["b0", turn], [0, 0, None, True], []],
    ]
    trace = {"blocks": ["root", "Sum"], "buffers": list("ABC"), "decisions": []}
    square = accept(workloads.matmul(8, 8, 8, "float32"))
    with pytest.raises(ScheduleError, match="changes the function's arguments"):
        apply_steps(square, [["tvm_trace", trace | {"instructions": instructions}]])


def test_the_command_imports(tuned, log, capsys):
    assert main(["log", "import", str(tuned), "--log", str(log), "--device", "laptop"]) == 0
    assert main(["show", "--log", str(log)]) == 0
    assert "MetaSchedule on laptop, 2 cores: best 39.41 µs" in capsys.readouterr().out
