"""Convolutions in any layout, with groups and phases: emulated, and run as plain loops."""

import re
from dataclasses import replace
from math import gcd
from random import Random

import numpy as np
import pytest
from tvm import te, tirx

import autosched
from autosched.analysis import Program, accept
from autosched.hardware import describe
from autosched.inspection.interpreter import interpret
from autosched.intrinsics.catalog import permitted, select
from autosched.search.setup import make_search, make_space
from autosched.steps import apply_steps
from tests.support import programs, windows
from tests.support.emulator import counted_wgmmas, emulate
from tests.support.pinning import space_of

H100, A100 = "nvidia/nvidia-h100", "nvidia/nvidia-a100"


def fullest_form(func):
    """Its name, and the function after its rewrites."""
    space = space_of(func, H100)
    name, form = list(space.forms()[0].items())[-1]
    return name, apply_steps(space.func, [*space.combine([]).steps, *form.steps])


QUICK = {"odd_sides", "odd_groups", "even_phases", "long_stride", "one_tap", "picked_weights"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in windows.WINDOWS]
)
def test_a_rewritten_product_matches_numpy(name):
    example = windows.WINDOWS[name]
    form, rewritten = fullest_form(example.func)
    if "bfloat16" not in str(example.func.params[0].dtype):
        example.check(programs.without_threads(rewritten))
    target = (H100, A100)[list(windows.WINDOWS).index(name) % 3 == 2]
    (schedule,) = autosched.sample(example.func, target, 1, fusion=form)
    example.check(lambda *arrays: emulate(schedule, arrays, target))


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("channels_first", {"swap": False}),
        ("channels_first", {"swap": True, "cache_a": True}),
        ("odd_sides", {"swap": True, "intrinsic": "nvidia.mma.float16"}),
        ("long_stride", {"swap": False}),
        ("even_phases_first", {"swap": False, "intrinsic": "nvidia.wgmma.shared.float16"}),
        ("even_phases_first", {"swap": True}),
        ("uneven_phases", {"fusion": "packed", "intrinsic": "nvidia.wgmma.shared.float16"}),
        ("even_phases", {"intrinsic": "nvidia.wgmma.shared.float16"}),
        ("turned_result", {"swap": False, "late_store": True, "quick_math": True}),
        ("turned_result", {"swap": True, "late_store": True}),
        ("turned_result", {"swap": False, "late_store": False}),
    ],
)
@pytest.mark.slow
def test_results_leave_through_panels(name, pins):
    example = windows.WINDOWS[name]
    pins = {"fusion": fullest_form(example.func)[0], "store": "panels"} | pins
    (schedule,) = autosched.sample(example.func, H100, 1, **pins)
    assert "autosched.along" in schedule.mod.script()
    example.check(lambda *arrays: emulate(schedule, arrays))


def test_a_phase_issues_no_instruction_for_taps_that_it_lacks(monkeypatch):
    """Three taps at stride 2 give one phase two and the other one."""
    example = windows.convolution((1, 64, 63), 64, 3, 2, 0, transposed=True, last="xwy")
    pins = {"intrinsic": "nvidia.wgmma.shared.float16", "repeat_rows": 1, "repeat_columns": 8}
    pins |= {"steps": 4, "split_k": 1, "fusion": "phases"}
    (schedule,), issued = (
        autosched.sample(example.func, H100, 1, **pins),
        counted_wgmmas(monkeypatch),
    )
    example.check(lambda *arrays: emulate(schedule, arrays))
    warps, steps, taps = 4, 4, 3
    assert len(issued) == warps * steps * taps


