from dataclasses import dataclass
from random import Random

import numpy as np
import pytest
from tvm import s_tir, te, topi

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from autosched.rules import DECISIONS, Declined, MultiLevelTiling, Sweeping
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from autosched.tir import ir
from tests.support import crossings, fused, irregular, programs, streaming, windows
from tests.support.pinning import space_of
from tests.support.recurrences import MATRICES

A100 = "nvidia/nvidia-a100"


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_a_gpu_schedule_is_plain_tensorir_that_gives_the_same_result(name):
    example = programs.EXAMPLES[name]
    for schedule in autosched.sample(example.func, A100, 2, seed=3):
        example.check(programs.without_threads(schedule))


@pytest.mark.parametrize("target", ["cpu", A100])
def test_scheduling_leaves_the_users_function_alone(target):
    func = programs.column_sums().func
    before = func.script()
    autosched.sample(func, target, 3)
    assert func.script() == before


def test_samples_differ_and_follow_the_seed():
    def scripts(seed):
        func = workloads.matmul(256, 256, 256)
        return [schedule.mod.script() for schedule in autosched.sample(func, A100, 6, seed)]

    assert scripts(1) == scripts(1) != scripts(2)
    assert len(set(scripts(1))) == 6


@pytest.mark.parametrize("target", [A100, "nvidia/nvidia-a10"])
def test_static_checks_agree_with_what_is_compiled(target):
    space, rng = space_of(workloads.matmul(2048, 2048, 2048), target), Random(0)
    traces = [space.sample(rng) for _ in range(200)]
    for measure in ("tile_bytes", "registers", "threads"):
        largest = max(traces, key=lambda trace: getattr(trace.usages["0"], measure))
        binary = autosched.compile(apply_steps(space.func, largest.steps), target)._binary
        assert binary.registers * largest.usages["0"].threads <= 65536
    assert 48 << 10 < max(t.usages["0"].tile_bytes for t in traces) <= space.hardware.tile_bytes


def test_a_costly_stage_that_is_read_many_times_is_not_inlined():
    def blocks(activation):
        x, w = te.placeholder((32, 32)), te.placeholder((32, 32))
        y = te.compute((32, 32), lambda i, j: activation(x[i, j]), "Y")
        k = te.reduce_axis((0, 32))
        z = te.compute((32, 32), lambda i, j: te.sum(y[i, k] * w[k, j], axis=k))
        (schedule,) = autosched.sample(te.create_prim_func([x, w, z]), "cpu", 1)
        return {block.name_hint for block in ir.find(schedule.mod["main"].body, s_tir.SBlock)}

    assert "Y" in blocks(te.exp) and "Y" not in blocks(lambda x: x + 1)


def test_a_consumer_is_never_moved_under_a_split_with_a_remainder():
    steps = [
        ["loops", "0"],
        ["fuse", [0, 1]],
        ["split", 3, [None, 256]],
        ["cache_write", "0", "local", "out"],
        ["reverse_compute_at", "out", 5],
    ]
    with pytest.raises(autosched.ScheduleError, match="remainder"):
        apply_steps(programs.column_sums().func, steps)


@dataclass(frozen=True)
class SplitLastLoop:
    def apply(self, draft):
        if draft.stage.reduces:
            return Declined("it reduces")
        _, inner = draft.split(draft.loops[-1], draft.choose("factor", [3, 5, 7]))
        draft.unroll(inner)
        return None


def test_a_users_rule_is_searched_and_replays_without_it(log):
    example = programs.broadcast_add()
    result = autosched.tune(example.func, "cpu", trials=10, log=log, rules=[SplitLastLoop()])
    assert sorted(trial.decisions["0.factor"] for trial in result.trials) == [3, 5, 7]
    replayed = autosched.replay(example.func, "cpu", log=log)
    assert ir.same(replayed.mod, result.schedule.mod) and "T.unroll" in replayed.mod.script()
    example.check(autosched.build(example.func, "cpu", log=log))


@pytest.mark.parametrize(
    ("rules", "message"),
    [([MultiLevelTiling()], "CacheRead"), ([SplitLastLoop], "not a rule"), (3, "list of rules")],
)
def test_unusable_rules_are_refused(rules, message):
    with pytest.raises(autosched.ArgumentError, match=message):
        autosched.sample(workloads.matmul(64, 64, 64), "cpu", 1, rules=rules)


