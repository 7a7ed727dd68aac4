"""An imported program gives what PyTorch gives, or is refused by name."""

import pytest
import tvm

import autosched
from autosched.relax import api, kernels

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def plain_loops(monkeypatch):
    def build(self):
        named = {x.name: x.func.with_attr("global_symbol", x.name) for x in self.listed}
        return {name: tvm.compile(func, "llvm").mod for name, func in named.items()}

    monkeypatch.setattr(kernels.Kernels, "build", lambda self, *_: build(self))
    monkeypatch.setattr(api, "as_module", lambda module: module)


def imported(function):
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    x = torch.randn(2, 3, 6, 5, generator=torch.Generator().manual_seed(0))
    return autosched.torch.to_relax(torch.export.export(model, (x,))), x


def scans(x):
    small = (x.abs() * 40).to(torch.uint8).flatten()
    return (x > 0).cumsum(-1), small.cumsum(0), (small[:9] % 3 + 2).cumprod(0), small[:4].prod(0)


def extremes(x):
    nothing, small = x.masked_fill(x < 1.5, -float("inf")), x.relu().to(torch.uint8) * 7
    return (
        *(x.amax((1, 2)), x.amin(-1, True), x.max(), (x > 0).min(), x.logsumexp(1)),
        *(*x.max(2), *x.min(-1, True), nothing.argmax(-1), small.argmax(1), small.argmin()),
        *(small.any(1), (x > 2).any(), x.relu().any((0, 3)), (x > -1).all(1)),
    )


def indices(x):
    rows, columns = (x[0, 0, :, 0] > 0).long() - 2, (x[0, 1, :2, :1] > 0).long() * 4 - 3
    return x[rows], x[:, :, rows], x[:, rows, columns], x[:, rows, :, columns], x[..., -1]


def resamplings(x):
    grid = x[:, :, :4, :2]
    return (
        F.interpolate(x, (4, 13)),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, (9, 3), mode="bilinear", align_corners=True),
        F.interpolate(x, (7, 7), mode="bicubic"),
        F.interpolate(x[None], scale_factor=2),
        F.grid_sample(x, grid, align_corners=False),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, 4),
    )


def bounds_and_parts(x):
    changed = x.clone()
    changed[:, 1:, ::2] = x[:, :2, 1::2] * 2
    changed[0, ..., -2] = 3
    return x.clamp(x[0, 0], x[1] + 1), changed, F.pad(x, (2, 1, 1, 2), "reflect"), F.elu(x, 0.5)


def divisions(x):
    whole = (x * 9).long()
    return (
        *(whole // 3, whole % -4, whole.fmod(5), whole.div(-2, rounding_mode="trunc")),
        *(whole.int() // (whole.abs() + 1), x // 0.3, x % 0.7, x.div(0.3, rounding_mode="trunc")),
    )


def norms(x):
    far, gain = x * 8 + 1000, x[0, :, 0, 0]
    plain = F.group_norm(x, 3), F.group_norm(x, 1, gain), F.group_norm(x, 1, None, gain)
    return *plain, F.group_norm(far, 1) + 9, F.instance_norm(far) + 9, F.layer_norm(far, [5]) + 9


@pytest.mark.parametrize(
    "function", [scans, extremes, indices, resamplings, bounds_and_parts, divisions, norms]
)
def test_what_tvm_alone_gets_wrong_matches_pytorch(function):
    mod, x = imported(function)
    built = tvm.compile(autosched.relax.ApplyLog("cpu")(mod), "llvm")
    results = tvm.relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x.numpy()))
    results = [torch.from_numpy(each.numpy()) for each in results]
    torch.testing.assert_close(results, function(x), rtol=1e-4, atol=1e-4)


def test_a_symbolic_batch_stays_symbolic():
    def function(x):
        y = F.pad(F.hardswish(x), (1, 1)) + torch.ones_like(x[..., :1])
        return F.layer_norm(y, [7]).logsumexp(1), y.var(1), F.avg_pool2d(y, 2).amax(1).log1p()

    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    given, sizes = torch.rand(4, 3, 6, 5), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (given[:2],), dynamic_shapes=sizes)
    built = tvm.compile(autosched.torch.to_relax(program), "llvm")
    results = tvm.relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(given.numpy()))
    results = [torch.from_numpy(each.numpy()) for each in results]
    torch.testing.assert_close(results, function(given), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True), "antialiasing"),
        (lambda x: F.max_pool3d(x, 2, 2, return_indices=True), "max_pool3d.*indices"),
        (lambda x: F.dropout(x, 0.5, True), "dropout.*train=True"),
        (lambda x: x + torch.randn(5), "randn.*random"),
        (lambda x: x[0].as_strided((180,), (1,)), "as_strided.*beyond its tensor"),
        (lambda x: x.add_(1) * 2, "changes x in place"),
        (torch.lgamma, "lgamma"),
    ],
)
def test_what_it_would_get_wrong_is_refused(function, cause):
    with pytest.raises(autosched.WorkloadError, match=f"cannot be imported: .*{cause}"):
        imported(function)