def test_a_pixel_shuffle_with_a_crop_is_a_products_epilogue():
    x, w = te.placeholder((40, 32), "float16"), te.placeholder((3, 24, 32), "float16")
    k = te.reduce_axis((0, 32))
    sums = te.compute(
        (40, 3, 24),
        lambda i, p, f: te.sum(x[i, k].astype("float32") * w[p, f, k].astype("float32"), axis=k),
    )
    y = te.compute((117, 24), lambda i, f: sums[(i + 2) // 3, (i + 2) % 3, f])
    example = programs.Example(
        te.create_prim_func([x, w, y]),
        lambda x, w: np.einsum("ik,pfk->ipf", x, w).reshape(120, 24)[2:119],
    )
    for schedule in autosched.sample(example.func, H100, 2, split_k=1):
        assert not schedule.mod["main"].body.block.alloc_buffers
        example.check(lambda *arrays, schedule=schedule: emulate(schedule, arrays))


def test_the_interpreter_follows_an_overhanging_product():
    example = windows.WINDOWS["even_phases"]
    (schedule,) = autosched.sample(example.func, H100, 1, fusion="phases")
    example.check(lambda *arrays: interpret(schedule, arrays, H100))


@pytest.mark.parametrize(
    ("name", "batches", "shape"),
    [
        ("grouped", 2, (24, 128, 144)),
        ("even_phases", 1, (168, 32, 64)),
        ("long_stride", 1, (82, 64, 32)),
        ("one_tap", 1, (16, 144, 16)),
        ("picked_weights", 5, (32, 40, 48)),
    ],
)
def test_groups_are_batches_and_even_phases_are_columns(name, batches, shape):
    program = Program(fullest_form(windows.WINDOWS[name].func)[1].mod["main"])
    (found,) = filter(None, map(program.contraction, program.stages))
    assert (found.batches, sorted(found.shape)) == (batches, sorted(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stride", "gap", "taps"),
    [(2, 2, 3), (2, 3, 4), (2, 3, 3), (3, 2, 5), (4, 2, 3), (4, 6, 4), (5, 3, 2), (6, 4, 7)],
)
def test_a_dilated_phase_has_only_its_own_taps(stride, gap, taps):
    example = windows.convolution((2, 16, 21), 16, taps, stride, 1, gap, transposed=True, last="xy")
    form, rewritten = fullest_form(example.func)
    example.check(programs.without_threads(rewritten))
    program, phases = Program(rewritten.mod["main"]), stride // gcd(stride, gap)
    (found,) = filter(None, map(program.contraction, program.stages))
    assert found.shape[2] == 16 * -(-taps // phases)
    (schedule,) = autosched.sample(example.func, H100, 1, fusion=form)
    example.check(lambda *arrays: emulate(schedule, arrays))


@pytest.mark.parametrize("name", ["uneven_phases", "dilated_phases", "few_channels"])
def test_an_infinity_reaches_no_further_than_as_written(name):
    example = windows.WINDOWS[name]
    results = []
    for schedule in (apply_steps(accept(example.func), []), fullest_form(example.func)[1]):
        arrays = example.arguments()
        arrays[0].flat[arrays[0].size // 2 + 3], arrays[1][...] = np.inf, abs(arrays[1])
        programs.without_threads(schedule)(*arrays)
        results.append(np.where(np.isfinite(arrays[-1]), arrays[-1] > 0.5, 2))
    assert (results[0] == 2).any() and (results[0] != results[1]).mean() < 1e-3
    np.testing.assert_array_equal(results[0] == 2, results[1] == 2)


def test_a_stride_whose_gaps_are_not_zero_has_no_phases():
    x, w = te.placeholder((32, 16), "float16"), te.placeholder((24, 4, 16), "float16")
    y, c = te.reduce_axis((0, 4)), te.reduce_axis((0, 16))

    def total(i, f):
        pixel = tirx.if_then_else((i + y) % 3 < 2, x[(i + y) // 3, c], tirx.const(0, "float16"))
        return te.sum(pixel.astype("float32") * w[f, y, c].astype("float32"), axis=[y, c])

    func = te.create_prim_func([x, w, te.compute((80, 24), total)])
    assert "phases" not in space_of(func, H100).forms()[0]
    with pytest.raises(autosched.ScheduleError, match="no groups or phases"):
        apply_steps(accept(func), [["split_axes", "0", {"splits": [[0, 3]]}]])


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 16, 9, 7), {"pad": 1}),
        ((1, 8, 4, 5, 4), {"pad": 2, "gap": 2}),
        ((2, 8, 40), {"taps": 7, "pad": 30, "gap": 5}),
        ((1, 8, 9, 9), {"taps": 4, "stride": 2, "pad": 5}),
        ((1, 8, 3, 3, 3), {"taps": 2, "pad": 9, "gap": 17}),
    ],
)
def test_a_windows_edges_are_tested_in_one_word(shape, window):
    """The last has more than fit."""
    example = windows.convolution(shape, 16, last="xwy", **window)
    pins = {"intrinsic": "nvidia.wgmma.shared.float16", "repeat_rows": 1, "group_rows": 1}
    pins |= {"producers": 1, "steps": 2, "swap": False, "fusion": "none", "split_k": 1}
    (schedule,) = autosched.sample(example.func, H100, 1, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays))
    assert re.search(r"cp_async_16\w*\(.* & \d+\) == 0", autosched.compile(schedule, H100).source)


@pytest.mark.parametrize("patch", [1, 2])
def test_a_stencil_multiplies_no_taps_between_strides(patch):
    example = windows.convolution((1, 4, 6, 5), 4, 3, 2, groups=4, transposed=True)
    pins = {"fusion": "none", "width": 9, "patch_0": patch, "patch_1": patch}
    (schedule,) = autosched.sample(example.func, H100, 1, **pins)
    example.check(lambda *arrays: emulate(schedule, arrays))
    # Only outputs in odd rows and odd columns have a pixel under a corner of the window.
    x, w, bias, y = example.arguments()
    x[...], w[:, :, 0, 0] = 1, np.inf
    emulate(schedule, [x, w, bias, y])
    assert np.isinf(y[..., 1:-1:2, 1:-1:2]).all() and np.isfinite(y[..., ::2, ::2]).all()


def _with_a_small_cache(func, target=H100, **pins):
    hardware = replace(describe(target), cache_bytes=1 << 10)
    return make_space(accept(func), hardware, None, permitted(select(None), tf32=False), pins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "target"),
    [
        (windows.convolution((2, 128, 7, 6), 16, last="xwy"), H100),
        (windows.convolution((1, 128, 9, 8), 24, pad=0), H100),
        (windows.convolution((1, 192, 3, 4, 5), 8, 2, last="xy"), A100),
        (windows.convolution((1, 128, 7, 7), 16, 3, 1, 0, transposed=True, last="xwy"), H100),
        (windows.convolution((2, 256, 40), 32, 5, 2, 3, 2, 2, last="xwy"), H100),
        (windows.convolution((1, 64, 6, 6), 16, last="xwy", dtype="float32"), H100),
    ],
)
def test_each_tile_of_channels_may_go_through_all_taps(example, target):
    space, rng = _with_a_small_cache(example.func, target, taps_inside=True), Random(0)
    traces = (space.sample(rng) for _ in range(200))
    trace = next(x for x in traces if any(name.endswith("taps_inside") for name in x.decisions))
    schedule = apply_steps(space.func, trace.steps)
    example.check(programs.without_threads(schedule))
    example.check(lambda *arrays: emulate(schedule, arrays, target))


@pytest.mark.parametrize(("channels", "reorders"), [(256, False), (1024, True), (2048, True)])
def test_taps_go_inside_untuned_where_the_cache_would_lose_their_pixels(channels, reorders):
    func = windows.convolution((4, channels, 90, 90), 48, last="xwy").func
    (first,) = make_search(space_of(func, H100), 0).propose(1)
    assert any(y for x, y in first.decisions.items() if x.endswith("taps_inside")) == reorders
