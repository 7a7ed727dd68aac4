"""Both passes of functions that need gradients."""

import gc
from math import prod

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import autosched  # noqa: E402
from autosched.garbage import without_collection  # noqa: E402
from autosched.relax import kernels  # noqa: E402
from autosched.torch import backend, build, custom_op, explain, logits, tune  # noqa: E402
from autosched.torch import training as steps  # noqa: E402
from benchmarks.checks.programs import first_fault  # noqa: E402
from tests.models import training  # noqa: E402
from tests.models.planning import H100, QUICKLY  # noqa: E402
from tests.models.training import ATTENTIONS, LOSSES, PlannedStep  # noqa: E402
from tests.support.checking import unscheduled  # noqa: E402
from tests.support.emulator import emulate  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The log")]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.enable_grad():
        yield


@pytest.fixture
def plain_loops(monkeypatch):
    """They take a tenth of the time to build."""
    monkeypatch.setattr(kernels, "is_worth_workers", lambda _: False)
    monkeypatch.setattr(kernels, "best_kernel", lambda func, *_, **__: unscheduled(func, QUICKLY))


def largest_result(planned):
    return max(prod(view.shape) for launch in planned.launches for view in launch.outputs)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_stores_no_scores_either_way(name):
    function, sharing = ATTENTIONS[name]
    inputs, step = training.attention_inputs(sharing, torch.bfloat16), PlannedStep(function)
    with step.on_a_gpu():
        training.assert_as_exact_as_eager(step, function, inputs)
    for planned in step.passes:
        assert not planned.left
        assert largest_result(planned) <= inputs[0].numel()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stores_no_logits(name, monkeypatch):
    monkeypatch.setattr(logits, "PART_BYTES", 40 << 10)
    inputs, step = training.loss_inputs(torch.bfloat16), PlannedStep(LOSSES[name])
    with step.on_a_gpu():
        training.assert_as_exact_as_eager(step, LOSSES[name], inputs)
    assert not any(planned.left for planned in step.passes)
    assert largest_result(step.passes[0]) <= inputs[1].numel()
    assert largest_result(step.passes[1]) <= inputs[2].numel() * 256


@pytest.mark.parametrize("centred", [False, True])
def test_one_launch_gives_all_of_a_norms_gradients(centred):
    def function(x, gain, bias):
        if centred:
            return x + torch.nn.functional.layer_norm(x, (1024,), gain, bias)
        return torch.nn.functional.rms_norm(x, (1024,), gain) + bias

    inputs = [torch.randn(shape).bfloat16() for shape in ((2, 128, 1024), 1024, 1024)]
    training.assert_as_exact_as_eager(step := PlannedStep(function), function, inputs)
    assert len(step.passes[1].launches) == 1


def test_a_bad_class_is_an_error():
    x, w, classes = training.loss_inputs(torch.float32)
    with pytest.raises(IndexError, match="out of range"):
        PlannedStep(LOSSES["mean"])(x.requires_grad_(), w, classes + 600)


def test_dropout_has_one_mask_both_ways_and_pytorchs_seed(log):
    x = torch.ones(256, 512, requires_grad=True)
    fast = build(lambda x: torch.stack([F.dropout(x, 0.25) for _ in range(2)]), x, log=log)
    torch.manual_seed(5)
    first, second = fast(x), fast(x)
    torch.manual_seed(5)
    assert torch.equal(fast(x), first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.sum(0))

    kept = (first != 0).float()
    assert kept.mean().item() == pytest.approx(0.75, abs=0.004)
    for other in (kept.flip(0), kept.roll(1, 1), kept.roll(1, 2), (second != 0).float()):
        assert (kept * other).mean().item() == pytest.approx(0.75**2, abs=0.006)
    assert "fuses seeded_dropout" in str(fast)

    # PyTorch may run one pass, and our kernels the other.
    torch.manual_seed(5)
    seeds = [torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32) for _ in range(2)]
    theirs = [torch.ops.autosched.seeded_dropout(x.detach(), seed, 0.25) for seed in seeds]
    assert torch.equal(torch.stack(theirs), first) or torch.equal(torch.stack(theirs[::-1]), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dropout_stays_inside_attentions_chains(dtype):
    def attention(q, k, v):
        return F.dropout((q @ k.mT * 0.25).softmax(-1), 0.5) @ v

    inputs, step = training.attention_inputs(1, dtype), PlannedStep(attention)
    with step.on_a_gpu():
        torch.manual_seed(3)
        ours = training.results_of(step, inputs)
    assert max(map(largest_result, step.passes)) <= inputs[0].numel()
    torch.manual_seed(3)
    seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32)
    mask = torch.ops.autosched.seeded_dropout(torch.ones(2, 2, 80, 80), seed, 0.5)
    exact = training.results_of(
        lambda q, k, v: ((q @ k.mT * 0.25).softmax(-1) * mask) @ v, inputs, torch.float64
    )
    for got, want in zip(ours, exact, strict=True):
        assert (got - want).norm() < torch.finfo(dtype).eps * want.norm()


