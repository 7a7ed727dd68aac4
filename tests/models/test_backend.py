"""`torch.compile` with our backend, on the CPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from autosched.graph import LaunchPlan  # noqa: E402
from autosched.relax.kernels import Kernels  # noqa: E402
from autosched.runtime.prepared import PreparedKernel  # noqa: E402
from autosched.search import setup  # noqa: E402
from autosched.torch import backend, comparing, explain  # noqa: E402
from tests.models import networks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning")


@pytest.fixture
def built(monkeypatch):
    """The kernels of each graph that is compiled."""
    found, build = [], Kernels.tune_and_build
    monkeypatch.setattr(
        Kernels, "tune_and_build", lambda self, x: (found.append(self.listed), build(self, x))[1]
    )
    torch.compiler.reset()
    torch.manual_seed(0)
    return found


def compiled(model, log, **options):
    return torch.compile(model, backend=backend, options={"log": log, **options})


@pytest.mark.parametrize("ours", [1e-6, 3e-6], ids=["ours_wins", "pytorch_wins"])
def test_it_tunes_once_and_then_replays(ours, log, monkeypatch):
    # The winner decides whether the second compile builds again or loads the whole graph.
    monkeypatch.setattr(comparing, "time_side_by_side", lambda *_: [ours, 2e-6])
    model, x = networks.randomised(torch.nn.Linear(16, 16)), torch.randn(8, 16)

    def log_after_compiling():
        torch.compiler.reset()
        networks.assert_close((call := compiled(model, log, time_limit=2))(x), model, [x])
        listing = explain(call, x)
        assert [each.tuned for each in listing.kernels] == [True]
        assert ("PyTorch runs it" in str(listing)) == (ours > 2e-6)
        return log.read_bytes()

    assert log_after_compiling() == log_after_compiling()


def test_folded_weights_follow_the_modules_own(built, log, monkeypatch):
    folds, fold = [], LaunchPlan.fold
    monkeypatch.setattr(LaunchPlan, "fold", lambda *given: (folds.append(1), fold(*given))[1])
    one, other = (networks.randomised(networks.unit(8, 8, 3), torch.bfloat16) for _ in range(2))
    x = torch.randn(2, 8, 5, 5).bfloat16().to(memory_format=torch.channels_last)
    call = compiled(lambda model, x: model(x), log, frozen=True)
    for model in (one, other, one):
        networks.assert_close(call(model, x), model, [x])
        assert call(model, x).stride() == model(x).stride()
        model[1].running_var.mul_(3)
    assert len(folds) == 3
    ((kernel,),) = built
    assert len(kernel.func.params) == 4, "the input, the weights, a shift and the output"


def test_frozen_weights_are_packed_once_for_each_layer_of_each_module(built, log, monkeypatch):
    packs, pack = [], PreparedKernel._prepare_from
    monkeypatch.setattr(PreparedKernel, "_prepare_from", lambda *x: (packs.append(1), pack(*x))[1])
    one, other = (
        networks.randomised(torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(2))))
        for _ in range(2)
    )
    call, x = compiled(lambda model, x: model(x), log, frozen=True), torch.randn(100, 300)
    for model in (one, other, one, other):
        networks.assert_close(call(model, x), model, [x])
    assert len(packs) == 4
    one[1].weight.mul_(2)
    networks.assert_close(call(one, x), one, [x])


def trained(model, x):
    model.train()(3 * x + 2)


def stepped(model, x):
    with torch.enable_grad():
        model.requires_grad_()(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def overwritten(model, x):
    model[0].weight.data.numpy()[...] *= 2


@pytest.mark.parametrize("change", [trained, stepped, overwritten])
@torch.no_grad()
def test_weights_are_read_where_they_lie(change, built, log):
    model, x = networks.randomised(networks.unit(4, 8, 3, bias=True)), torch.randn(2, 4, 5, 5)
    before = (call := compiled(model, log))(x)
    change(model, x)
    torch.testing.assert_close(model.eval()(x), after := call(x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, after) and built[0]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_bias_may_widen_a_convolution(frozen, built, log):
    conv, norm = networks.randomised(networks.unit(3, 1, 3))[0], torch.nn.BatchNorm2d(4)
    norm, shift = networks.randomised(norm), torch.nn.Parameter(torch.randn(4, 1, 1), False)

    def model(x):
        return norm(conv(x) + shift).relu()

    x = torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(compiled(model, log, frozen=frozen)(x), model(x))
    assert built[0]


def test_the_gains_of_many_batch_norms_share_a_launch(built, log):
    units = [networks.unit(272, 272, 1) for _ in range(5)]  # Too wide for chains.
    model, x = networks.randomised(torch.nn.Sequential(*units)), torch.randn(2, 272, 3, 3)
    networks.assert_close(compiled(model, log)(x), model, [x])
    assert sum(each.calls for each in built[0]) == len(units) + 1


def operators_run_by(call, *inputs):
    call(*inputs)
    with torch.profiler.profile() as profile:
        call(*inputs)
    return {each.name for each in profile.events() if each.name.startswith("aten::")}


def test_what_is_left_to_pytorch_runs_as_its_whole_operators(built, log):
    def alone(x):
        return x.mvlgamma(1)

    def after_ours(x):
        return (x @ x).mvlgamma(1)

    x = torch.rand(8, 8) + 1
    assert operators_run_by(compiled(alone, log), x) == operators_run_by(alone, x)
    seen = operators_run_by(compiled(after_ours, log), x)
    assert "aten::mvlgamma" in seen and "aten::mm" not in seen


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "nearest", "scale_factor": 2.0},
        {"mode": "bilinear", "scale_factor": 1.5},
        {"mode": "bicubic", "size": (7, 9), "align_corners": True},
        {"mode": "bilinear", "size": (3, 4), "antialias": True},
    ],
)
def test_an_interpolation_is_ours_unless_it_is_antialiased(how, dynamic, built, log):
    def function(x):
        return F.interpolate(x @ x, **how)

    call = torch.compile(function, backend="autosched", options={"log": log}, dynamic=dynamic)
    x = torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(call(x), function(x))
    seen = operators_run_by(call, x)
    assert any("upsample" in name for name in seen) == ("antialias" in how)
    assert not seen & {"aten::arange", "aten::bmm"}


@pytest.mark.parametrize("time_limit", [None, 2])
def test_a_kernel_that_fails_costs_only_itself(time_limit, built, log, monkeypatch):
    def make_space(func, *rest, make=setup.make_space):
        if "softmax" in func.attrs["global_symbol"]:
            raise autosched.ScheduleError("No rule applies.")
        return make(func, *rest)

    def function(x, w):
        return ((x @ w).relu() @ w).softmax(0)

    for module in ("building.untuned", "tuning.session"):
        monkeypatch.setattr(f"autosched.{module}.make_space", make_space)
    monkeypatch.setattr("autosched.relax.kernels.is_worth_workers", lambda _: False)
    call = compiled(function, log, time_limit=time_limit, compare=False)
    given = torch.randn(2, 8, 8).unbind()
    with pytest.warns(autosched.AutoschedWarning, match="kernel for .*softmax.*No rule applies"):
        torch.testing.assert_close(call(*given), function(*given), rtol=1e-4, atol=1e-4)
    seen = operators_run_by(call, *given)
    assert "aten::_softmax" in seen and "aten::relu" not in seen


def test_a_failing_kernel_that_every_layer_shares_is_reported_once(built, log, monkeypatch):
    def make_space(func, *rest, make=setup.make_space):
        if "tanh" in func.attrs["global_symbol"]:
            raise autosched.ScheduleError("No rule applies.")
        return make(func, *rest)

    def function(x, w):
        for _ in range(3):
            x = x @ w.tanh()
        return x

    monkeypatch.setattr("autosched.building.untuned.make_space", make_space)
    monkeypatch.setattr("autosched.relax.kernels.is_worth_workers", lambda _: False)
    given = torch.randn(2, 8, 8).unbind()
    with pytest.warns(autosched.AutoschedWarning) as caught:
        torch.testing.assert_close(compiled(function, log)(*given), function(*given))
    assert sum("kernel for tanh" in str(each.message) for each in caught) == 1


def test_an_operator_that_is_refused_leaves_the_terminal_clean(built, log, capfd):
    def function(x):
        return F.conv_transpose2d(x @ x, x[0, :, None], None, 1, 0, 1, dilation=2)

    x = torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(compiled(function, log)(x), function(x))
    torch.compiler.reset()
    gc.collect()
    assert "BlockBuilder" not in capfd.readouterr().err


def test_pytorch_keeps_what_we_cannot_take_and_its_effects(built, log):
    def function(x, w, total):
        y = (x @ w).relu()
        noisy = y.cummax(0).values + torch.rand(4, 8)
        total.add_(noisy.softmax(-1))
        return y.t(), y[1:], x[0], torch.rand(2)

    x, w, totals = torch.randn(4, 17)[:, 1::2], torch.randn(65)[1:].view(8, 8), torch.ones(2, 4, 8)
    outcomes = []
    for call, total in zip((compiled(function, log), function), totals.clone(), strict=True):
        torch.manual_seed(1)
        outcomes.append((*call(x, w, total), total))
    torch.testing.assert_close(*outcomes, check_stride=True)
    turned, tail, row, *_ = outcomes[0]
    assert tail.data_ptr() == turned[0, 1].data_ptr() and row.data_ptr() == x.data_ptr()
    assert [each.name.rpartition("_")[0] for each in built[0]] == ["matmul_relu", "add_softmax"]


@pytest.mark.parametrize(("period", "passed"), [(8, 0), (5, 2)])
def test_positions_become_arithmetic_only_if_they_are_linear(period, passed, built, log):
    """Otherwise a scan writes them, and attention reads them."""
    model, inputs = networks.Decoder(period), tuple(torch.randn(3, 2, 1, 8, 4))
    networks.assert_close(compiled(model, log)(*inputs), model, inputs)
    integers = [x for each in built[0] for x in each.func.params if "int" in str(x.dtype)]
    assert len(integers) == passed


@pytest.mark.parametrize("frozen", [False, True])
def test_a_buffer_that_changes_is_no_weight(frozen, built, log):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.ones(8))
            self.register_buffer("cache", torch.ones(6, 8))

        def forward(self, x, at):
            self.cache.index_copy_(0, at, x * self.steps.add_(1).sqrt())
            return F.embedding(at.int(), self.cache) @ self.cache.t()

    call, model = compiled(mine := Counting(), log, frozen=frozen), Counting()
    for step in range(3):
        given = torch.randn(2, 8), torch.tensor([step, 5])
        torch.testing.assert_close(call(*given), model(*given))
    torch.testing.assert_close(mine.state_dict(), model.state_dict())


def test_an_unknown_option_is_named(built, log):
    with pytest.raises(Exception, match=r"time_limt is neither .* Did you mean time_limit"):
        compiled(torch.relu, log, time_limt=1)(torch.ones(2))


def test_kernels_run_on_pytorchs_own_threads(built, log):
    """TVM would start a pool for each new thread that calls a kernel."""
    model, x = torch.nn.Softmax(-1), torch.randn(512, 512)
    call, process = compiled(model, log), psutil.Process()
    call(x)

    def threads_started():
        model(x)
        before = process.num_threads()
        with torch.no_grad():
            result = call(x)
        return result, process.num_threads() - before

    with ThreadPoolExecutor(1) as caller:
        result, started = caller.submit(threads_started).result()
    networks.assert_close(result, model, [x])
    assert built and started == 0


def test_kept_memory_never_holds_a_result_and_is_each_threads_own(built, log):
    model = networks.randomised(torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3))))
    call, inputs = compiled(model, log), list(torch.randn(16, 64, 300))
    first = call(inputs[0])
    with ThreadPoolExecutor(4) as callers:
        results = [first, *callers.map(call, inputs[1:])]
    for x, result in zip(inputs, results, strict=True):
        networks.assert_close(result, model, [x])


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_depthwise_convolution_reads_its_input_where_it_lies(order, built, log):
    model = networks.randomised(torch.nn.Conv2d(12, 12, 5, padding=2, groups=12))
    x = torch.randn(2, 12, 9, 21).contiguous(memory_format=order)
    networks.assert_close(compiled(model, log, frozen=True)(x), model, [x])
    assert list(map(len, built)) == [1]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (torch.nn.ConvTranspose1d(6, 4, 5, 3, 2, 1, groups=2, dilation=2), (2, 6, 11)),
        (torch.nn.ConvTranspose2d(4, 6, (3, 4), (2, 1), (1, 3), (1, 0)), (2, 4, 5, 7)),
        (torch.nn.ConvTranspose2d(5, 10, 2, 2, groups=5), (1, 5, 4, 3)),
        (torch.nn.ConvTranspose3d(3, 2, 1, 2, output_padding=1), (2, 3, 2, 3, 4)),
    ],
)
def test_a_transposed_convolution_matches_pytorch(layer, shape, frozen, built, log):
    model, x = networks.randomised(layer), torch.randn(shape)
    networks.assert_close(compiled(model, log, frozen=frozen)(x), model, [x])
    assert len(built) == 1


@pytest.mark.parametrize("time_limit", [None, 2])
def test_an_input_changes_once_a_call(time_limit, built, log):
    def step(total, x):
        total[1:3] += x.sum(0)
        return total.add_(1).sum(1)

    (mine, x), call = torch.randn(2, 4, 8).unbind(), compiled(step, log, time_limit=time_limit)
    mine, theirs = mine.clone(), mine.clone()
    for _ in range(2):
        torch.testing.assert_close((call(mine, x), mine), (step(theirs, x), theirs))
