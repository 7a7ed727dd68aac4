"""From a PyTorch function to its kernels in one call, and never slower than PyTorch."""

import io
import json
import re
import time
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import autosched  # noqa: E402
from autosched import ArgumentError, LogError, WorkloadError  # noqa: E402
from autosched.building.api import best_kernel  # noqa: E402
from autosched.cli import main  # noqa: E402
from autosched.logs.upkeep import merge, prune  # noqa: E402
from autosched.relax.kernels import Kernels  # noqa: E402
from autosched.torch import build, comparing, explain, tune  # noqa: E402
from autosched.torch.building import RegionBuilder  # noqa: E402
from autosched.torch.division import Division  # noqa: E402
from autosched.torch.nodes import device_of  # noqa: E402
from autosched.torch.options import read_options  # noqa: E402
from autosched.torch.taking import Operators  # noqa: E402
from autosched.torch.timing import time_side_by_side  # noqa: E402
from tests.models import networks  # noqa: E402
from tests.support.stub_gpus import StubGpu, plug_in  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The log:autosched.AutoschedWarning")


def layer(x, w, *, shift=None):
    return (x @ w if shift is None else x @ w + shift).relu()


@pytest.fixture
def given():
    torch.manual_seed(0)
    return torch.randn(8, 16), torch.randn(16, 24)


def runs_pytorchs_product(call, *inputs):
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(call(*inputs), layer(*inputs))
    calls = sum(each.name == "aten::mm" for each in profile.events())
    return calls > 1  # One is the reference's.


def test_a_kernel_is_listed_by_the_functions_names_and_can_be_called(given, log):
    shift = torch.randn(24)
    with pytest.warns(autosched.AutoschedWarning, match="not tuned"):
        fast = build(layer, *given, kwargs={"shift": shift}, log=log)
    torch.testing.assert_close(fast(*given, shift=shift), expected := layer(*given, shift=shift))
    (kernel,) = fast.kernels
    assert kernel.arguments == ("x", "w", "shift", "relu") and len(kernel.func.params) == 4
    assert not kernel.tuned and "define" in kernel.source and not log.exists()
    kernel.kernel(*given, shift, result := torch.empty(8, 24))
    torch.testing.assert_close(result, expected)
    assert "fuses mm, add, relu" in str(fast) and "(x, w, shift) -> relu" in str(fast)
    torch.testing.assert_close(fast(given[0][:5], given[1]), layer(given[0][:5], given[1]))


def test_a_modules_weights_are_named_and_its_gradients_stay_right(log):
    model, x = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh()), torch.randn(4, 16)
    fast = build(model, x, log=log)
    assert set(fast.kernels[0].inputs) == {"input", "0.weight", "0.bias"}
    with torch.no_grad():
        networks.assert_close(fast(x), model, [x])
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(fast(x).sum(), model[0].bias)
        torch.testing.assert_close(gradient, (1 - model(x) ** 2).sum(0))
        assert "The backward pass" in str(explain(fast, x))


def test_the_examples_and_the_generator_are_left_as_they_were(given, log):
    def update(x, w, total):
        return total.add_(x @ w + torch.rand(24)).sum()

    total, state = torch.ones(8, 24), torch.get_rng_state()
    fast = build(update, *given, total, log=log)
    assert total.eq(1).all() and torch.equal(torch.get_rng_state(), state)
    assert "rand: " in str(fast)
    torch.testing.assert_close(fast(*given, total), total.sum())
    assert not total.eq(1).any()
    assert build(torch.isnan, nans := torch.tensor(torch.nan).expand(4), log=log)(nans).all()


@pytest.mark.slow
def test_one_function_can_be_built_more_often_than_dynamo_recompiles(log):
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in (2, 3, 4):
            (kernel,) = build(layer, torch.ones(rows, 4), torch.ones(4, 4), log=log).kernels
            assert int(kernel.func.params[0].shape[0]) == rows


