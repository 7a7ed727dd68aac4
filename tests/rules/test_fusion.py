"""Products fused with their neighbours: interpreted, emulated, and run as plain loops."""

import re
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from tvm import s_tir, te, tirx, topi
from tvm.script import tirx as T

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.analysis.sizes import specialise
from autosched.inspection.interpreter import interpret
from autosched.steps import apply_steps
from autosched.tir import ir
from benchmarks.checks.programs import first_fault
from tests.support import chains, fused, programs
from tests.support.emulator import emulate, emulator_of
from tests.support.pieces import PIECED
from tests.support.pinning import fused_schedules, fused_traces, space_of

H100, A100 = "nvidia/nvidia-h100", "nvidia/nvidia-a100"


def largest_intermediate(schedule):
    return max(map(ir.bytes_of, schedule.mod["main"].body.block.alloc_buffers), default=0)


def kernels_of(schedule):
    """Without one that only adds up the parts of a split reduction."""
    nests = ir.top_level_nests(schedule.mod["main"].body.block.body)
    return sum(not ir.find(x, s_tir.SBlock)[0].name_hint.endswith("_finish") for x in nests)


SLOW = re.compile("contrastive|distillation|staged|float32")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * bool(SLOW.search(x))) for x in fused.FUSED]
)
def test_a_fused_form_matches_numpy(name):
    example, number = fused.FUSED[name], list(fused.FUSED).index(name)
    assert len(space_of(example.func, H100).forms()[0]) > 1
    for target in (H100, (A100, "gfx942")[number % 2]):
        (schedule,) = fused_schedules(example.func, target, 1)
        example.check(lambda *arrays, s=schedule, t=target: interpret(s, arrays, t))
        example.check(lambda *arrays, s=schedule, t=target: emulate(s, arrays, t))


@pytest.mark.parametrize("name", ["gated", "row_scaled_int8", "cross_entropy_ragged", "head_norm"])
def test_a_fused_schedule_is_tiled_tensorir_that_runs_on_a_cpu_and_compiles_for_a_gpu(name):
    (schedule,) = fused_schedules(fused.FUSED[name].func, H100, 1)
    assert "blockIdx.x" in schedule.mod.script()
    fused.FUSED[name].check(programs.without_threads(schedule))
    assert autosched.compile(schedule, H100)._binary.registers > 0


@pytest.mark.parametrize("name", fused.SEGMENTED | fused.WITH_STATISTICS)
def test_results_of_several_shapes_come_from_one_kernel(name):
    example = (fused.SEGMENTED | fused.WITH_STATISTICS)[name]
    for schedule in fused_schedules(example.func, H100, 2):
        assert kernels_of(schedule) == 1
        example.check(lambda *arrays, schedule=schedule: emulate(schedule, arrays))


@pytest.mark.parametrize("name", fused.SEVERAL_RESULTS)
def test_several_results_leave_by_tma(name):
    example = fused.SEVERAL_RESULTS[name]
    for schedule in fused_schedules(example.func, H100, 2, store="tma", split_k=1):
        assert kernels_of(schedule) == 1
        example.check(lambda *arrays, schedule=schedule: emulate(schedule, arrays))


