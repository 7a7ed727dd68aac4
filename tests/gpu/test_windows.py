"""Convolutions in every form, on the device."""

import pytest

import autosched
from tests.gpu.test_kernels import check_on_gpu
from tests.support import windows
from tests.support.pinning import fused_schedules

pytestmark = pytest.mark.gpu

EXAMPLES = windows.WINDOWS | {
    "many_tiles": windows.convolution((4, 32, 75, 75), 72, activation="silu"),
    "wide_padding": windows.convolution((3, 16, 7, 9, 8), 32, 3, 1, 4, 3, last="xwy"),
    "depthwise_phases": windows.convolution((2, 8, 30, 31), 8, 3, 2, groups=8, transposed=True),
    "many_phases": windows.convolution((4, 64, 50, 50), 32, 3, 2, transposed=True),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_sampled_schedules_match_numpy(name):
    for schedule in fused_schedules(EXAMPLES[name].func, "cuda", 3):
        check_on_gpu(EXAMPLES[name], schedule)


def test_each_tile_of_channels_goes_through_all_taps():
    example = windows.convolution((2, 1024, 130, 130), 16, 2, last="xwy")
    for schedule in autosched.sample(example.func, "cuda", 3, taps_inside=True):
        check_on_gpu(example, schedule)
