"""Reading the nodes of PyTorch's graphs."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

from autosched.tir import symbolic

ATTENTIONS = frozenset({
    "scaled_dot_product_attention", "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
})  # fmt: skip
_REARRANGING = frozenset({
    "view.default", "_unsafe_view.default", "permute.default", "transpose.int", "t.default",
    "alias.default", "unsqueeze.default", "squeeze.dim", "squeeze.dims", "squeeze.default",
})  # fmt: skip
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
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


def copy_into(graph: fx.Graph, node: fx.Node, given: Callable[[fx.Node], Any]) -> fx.Node:
    """As `node_copy`, which would warn of the symbolic sizes among its arguments."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), given)
    copy = graph.create_node(node.op, node.target, name=node.name, type_expr=node.type)
    copy.args, copy.kwargs, copy.meta = args, kwargs, dict(node.meta)
    return copy


def call_on_examples(
    graph: fx.Graph, like: Any, operator: Any, *args: Any, **kwargs: Any
) -> fx.Node:
    """A new node, whose example is as fake as the one that it is `like`."""
    node = graph.call_function(operator)
    node.args, node.kwargs = args, kwargs
    with like.fake_mode:
        args, kwargs = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        node.meta["val"] = operator(*args, **kwargs)
    return node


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
    return order_of(example.stride())


def order_of(strides: Iterable[Any]) -> list[int]:
    """The axes, outermost in memory first."""
    numbers = list(map(sampled, strides))
    return sorted(range(len(numbers)), key=lambda n: -numbers[n])


def is_dense(example: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in some order of the axes."""
    return fills_memory(sizes_in(example.shape), sizes_in(example.stride()))


def fills_memory(shape: list[int], strides: list[int]) -> bool:
    size = 1
    for n in reversed(order_of(strides)):
        if shape[n] != 1 and strides[n] != size:
            return False
        size *= shape[n]
    return True


def whole_of(node: fx.Node) -> fx.Node:
    """The tensor of which it is only a reshape or a transpose, or else itself."""
    if name_of(node) not in _REARRANGING or not is_dense(node.args[0].meta["val"]):
        return node
    return whole_of(node.args[0])


def result_shape(node: fx.Node) -> list[int]:
    return sizes_in(node.meta["val"].shape)


def numbers_of(example: Any) -> list[Any]:
    """A tensor's shape, strides and offset; or what is no tensor."""
    if not isinstance(example, torch.Tensor):
        return [example]
    is_strided = example.layout == torch.strided
    return [*example.shape, *((*example.stride(), example.storage_offset()) if is_strided else ())]


def sizes_in(numbers: Iterable[Any]) -> list[int]:
    return list(map(as_size, numbers))


def as_size(number: Any) -> Any:
    """While a graph's sizes vary, a symbolic integer as a `Size`. Anything else stays as it is."""
    is_ours = isinstance(number, torch.SymInt) and symbolic.active()
    return read_sympy(number.node.expr) if is_ours else number


def read_sympy(expr: Any) -> Any:
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol and expr.name in symbolic.model_sizes():
        return symbolic.Size.named(expr.name)
    parts = list(map(read_sympy, expr.args))
    if expr.is_Add or expr.is_Mul:
        return sum(parts) if expr.is_Add else prod(parts)
    if expr.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return prod([parts[0]] * parts[1])
    if isinstance(expr, functions.FloorDiv):
        return parts[0] // parts[1]
    if isinstance(expr, functions.Mod | functions.PythonMod):
        return parts[0] % parts[1]
    if isinstance(expr, functions.Max | functions.Min):
        return max(parts) if isinstance(expr, functions.Max) else min(parts)
    raise NotImplementedError(f"the size {expr} is no polynomial")


def sampled(number: Any) -> Any:
    """A symbolic number's value in the first call, for choices that need no guard."""
    if isinstance(number, SYMBOLIC):
        return number.node.hint
    return symbolic.sampled(number) if symbolic.is_symbolic(number) else number


def is_symbolic(node: fx.Node) -> bool:
    """Whether any size or number that it takes or gives is."""
    examples = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    examples += tree_leaves([node.args, node.kwargs])
    numbers = (n for each in examples for n in (each.shape if torch.is_tensor(each) else [each]))
    return any(isinstance(n, SYMBOLIC) for n in numbers)


def device_of(graph: fx.Graph) -> torch.device:
    examples = (node.meta.get("val") for node in graph.nodes)
    devices = [each.device for each in examples if isinstance(each, torch.Tensor)]
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
