import pytest
import tvm

import autosched
from tests.support import jagged, programs

pytestmark = pytest.mark.gpu

LENGTHS = [300, 0, 17, 1024, 129, 0, 0, 64] * 5
LARGER = {
    "many_experts": lambda: jagged.experts(LENGTHS, 512, 256),
    "many_gradients": lambda: jagged.weight_gradient(LENGTHS, 512, 256),
    "large_triangle": lambda: jagged.triangular_result(3000, 256),
}


@pytest.mark.parametrize("family", ["nvidia.wgmma", "nvidia.mma"])
@pytest.mark.parametrize("name", jagged.JAGGED | LARGER)
def test_sampled_schedules_match_float64(name, family):
    example = (jagged.JAGGED | LARGER)[name]()
    for schedule in autosched.sample(example.func, "cuda", 2, intrinsics=[family]):
        example.check(programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0)))
