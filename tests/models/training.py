"""Functions to train, and their two passes as the backend plans them for an H100."""

import copy
from unittest import mock

import torch
from torch import nn
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.nn import functional as F

from autosched.torch import gradients
from autosched.torch.partitioning import partition
from autosched.torch.pieces import traced_whole
from tests.models.planning import PlannedGraph

TOKENS, HEAD = 80, 16


class PlannedStep:
    """A call runs both passes as plain loops on the CPU."""

    def __init__(self, function, atomics=False):
        self._atomics = atomics
        self.passes, self._call = [], aot_function(function, self._keep, partition_fn=partition)

    def _keep(self, module, _):
        self.passes.append(planned := PlannedGraph(module, atomics=self._atomics))
        return make_boxed_func(planned)

    def __call__(self, *inputs):
        with traced_whole():
            return self._call(*inputs)

    @staticmethod
    def on_a_gpu():
        return mock.patch.object(gradients, "_is_on_gpu", lambda _: True)


def results_of(function, inputs, dtype=None):
    """The result, and its gradients under a fixed random one."""
    given = [
        x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    result = function(*given)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = [each for each in given if each.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, leaves, seed.to(result))]


def assert_as_exact_as_eager(fast, function, inputs):
    ours, theirs = results_of(fast, inputs), results_of(function, inputs)
    for got, eager, exact in zip(
        ours, theirs, results_of(function, inputs, torch.float64), strict=True
    ):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        error, allowed = ((each - exact).norm() / exact.norm() for each in (got, eager))
        assert error <= 1.5 * allowed + torch.finfo(inputs[0].dtype).eps / 2 + 5e-7


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _back(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    return rows[:, None] - keys


def causal(q, k, v):
    seen = torch.ones(q.shape[-2], k.shape[-2], device=q.device).tril()
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(seen == 0, -torch.inf).softmax(-1) @ v


def capped_window(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, back = 5 * torch.tanh(wide(q @ k.mT) * 0.05), _back(q, k)
    scores = torch.where((back >= 0) & (back < 24), scores, -torch.inf)
    return scores.softmax(-1).to(q.dtype) @ v


def blind_rows(q, k, v):
    """The first queries see no key, and so take the mean of all values."""
    scores = torch.einsum("bihd,bjhd->bhij", q.transpose(1, 2), k.transpose(1, 2)) * 0.25
    weights = scores.masked_fill(_back(q, k) < 3, -6e4).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v.transpose(1, 2))


def shifted(q, k, v):
    scores = q @ k.mT * 0.25
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def without_softmax(q, k, v):
    return (F.silu(q @ k.mT * 0.25) * (_back(q, k) >= 0)) @ v


def fused(q, k, v):
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def fused_dense(q, k, v):
    return F.scaled_dot_product_attention(q[:, :, :50], k, v, scale=0.1)


ATTENTIONS = {
    "causal": (causal, 1),
    "capped_window": (capped_window, 2),
    "blind_rows": (blind_rows, 1),
    "shifted": (shifted, 1),
    "without_softmax": (without_softmax, 1),
    "fused": (fused, 2),
    "fused_dense": (fused_dense, 1),
}
"""Each with the heads that share their keys."""


def attention_inputs(sharing, dtype, tokens=TOKENS, head=HEAD, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(2, n, tokens, head).to(device, dtype) for n in (2 * sharing, 2, 2)]


def _loss(**options):
    def loss(x, w, classes):
        return F.cross_entropy(wide(x @ w.T).flatten(0, 1), classes.flatten(), **options)

    return loss


def _weighted(x, w, classes):
    logits = 4 * F.linear(x, w, w[:, 0]).flatten(0, 1).tanh()
    weights = torch.arange(len(w), device=x.device).remainder(4).add(1).to(x.dtype)
    return F.cross_entropy(logits, classes.flatten(), weights, ignore_index=3)


LOSSES = {
    "mean": _loss(ignore_index=3),
    "each": _loss(reduction="none"),
    "smoothed": _loss(reduction="sum", label_smoothing=0.1),
    "weighted": _weighted,
}


def loss_inputs(dtype, tokens=40, width=16, words=600, device="cpu"):
    torch.manual_seed(0)
    classes = torch.randint(words, (2, tokens), device=device)
    classes[:, ::7] = 3
    x, w = torch.randn(2, tokens, width), torch.randn(words, width) / width**0.5
    return [x.to(device, dtype), w.to(device, dtype), classes]


class Decoder(nn.Module):
    def __init__(self, width, words, layers):
        super().__init__()
        self.table, self.last = nn.Embedding(words, width), nn.LayerNorm(width)
        nn.init.normal_(self.table.weight, std=0.1)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(layers))

    def forward(self, tokens, following):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x)
        logits = self.last(x) @ self.table.weight.T
        return F.cross_entropy(wide(logits).flatten(0, 1), following.flatten())


class _Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mixing = nn.RMSNorm(width, 1e-5), nn.Linear(width, 3 * width, bias=False)
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.mixing(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + fused(q, k, v)
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 4)),
        )

    def forward(self, images, classes):
        return F.cross_entropy(self.layers(images), classes)


def decoder(width, tokens, layers):
    torch.manual_seed(0)
    counts = (torch.randint(97, (8, 4, 1)) + 5 * torch.arange(tokens + 1)) % 97
    return Decoder(width, 2 * width + 97, layers), [(x[:, :-1], x[:, 1:]) for x in counts]


def classifier(width, side):
    torch.manual_seed(0)
    classes, looks = torch.randint(4, (8, 16)), torch.randn(4, 3, 1, 1)
    return Classifier(width), [(torch.randn(16, 3, side, side) + looks[x], x) for x in classes]


def curves(model, batches, steps, rate, autocast=None, **options):
    """The losses of eager and of the backend, and their models afterwards."""
    models, losses = [model, copy.deepcopy(model)], []
    calls = model, torch.compile(models[1], backend="autosched", options=options)
    for each, call in zip(models, calls, strict=True):
        optimizer = torch.optim.AdamW(each.parameters(), rate, fused=True)
        for step in range(steps):
            batch = batches[step % len(batches)]
            optimizer.zero_grad()
            with torch.autocast(batch[0].device.type, autocast, autocast is not None):
                loss = call(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return torch.tensor(losses).view(2, steps), models
