"""Kernels as the PyTorch backend writes them, from seeded stacks of `torch.nn` layers."""

import warnings
from math import gcd, prod
from random import Random

import torch
from torch import nn
from tvm import tirx

import autosched.torch
from autosched.tir import ir

_CHANNELS = 3, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024
_ELEMENTS = 2**22, 2**25.3
_MOST_PRODUCTS = {torch.bfloat16: 2**36, torch.float32: 2**33.5}
_ACTIVATIONS = nn.ReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Softplus, nn.Hardswish, nn.Tanh
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Across(nn.Module):
    """A reduction over the channels."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        reduced = getattr(x, self.name)(1, keepdim=True)
        return x / reduced if self.name == "std" else reduced


def _product(rng: Random, shape: torch.Size) -> nn.Module:
    channels, rank = shape[1], len(shape) - 2
    if rank == 0:
        unit = rng.choice([1, 1, 64])
        return nn.Linear(channels, unit * round(2 ** rng.uniform(8.5, 13) / unit))
    filters, taps = rng.choice(_CHANNELS[2:]), rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 7])
    shared = gcd(channels, filters)
    window = {
        "stride": rng.choice([1, 1, 1, 2, 2]),
        "padding": rng.choice([0, taps // 2]),
        "dilation": rng.choice([1, 1, 1, 1, 2]),
        "groups": rng.choice([1, 1, 1, 1, 1, shared, shared, gcd(shared, 8), gcd(shared, 4)]),
    }
    name = f"Conv{'Transpose' * (rng.random() < 0.35)}{rank}d"
    return getattr(nn, name)(channels, filters, min(taps, 10 - 2 * rank), **window)


def _follower(rng: Random, shape: torch.Size) -> nn.Module:
    channels, rank = shape[1], len(shape) - 2
    choices = [
        nn.LayerNorm(shape[-1]),
        nn.RMSNorm(shape[-1]),
        nn.GroupNorm(gcd(channels, rng.choice([4, 8, 32])), channels),
        rng.choice([nn.Softmax, nn.LogSoftmax])(1),
        _Across(rng.choice(["amax", "logsumexp", "std", "var"])),
    ]
    if rank:
        sized = {
            "MaxPool": (rng.choice([2, 3]), 2),
            "AvgPool": (rng.choice([2, 3]), 2),
            "AdaptiveAvgPool": (1,),
            "InstanceNorm": (channels,),
        }
        choices += [getattr(nn, f"{name}{rank}d")(*given) for name, given in sized.items()]
        choices.append(nn.Upsample(scale_factor=2))
    return rng.choice(choices) if rng.random() < 0.65 else rng.choice(_ACTIVATIONS)()


def _attempt(rng: Random, makers: list, dtype: torch.dtype) -> tuple[nn.Module, torch.Tensor]:
    rank = rng.choice([0, 1, 2, 2, 2, 3])
    least, most = [(8, 12.5), (9, 14.3), (3.8, 7.6), (3, 5.6)][rank]
    side = round(2 ** rng.uniform(least, most))
    shape = rng.choice([1, 4, 8, 16, 32, 64]), rng.choice(_CHANNELS), *[side] * rank
    if rank == 0:
        shape = round(2 ** rng.uniform(8, 13)), rng.choice([side, 64 * round(side / 64)])
    x = first = torch.empty(shape)
    layers, largest = [], x.numel()
    for make in makers:
        layers.append(layer := make(rng, x.shape).eval())
        taps = sum(each.numel() for each in layer.parameters())
        if taps * prod(x.shape[2:]) * len(x) > _MOST_PRODUCTS[dtype]:
            raise ValueError("too slow")
        largest = max(largest, (x := layer(x)).numel())
    if not _ELEMENTS[0] < largest * dtype.itemsize / 2 < _ELEMENTS[1]:
        raise ValueError("too small or too large")
    if first.dim() in _LAST and rng.random() < 0.5:
        first = first.contiguous(memory_format=_LAST[first.dim()])
    return nn.Sequential(*layers).to(dtype), first.to(dtype)


def drawn(number: int) -> tuple[nn.Module, torch.Tensor]:
    """A model and its input, on the meta device. Every fifth is in float32."""
    rng, dtype = Random(number), torch.bfloat16 if number % 5 else torch.float32
    makers = [_product] * (rng.random() < 0.72)
    makers += [_follower] * rng.choice([0, 0, 0, 1, 2] if makers else [1, 2, 3])
    while True:
        try:
            with torch.device("meta"):
                return _attempt(rng, makers, dtype)
        except (ValueError, RuntimeError):  # Such as a window that is wider than its input.
            continue


def one_of(number: int, funcs: list[tirx.PrimFunc]) -> tirx.PrimFunc:
    """Those with more arguments are likelier, since a copy has less to teach."""
    weights = [sum(map(ir.bytes_of, x.params)) * (len(x.params) - 1) for x in funcs]
    return Random(number).choices(funcs, weights)[0]


def workload(number: int) -> tirx.PrimFunc:
    model, x = drawn(number)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it is untuned.
        x = torch.zeros_like(x, device="cuda")
        built = autosched.torch.build(model.to_empty(device="cuda"), x)
    return one_of(number, [kernel.func for kernel in built.kernels])