SPELLINGS = {
    "select": lambda seen, x, fill: tirx.Select(seen, x * 0.25, fill),
    "hidden_first": lambda seen, x, fill: tirx.Select(tirx.Not(seen), fill, 0.25 * x),
    "divided": lambda seen, x, fill: tirx.if_then_else(seen, x / 4, fill),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_score_is_scaled_in_its_exponential_and_rounded_once_however_it_is_spelt(name):
    def then(mixed, q, k, v):
        raw, fill = fused.product(q, k), tirx.min_value("float32")
        scores = te.compute(raw.shape, lambda i, j: SPELLINGS[name](j <= i, raw[i, j], fill))
        weights = topi.cast(topi.cast(topi.nn.softmax(scores), "float16"), "float32")
        return [mixed(weights, v)]

    def answer(q, k, v):
        return softmax(np.where(np.tri(len(q)), q @ k.T / 4, -np.inf), 1) @ v

    example = fused.attending(3, then, answer)
    (chain,) = (x.chain for x in space_of(example.func, H100).contexts({}).values() if x.chain)
    assert chain.online.shift.rate == 0.25 and len(ir.find(chain.weights, tirx.Cast)) == 1
    (schedule,) = autosched.sample(example.func, H100, 1)
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize("name", fused.ATTENDING)
def test_a_relative_of_attention_keeps_its_scores_on_the_chip(name):
    example = fused.ATTENDING[name]
    pins = {"fusion": ["joined", "recomputed"], "split_k": 1}
    (schedule,) = autosched.sample(example.func, H100, 1, **pins)
    assert largest_intermediate(schedule) < 80 * 80 * 2
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize("name", PIECED)
def test_tma_loads_each_tile_of_a_concatenation_from_its_piece(name):
    example, pins = PIECED[name]
    for schedule in autosched.sample(example.func, H100, 2, **pins):
        assert kernels_of(schedule) == 1
        example.check(partial(lambda own, *arrays: emulate(own, arrays), schedule))


def test_a_variance_in_segments_is_right_far_from_zero():
    example = fused.moments(offset=1e4)
    arrays, (schedule,) = example.arguments(), fused_schedules(example.func, H100, 1)
    emulate(schedule, arrays)
    wanted = example.answer(*(each.astype("float64") for each in arrays[:2]))[1]
    assert kernels_of(schedule) > 1 and largest_intermediate(schedule) < 40 * 300
    np.testing.assert_allclose(arrays[-1], wanted, rtol=2e-4)


def test_a_rows_statistics_survive_a_split_of_its_keys():
    example = fused.WITH_STATISTICS["one_query"]
    (schedule,) = autosched.sample(example.func, H100, 1, split_k=3)
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize(
    ("example", "most"),
    [
        (fused.gated(4096, 8192, 2048), 0),
        (fused.gated_by_halves(4096, 8192, 2048), 0),
        (fused.block_scaled(4096, 4096, 4096, block=(1, 128, 128), staged=True), 0),
        (fused.cross_entropy(4096, 50257, 1024), 4096 * 50257 // 8),
        (fused.best_match(4096, 100_000, 128), 4096 * 100_000 // 8),
        (fused.quantized(8192, 4096), 0),
    ],
)
@pytest.mark.slow
def test_an_untuned_build_keeps_large_intermediates_out_of_memory(example, most):
    with pytest.warns(autosched.AutoschedWarning, match="no record"):
        assert autosched.build(example.func, H100)._binary.workspace_bytes <= 3 * most


@pytest.mark.parametrize("dtype", [fused.EIGHT, "int8"])
@pytest.mark.parametrize("staged", [False, True])
def test_scales_leave_the_factors_on_the_8_bit_cores(dtype, staged):
    (schedule,) = fused_schedules(fused.block_scaled(dtype=dtype, staged=staged).func, H100, 1)
    assert dtype in next(x for x in schedule.mod.script().splitlines() if "intrinsic" in x)


@pytest.mark.parametrize("name", [x for x in fused.FUSED if "scaled" in x] + ["cross_entropy"])
@pytest.mark.slow
def test_a_regrouped_sum_passes_the_check_on_extreme_inputs(name):
    (schedule,) = fused_schedules(func := fused.FUSED[name].func, H100, 1)
    assert first_fault(func, 0, lambda *arrays: emulate(schedule, arrays)) is None


@pytest.mark.parametrize(
    ("x", "rows", "columns"),
    [(0, 1e30, 1e30), (2**-9, 1e20, 1e20), (448, 1e35, 1e-35), (448, 1e-22, 1e-22)],
)
def test_scales_whose_product_is_out_of_range_still_give_the_sum(x, rows, columns):
    example = fused.block_scaled(16, 16, 128, block=(1, 1, 64))
    arrays = example.arguments()
    for array, value in zip(arrays, (x, x, rows, columns), strict=False):
        array[...] = value
    wanted = example.answer(*(each.astype("float64") for each in arrays[:4]))
    emulate(*fused_schedules(example.func, H100, 1), arrays)
    np.testing.assert_allclose(arrays[-1], wanted, rtol=1e-5)


@pytest.mark.parametrize("name", ["block_scaled", "block_scaled_int8"])
def test_one_k_iteration_may_have_several_scales(name):
    example, tile = fused.FUSED[name], {"repeat_rows": 1, "repeat_columns": 4, "split_k": 1}
    (schedule,) = autosched.sample(
        example.func, H100, 1, fusion="products", intrinsics=["nvidia.wgmma"], steps=4, **tile
    )
    example.check(lambda *arrays: interpret(schedule, arrays))
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert "wait_group.sync.aligned 1" in autosched.compile(schedule, H100).source


def test_the_unfused_form_stays_in_the_space():
    example = fused.FUSED["gated"]
    (schedule,) = autosched.sample(example.func, H100, 1, fusion="none")
    assert largest_intermediate(schedule) >= 70 * 72 * 4
    example.check(lambda *arrays: emulate(schedule, arrays))


def test_a_perceptrons_layers_may_be_left_apart_and_attention_may_not():
    example = chains.perceptron()
    (schedule,) = autosched.sample(example.func, H100, 1, fusion="apart", split_k=1)
    assert largest_intermediate(schedule) >= 70 * 150 * 2
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert [list(part) for part in space_of(chains.CHAINS["plain"].func, H100).forms()] == [
        ["none"]
    ]


def test_a_misspelt_form_is_refused():
    with pytest.raises(autosched.ArgumentError, match="must be one of"):
        autosched.sample(fused.FUSED["gated"].func, H100, 1, fusion="product")


def test_products_that_never_meet_are_searched_apart():
    x, v, w = (te.placeholder((64, 64), "float16") for _ in range(3))
    func = te.create_prim_func([x, v, w, fused.product(x, v, "A"), fused.product(x, w, "B")])
    assert [list(part) for part in space_of(func, H100).forms()] == [["none"], ["none"]]


@pytest.mark.parametrize(
    ("make", "size", "at", "other"),
    [
        (fused.gated, "m", 70, 133),
        (fused.gated, "k", 96, 160),
        (fused.block_scaled, "m", 70, 131),
        (partial(fused.cross_entropy, n=333), "m", 40, 77),
        (fused.layer_norm, "m", 70, 3),
        (fused.layer_norm, "n", 40, 48),
        (fused.quantized, "m", 9, 20),
        (partial(fused.quantized, normed=False), "n", 512, 384),
    ],
)
def test_a_fused_schedule_serves_other_sizes(make, size, at, other):
    func = accept(make(**{size: te.var("s")}).func, symbolic=True)
    (trace,) = fused_traces(specialise(func, {"s": at}), H100, 1)
    coverage, run = emulator_of(func, trace.steps, {"s": at})
    assert coverage.holds({"s": other})
    make(**{size: other}).check(lambda *arrays: run({"s": other}, arrays))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"period": 128}, "changes within 128 steps"),
        ({"sides": [[0], [0]]}, "not a contraction"),
        ({"types": ["int8", "int8", "int32"]}, "cannot hold"),
    ],
)
def test_a_record_cannot_regroup_a_sum_wrongly(change, message):
    func = fused.FUSED["block_scaled"].func
    (trace,) = fused_traces(func, H100, 1)
    (verb, *arguments, how), *others = trace.steps
    with pytest.raises(autosched.ScheduleError, match=message):
        apply_steps(accept(func), [[verb, *arguments, how | change], *others])


