"""Sampled schedules of products fused with their neighbours, on the device."""

import pytest

import autosched
from tests.gpu.test_kernels import check_on_gpu
from tests.support import fused
from tests.support.pieces import PIECED
from tests.support.pinning import fused_schedules

pytestmark = pytest.mark.gpu

LARGER = {
    "gated_many_tiles": fused.gated(2100, 2056, 192),
    "block_scaled_many_tiles": fused.block_scaled(2100, 2048, 512, block=(1, 128, 128)),
    "cross_entropy_many_tiles": fused.cross_entropy(1000, 5001, 64),
    "statistics_many_tiles": fused.attention_with_statistics(40, 530, 530, 64),
}
EXAMPLES = fused.FUSED | fused.SEGMENTED | fused.WITH_STATISTICS | LARGER


@pytest.mark.parametrize("name", EXAMPLES)
def test_sampled_schedules_match_numpy(name):
    for schedule in fused_schedules(EXAMPLES[name].func, "cuda", 3):
        check_on_gpu(EXAMPLES[name], schedule)


@pytest.mark.parametrize("name", PIECED)
def test_tma_loads_each_tile_of_a_concatenation_from_its_piece(name):
    example, pins = PIECED[name]
    for schedule in autosched.sample(example.func, "nvidia/nvidia-h100", 2, **pins):
        check_on_gpu(example, schedule)


SEVERAL = fused.SEVERAL_RESULTS | {"many_tiles": fused.gated_and_saved(2100, 2056, 192, "float32")}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_results_leave_by_tma(name):
    for schedule in fused_schedules(SEVERAL[name].func, "cuda", 2, store="tma", split_k=1):
        check_on_gpu(SEVERAL[name], schedule)
