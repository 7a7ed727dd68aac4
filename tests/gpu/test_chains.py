import pytest
import tvm

import autosched
from tests.support import chains, programs
from tests.support.backward import BACKWARD
from tests.support.gradients import GRADIENTS, OF_PRODUCTS

pytestmark = pytest.mark.gpu

LARGER = {
    "many_tiles": chains.attention(5, 16, 530, 530, 64, causal=True),
    "decoding": chains.attention(1, 8, 1, 5000, 128, kv_heads=2, lengths=[4321]),
    "many_sequences": chains.hstu([0, 300, 17, 256] * 20, [0, 9, 17, 1] * 20, 300, size=64),
}


@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
@pytest.mark.parametrize("name", chains.CHAINS | LARGER)
def test_sampled_schedules_match_float64(name, family):
    example = (chains.CHAINS | LARGER)[name]
    for schedule in autosched.sample(example.func, "cuda", 2, intrinsics=[family]):
        run = programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0))
        for spread in (1, 40):
            example.check(run, example.arguments(spread))


@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
@pytest.mark.parametrize("name", GRADIENTS | OF_PRODUCTS)
def test_chains_of_several_products_match_float64(name, family):
    example = (GRADIENTS | OF_PRODUCTS)[name]
    pins = {"fusion": "recomputed" if name in GRADIENTS else "none"}
    (schedule,) = autosched.sample(example.func, "cuda", 1, intrinsics=[family], **pins)
    example.check(programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0)))


@pytest.mark.parametrize(
    ("name", "fusion", "pins"),
    [
        ("causal", "merged", {}),
        ("causal", "merged_atomic", {"ping_pong": True}),
        ("dense", "merged_atomic", {"group_rows": 1}),
    ],
)
def test_merged_chains_match_float64(name, fusion, pins):
    example = GRADIENTS[name]
    (schedule,) = autosched.sample(
        example.func, "cuda", 1, deterministic=False, fusion=fusion, **pins
    )
    kernel = autosched.compile(schedule, "cuda")
    assert ("cp.reduce.async.bulk" in kernel.source) == (fusion == "merged_atomic")
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))


@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_pass_is_the_slope_of_its_forward_pass(name):
    example = BACKWARD[name]()
    kernel = autosched.compile(example.schedule("cuda"), "cuda")
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))
