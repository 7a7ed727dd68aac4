"""Calling GPU kernels with other libraries' tensors."""

import numpy as np
import pytest

import autosched
from tests.support import programs

pytestmark = pytest.mark.gpu


def compiled(example):
    return autosched.compile(autosched.sample(example.func, "cuda", 1)[0], "cuda")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["nt", "softmax"], ids=["one kernel", "with workspace"])
def example(request):
    return programs.EXAMPLES[request.param]


def test_torch_tensors_on_the_callers_stream(torch, example):
    kernel, stream = compiled(example), torch.cuda.Stream()

    def run(*arrays):
        ready = [torch.from_numpy(array).cuda() for array in arrays]
        tensors = [torch.zeros_like(each) for each in ready]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # On any other stream, the kernel would run during this wait and read zeros.
            torch.cuda._sleep(100_000_000)
            for tensor, values in zip(tensors, ready, strict=True):
                tensor.copy_(values)
            kernel(*tensors)
            arrays[-1][...] = tensors[-1].cpu().numpy()

    for seed in range(3):
        example.check(run, seed)


def test_cupy_arrays_on_the_callers_stream(example):
    cupy = pytest.importorskip("cupy")
    kernel, stream = compiled(example), cupy.cuda.Stream(non_blocking=True)
    spin = "for (long long start = clock64(); clock64() < start + 100000000;);"
    wait = cupy.RawKernel(f'extern "C" __global__ void wait() {{ {spin} }}', "wait")

    def run(*arrays):
        ready = [cupy.asarray(array) for array in arrays]
        tensors = [cupy.zeros_like(each) for each in ready]
        cupy.cuda.Device().synchronize()
        with stream:
            wait((1,), (1,), ())
            for tensor, values in zip(tensors, ready, strict=True):
                cupy.copyto(tensor, values)
            kernel(*tensors)
            arrays[-1][...] = tensors[-1].get()

    for seed in range(3):
        example.check(run, seed)


@pytest.mark.parametrize("warm", [True, False])
def test_a_call_can_be_captured_in_a_graph(torch, example, warm):
    kernel = compiled(example)

    def run(*arrays):
        tensors = [torch.from_numpy(array).cuda() * 0 for array in arrays]
        if warm:
            kernel(*tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel(*tensors)
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        arrays[-1][...] = tensors[-1].cpu().numpy()

    example.check(run)


def test_concurrent_streams_do_not_share_workspace(torch):
    kernel = compiled(programs.softmax(64, 20000))
    inputs = [torch.randn(64, 20000, device="cuda") * (n + 1) for n in range(4)]
    outputs = [torch.empty_like(x) for x in inputs]
    torch.cuda.synchronize()
    for x, y in zip(inputs, outputs, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            kernel(x, y)
    torch.cuda.synchronize()
    for x, y in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(y.double(), x.double().softmax(1), rtol=1e-3, atol=1e-12)


def test_wrong_tensors_are_named(torch):
    kernel = compiled(programs.matmul(64, 64, 64))
    a, b, c = torch.zeros(3, 64, 64, dtype=torch.half, device="cuda")
    kernel(a, b, c)
    shifted = torch.zeros(64 * 64 + 1, dtype=torch.half, device="cuda")[1:].view(64, 64)
    wrong = {
        "device": b.cpu(),
        "device cpu": np.zeros((64, 64), "float16"),
        "dtype": b.float(),
        "shape": b[:32],
        "strides": b.T,
        "aligned": shifted,
    }
    for cause, tensor in wrong.items():
        with pytest.raises(autosched.ArgumentError, match=f"Argument B .*{cause}"):
            kernel(a, tensor, c)
    with pytest.raises(autosched.ArgumentError, match="A and Out overlap"):
        kernel(a, b, a)