@pytest.mark.slow
def test_with_atomics_attentions_three_gradients_can_be_one_kernel():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v.tanh(), is_causal=True)

    step = PlannedStep(attention, atomics=True)
    with step.on_a_gpu():
        training.assert_as_exact_as_eager(step, attention, training.attention_inputs(1, torch.half))
    func = max(step.passes[1].launches, key=lambda launch: len(launch.nodes)).func
    (schedule,) = autosched.sample(func, H100, 1, deterministic=False, fusion="merged_atomic")
    assert schedule.mod.script().count('_chain"') == 1
    assert first_fault(func, 0, lambda *arrays: emulate(schedule, arrays)) is None


def test_an_untuned_gradient_with_much_work_on_each_score_fits_wgmmas_registers(log):
    step = PlannedStep(training.without_softmax, atomics=True)
    with step.on_a_gpu():
        training.results_of(step, training.attention_inputs(1, torch.bfloat16, 500, 64))
    func = max(step.passes[1].launches, key=lambda launch: len(launch.nodes)).func
    source = autosched.build(func, H100, log=log).source
    assert "wgmma" in source and "mma.sync" not in source


def saved_elements(call, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        call(*inputs)
    return sizes


def test_a_checkpoint_saves_only_its_inputs(log, plain_loops):
    def block(x, w):
        return F.gelu(x @ w) @ w.T

    def network(x, w):
        return checkpoint(
            block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False
        )

    inputs = [torch.randn(24, 8, requires_grad=True), torch.randn(8, 40, requires_grad=True)]
    fast = build(network, *inputs, log=log)
    assert set(saved_elements(fast, *inputs)) == {24 * 8, 8 * 40}
    training.assert_as_exact_as_eager(fast, network, inputs)


def test_the_first_call_keeps_nothing_of_its_rehearsal(log, plain_loops):
    x, w = torch.randn(77, 8), torch.randn(8, 24, requires_grad=True)
    fast = torch.compile(
        lambda: ((x @ w).relu() @ w.T).sum(), backend=backend, options={"log": log}
    )
    with without_collection():
        fast().backward()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    assert not [each for each in tensors if each.shape == (77, 24) and not each.is_meta]


def test_a_gates_gradient_is_one_sweep_after_its_product():
    def layer(gate, up, w):
        return (gate.tanh() * gate * up) @ w

    step, inputs = PlannedStep(layer), [*torch.randn(2, 64, 96), torch.randn(96, 32)]
    training.assert_as_exact_as_eager(step, layer, inputs)
    products = [x for x in step.passes[1].launches if any(y.is_product for y in x.nodes)]
    assert [len(each.inputs) for each in products] == [2, 2]
    assert len(step.passes[1].launches) == 3


def test_autocast_gives_float32_gradients(log, plain_loops):
    def layer(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.layer_norm(F.linear(x, w), [24]).float()

    inputs = [torch.randn(16, 8, requires_grad=True), torch.randn(24, 8, requires_grad=True)]
    training.assert_as_exact_as_eager(build(layer, *inputs, log=log), layer, inputs)


def test_sizes_may_change_and_a_graph_may_be_kept(log):
    def attention(q):
        return training.causal(q, *[q.detach()] * 2)

    fast = torch.compile(attention, backend="autosched", dynamic=True, options={"log": log})
    for tokens in (12, 20):
        training.assert_as_exact_as_eager(fast, attention, [q := torch.randn(2, tokens, 4)])
    total = fast(q.requires_grad_()).sum()
    assert torch.equal(*(torch.autograd.grad(total, q, retain_graph=True)[0] for _ in range(2)))


LAYERS = {
    "norms": lambda x, w: F.group_norm(F.layer_norm(x, [12], w[0], w[1]).sin(), 2),
    "lookups": lambda x, w: F.embedding(x.argmax(1), w, padding_idx=1) + x.amax(0),
    "weights used twice": lambda x, w: (p := (x @ x.mT).softmax(-1)) @ x + p @ w,
    "turned weights": lambda x, w: (x @ w.mT).softmax(-1).mT @ w,
    "gated weights": lambda x, w: ((x @ w.mT).softmax(-1) * (w @ x.mT).sigmoid()) @ w,
    "both ways": lambda x, w: sum(F.cross_entropy(y, torch.arange(16)) for y in (x @ w.T, w @ x.T)),
    "entropy": lambda x, w: F.nll_loss(p := (x + w).log_softmax(1), w.argmax(1)) * p.exp() * p,
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_float64(name):
    torch.manual_seed(0)
    training.assert_as_exact_as_eager(
        PlannedStep(LAYERS[name]), LAYERS[name], torch.randn(2, 16, 12)
    )


@pytest.mark.parametrize("network", [training.decoder(16, 8, 1), training.classifier(4, 8)])
def test_a_network_follows_eagers_loss(network, log, plain_loops):
    (eager, ours), models = training.curves(*network, 24, 0.02, log=log)
    assert eager[-1] < 0.7 * eager[0]
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*(dict(x.named_buffers()) for x in models), rtol=1e-3, atol=1e-4)


def test_tune_does_both_passes_and_the_faster_step_runs(log, monkeypatch):
    def layer(x, count):
        count += 1
        return (x + count).tanh()

    monkeypatch.setattr(steps, "time_side_by_side", lambda calls, _: [calls[0]() or 2, 1])
    x, count = torch.randn(8, 16, requires_grad=True), torch.zeros(8, 16)
    fast = tune(layer, x, count, trials=2, log=log)
    assert x.grad is None and not count.any()
    assert {"tanh", "tanh_backward"} <= {op for each in fast.kernels for op in each.operators}
    assert all(each.tuned for each in fast.kernels)
    monkeypatch.undo()
    again, ours = (build(layer, x, count, log=log, compare=each) for each in (True, False))
    for calls, each in enumerate((fast, again, ours), 1):
        result = each(x, count)
        assert ("Compiled" in result.grad_fn.name()) == (each is ours)
        assert "The backward pass" in str(explain(each, x, count.clone()))
        (gradient,) = torch.autograd.grad(result.sum(), x)
        torch.testing.assert_close(gradient, (x + calls).cosh() ** -2)
    with pytest.raises(autosched.AutoschedError, match="backward=False"):
        fast.export(log.with_suffix(".so"))


def test_a_custom_operator_takes_a_backward_kernel(log):
    sizes, options = (1, 2, 24, 24, 8, "float32"), {"causal": True}
    forward = unscheduled(autosched.workloads.attention(*sizes, lse=True, **options))
    backward = unscheduled(autosched.workloads.attention_backward(*sizes, **options))
    attention = custom_op("training::attention", forward, backward=backward)
    inputs = list(torch.randn(3, 1, 2, 24, 8))
    for call in (attention, torch.compile(attention, backend="aot_eager")):
        training.assert_as_exact_as_eager(lambda *x, f=call: f(*x)[0], training.causal, inputs)
    assert not attention(*(x.requires_grad_() for x in inputs))[1].requires_grad
    plain = unscheduled(autosched.workloads.attention(*sizes, **options))
    with pytest.raises(autosched.ArgumentError, match="reads Lse, which is none of Q, K, V, Out"):
        custom_op("training::without_lse", plain, backward=backward)


def test_a_chain_rounds_its_scores_without_the_unit_of_its_exponentials(log):
    step = PlannedStep(lambda q, k, v: (q @ k.mT * 0.3).softmax(-1) @ v)
    with step.on_a_gpu():
        training.results_of(step, training.attention_inputs(1, torch.bfloat16, 500, 64))
    func = max(step.passes[0].launches, key=lambda launch: len(launch.nodes)).func
    source = autosched.build(func, H100, log=log).source
    assert "quick_rounded" in source and "(float)((nv_bfloat16)" not in source
