"""Operators in terms of those that have converters: PyTorch's own definitions, and some better."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch.nn import functional as F

from autosched.torch import resampling
from autosched.torch.converters import CONVERTERS

_ATEN = torch.ops.aten
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d addmv grid_sampler_2d linalg_vector_norm
    dist narrow_copy native_batch_norm permute_copy unbind_copy upsample_bicubic2d
    view_copy
"""
_RESAMPLINGS = """
    grid_sampler_2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""
Table = dict[Any, Callable[..., Any]]


@cache
def decompositions() -> Table:
    core = core_aten_decompositions()
    more = get_decompositions([getattr(_ATEN, name) for name in _BEYOND_CORE.split()])
    table = {op: core[op] for op in core} | more
    table = {op: each for op, each in table.items() if op.__name__ not in CONVERTERS}
    table |= {
        _ATEN.hardsigmoid.default: _hardsigmoid,
        _ATEN.hardswish.default: lambda x: x * _hardsigmoid(x),
        _ATEN.mish.default: lambda x: x * F.softplus(x).tanh(),
        _ATEN.elu.default: _elu,
        _ATEN.sign.default: lambda x: x.clone() if x.dtype == torch.bool else _sign(x),
        _ATEN.isinf.default: lambda x: x.abs() == inf if x.is_floating_point() else x != x,
        _ATEN.isnan.default: lambda x: NotImplemented if x.is_floating_point() else x != x,
        _ATEN.exp2.default: lambda x: torch.pow(2.0, x),
        _ATEN.fmax.default: lambda a, b: torch.where((b != b) | (b < a), a, b),
        _ATEN.fmin.default: lambda a, b: torch.where((b != b) | (b > a), a, b),
        _ATEN.diagonal.default: _diagonal,
        _ATEN.unfold.default: _unfold,
        _ATEN.slice_scatter.default: _slice_scatter,
        _ATEN.index_put.default: _masked_put,
        _ATEN._fused_rms_norm.default: _rms_norm,
        _ATEN._cdist_forward.default: _distances,
        _ATEN._trilinear.default: _bilinear,
    }
    for sides in (2, 3):
        op = getattr(_ATEN, f"avg_pool{sides}d").default
        table[op] = partial(resampling.average, op)
        table[getattr(_ATEN, f"_adaptive_avg_pool{sides}d").default] = resampling.adaptive_average
        table[getattr(_ATEN, f"adaptive_max_pool{sides}d").default] = resampling.adaptive_maximum
    for sides, name in enumerate(("linear", "bilinear", "trilinear"), 1):
        for kind, define in (("nearest", resampling.nearest), (name, resampling.linear)):
            packet = getattr(_ATEN, f"upsample_{kind}{sides}d")
            table[packet.default] = partial(define, packet.default)
            table[packet.vec] = partial(resized, table[packet.default])
    return table


def for_symbolic_sizes() -> Table:
    """PyTorch's alone. TVM's own resamplings take their samples from other places than those."""
    core = core_aten_decompositions()
    table = {op: core[op] for op in core if op is not _ATEN.scaled_dot_product_attention.default}
    return table | get_decompositions([getattr(_ATEN, name) for name in _RESAMPLINGS.split()])


@cache
def with_all_results() -> Table:
    """For the operators whose converters give only the first."""
    pools = (getattr(_ATEN, f"max_pool{sides}d_with_indices").default for sides in (2, 3))
    table = {op: partial(resampling.maximum_with_indices, op) for op in pools}
    return table | get_decompositions([_ATEN.native_layer_norm, _ATEN.native_group_norm])


def resized(op: Any, x: Tensor, size: Any, *rest: Any) -> Any:
    """An interpolation that is given its size or its scales, by one that takes both."""
    *options, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *options, *(scales or ()))


def _hardsigmoid(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return ((wide + 3).clamp(0, 6) * (1 / 6)).to(x.dtype)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    def times(y: Tensor, factor: float) -> Tensor:
        return y if factor == 1 else y * factor

    return torch.where(x > 0, times(x, scale), times(times(x, input_scale).expm1(), alpha * scale))


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x, starts = x.movedim((dim1, dim2), (-2, -1)), (max(0, -offset), max(0, offset))
    length = min(n - start for n, start in zip(x.shape[-2:], starts, strict=True))
    counts = torch.arange(max(0, length), device=x.device)
    return _ATEN._unsafe_index(x, [*[None] * (x.ndim - 2), *(counts + start for start in starts)])


def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.expand(size)
    axis, counts = axis % x.ndim, partial(torch.arange, device=x.device)
    places = counts(0, x.shape[axis] - size + 1, step)[:, None] + counts(size)
    return _ATEN._unsafe_index(x, [*[None] * axis, places]).movedim(axis + 1, -1)


def _slice_scatter(
    x: Tensor, new: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if not all(isinstance(n, int | None) for n in (*x.shape, start, end)):
        return NotImplemented
    dim, new = dim % x.ndim, new.to(x.dtype)
    changed = range(x.shape[dim])[start:end:step]
    if len(changed) in (0, x.shape[dim]):
        return (new if changed else x).clone()
    gaps = torch.arange(x.shape[dim], device=x.device) - changed.start
    is_new = (gaps >= 0) & (gaps <= changed[-1] - changed.start) & (gaps % step == 0)
    spread = _ATEN._unsafe_index(new, [*[None] * dim, (gaps // step).clamp(0, len(changed) - 1)])
    return torch.where(is_new.view(-1, *[1] * (x.ndim - dim - 1)), spread, x)


def _masked_put(
    x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number` is a choice."""
    *before, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(y is None for y in before)
    if not is_mask or new.numel() != 1 or accumulate:
        return NotImplemented
    assert mask is not None
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim))
    return torch.where(mask, new.reshape(()).to(x.dtype), x)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean([*range(-len(shape), 0)], keepdim=True)
    gain = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * gain if weight is None else wide * gain * weight).to(x.dtype), gain


def _distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _bilinear(a: Tensor, w: Tensor, b: Tensor, *axes: Any) -> Any:
    """Only as `F.bilinear` calls it; its gradients pass other axes."""
    if list(map(list, axes[:4])) != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return ((b @ w.flatten(0, 1).T).view(len(b), *w.shape[:2]) * a[:, None]).sum(-1)
