"""The sparse instructions on the hardware, which alone can confirm their layouts."""

import numpy as np
import pytest
import tvm

import autosched
from autosched import workloads
from autosched.hardware import describe
from autosched.intrinsics.catalog import select
from tests.support import encoded, programs

pytestmark = pytest.mark.gpu

FAMILIES = "nvidia.mma_sp", "nvidia.wgmma_sp.shared", "nvidia.wgmma_sp.registers"
EXAMPLES = {
    "float16": lambda: encoded.sparse_linear(200, 392, 1000),
    "int8": lambda: encoded.sparse_linear(72, 136, 512, "int8"),
    "on_the_left": encoded.sparse_on_the_left,
}


def kernels_of(func, family, count, **pins):
    if missing := select([family])[0].requires - describe("cuda").features:
        pytest.skip(f"needs {min(missing)}")
    schedules = autosched.sample(func, "cuda", count, intrinsics=family, fusion="encoded", **pins)
    return [programs.on_tvm_tensors(autosched.compile(x, "cuda"), tvm.cuda(0)) for x in schedules]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", EXAMPLES)
def test_sampled_schedules_match_float64(name, family):
    example = EXAMPLES[name]()
    for kernel in kernels_of(example.func, family, 2):
        example.check(kernel)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_float8_matches_float64(family):
    example = encoded.sparse_linear(72, 136, 512, "float8_e4m3fn")
    for kernel in kernels_of(example.func, f"{family}.float8_e4m3fn", 2):
        example.check(kernel)


def test_compressed_weights_come_in_by_tma():
    rng, out = np.random.default_rng(0), np.empty((512, 512), "float16")
    a, weights = rng.integers(-2, 3, (2, 512, 512)).astype("float16")
    weights *= rng.permuted(np.tile([1, 1, 0, 0], (512, 128, 1)), axis=2).reshape(512, 512)
    pins = dict.fromkeys(["copy_a", "copy_b", "copy_positions"], "tma") | {"cluster": 2}
    for kernel in kernels_of(workloads.sparse_linear(512, 512, 512), FAMILIES[1], 2, **pins):
        kernel(a, *workloads.compress(weights), out)
        np.testing.assert_array_equal(out, a.astype("float32") @ weights.T.astype("float32"))
