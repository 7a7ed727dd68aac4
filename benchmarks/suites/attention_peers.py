"""Attention and HSTU attention in PyTorch: the fast ways, and the plain way in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], Tensor]
Piece = tuple[Tensor, Tensor, Tensor]
"""Float64 weights and values, and the part of the output that should be their product."""


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Call]:
    def call(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    return {name: partial(call, backend) for name, backend in backends.items()}


def flex(q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None) -> Call:
    """A window is causal too. It compiles on the first call."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    options = {}
    if window is not None:
        options["block_mask"] = create_block_mask(
            lambda b, h, i, j: sees(i, j, window), None, None, q.shape[2], k.shape[2], q.device
        )
    if cap is not None:
        options["score_mod"] = lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    compiled = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False)
    return partial(compiled, q, k, v, **options)


def padded_hstu(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, targets: Tensor, longest: int
) -> Call:
    """Pads, attends and packs again. It holds two bfloat16 score matrices, of 4.3 GB each at the
    benchmark's size, and compiles on the first call."""
    tokens = torch.arange(len(q), device=q.device)
    owner = torch.bucketize(tokens, offsets.long(), right=True) - 1
    place = tokens - offsets[owner]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at, lengths = torch.arange(longest, device=q.device), offsets[1:] - offsets[:-1]
        real, rows = at < lengths[:, None], (offsets[:-1, None] + at).clamp(max=len(q) - 1)
        q, k, v = (
            torch.where(real[..., None, None], x[rows], 0).transpose(1, 2) for x in (q, k, v)
        )
        seen = hstu_sees(at, (lengths - targets)[:, None]) & real[:, None, :]
        weights = functional.silu(q @ k.mT / q.shape[-1]) / longest
        return (torch.where(seen[:, None], weights, 0) @ v)[owner, :, place]

    return partial(torch.compile(attend, dynamic=False), q, k, v)


def sees(i: Tensor, j: Tensor, window: int) -> Tensor:
    return (j <= i) & (i - j <= window)


def hstu_sees(at: Tensor, history: Tensor) -> Tensor:
    position = torch.minimum(at, history)
    return (position[..., :, None] > position[..., None, :]) | (at[:, None] == at)


def softmax_pieces(arguments: list[Tensor], seen: Tensor, cap: float | None) -> Iterator[Piece]:
    """One for each of the batch."""
    for q, k, v, out in zip(*arguments, strict=True):
        scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
        scores = scores if cap is None else cap * torch.tanh(scores / cap)
        yield scores.masked_fill(~seen, -torch.inf).softmax(-1), v.double(), out


def hstu_pieces(arguments: list[Tensor], longest: int) -> Iterator[Piece]:
    """One for each sequence."""
    *tokens, offsets, targets, out = arguments
    for (start, end), last in zip(pairwise(offsets.tolist()), targets, strict=True):
        q, k, v = (x[start:end].transpose(0, 1).double() for x in tokens)
        seen = hstu_sees(torch.arange(end - start, device=q.device), end - start - last)
        weights = functional.silu(q @ k.mT / q.shape[-1]) / longest * seen
        yield weights, v, out[start:end].transpose(0, 1)
