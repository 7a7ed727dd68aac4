"""Every operator that the backend takes gives what PyTorch gives, however it is fused."""

import pytest
import tvm

from autosched.hardware import describe
from autosched.lowering.arithmetic.booleans import on_integers

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from autosched.relax.kernels import Kernels  # noqa: E402
from autosched.torch import backend, building, division, running  # noqa: E402
from autosched.torch.nodes import name_of  # noqa: E402

INF = float("inf")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def seen(monkeypatch):
    """Plans as for a GPU, and runs plain loops. Gives the operators of each side."""
    ours, theirs = set(), set()

    def build(kernels, time_limit):
        plain = {x.name: x.func.with_attr("global_symbol", "main") for x in kernels.listed}
        plain = {name: x.with_body(on_integers(x.body)) for name, x in plain.items()}
        built = {name: tvm.compile(func, "llvm").jit()["main"] for name, func in plain.items()}
        return {
            name: (lambda *xs, f=f: f(*(x.detach() for x in xs))) for name, f in built.items()
        }, {}

    def joined(self, calls, joined=division.Division.joined):
        graph = joined(self, calls)
        ours.update(name_of(x) for each in self.regions.values() for x in each.nodes)
        theirs.update(name_of(x) for x in graph.nodes if not getattr(x.target, "is_view", False))
        theirs.difference_update({"", "getitem", "autosched_region", "_unsafe_view.default"})
        return graph

    plan_region = running.plan_region
    monkeypatch.setattr(
        running,
        "plan_region",
        lambda *x: plan_region(*x[:3], describe("nvidia/nvidia-h100"), *x[4:]),
    )
    monkeypatch.setattr(Kernels, "tune_and_build", build)
    monkeypatch.setattr(building, "on_pytorchs_threads", lambda kernel: kernel)
    monkeypatch.setattr(division.Division, "joined", joined)
    torch.compiler.reset()
    return ours, theirs


def unary(x):
    y = x.abs() + 0.5
    return (
        x.cos() + x.sin() + x.erf() + x.exp() + x.tanh() + x.sigmoid() - x.neg().relu(),
        y.log() + y.sqrt() + y.rsqrt() + y.reciprocal() + y**1.5 + x**2,
        F.gelu(x) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.3) + F.silu(x),
        F.relu6(x * 5) + x.clamp(min=-0.5) + x.clamp(max=0.25) + F.hardswish(x),
        x.sum(-1),
    )


def binary(x, y):
    whole = (x * 3).to(torch.int32)
    return (
        torch.add(x, y, alpha=2.5) - torch.sub(y, x, alpha=3) * (1 - x) / (y.abs() + 1),
        whole * 0.5 + whole / 4 + torch.maximum(x, y) + torch.minimum(x, y),
        torch.where((x > y) & (x <= 1) | ~(y >= 0), x, 0.25) + (whole == 1) + (whole != 2.5),
        torch.logical_or(torch.logical_and(x < 0, x != y), torch.logical_not(x == y.sum(0))),
        (x < y).sum(1) + (x >= y).sum(1) + (x <= y).sum(1) + (x > 0).sum(1),
    )


def whole_numbers(x, y):
    whole, a, b = (x * 3).to(torch.int64), x > 0, y > 0
    odd = whole * 2 + 1
    return (
        (odd.reciprocal() + odd.abs().rsqrt() + whole.sigmoid() + whole.cos() + 3 / odd).sum(1),
        (whole.clamp(min=-1) + whole.clamp(max=2) + whole.clamp(-0.5, 1.5)).sum(1),
        ((a == b) * 1 + (a < b) * 2 + (a != b) * 4 + torch.maximum(a, b) * 8).sum(1),
        (whole + torch.arange(12, -2, -2) + torch.arange(0.5, 2.2, 0.25)).sum(0),
    )


def movement(x):
    a, b = x.split([2, 4], 1)
    return (
        torch.cat([b, a * 2], 1).permute(2, 0, 1).reshape(8, -1).sum(1),
        x[:, -1] + x[1, 1:5:2, :].mean(0) + x[:, -2:].unsqueeze(1).expand(4, 3, 2, 8).sum((1, 2)),
        F.pad(x, (1, 2, 0, 1), value=0.5).mean(-1, keepdim=True).squeeze(-1),
        x.reshape(6, 32).t().exp().reshape(12, 16).softmax(0),
        (x + torch.arange(2, 26, 3) + torch.full((8,), 2.0) + torch.ones_like(x)).log_softmax(1),
        x.transpose(0, 2).clone().sum((0, 1, 2)),
    )


def linear(x, w, b):
    return (
        F.layer_norm(F.gelu(F.linear(x, w, b)) + x, (16,), b, w[0]),
        torch.addmm(b, x[0], w, alpha=0.5, beta=2),
        torch.bmm(x * 0.25, x.transpose(1, 2)) @ x[0, :, 0],
        F.layer_norm(x, (6, 16)),
    )


def convolutions(x, w, d, b):
    stem = F.conv2d(x, w, b, stride=2, padding=(2, 1))
    y = F.batch_norm(stem, b, b * b + 1, b + 2, b - 1).relu()
    return (
        F.max_pool2d(F.conv2d(y, d, padding=2, dilation=2, groups=8), 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(
            F.conv2d(y, d.reshape(4, 2, 3, 3), stride=(1, 2), padding=1, groups=4), 2, 1, 1
        ),
        F.adaptive_avg_pool2d(y, (3, 1)).flatten(1) @ w.flatten()[:48].view(24, 2),
        F.conv1d(x[:, :, 0], w[:, :, 0], stride=3),
        F.conv3d(x[:, None], w[:, None], padding=1),
    )


def attentions(q, k, v):
    attend, visible = F.scaled_dot_product_attention, k[:, :1, None, :, 0] > 0
    scores = (q @ k.transpose(2, 3) / 3).masked_fill(torch.ones(6, 6).tril() == 0, -INF)
    return (
        attend(q, k, v, scale=0.7).transpose(1, 2).reshape(2, 6, 32) * 2,
        attend(q[:, :, :4], k, v, is_causal=True),
        attend(q, k, v, visible & (torch.arange(6)[:, None] > 0)),
        attend(q, k[:, :2], v[:, :2], k[0, 0, :, :6], enable_gqa=True),
        scores.softmax(-1) @ v,
    )


CASES = {
    unary: [(5, 7)],
    binary: [(5, 7), (5, 7)],
    whole_numbers: [(5, 7), (5, 7)],
    movement: [(4, 6, 8)],
    linear: [(2, 6, 16), (16, 16), (16,)],
    convolutions: [(2, 3, 12, 13), (8, 3, 5, 3), (8, 1, 3, 3), (8,)],
    attentions: [(2, 4, 6, 8)] * 3,
}


@pytest.mark.parametrize(
    ("function", "dtype"),
    [*((each, "float32") for each in CASES), (linear, "float16"), (attentions, "float16")],
)
def test_operators_match_pytorch(function, dtype, seen):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(getattr(torch, dtype)) for shape in CASES[function]]
    with torch.no_grad():
        results = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    exact = function(*(each.float() for each in inputs))
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    for result, eager, wanted in zip(results, function(*inputs), exact, strict=True):
        assert (result.dtype, result.stride()) == (eager.dtype, eager.stride())
        torch.testing.assert_close(result.to(wanted.dtype), wanted, rtol=tolerance, atol=tolerance)
    assert seen[0] and not seen[1]
