"""Reading the nodes of PyTorch's graphs."""

from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

ATTENTIONS = frozenset({
    "scaled_dot_product_attention", "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
})  # fmt: skip
_REARRANGING = frozenset({
    "view.default", "_unsafe_view.default", "permute.default", "transpose.int", "t.default",
    "alias.default", "unsqueeze.default", "squeeze.dim", "squeeze.dims", "squeeze.default",
})  # fmt: skip
SCANS = ("cumsum.default", "cumprod.default")


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def arguments(node: fx.Node) -> dict[str, Any]:
    """By their names in the operator's schema, defaults included."""
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


def result_dtype(node: fx.Node) -> str:
    """Of its first result."""
    result = node.meta["val"]
    return dtype_name((result[0] if isinstance(result, list | tuple) else result).dtype)


def used_results(node: fx.Node) -> set[int]:
    """By their numbers, if it has several."""
    if not isinstance(node.meta["val"], list | tuple):
        return {0}
    return {user.args[1] for user in node.users if user.users}


def sides_of(named: dict[str, Any], sides: int) -> list[list[int]]:
    """A pooling's size, stride, padding and dilation, each with an entry for every side."""
    size = named["kernel_size"]
    given = size, named["stride"] or size, named["padding"], named.get("dilation", 1)
    return [np.broadcast_to(each, sides).tolist() for each in given]


def memory_order(example: torch.Tensor) -> list[int]:
    return sorted(range(example.ndim), key=lambda n: -example.stride(n))


def is_dense(example: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in some order of the axes."""
    size = 1
    for stride, extent in sorted(zip(example.stride(), example.shape, strict=True)):
        if extent != 1 and stride != size:
            return False
        size *= extent
    return True


def whole_of(node: fx.Node) -> fx.Node:
    """The tensor of which it is only a reshape or a transpose, or else itself."""
    if name_of(node) not in _REARRANGING or not is_dense(node.args[0].meta["val"]):
        return node
    return whole_of(node.args[0])


def result_shape(node: fx.Node) -> list[int]:
    return list(node.meta["val"].shape)


def is_symbolic(node: fx.Node) -> bool:
    """Whether any size or number that it takes or gives is."""
    examples = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    numbers = (n for each in examples for n in (each.shape if torch.is_tensor(each) else [each]))
    return any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in numbers)