def test_a_record_cannot_split_reductions_out_of_order_or_twice():
    func = fused.FUSED["entropy"].func
    (trace,) = fused_traces(func, H100, 1)
    at = next(n for n, step in enumerate(trace.steps) if step[0] == "split_reductions")
    before, (verb, blocks, how) = trace.steps[:at], trace.steps[at]
    first = [verb, blocks[:1], how | {"axes": how["axes"][:1]}]
    for steps, message in [
        ([[verb, blocks[::-1], how]], "must be given in their order"),
        ([first, first], "an earlier step has made"),
    ]:
        with pytest.raises(autosched.ScheduleError, match=message):
            apply_steps(accept(func), before + steps)


def test_a_record_cannot_split_a_reduction_after_its_result_is_used():
    x = te.placeholder((8, 64), "float32")
    top = topi.max(x, 1, keepdims=True)
    func = accept(te.create_prim_func([x, topi.sum(topi.sum(x - top, 0, keepdims=True) * x, 1)]))
    how = {"axes": [2, 1], "length": 16}
    with pytest.raises(autosched.ScheduleError, match="is not ready at block"):
        apply_steps(func, [["split_reductions", ["0", "4"], how]])


def normalised(n):
    x, w = (te.placeholder((n, 256), "float16") for _ in range(2))
    return te.create_prim_func([x, w, topi.nn.softmax(fused.product(x, w, "Scores"))])


