"""GPU kernels, checked without a GPU."""

import re

import numpy as np
import pytest
from tvm import te

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.reference import Given, make_cases
from autosched.space.cliffs import find_cliffs
from tests.support import programs, tf32
from tests.support.emulator import emulate
from tests.support.pinning import pinned, space_of

A100, H100 = "nvidia/nvidia-a100", "nvidia/nvidia-h100"


def check_emulated(example, schedule):
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_emulated_kernels_match_numpy(name):
    example = programs.EXAMPLES[name]
    for schedule in autosched.sample(example.func, A100, 2):
        check_emulated(example, schedule)


@pytest.mark.parametrize("depth", [320, 301], ids=["cp.async", "through registers"])
@pytest.mark.parametrize(
    ("stages", "prefetch", "interleave"),
    [(2, False, False), (2, True, True), (3, False, True), (3, True, False), (5, True, True)],
)
def test_every_kind_of_pipeline_matches_numpy(depth, stages, prefetch, interleave):
    example = programs.matmul(40, 24, depth, "float16", "nt")
    pipeline = {"stages": stages, "prefetch": prefetch, "interleave": interleave}
    tile = {"repeat_rows": 1, "repeat_columns": 2, "group_rows": 2, "group_columns": 2, "steps": 4}
    schedule = pinned(example.func, A100, intrinsic="nvidia.mma.float16", **tile, **pipeline)
    check_emulated(example, schedule)


@pytest.mark.parametrize(
    ("intrinsic", "layout"),
    [
        ("nvidia.mma.float64", "nt"),
        ("nvidia.mma.float64", "tn"),
        ("nvidia.mma.8x8x4.float64", "nn"),
        ("nvidia.mma.8x8x4.float64", "tt"),
        ("nvidia.mma.tf32", "nt"),
        ("nvidia.mma.tf32", "tn"),
    ],
)
def test_wide_floats_on_the_matrix_cores_match_numpy(intrinsic, layout):
    example = programs.matmul(34, 19, 38, "float32" if "tf32" in intrinsic else "float64", layout)
    (schedule,) = autosched.sample(example.func, H100, 1, tf32=True, intrinsic=intrinsic)
    example = example._replace(floors=[tf32.FLOOR * ("tf32" in intrinsic)])
    example.check(lambda *arrays: emulate(schedule, arrays, H100))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "example",
    [programs.matmul(9, 30, 44, "float32", "nt"), programs.conv2d(1, 3, 4, 24, dtype="float32")],
    ids=["linear", "convolution"],
)
def test_plain_fma_takes_k_major_weights_as_they_lie_or_turned(example, turned):
    tile = {"repeat_rows": 1, "repeat_columns": 1, "group_rows": 1, "group_columns": 1, "steps": 8}
    pins = {"transposed_b": turned, "pack_b": False, "swap": False, "split_k": 1}
    (schedule,) = autosched.sample(example.func, A100, 1, **tile, **pins)
    assert ("autosched.stacked" in schedule.mod.script()) == turned
    check_emulated(example, schedule)


@pytest.mark.parametrize("target", [A100, H100])
def test_a_convolution_reaches_the_matrix_cores_in_tf32(target):
    example = programs.conv2d(1, 5, 8, 16, dtype="float32")
    (schedule,) = autosched.sample(example.func, target, 1, tf32=True)
    assert "tf32" in schedule.mod.script()
    example._replace(floors=[tf32.FLOOR]).check(lambda *arrays: emulate(schedule, arrays, target))


@pytest.mark.parametrize("way", tf32.WAYS)
def test_tf32_factors_are_rounded_to_nearest(way):
    tf32.check_rounding(way, H100, lambda schedule: lambda *arrays: emulate(schedule, arrays, H100))


def test_float64_on_the_matrix_cores_is_no_cliff():
    func = workloads.matmul(1024, 1024, 1024, "float64")
    space = space_of(func, H100)
    for name, cliffs in (("nvidia.mma.float64", []), ("nvidia.fma.float64", ["Sum"])):
        (schedule,) = autosched.sample(func, H100, 1, intrinsics=[name], split_k=1)
        assert list(find_cliffs(space, schedule.mod["main"])) == cliffs


def test_the_emulator_notices_a_missing_barrier(monkeypatch):
    example = programs.matmul(32, 32, 128, "float16", "nt")
    tile = {"repeat_rows": 1, "repeat_columns": 1, "group_rows": 2, "group_columns": 2, "steps": 2}
    schedule = pinned(example.func, A100, intrinsic="nvidia.mma.float16", **tile)
    nothing = autosched.tir.ir.sequence([])
    monkeypatch.setattr("autosched.lowering.tiles.pipeline.block_barrier", lambda: nothing)
    with pytest.raises(AssertionError):
        check_emulated(example, schedule)


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_sampled_schedules_compile_to_machine_code(name):
    (schedule,) = autosched.sample(programs.EXAMPLES[name].func, A100, 1, seed=1)
    binary = autosched.compile(schedule, A100)._binary
    assert b"\x7fELF" in binary.device_code and binary.registers > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("family", "instructions"),
    [("nvidia.mma", ['"mma.sync', '"ldmatrix', "cp.async"]), ("nvidia.wmma", ["wmma.mma"])],
)
def test_each_family_emits_its_instructions(family, instructions, dtype):
    func = workloads.matmul(256, 256, 512, dtype, "nt")
    (schedule,) = autosched.sample(func, A100, 1, intrinsics=[family])
    source = autosched.compile(schedule, A100).source
    assert all(instruction in source for instruction in instructions)


def test_a_gpu_without_an_instruction_never_sees_it():
    t4 = "nvidia/nvidia-t4"
    for schedule in autosched.sample(workloads.matmul(512, 512, 512), t4, 3):
        source = autosched.compile(schedule, t4).source
        assert "wmma.mma" in source and "cp.async" not in source
    (newer,) = autosched.sample(workloads.matmul(64, 64, 64), A100, 1, intrinsics=["nvidia.mma"])
    with pytest.raises(autosched.ScheduleError, match="sm_80"):
        autosched.compile(newer, t4)


def test_an_epilogue_runs_in_the_contractions_own_kernel():
    (schedule,) = autosched.sample(workloads.linear_gelu(256, 256, 256), A100, 1, split_k=1)
    kernel = autosched.compile(schedule, A100)
    assert len(set(re.findall(r"main_kernel\w*", kernel.source))) == 1
    assert kernel._binary.workspace_bytes == 0


def test_the_check_allows_a_quick_quotient_that_underflows():
    x, gain = te.placeholder((64,), "float32"), te.placeholder((64,), "float32")
    y = te.compute((64,), lambda i: (x[i] / 96 * gain[i]).astype("bfloat16"))
    func = accept(te.create_prim_func([x, gain, y]))
    given = np.arange(64, dtype="uint32").view("float32"), np.full(64, 1e38, "float32")
    low, high = make_cases(func, 0, given=Given(dict(enumerate(given))))[0].bounds[2]
    (schedule,) = autosched.sample(func, H100, 1)
    emulate(schedule, [*given, got := np.zeros_like(low)], H100)
    # 48 is the tie, which division rounds down to zero.
    assert got[48] > 0 and ((low <= got) & (got <= high)).all() and low[0] == high[0] == 0
