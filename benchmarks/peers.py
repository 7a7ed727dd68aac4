"""Each GPU workload in PyTorch. Arguments are laid out as the workload's own are."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _nt(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT


def _int8(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b.T) if a.dtype == torch.int8 else a @ b.T


def _conv3x3(x: Tensor, w: Tensor) -> Tensor:
    """NHWC and OHWI are PyTorch's channels-last layouts, so these permutations copy nothing."""
    out = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1)
    return out.permute(0, 2, 3, 1)


PEERS: dict[str, Callable[..., Tensor]] = {
    "gemm_4k": _nt,
    "mlp_up": _nt,
    "gemm_1k": _nt,
    "ragged": torch.matmul,
    "bmm": _nt,
    "int8": _int8,
    "bias_gelu": lambda a, b, bias: functional.gelu(functional.linear(a, b, bias)),
    "conv3x3": _conv3x3,
}
