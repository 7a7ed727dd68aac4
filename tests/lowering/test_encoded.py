"""Sparse, packed and block-scaled products, emulated and compiled without a GPU."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from tvm import te, tirx

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.analysis.encodings import find_encoded
from autosched.analysis.program import Program
from autosched.analysis.sizes import specialise
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from autosched.intrinsics.catalog import select
from autosched.intrinsics.nvidia_mma import mma
from autosched.reference import make_cases
from autosched.search.setup import make_space
from autosched.steps import apply_steps
from tests.support import encoded, programs
from tests.support.emulator import emulate, emulator_of

MMA, SHARED, REGISTERS = "nvidia.mma_sp", "nvidia.wgmma_sp.shared", "nvidia.wgmma_sp.registers"
SCALED, SINGLE, PAIR = (
    f"nvidia.{x}" for x in ("mma_scaled", "tcgen05_scaled.shared", "tcgen05_scaled.pair")
)
TARGETS = {MMA: "sm_80", SCALED: "sm_120", SINGLE: "sm_100", PAIR: "sm_100"}
TILE = {"repeat_rows": 1, "repeat_columns": 4, "group_rows": 1, "group_columns": 1, "split_k": 1}
BULK = TILE | {"copy_a": "tma", "copy_b": "tma", "copy_positions": "tma", "steps": 2}
SLOW = pytest.mark.slow


def steps_of(func, family, cores=2, **pins):
    """With few cores, small functions already need persistent blocks."""
    hardware = replace(describe(TARGETS.get(family, "sm_90")), cores=cores)
    space = make_space(accept(func), hardware, None, select([family]), pins | {"fusion": "encoded"})
    return space.sample(Random(0)).steps


def check(example, family, **pins):
    schedule = apply_steps(accept(example.func), steps_of(example.func, family, **pins))
    target = TARGETS.get(family, "sm_90")
    example.check(lambda *arrays: interpret(schedule, arrays, target))
    example.check(lambda *arrays: emulate(schedule, arrays, target))
    return schedule


@pytest.mark.parametrize(
    ("family", "dtype", "pins"),
    [
        (SHARED, "float16", BULK | {"ping_pong": True, "cluster": 2, "prefetch": True}),
        (SHARED, "int8", {"split_k": 2, "cores": 64, "steps": 1}),
        (REGISTERS, "bfloat16", {"tma": False, "prefetch": False}),
        (MMA, "float16", {"prefetch": True}),
    ],
)
def test_sparse_weights_give_the_dense_product(family, dtype, pins):
    schedule = check(encoded.sparse_linear(40, 120, 336, dtype), family, **pins)
    source = autosched.compile(schedule, TARGETS.get(family, "sm_90")).source
    assert ".sp" in source and ("cp.async.c" in source) != ("copy_positions" in pins)


@pytest.mark.parametrize("family", [SHARED, pytest.param(MMA, marks=SLOW)])
@pytest.mark.parametrize("make", [encoded.sparse_on_the_left, encoded.sparse_convolution])
def test_other_sparse_nests_are_found_too(make, family):
    check(make(), family)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        (SCALED, "mxfp8"),
        (SINGLE, "mxfp8"),
        pytest.param(SCALED, "mxfp4", marks=SLOW),
        pytest.param(SCALED, "nvfp4", marks=SLOW),
        pytest.param(SINGLE, "nvfp4", marks=SLOW),
        pytest.param(PAIR, "mxfp4", marks=SLOW),
    ],
)
def test_block_scales_go_to_the_instruction(family, format):
    schedule = check(encoded.scaled_matmul(136, 72, 336, format), family)
    assert "block_scale" in autosched.compile(schedule, TARGETS[family]).source


@SLOW
@pytest.mark.parametrize("family", [SCALED, SINGLE])
def test_a_format_is_known_by_its_values_and_scales_may_lie_anyhow(family):
    check(encoded.nvfp4_as_libraries_store_it(), family)


def test_a_plug_in_can_take_int4():
    example, mine = encoded.int4_matmul(), replace(mma("int4", "int32", 5000), name="mine.int4")
    (schedule,) = autosched.sample(example.func, "sm_80", 1, intrinsics=[mine], fusion="encoded")
    example.check(lambda *arrays: emulate(schedule, arrays, "sm_80", [mine]))
    assert (
        "m16n8k64.row.col.s32.s4" in autosched.compile(schedule, "sm_80", intrinsics=[mine]).source
    )


@pytest.mark.parametrize(
    ("example", "family"),
    [(encoded.sparse_linear(9, 24, 72), MMA), (encoded.scaled_matmul(9, 24, 96, "mxfp4"), SCALED)],
)
def test_the_schedule_and_the_nest_as_written_run_on_a_cpu(example, family):
    func = accept(example.func)
    example.check(programs.without_threads(apply_steps(func, steps_of(func, family))))
    example.check(autosched.compile(autosched.sample(func, "cpu", 1)[0], "cpu"))


@SLOW
def test_one_kernel_serves_any_number_of_rows():
    func = accept(workloads.sparse_linear(te.var("m"), 72, 128), symbolic=True)
    steps = steps_of(specialise(func, {"m": 48}), SHARED, **BULK)
    coverage, run = emulator_of(func, steps, {"m": 48})
    for m in (1, 75):
        assert coverage.holds({"m": m})
        encoded.sparse_linear(m, 72, 128).check(lambda *arrays, m=m: run({"m": m}, arrays))


@SLOW
@pytest.mark.parametrize(
    ("func", "family"),
    [(workloads.sparse_linear(16, 32, 256), MMA), (workloads.scaled_matmul(32, 16, 1024), SCALED)],
)
def test_the_tuner_s_check_has_results_to_compare_and_passes_them(func, family):
    schedule, cases = apply_steps(accept(func), steps_of(func, family)), make_cases(accept(func), 0)
    assert cases[0].checked == 1
    for case in cases:
        arrays = [array.copy() for array in case.arguments]
        emulate(schedule, arrays, TARGETS[family])
        assert case.bounds[len(arrays) - 1].first_miss(arrays[-1].ravel()) is None


def gathering(position, dtype="int32"):
    x, values = te.placeholder((32, 128), "float16"), te.placeholder((32, 64), "float16")
    words, r = te.placeholder((32, 4), dtype), te.reduce_axis((0, 64), "k")

    def element(i, j):
        taken = x[i, r // 2 * 4 + position(words[j, r // 16], r)]
        return te.sum(taken.astype("float32") * values[j, r].astype("float32"), r)

    return te.create_prim_func([x, values, words, te.compute((32, 32), element, "Sum")])


@pytest.mark.parametrize(
    "position",
    [
        lambda word, r: word >> r % 16 * 2 & 3,
        lambda word, r: encoded.position(word ^ word >> 9, r, 16),
        lambda word, r: encoded.position(word, r + 2, 16),
    ],
    ids=["maybe equal", "from other fields too", "from the next field"],
)
def test_positions_that_the_instruction_would_misread_are_refused(position):
    (stage,) = Program(accept(gathering(position))).stages
    assert "ascending order" in find_encoded(stage, 0)
    (stage,) = Program(accept(gathering(lambda word, r: encoded.position(word, r, 16)))).stages
    assert len(find_encoded(stage, 0).recoding) == 16


def test_explain_says_why_positions_are_refused():
    found = autosched.explain(gathering(lambda x, r: x >> r % 16 * 2 & 3), "sm_80", intrinsics=MMA)
    assert "ascending order" in found.stages["Sum"].declined_intrinsics[f"{MMA}.float16"]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("uint8", lambda code: tirx.exp2(code.astype("float32") - 127)),
        ("float8_e4m3fn", lambda code: code.astype("float32")),
    ],
    ids=["infinite at 255", "maybe negative"],
)
def test_scales_that_the_instruction_would_misread_are_refused(dtype, scale):
    a, scales = te.placeholder((32, 64), "float8_e4m3fn"), te.placeholder((32, 2), dtype)
    r = te.reduce_axis((0, 64), "k")

    def side(i):
        return a[i, r].astype("float32") * scale(scales[i, r // 32])

    out = te.compute((32, 32), lambda i, j: te.sum(side(i) * side(j), r))
    (stage,) = Program(accept(te.create_prim_func([a, scales, out]))).stages
    assert "its scales are not" in find_encoded(stage, 32)


def test_compressed_weights_expand_to_what_they_were():
    weights = np.random.default_rng(0).standard_normal((5, 44)).astype("float16")
    with pytest.raises(autosched.ArgumentError, match=r"row 0 .* columns 0 to 3.*prune=True"):
        workloads.compress(weights)
    fours = weights.reshape(5, -1, 4)
    pruned = np.where(np.abs(fours) >= np.sort(np.abs(fours))[..., 2:3], fours, 0).reshape(5, 44)
    values, words = workloads.compress(weights, prune=True)
    np.testing.assert_array_equal(encoded.expanded(values, words.T), pruned)
    pruned[0, :7], pruned[1, 3] = 0, pruned[1, 3] and np.nan
    values, words = workloads.compress(pruned)
    np.testing.assert_array_equal(encoded.expanded(values, words.T), pruned)
    with pytest.raises(autosched.ArgumentError, match="multiple of 4"):
        workloads.compress(weights[:, :6])