def test_after_torch_compile_each_graph_is_listed(given, log):
    def broken(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        return torch.linalg.svdvals(y.softmax(-1))

    torch.compiler.reset()
    listing = explain(torch.compile(broken, backend="autosched", options={"log": log}), *given)
    assert [each.operators for each in listing.kernels] == [("mm",), ("_softmax",)]
    assert re.search(r"(?s)Graph 1 of 2.*ends the graph here.*svd: there is no", str(listing))
    assert "No graph reached" in str(explain(broken, *given))


@pytest.mark.slow
@pytest.mark.parametrize("ours", [1e-6, 3e-6])
def test_the_faster_runs_and_the_log_remembers(ours, given, log, tmp_path, monkeypatch, capsys):
    timings = []
    monkeypatch.setattr(
        comparing, "time_side_by_side", lambda *_: timings.append(1) or [ours, 2e-6]
    )
    fast, loses = tune(layer, *given, trials=1, log=log), ours > 2e-6
    assert fast.kernels[0].tuned and runs_pytorchs_product(fast, *given) == loses
    assert "beside PyTorch's 2 µs" in str(fast) and ("PyTorch runs it" in str(fast)) == loses

    # Readers of the first release know no other kinds of line.
    kinds = {json.loads(line)["kind"] for line in log.read_text().splitlines()}
    assert kinds <= {"workload", "trial", "finalist"}
    merge([log], shared := f"{tmp_path}/shared/")
    prune(shared)
    assert main(["log", "verify", "--compile-only", "--log", shared]) == 0
    assert main(["show", "--log", shared]) == 0 and "comparison" not in capsys.readouterr().out

    again = build(layer, *given, log=shared, require_tuned=True)
    assert str(again) == str(fast) and runs_pytorchs_product(again, *given) == loses
    assert not runs_pytorchs_product(build(layer, *given, log=shared, compare=False), *given)
    logged = log.read_bytes()
    fast(given[0][:3], given[1])
    assert log.read_bytes() == logged and len(timings) == 1, "a later call measures nothing"


@pytest.mark.slow
def test_timing_a_region_updates_its_input_only_once(log):
    def step(cache, at, x):
        cache.index_copy_(0, at, x * 2)
        at += 1
        return cache.sum(0)

    torch.compiler.reset()
    call = torch.compile(step, backend="autosched", options={"log": log, "trials": 1})
    states = [(torch.zeros(4, 8), torch.tensor([1]), torch.ones(1, 8)) for _ in range(2)]
    for _ in range(2):
        torch.testing.assert_close(call(*states[0]), step(*states[1]))
        torch.testing.assert_close(*states)
    assert "comparison" in log.read_text()


def test_times_are_each_calls_own_and_infinite_without_memory():
    def too_large():
        raise torch.OutOfMemoryError

    calls = [lambda: time.sleep(0.02), too_large, lambda: None]
    slow, failed, quick = time_side_by_side(calls, torch.device("cpu"))
    assert quick < 0.02 <= slow < failed == float("inf")


def test_missing_kernels_are_all_named_if_tuned_ones_are_required(given, log):
    model = torch.nn.Sequential(torch.nn.Linear(16, 24, bias=False), torch.nn.Softmax(0))
    named = r"2 of the model's 2: matmul_\w+\(.*\[8, 16\].*; softmax_"
    with pytest.raises(LogError, match=named):
        build(model, given[0], log=log, require_tuned=True)
    options = {"log": log, "require_tuned": True}
    with torch.no_grad(), pytest.raises(Exception, match=named):  # Dynamo may wrap the LogError.
        torch.compile(model, backend=autosched.torch.backend, options=options)(given[0])
    module = autosched.torch.to_relax(torch.export.export(model, given[:1]))
    with pytest.raises(LogError, match=named):
        autosched.relax.ApplyLog("cpu", log, require_tuned=True)(module)


@pytest.mark.parametrize(
    ("call", "function", "options", "message"),
    [
        (tune, layer, {"time_limt": 1}, "Did you mean time_limit"),
        (tune, layer, {"time_limit": -1}, "positive number"),
        (tune, layer, {"tf32": "yes"}, "tf32 must be True or False"),
        (tune, layer, {"intrinsics": ["x86.axv2"]}, "Unknown intrinsic"),
        (build, layer, {"time_limit": 1}, "build measures nothing"),
        (build, torch.ones(1), {}, "not a Tensor"),
        (build, autosched.workloads.matmul(8, 8, 8), {}, "For a PrimFunc use autosched.tune"),
    ],
)
def test_a_bad_call_is_refused_at_once(call, function, options, message, given):
    with pytest.raises(ArgumentError, match=message):
        call(function, *given, **options)


def test_tune_for_tensorir_points_to_the_right_call(given):
    module = autosched.torch.to_relax(torch.export.export(torch.nn.ReLU(), given[:1]))
    wrong = [
        (layer, "torch"),
        (torch.nn.ReLU(), "torch"),
        (module, "relax"),
        (module["main"], "relax"),
    ]
    for handed, package in wrong:
        with pytest.raises(WorkloadError, match=f"autosched.{package}.tune"):
            autosched.tune(handed, "cpu")


@pytest.fixture
def switches():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.mark.usefixtures("switches")
@pytest.mark.parametrize(
    ("matmul", "cudnn", "option", "dtype", "expected"),
    [
        (False, True, None, torch.float32, {"conv"}),
        (True, False, None, torch.float32, {"matmul"}),
        (True, True, None, torch.float16, set()),
        (True, True, False, torch.float32, set()),
        (False, False, True, torch.float32, {"conv", "matmul"}),
    ],
)
def test_tf32_follows_each_of_pytorchs_switches(
    matmul, cudnn, option, dtype, expected, log, monkeypatch
):
    """On tensors that only say that they are on a GPU."""
    searches = []

    def search(functions, target, tf32, time_limit, **_):
        names = {func.attrs["global_symbol"].partition("_")[0] for func, _ in functions}
        searches.append(SimpleNamespace(names=names, tf32=tf32, seconds=time_limit, target=target))
        return [None] * len(functions)

    plug_in(monkeypatch, StubGpu("NVIDIA A100", 80, 108), StubGpu())
    monkeypatch.setattr("autosched.relax.kernels.tune", search)
    monkeypatch.setattr(Kernels, "_build", lambda *_: ({}, {}))
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, cudnn
    shapes = (1, 32, 8, 8), (32, 32, 1, 1), (64, 32), (32, 48)
    graph = make_fx(lambda x, w, a, b: (F.conv2d(x, w), a @ b), tracing_mode="fake")(
        *(torch.ones(shape, dtype=dtype) for shape in shapes)
    ).graph
    with FakeTensorMode():
        for node in (each for each in graph.nodes if each.op != "output"):
            node.meta["val"] = torch.empty(node.meta["val"].shape, dtype=dtype, device="cuda:1")
    operators = Operators(device_of(graph))
    options = read_options({"log": log, "time_limit": 6, "tf32": option})
    builder = RegionBuilder(operators, options, searches=True)
    assert not builder.build(Division(graph, (), operators).regions, (), {})
    names = [name for each in searches for name in each.names]
    assert {"conv", "matmul"} <= set(names) and {each.target for each in searches} == {"cuda:1"}
    assert {name for each in searches if each.tf32 for name in each.names} - {"copy"} == expected
    assert sum(each.seconds for each in searches) == pytest.approx(6)


def test_a_long_compile_shows_its_progress_on_a_terminal(given, log, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("autosched.tuning.progress._QUIET_SECONDS", 0)
    build(layer, *given, log=log)
    assert (
        "of 1 regions fused" in terminal.getvalue() and "of 1 kernels built" in terminal.getvalue()
    )


@pytest.mark.parametrize(
    ("switch", "option", "expected"),
    [(False, None, False), (True, None, True), (False, True, True), (True, False, False)],
)
def test_determinism_follows_pytorchs_switch(switch, option, expected, given, log, monkeypatch):
    asked = []

    def noting(func, hardware, log, allowed, *others, **options):
        asked.append(not allowed.nondeterministic)
        return best_kernel(func, hardware, log, allowed, *others, **options)

    monkeypatch.setattr("autosched.relax.kernels.best_kernel", noting)
    torch.use_deterministic_algorithms(switch)
    try:
        build(layer, *given, log=log, deterministic=option)
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [expected]


def test_a_later_process_imports_no_operator_again(given, log, monkeypatch):
    expected = build(layer, *given, log=log)(*given)
    torch.compiler.reset()
    monkeypatch.setattr(Operators, "convert", lambda *_: pytest.fail("it was imported again"))
    again = build(layer, *given, log=log)
    assert again.kernels and torch.equal(again(*given), expected)
