"""Keeping attention one operator where PyTorch's tracer would spell it out.

It does so when none of its own kernels suits the arguments, and in float32, which no matrix
instruction would then take.
"""

from typing import Any

import torch
from torch import Tensor

_SPELT_OUT = torch.ops.aten._scaled_dot_product_attention_math.default


@torch.library.custom_op("autosched::scaled_dot_product_attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    return _SPELT_OUT(query, key, value, attn_mask, **options)[0].contiguous()


@_attention.register_fake
def _result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def kept_whole(*args: Any, **kwargs: Any) -> Any:
    """In the place of the operator that spells it out. Its weights are dead code, unless used."""
    names = [each.name for each in _SPELT_OUT._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    query, key, value = (named[name] for name in ("query", "key", "value"))
    spelt = _SPELT_OUT._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    is_plain = query.ndim == key.ndim == value.ndim <= 4 and spelt[0].shape[:-1] == query.shape[:-1]
    is_plain &= key.shape[:-2] == value.shape[:-2] and not spelt[0].requires_grad
    if named.get("dropout_p") or named.get("dropout_mask") is not None or not is_plain:
        return spelt
    flags = bool(named.get("is_causal")), named.get("scale"), bool(named.get("enable_gqa"))
    return _attention(query, key, value, named.get("attn_mask"), *flags), spelt[1]


TRACED_AS = {_SPELT_OUT: kept_whole}
