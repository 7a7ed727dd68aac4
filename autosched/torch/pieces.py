"""An operator as the core ATen operators that it is made of.

Only our own kernels see the pieces. Whatever is left to PyTorch runs as the operator that it was.
"""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from autosched.torch.attention import TRACED_AS
from autosched.torch.decompositions import decompositions, resized, with_all_results
from autosched.torch.nodes import SYMBOLIC, is_symbolic, name_of, used_results

_TAKEN_APART = re.compile(r"_?upsample_\w+d(_aa)?|(hard|soft)shrink|multi\w+_loss(_forward)?")
_ATEN = torch.ops.aten
_EARLY = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


@contextmanager
def traced_whole() -> Iterator[None]:
    """PyTorch's tracer takes these operators apart unasked, an interpolation into forty."""
    names = [x for x in dir(_ATEN) if _TAKEN_APART.fullmatch(x) and "backward" not in x]
    packets = [getattr(_ATEN, name) for name in names]
    held = {op: op.py_kernels for x in packets for op in (getattr(x, n) for n in x.overloads())}
    held |= {op: op.py_kernels for op in TRACED_AS}
    try:
        for op, kernels in held.items():
            op.py_kernels = {key: each for key, each in kernels.items() if key not in _EARLY}
            if op in TRACED_AS:
                op.py_kernels |= dict.fromkeys(_EARLY, TRACED_AS[op])
            if op._overloadname == "vec":  # Its C++ takes no symbolic sizes.
                op.py_kernels |= dict.fromkeys(_EARLY, partial(resized, op.overloadpacket.default))
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in held.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()


def signature_of(node: fx.Node) -> tuple[Any, str, frozenset[int]]:
    """Equal for calls that differ only in which tensors they take."""
    numbers = {each: n for n, each in enumerate(node.all_input_nodes)}

    def described(each: fx.Node) -> Any:
        example = each.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return numbers[each], type(example)
        strides = example.stride() if example.layout == torch.strided else example.layout
        start = example.storage_offset() if name_of(node) == "as_strided.default" else None
        return numbers[each], example.shape, strides, start, example.dtype, example.device

    given = repr(fx.map_arg((node.args, node.kwargs), described))
    return node.target, given, frozenset(used_results(node))


def pieces_of(node: fx.Node) -> fx.Graph | None:
    """A graph of its input nodes; None if it has no definition but its converter. Of several
    results, it computes only those that are used."""
    used = used_results(node)
    table = decompositions() | with_all_results() if used - {0} else decompositions()
    if node.target not in table:
        return None
    sources = node.all_input_nodes
    examples = [each.meta["val"] for each in sources]

    numbers = [x for x in tree_leaves([node.args, node.kwargs]) if isinstance(x, SYMBOLIC)]

    def call(*tensors: Any) -> Any:
        given = dict(zip(sources, tensors, strict=False))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = node.target(*args, **kwargs)
        if isinstance(result, list | tuple):
            return [each if n in used else None for n, each in enumerate(result)]
        return result

    # C++'s operators take no symbolic sizes.
    in_python = enable_python_dispatcher() if is_symbolic(node) else nullcontext()
    with detect_fake_mode([*examples, node.meta["val"]]), in_python:
        # The tracer tells its arguments apart by identity.
        graph = make_fx(call, table)(*(each.detach() for each in examples), *numbers).graph
    for piece in [x for x in graph.nodes if isinstance(x.meta.get("val"), (*SYMBOLIC, int))][::-1]:
        _replace_by_value(piece)
    graph.eliminate_dead_code()
    if node.target is _ATEN.grid_sampler_2d.default:  # It has kept its indices in bounds.
        for lookup in graph.find_nodes(op="call_function", target=_ATEN.index.Tensor):
            lookup.target = _ATEN._unsafe_index.Tensor
    return graph


def _replace_by_value(node: fx.Node) -> None:
    value = node.meta["val"]
    if isinstance(value, SYMBOLIC) and value.node.expr.is_number:
        value = value.node.hint
    for user in list(node.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(given, lambda each: value if each is node else each)
    node.graph.erase_node(node)


def calls_in(graph: fx.Graph) -> list[fx.Node]:
    ends = ("placeholder", "output")
    return [x for x in graph.nodes if x.op not in ends and x.target is not operator.getitem]
