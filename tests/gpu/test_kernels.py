"""Sampled schedules, not only winners, on the device."""

import pytest
import tvm
from tvm import te, topi

import autosched
from autosched.hardware import describe
from autosched.lowering.cuda.nvrtc import compile_cuda
from autosched.reference import Leeway, make_cases
from tests.support import checking, irregular, programs, streaming, tf32

pytestmark = pytest.mark.gpu

EXAMPLES = programs.EXAMPLES | streaming.STREAMING | irregular.PARALLEL | irregular.SERIAL
LARGER = {
    "nt": programs.matmul(300, 520, 712, "float16", "nt"),
    "nn": programs.matmul(257, 384, 600, "bfloat16", "nn"),
    "tn": programs.matmul(264, 200, 500, "float16", "tn", batch=2),
    "int8": programs.matmul(200, 272, 1040, "int8", "nt"),
    "int8_tn": programs.matmul(144, 160, 300, "int8", "tn"),
    "residual": programs.with_residual(300, 200, 128),
    "conv": programs.conv2d(3, 14, 64, 72),
}


def check_on_gpu(example, schedule):
    kernel = autosched.compile(schedule, "cuda")
    example.check(programs.on_tvm_tensors(kernel, tvm.cuda(0)))


@pytest.mark.parametrize("name", EXAMPLES)
def test_sampled_schedules_match_numpy(name):
    example = EXAMPLES[name]
    for schedule in autosched.sample(example.func, "cuda", 3):
        check_on_gpu(example, schedule)


@pytest.mark.parametrize("family", ["nvidia.mma", "nvidia.wmma", "nvidia.wgmma"])
@pytest.mark.parametrize("name", LARGER)
def test_pipelined_tiles_match_numpy(name, family):
    for schedule in autosched.sample(LARGER[name].func, "cuda", 4, intrinsics=[family]):
        check_on_gpu(LARGER[name], schedule)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(
    "intrinsic",
    ["nvidia.fma.float32", "nvidia.mma.float64", "nvidia.mma.8x8x4.float64", "nvidia.mma.tf32"],
)
def test_wide_floats_are_right_in_every_order(intrinsic, layout):
    dtype, is_cut = "float64" if "64" in intrinsic else "float32", "tf32" in intrinsic
    for shape in ((256, 192, 320), (201, 131, 299)):
        func = autosched.workloads.matmul(*shape, dtype, layout)
        bench = checking.bench_for(func, "cuda", cases=make_cases(func, 0, Leeway(is_cut)))
        for schedule in autosched.sample(func, "cuda", 2, tf32=is_cut, intrinsics=[intrinsic]):
            assert bench.check(autosched.compile(schedule, "cuda")) is None


@pytest.mark.parametrize("way", tf32.WAYS)
def test_tf32_factors_are_rounded_to_nearest(way):
    def runner(schedule):
        return programs.on_tvm_tensors(autosched.compile(schedule, "cuda"), tvm.cuda(0))

    tf32.check_rounding(way, "nvidia/nvidia-h100", runner)


@pytest.mark.parametrize("turned", [False, True])
def test_plain_fma_takes_k_major_weights_as_they_lie_or_turned(turned):
    pins = {"transposed_b": turned, "pack_b": False}
    linear = programs.matmul(300, 520, 712, "float32", "nt")
    for example in (linear, programs.conv2d(3, 14, 24, 72, dtype="float32")):
        for schedule in autosched.sample(example.func, "cuda", 2, **pins):
            check_on_gpu(example, schedule)


@pytest.mark.parametrize(
    "dtypes", [("float8_e5m2",) * 2, ("float8_e4m3fn", "float8_e5m2"), ("uint8", "int8")]
)
def test_the_rarer_narrow_products_match_numpy(dtypes):
    a, b = (te.placeholder((136, 288), dtype) for dtype in dtypes)
    k, wide = te.reduce_axis((0, 288)), "int32" if "int8" in dtypes else "float32"
    c = te.compute(
        (136, 136), lambda i, j: te.sum(a[i, k].astype(wide) * b[j, k].astype(wide), axis=k)
    )
    func = te.create_prim_func([a, b, c])
    for schedule in autosched.sample(func, "cuda", 2):
        assert checking.fault_in(autosched.compile(schedule, "cuda"), func, "cuda") is None


def test_buffers_may_have_more_elements_than_32_bits_count():
    torch = pytest.importorskip("torch")
    x = te.placeholder((2**16 + 3, 2**15), "int8")
    func = te.create_prim_func([x, topi.transpose(x), topi.max(x, 1), topi.negative(x)])
    given = torch.randint(-100, 100, (2**16 + 3, 2**15), dtype=torch.int8, device="cuda")
    given[-1] //= 2
    expected = given.T.contiguous(), given.amax(1), -given
    for schedule in autosched.sample(func, "cuda", 3):
        results = list(map(torch.zeros_like, expected))
        autosched.compile(schedule, "cuda")(given, *results)
        assert all(map(torch.equal, results, expected))


def test_ptxas_reports_on_a_second_compile_too():
    """With CUDA started, NVRTC would take it from the driver's cache."""
    (schedule,) = autosched.sample(LARGER["nt"].func, "cuda", 1, intrinsics=["nvidia.wgmma"])
    check_on_gpu(LARGER["nt"], schedule)
    source, arch = (
        autosched.compile(schedule, "cuda").source,
        str(describe("cuda").target.attrs["arch"]),
    )
    first, second = (compile_cuda.__wrapped__(source, arch) for _ in range(2))
    assert first.registers == second.registers > 32
