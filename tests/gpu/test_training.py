"""Training through the backend on a GPU."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from autosched.torch import build, converters, gradients, products, tune  # noqa: E402
from tests.models import training  # noqa: E402
from tests.models.training import ATTENTIONS, LOSSES  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The log")]
VENDORS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.enable_grad():
        yield


def learning(inputs):
    return [x.requires_grad_() if x.is_floating_point() else x for x in inputs]


def assert_trains_in_our_kernels(function, inputs, log):
    fast = build(function, *learning(inputs), log=log)
    training.assert_as_exact_as_eager(fast, function, inputs)
    assert "Left to PyTorch" not in str(fast)
    return fast


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_trains_with_no_scores_in_memory(name, log):
    function, sharing = ATTENTIONS[name]
    inputs = training.attention_inputs(sharing, torch.bfloat16, 2000, 64, "cuda")
    fast = assert_trains_in_our_kernels(function, inputs, log)
    assert not any(each.kernel._binary.workspace_bytes > 2000**2 * 8 for each in fast.kernels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fast(*inputs).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 16 * inputs[0].nbytes


@pytest.mark.parametrize("ours", ["forward", "backward"])
@pytest.mark.parametrize("vendor", VENDORS, ids=lambda each: each.name)
def test_either_pass_of_attention_may_be_pytorchs(vendor, ours, log, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("refused")

    def attention(q, k, v):
        with sdpa_kernel([SDPBackend.MATH if q.dtype == torch.float64 else vendor]):
            return (
                F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            )

    if ours == "backward":
        monkeypatch.setattr(products, "with_log_sum_exp", refuse)
    for name in gradients._BACKWARD if ours == "forward" else ():
        monkeypatch.setitem(converters.CONVERTERS, name, refuse)
    inputs = learning(training.attention_inputs(1, torch.float16, 200, 64, "cuda"))
    fast = build(attention, *inputs, log=log)
    training.assert_as_exact_as_eager(fast, attention, inputs)
    fused = {name for each in fast.kernels for name in each.operators if "attention" in name}
    assert [name.endswith("_backward") for name in fused] == [ours == "backward"]


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name, log):
    inputs = training.loss_inputs(torch.bfloat16, 300, 320, 5000, "cuda")
    assert_trains_in_our_kernels(LOSSES[name], inputs, log)


def test_a_checkpoint_around_attention(log):
    def network(q, k, v):
        mixed = checkpoint(training.causal, q, k, v, use_reentrant=False)
        return checkpoint(training.fused, mixed, k, v, use_reentrant=False)

    inputs = learning(training.attention_inputs(1, torch.bfloat16, 256, 64, "cuda"))
    training.assert_as_exact_as_eager(build(network, *inputs, log=log), network, inputs)


def test_tuned_chains_draw_one_mask_both_ways(log):
    def attention(q, k, v):
        return F.dropout((q @ k.mT * 0.125).softmax(-1), 0.5) @ v

    inputs = learning(training.attention_inputs(1, torch.float16, 256, 64, "cuda"))
    fast = tune(attention, *inputs, trials=8, log=log)
    assert all(each.tuned for each in fast.kernels) and "Both passes" in str(fast)
    fast = build(attention, *inputs, log=log, compare=False)
    torch.manual_seed(3)
    ours = training.results_of(fast, inputs)
    torch.manual_seed(3)
    seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device="cuda")
    mask = torch.ops.autosched.seeded_dropout(torch.ones(2, 2, 256, 256, device="cuda"), seed, 0.5)
    exact = training.results_of(
        lambda q, k, v: ((q @ k.mT * 0.125).softmax(-1) * mask) @ v, inputs, torch.float64
    )
    for got, want in zip(ours, exact, strict=True):
        assert (got - want).norm() < 2e-3 * want.norm()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["decoder", "classifier"])
def test_a_network_follows_eagers_loss(name, autocast, log):
    model, batches = (
        training.decoder(128, 128, 2) if name == "decoder" else training.classifier(32, 16)
    )
    batches = [[each.cuda() for each in batch] for batch in batches]
    (eager, ours), _ = training.curves(model.cuda(), batches, 200, 1e-3, autocast, log=log)
    assert eager[-1] < 0.2 * eager[0]
    torch.testing.assert_close(ours, eager, rtol=0.1 if autocast else 0.02, atol=5e-3)
