"""PyTorch functions on a GPU: tuned in one call, timed beside PyTorch, and exported whole."""

import shutil

import pytest
import tvm_ffi

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from autosched.torch import build, compiling, explain, tune  # noqa: E402
from autosched.torch.timing import time_side_by_side  # noqa: E402
from tests.gpu.test_models import replayed  # noqa: E402
from tests.models import networks  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The log")]


def layer(x, w):
    return F.gelu(x @ w).softmax(-1)


def test_a_tuned_function_is_compared_remembered_and_captured(log):
    x, w = (torch.randn(512, 512, device="cuda").half() / 4 for _ in range(2))
    fast = tune(layer, x, w, trials=4, log=log)
    print(fast)
    assert all(each.tuned for each in fast.kernels) and "beside PyTorch's" in str(fast)
    again = build(layer, x, w, log=log, require_tuned=True)
    assert str(again) == str(fast)
    expected = layer(x.double(), w.double()).half()
    for result in (fast(x, w), replayed(again, [x, w])):
        torch.testing.assert_close(result, expected, rtol=2e-2, atol=1e-4)


def test_the_timer_counts_the_devices_work_alone():
    small, large = (torch.ones(n, device="cuda") for n in (1 << 10, 1 << 27))

    def slow_on_the_host():
        sum(range(200_000))
        small.mul_(1)

    first, second = time_side_by_side([slow_on_the_host, lambda: large.mul_(1)], small.device)
    assert 0 < first < second


def test_a_convolution_follows_cudnns_switch_from_call_to_call(log):
    x, w = torch.randn(8, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    expected, before = F.conv2d(x.double(), w.double()), torch.backends.cudnn.allow_tf32
    try:
        torch.backends.cudnn.allow_tf32 = True
        fast = build(lambda x, w: F.conv2d(x, w), x, w, log=log)
        assert any("tf32" in each.source for each in fast.kernels)
        assert (fast(x, w) - expected).abs().max() < 0.5
        torch.backends.cudnn.allow_tf32 = False
        assert not any("tf32" in each.source for each in explain(fast, x, w).kernels)
        assert (fast(x, w) - expected).abs().max() < 2e-3
    finally:
        torch.backends.cudnn.allow_tf32 = before


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_a_whole_module_is_exported_with_its_weights(log, tmp_path):
    layers = torch.nn.Linear(512, 512), torch.nn.Softmax(0), torch.nn.Linear(512, 512)
    model = networks.randomised(torch.nn.Sequential(*layers), torch.float16).cuda()
    x = torch.randn(128, 512, device="cuda").half()
    build(model, x, log=log).export(path := tmp_path / "model.so")
    main = tvm_ffi.load_module(path)["main"]

    def call(x):
        main(x, result := torch.empty_like(x))
        return result

    for result in (call(x), replayed(call, [x])):
        networks.assert_close(result, model, [x])


def test_a_graph_from_the_cache_needs_no_tracing(log, monkeypatch):
    def function(x, w):
        return F.gelu(x @ w).softmax(1)

    x, w = torch.randn(2, 128, 128, device="cuda").half() / 4
    first = build(function, x, w, log=log)(x, w)
    monkeypatch.delattr(compiling, "aot_autograd")
    torch.testing.assert_close(build(function, x, w, log=log)(x, w), first, rtol=0, atol=0)
    torch.testing.assert_close(first, function(x, w), rtol=1e-2, atol=1e-4)