@pytest.mark.slow
def test_the_names_that_can_be_pinned_are_those_that_the_rules_decide():
    functions = [make() for make in workloads.NAMED.values()]
    functions += [x.func for x in (*streaming.STREAMING.values(), *irregular.PARALLEL.values())]
    functions += [programs.matmul(300, 500, 713, "float16", "tn").func, fused.gated().func]
    rows = te.placeholder((4, 20000))
    functions += [
        te.create_prim_func([rows, topi.topk(rows, 8, -1, "values")]),
        MATRICES["retention"].func,
        workloads.paged_attention(2, 4, 64, 32, kv_heads=2),
        *(make(4096)[0] for make in crossings.EXAMPLES.values()),
    ]
    made, rng = set(), Random(0)
    for target in ("nvidia/nvidia-h100", "cpu"):
        plain = [x for x in autosched.default_rules() if not isinstance(x, Sweeping)]
        spaces = [make_space(accept(workloads.softmax(64, 64)), describe(target), plain, ())]
        for space in (*spaces, *(space_of(func, target) for func in functions)):
            made |= {x.partition(".")[2] for _ in range(30) for x in space.sample(rng).decisions}
    # Hopper's own instruction cannot decode b in registers, so there that decision is rare.
    decoding = space_of(programs.int4_weights(64, 64, 128).func, "nvidia/nvidia-a100")
    made |= {x.partition(".")[2] for _ in range(30) for x in decoding.sample(rng).decisions}
    for pins in ({"swap": False}, {"swap": True}):
        func = accept(windows.WINDOWS["turned_result"].func)
        space = make_space(func, describe("nvidia/nvidia-h100"), None, select(None), pins)
        made |= {x.partition(".")[2] for _ in range(30) for x in space.sample(rng).decisions}
    deep = space_of(workloads.conv2d(4, 90, 90, 2048, 48, 3, 1, 1), "nvidia/nvidia-h100")
    made |= {x.partition(".")[2] for _ in range(30) for x in deep.sample(rng).decisions}
    gradient = accept(workloads.attention_backward(1, 1, 256, 256, 32, causal=True))
    space = make_space(
        gradient, describe("nvidia/nvidia-h100"), None, select(None), {"fusion": "merged"}
    )
    made |= {x.partition(".")[2] for x in space.sample(rng).decisions}
    for func, target in [
        (workloads.sparse_linear(64, 64, 64), "sm_80"),
        (workloads.scaled_matmul(64, 64, 128), "sm_120"),
    ]:
        space = make_space(
            accept(func), describe(target), None, select(None), {"fusion": "encoded"}
        )
        made |= {x.partition(".")[2] for x in space.sample(rng).decisions}
    assert made == DECISIONS


@pytest.mark.parametrize("swap", [False, True])
def test_a_thin_product_that_both_tiling_and_a_sweep_could_turn(swap):
    x, w = te.placeholder((4, 48, 5), "float32"), te.placeholder((5, 2, 4), "float32")
    k = te.reduce_axis((0, 4))
    y = te.compute((5, 48, 2), lambda g, i, j: te.sum(x[k, i, g] * w[g, j, k], k))
    func = te.create_prim_func([x, w, te.compute((5, 2, 48), lambda g, j, i: y[g, i, j])])
    a, b = (np.random.default_rng(0).random(each, "float32") for each in ((4, 48, 5), (5, 2, 4)))
    for schedule in autosched.sample(func, "cpu", 3, intrinsic="none", swap=swap):
        autosched.compile(schedule, "cpu")(a, b, out := np.empty((5, 2, 48), "float32"))
        np.testing.assert_allclose(out, np.einsum("kig,gjk->gji", a, b), rtol=1e-5)


def test_a_form_without_schedules_is_not_drawn_at_length_for_every_sample():
    class Counting:
        drafts = 0

        def apply(self, draft):
            self.drafts += 1
            return Declined("it only counts")

    x, w = te.placeholder((512, 128), "float32"), te.placeholder((353, 128), "float32")
    k = te.reduce_axis((0, 128))
    logits = te.compute((512, 353), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    func = te.create_prim_func([x, w, topi.max(logits, 1)])
    rules = [counting := Counting(), *autosched.default_rules()]
    pins, rng = {"split_k": 2}, Random(0)  # Reductions in an epilogue need whole sums.
    space = make_space(accept(func), describe(A100), rules, select(None), pins)
    forms = {space.sample(rng).decisions["0.fusion"] for _ in range(200)}
    assert forms < space.forms()[0].keys() and counting.drafts < 40_000
