"""Small networks with the structure of large ones."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


def randomised(model, dtype=torch.float32):
    """Freshly made norms are the identity, which would hide a wrong fold."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.5, 0.5) if "bias" in name else (0.5, 1.5)), generator=generator)
    return model.to(dtype).eval().requires_grad_(False)


def unit(channels, filters, size, stride=1, bias=False):
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=bias)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem, self.wide = unit(3, width, 7, 2), unit(width, width, 3, bias=True)
        self.narrow, self.head = unit(width, width, 1), nn.Linear(width, 16)

    def forward(self, image):
        x = F.max_pool2d(self.stem(image).relu(), 3, 2, 1)
        x = (self.narrow(self.wide(x).relu()) + x).relu()
        return self.head(x.mean((2, 3)))


class Encoder(nn.Module):
    def __init__(self, width=32, heads=2, spelled_out=False):
        super().__init__()
        self.heads, self.spelled_out = heads, spelled_out
        self.words, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.q, self.v, self.out = (nn.Linear(width, width) for _ in range(3))
        self.k = nn.Linear(width, width, bias=False)

    def forward(self, ids, mask):
        x, mask = self.norm(self.words(ids)), mask[:, None, None]
        layers = self.q, self.k, self.v
        q, k, v = (each(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in layers)
        if self.spelled_out:
            scores = (q @ k.transpose(2, 3) * q.shape[-1] ** -0.5).masked_fill(~mask, -1e4)
            mixed = scores.softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        return self.norm(F.gelu(self.out(mixed.transpose(1, 2).flatten(2))) + x)


class Decoder(nn.Module):
    """It finds packed sequences from their positions, which start again after `period`."""

    def __init__(self, period):
        super().__init__()
        self.period = period

    def forward(self, q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        positions = (at % self.period).expand(len(q), -1)
        sequence = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
        mask = (at[at] <= at[at][:, None]) & (sequence[:, None] == sequence[:, :, None])
        return F.scaled_dot_product_attention(q, k, v, mask[:, None])


def residual(dtype=torch.float32, width=16, side=16):
    torch.manual_seed(0)
    return randomised(Residual(width), dtype), (torch.randn(2, 3, side, side).to(dtype),)


def encoder(dtype=torch.float32, tokens=8, shortest=0, **options):
    """The last sequence has `shortest` tokens, and one at least if its attention is spelled out."""
    torch.manual_seed(0)
    lengths = torch.tensor([[tokens - 3], [1 if options.get("spelled_out") else shortest]])
    inputs = torch.randint(50, (2, tokens)), torch.arange(tokens) < lengths
    return randomised(Encoder(**options), dtype), inputs


def assert_close(result, model, inputs):
    """Against the model in float64, on the CPU."""
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}[result.dtype]
    wide = [(x.double() if x.is_floating_point() else x).cpu() for x in inputs]
    expected = copy.deepcopy(model).cpu().double()(*wide)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)