@pytest.mark.parametrize(
    ("func", "options", "block", "words"),
    [
        (normalised(4096), {}, "Scores", "64 MiB, goes through memory.*need it again"),
        (fused.gated(4096, 4096, 256).func, {"fusion": "none"}, "Gate", 'fusion="products"'),
        (fused.added_products(2048, 2048).func, {"fusion": "none"}, "Product", '"joined"'),
        (workloads.matmul(2048, 2048, 2048, "float32"), {}, "Sum", "matrix cores.*tf32=True"),
    ],
)
@pytest.mark.slow
def test_a_cliff_is_said_with_its_reason(func, options, block, words):
    explanation = autosched.explain(func, H100, **options)
    assert list(explanation.cliffs) == [block] and re.search(words, explanation.cliffs[block])
    assert f"cliff at block {block}" in str(explanation)


def test_a_fused_kernel_on_the_matrix_cores_has_no_cliff():
    assert not autosched.explain(fused.gated(4096, 4096, 256).func, H100).cliffs


def test_a_result_is_computed_before_a_later_one_overwrites_its_input():
    @T.prim_func(s_tir=True)
    def step(
        X: T.Buffer((64, 64), "float16"),
        W: T.Buffer((64, 64), "float16"),
        State: T.Buffer((64, 64), "float32"),
        Change: T.Buffer((64, 64), "float32"),
    ):
        Sum = T.sblock_alloc_buffer((64, 64), "float32")
        for i, j, k in T.grid(64, 64, 64):
            with T.sblock("Sum"):
                m, n, r = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Sum[m, n] = T.float32(0)
                Sum[m, n] += T.Cast("float32", X[m, r]) * T.Cast("float32", W[n, r])
        for i, j in T.grid(64, 64):
            with T.sblock("Change"):
                m, n = T.axis.remap("SS", [i, j])
                Change[m, n] = Sum[m, n] - State[m, n]
        for i, j in T.grid(64, 64):
            with T.sblock("State"):
                m, n = T.axis.remap("SS", [i, j])
                State[m, n] = Sum[m, n]

    x, w, old = np.random.default_rng(0).integers(-3, 4, (3, 64, 64)).astype("float16")
    for schedule in fused_schedules(step, H100, 3):
        state, change = old.astype("float32"), np.empty((64, 64), "float32")
        emulate(schedule, [x, w, state, change])
        np.testing.assert_array_equal([state, change], [x @ w.T, x @ w.T - old])
