"""Kernels and workers that misbehave in known ways, on either target."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from tvm import te, tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.script import tirx as T

import autosched
from autosched.intrinsics.catalog import SHIPPED
from autosched.logs import read_log
from autosched.measure import LocalMeasurer, local_measurer
from autosched.steps import marks
from autosched.tir import ir
from autosched.tuning.task import TaskSearch
from tests.support import checking, programs

SOUND = {"cpu": SHIPPED["cpu.vector.float32"], "cuda": SHIPPED["nvidia.fma.float32"]}


def faulty(target, fault):
    """The target's plain intrinsic, with a fault in it."""
    sound = SOUND[target]

    def on_gpu(code):
        source = f"__device__ void fault_{fault}() {{ {code} }}\n"
        return tirx.Evaluate(cuda_func_call(f"fault_{fault}", source_code=source))

    def emit(c, a, b):
        if fault == "build_error":
            raise ValueError("this intrinsic cannot be emitted")
        if fault == "wrong_result":
            return c.store(c[0] + a[0] * b[0])
        if target == "cpu":
            extra = {"crash": _write_to_nowhere, "timeout": _spin}[fault]()
        else:
            extra = on_gpu(
                {"run_error": "*(volatile int*)8 = 1;", "timeout": "while (clock64()) {}"}[fault]
            )
        return ir.sequence([extra, sound.emit(c, a, b)])

    return replace(sound, name=f"test.{fault}", emit=emit)


def _write_to_nowhere():
    return tirx.Evaluate(tirx.call_extern("int32", "rand_r", tirx.const(8, "int64")))


def _spin():
    return tirx.While(tirx.call_extern("int32", "getpid") > 0, tirx.Evaluate(0))


def tune_with_faults(func, target, faults, log, sound=2, trials=8):
    """After so many `sound` trials, one for each fault uses a faulty intrinsic."""
    submit, planned = TaskSearch._submit, iter([*[None] * sound, *faults])

    def with_fault(self, traces):
        for trace, fault in zip(traces, planned, strict=False):
            for step in trace.steps if fault else ():
                if step[0] == "annotate" and marks.INTRINSIC in step[2]:
                    step[2][marks.INTRINSIC] = f"test.{fault}"
        submit(self, traces)

    # Too slow to be chosen, so that it is known to the builders and used nowhere else.
    intrinsics = [SOUND[target], *(replace(faulty(target, x), rate=0) for x in sorted({*faults}))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskSearch, "_submit", with_fault)
        patch.setattr(local_measurer, "FIRST_RUN_TIMEOUT", 3)
        return autosched.tune(func, target, trials=trials, log=log, intrinsics=intrinsics)


def check_killed_workers_cost_no_trial(target, log):
    """Between trials the runner and the builders are killed, and later every worker there is."""
    run, victims, turns = LocalMeasurer.run, [], iter(range(100))

    def after_killing(self, binary):
        self.wake().result()  # On a GPU, a runner needs the device to get ready.
        with self.pool.device:
            turn, doomed, pool = next(turns), [], self.pool
            if turn == 1:
                doomed = [worker.pid for worker in (self._runner, *pool._idle, *pool._busy)]
            elif turn == 4:
                while pool._busy:  # A build whose builder dies twice counts as a crash.
                    time.sleep(0.01)
                doomed = [each.pid for each in psutil.Process().children(recursive=True)]
            for pid in doomed:
                victims.append(pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return run(self, binary)

    example = programs.EXAMPLES["float32"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalMeasurer, "run", after_killing)
        result = autosched.tune(example.func, target, trials=10, log=log)
    assert len(victims) >= 5
    assert [trial.status for trial in result.trials] == ["ok"] * 10
    assert sum(not record.supersedes for record in read_log(log).records) == 10
    assert not psutil.Process().children(recursive=True)


STRAY_WRITES = [
    ((0, 5), "X[5] was written, but X is an input"),
    ((1, 30), "just after Y"),
    ((1, -1), "just before Y"),
]


def _doubling(stray=None):
    """It may also store to one place in one of its arguments."""

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((30,), "float32"), Y: T.Buffer((30,), "float32")):
        for i in range(30):
            with T.sblock("double"):
                v = T.axis.spatial(30, i)
                Y[v] = X[v] * 2

    if stray is None:
        return func
    store = tirx.BufferStore(func.params[stray[0]], tirx.const(0, "float32"), [stray[1]])
    return ir.with_root(func, body=ir.sequence([func.body.block.body, store]))


def stray_write_verdict(target, where):
    bench = checking.bench_for(_doubling(), target)
    verdict = bench.check(checking.unscheduled(_doubling(where), target))
    assert bench.check(checking.unscheduled(_doubling(), target)) is None
    return verdict


@T.prim_func(s_tir=True)
def _increment(Count: T.Buffer((4,), "int32")):
    for i in range(4):
        with T.sblock("increment"):
            v = T.axis.spatial(4, i)
            Count[v] = Count[v] + 1


def check_timed_runs_start_afresh(target):
    given = np.full(4, 10, "int32")
    bench = checking.bench_for(_increment, target, [given])
    kernel = checking.unscheduled(_increment, target)
    assert bench._tensors[0].numpy().tolist() == [10] * 4  # A finalist may be timed unchecked.
    assert bench.check(kernel) is None and len(bench.time(kernel, 5)) == 5
    assert bench._tensors[0].numpy().tolist() == [11] * 4 and given.tolist() == [10] * 4


def check_launches_in_a_row_share_only_small_inputs(target):
    rng = np.random.default_rng(0)
    x, bias = rng.random((512, 1024), "float32"), rng.random(1024, "float32")
    given = [te.placeholder(each.shape) for each in (x, bias)]
    func = te.create_prim_func(
        [*given, te.compute(x.shape, lambda i, j: given[0][i, j] + given[1][j])]
    )
    bench, seen = checking.bench_for(func, target, [x, bias, None]), []
    kernel = checking.unscheduled(func, target)

    def noting(*arguments):
        seen.append([each.data_ptr() for each in arguments])
        kernel(*arguments)

    noting._binary = kernel._binary
    bench.time_in_a_row()
    assert bench.check(kernel) is None and len(bench.time(noting, 3)) == 3
    assert len(seen) == 12 and [len(set(each)) for each in zip(*seen, strict=True)] == [4, 1, 1]
    np.testing.assert_array_equal(bench._tensors[2].numpy(), x + bias)
