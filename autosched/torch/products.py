"""Converters for matrix products, convolutions and attention."""

from math import inf
from typing import Any

import torch
from torch import fx
from tvm import relax, tirx

from autosched.torch.gradients import with_log_sum_exp
from autosched.torch.guarded import Converter, GuardedImporter
from autosched.torch.nodes import (
    ATTENTIONS,
    arguments,
    dtype_name,
    name_of,
    result_dtype,
    used_results,
)


def _product(importer: GuardedImporter, node: fx.Node) -> Any:
    named, dtype = arguments(node), result_dtype(node)

    def scaled(value: Any, factor: float) -> Any:
        if factor == 1:
            return value
        return importer.emit(relax.op.multiply, value, importer.cast(factor, dtype))

    total = importer.emit(relax.op.matmul, *(importer.env[each] for each in node.args[-2:]))
    total, beta = scaled(total, named.get("alpha", 1)), named.get("beta", 0)
    return (
        importer.emit(relax.op.add, total, scaled(importer.env[node.args[0]], beta))
        if beta
        else total
    )


def _convolution(importer: GuardedImporter, node: fx.Node) -> Any:
    named = arguments(node)
    x, sides = importer.env[named["input"]], named["weight"].meta["val"].ndim - 2
    steps = [list(named[each]) for each in ("stride", "padding", "dilation", "output_padding")]
    stride, padding, dilation, extra = (each * (sides // len(each)) for each in steps)
    options = {"strides": stride, "padding": padding, "dilation": dilation}
    name, dtype = f"conv{sides}d", result_dtype(node)
    if named["transposed"]:
        name, options = f"{name}_transpose", options | {"output_padding": extra}
    weight, op = importer.env[named["weight"]], getattr(relax.op.nn, name)
    result = importer.emit(op, x, weight, groups=named["groups"], **options)
    if named["bias"] is None:
        return result
    bias = importer.emit(relax.op.reshape, importer.cast(named["bias"], dtype), [-1, *[1] * sides])
    return importer.emit(relax.op.add, result, bias)


def _attention(importer: GuardedImporter, node: fx.Node) -> Any:
    named, result = arguments(node), node.meta["val"]
    is_whole = isinstance(result, torch.Tensor)
    example = result if is_whole else result[0]
    lengths = {str(named[each].meta["val"].shape[-2]) for each in ("query", "key")}
    lines_up_ends = name_of(node) == "_scaled_dot_product_flash_attention.default"
    if used_results(node) - {0}:
        return with_log_sum_exp(importer, node)
    if example.ndim > 4:
        raise NotImplementedError("attention over five axes is not supported")
    if lines_up_ends and named["is_causal"] and len(lengths) > 1:
        raise NotImplementedError("causal flash attention must be square")

    def with_four_axes(value: Any) -> Any:
        return importer.emit(relax.op.expand_dims, value, list(range(4 - value.ty.ndim)))

    def by_token(value: Any) -> Any:
        return importer.emit(relax.op.permute_dims, with_four_axes(value), [0, 2, 1, 3])

    bias, dtype = named.get("attn_mask") or named.get("attn_bias"), dtype_name(example.dtype)
    if bias is not None and bias.meta["val"].dtype == torch.bool:
        sides = (importer.cast(number, dtype) for number in (0.0, -inf))
        bias = importer.emit(relax.op.where, importer.env[bias], *sides)
    mixed = importer.emit(
        relax.op.nn.attention,
        *(by_token(importer.env[named[each]]) for each in ("query", "key", "value")),
        bias=None if bias is None else with_four_axes(importer.cast(bias, dtype)),
        scale=None if named["scale"] is None else tirx.FloatImm("float32", named["scale"]),
        causal_mask="TopLeft" if named["is_causal"] else None,
    )
    mixed = importer.emit(relax.op.squeeze, by_token(mixed), list(range(4 - example.ndim)))
    return mixed if is_whole else [mixed]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("mm.default", "bmm.default", "addmm.default"), _product),
    **{f"{name}.default": _attention for name in ATTENTIONS},
    "convolution.default": _convolution,
}
