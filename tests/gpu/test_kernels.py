"""Sampled schedules, not only winners, on the device."""

import pytest
import tvm

import autosched
from tests.support import programs

pytestmark = pytest.mark.gpu

LARGER = {
    "nt": programs.matmul(300, 520, 712, "float16", "nt"),
    "nn": programs.matmul(257, 384, 600, "bfloat16", "nn"),
    "tn": programs.matmul(264, 200, 500, "float16", "tn", batch=2),
    "int8": programs.matmul(200, 272, 1040, "int8", "nt"),
    "int8_tn": programs.matmul(144, 160, 300, "int8", "tn"),
    "conv": programs.conv2d(3, 14, 64, 72),
}


def check_on_gpu(example, schedule):
    kernel = autosched.compile(schedule, "cuda")
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_sampled_schedules_match_numpy(name):
    example = programs.EXAMPLES[name]
    for schedule in autosched.sample(example.func, "cuda", 3):
        check_on_gpu(example, schedule)


@pytest.mark.parametrize("family", ["nvidia.mma", "nvidia.wmma", "nvidia.wgmma"])
@pytest.mark.parametrize("name", LARGER)
def test_pipelined_tiles_match_numpy(name, family):
    for schedule in autosched.sample(LARGER[name].func, "cuda", 4, intrinsics=[family]):
        check_on_gpu(LARGER[name], schedule)
