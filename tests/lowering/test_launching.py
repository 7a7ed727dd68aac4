"""Kernels that start before the one before them ends, or share a launch, without a GPU."""

import re

import numpy as np
import pytest
from tvm import te, tirx

import autosched
from autosched import workloads
from autosched.analysis import accept
from autosched.hardware import describe
from autosched.inspection.emulator.models import hopper
from autosched.intrinsics.catalog import SHIPPED
from autosched.lowering.binary import compile_function
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.runtime.device_code import read_device_code
from autosched.search.setup import default_trace
from autosched.steps import apply_steps
from tests.support import chains, programs
from tests.support.emulator import emulate
from tests.support.pinning import space_of

H100 = "nvidia/nvidia-h100"
_GLOBAL = re.compile(r"\b(?:ld|st|atom|red)\.\S*global|cp\.async\.(?!bulk\.prefetch)\S*global")


def sampled(func, target=H100, **pins):
    return autosched.sample(func, target, 1, **pins)[0]


def kernels_of(schedule, target=H100):
    return read_device_code(autosched.compile(schedule, target)._binary.device_code)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("func", "pins"),
    [
        (workloads.matmul(16, 512, 1024, layout="nt"), {"copy_b": "tma", "split_k": 2}),
        (workloads.matmul(30, 50, 70), {"intrinsics": ["nvidia.mma"], "pack_a": True}),
        (workloads.softmax(64, 300), {}),
        (chains.CHAINS["hstu"].func, {"intrinsics": ["nvidia.wgmma"], "keys": 32}),
    ],
)
def test_no_kernel_touches_global_memory_before_its_wait(func, pins):
    kernel = autosched.compile(sampled(func, **pins), H100)
    entries = compile_cuda(kernel.source, "sm_90a").ptx.split(".entry")[1:]
    for before, after in (entry.split("griddepcontrol.wait") for entry in entries):
        assert not _GLOBAL.search(before) and "bra" in after[: _GLOBAL.search(after).start()]
    launched = read_device_code(kernel._binary.device_code)[1]
    assert len(launched) == len(entries) and all(each.is_dependent for each in launched)


@pytest.mark.parametrize(
    ("target", "pins"), [(H100, {"dependent_launch": False}), ("nvidia/nvidia-a100", {})]
)
def test_it_can_be_pinned_off_and_older_gpus_lack_it(target, pins):
    kernels = kernels_of(sampled(workloads.softmax(8, 64), target, **pins), target)
    assert {each.is_dependent for each in kernels} == {False}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "expected"), [(2, 256 * 1024), (80, 0)])
def test_weights_that_few_rows_use_are_prefetched_once(rows, expected, monkeypatch):
    seen = []

    def noted(warp, pointer, size):
        hopper.prefetch_bytes(warp, pointer, size)
        seen.extend(warp.scalar(pointer.offset) + np.arange(warp.scalar(size)))

    monkeypatch.setitem(hopper.INSTRUCTIONS, "prefetch_bytes", noted)
    example = programs.matmul(rows, 256, 512, "float16", "nt")
    schedule = sampled(example.func, intrinsics=["nvidia.wgmma"], split_k=1, copy_b="tma")
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert sorted(seen) == list(range(expected))


@pytest.mark.parametrize(("rows", "group"), [(1, 128), (16, 128), (48, 64)])
def test_packed_weights_are_prefetched_after_all_of_their_scales(rows, group):
    func = workloads.quantized_linear(rows, 14336, 4096, group=group)
    (_, (scales, weights)) = default_trace(space_of(func, H100)).steps[-1]
    assert scales == [2, 1, 14336 * 4096 // group * 2]
    assert weights[0] == 1 and 1 << 20 < weights[1] * weights[2] < 6 << 20


def test_a_prefetch_that_no_rule_would_ask_for_is_refused():
    schedule = apply_steps(accept(workloads.softmax(8, 64)), [["launch_early", [[0, 0, 16]]]])
    with pytest.raises(autosched.ScheduleError, match="cannot be prefetched"):
        autosched.compile(schedule, H100)


def maps(is_chained):
    x, y = te.placeholder((700,)), te.placeholder((5, 9))
    a = te.compute((700,), lambda i: x[i] + 1)
    b = te.compute((9, 5), lambda j, i: y[i, j] * (a[699 - i] if is_chained else 2))
    return te.create_prim_func([x, y, a, b])


@pytest.mark.parametrize("is_chained", [False, True])
def test_small_kernels_share_a_launch_unless_one_needs_the_other(is_chained):
    schedule = sampled(maps(is_chained), turn_in_shared=False)
    x, y = (np.random.default_rng(0).random(shape, "float32") for shape in (700, (5, 9)))
    a, b = np.zeros(700, "float32"), np.zeros((9, 5), "float32")
    emulate(schedule, [x, y, a, b])
    np.testing.assert_array_equal(a, x + 1)
    np.testing.assert_array_equal(b, y.T * ((x + 1)[:-6:-1] if is_chained else 2))
    assert len(kernels_of(schedule)) == 1 + is_chained


def test_probes_can_still_time_them_apart():
    func = sampled(maps(False), turn_in_shared=False).mod["main"]
    parts = {nest.block.name_hint: n for n, nest in enumerate(func.body.block.body.seq)}
    binary = compile_function(func, describe(H100), SHIPPED, parts)
    assert binary.probes == (0, 1) and len(read_device_code(binary.device_code)[1]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
def test_weights_in_pieces_are_copied_from_where_they_lie(layout, family):
    order, k = 1 if layout == "nt" else -1, te.reduce_axis((0, 128))
    x, *parts = (
        te.placeholder(s, "float16") for s in ((9, 128), (72, 128)[::order], (24, 128)[::order])
    )

    def term(i, j):
        weight = tirx.if_then_else(
            j < 72, parts[0][(j, k)[::order]], parts[1][(j - 72, k)[::order]]
        )
        return te.sum(x[i, k].astype("float32") * weight.astype("float32"), axis=k)

    func = te.create_prim_func([x, *parts, te.compute((9, 96), term)])
    schedule = sampled(func, intrinsics=[family], swap=False, copy_b="cp.async", pack_b=False)
    rng, out = np.random.default_rng(0), np.zeros((9, 96), "float32")
    arrays = [
        rng.integers(-4, 5, list(map(int, each.shape))).astype("float16") for each in (x, *parts)
    ]
    emulate(schedule, [*arrays, out])
    whole = np.vstack([each if layout == "nt" else each.T for each in arrays[1:]])
    np.testing.assert_array_equal(out, arrays[0].astype("float32") @ whole.T)
    autosched.compile(schedule, H100)


@pytest.mark.slow
def test_an_untuned_product_of_few_rows_keeps_many_weights_in_flight():
    trace = default_trace(space_of(workloads.matmul(16, 14336, 4096, "bfloat16", "nt"), H100))
    (usage,) = trace.usages.values()
    assert trace.decisions["0.stages"] > 2 and usage.tile_bytes >= 128 << 10
