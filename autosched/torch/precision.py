"""Following PyTorch's switches, so that a kernel is as exact as the operators that it replaces."""

import re
from collections.abc import Iterable

import torch
from torch import fx

from autosched.graph import Launch, Node
from autosched.torch.nodes import name_of
from autosched.torch.running import RegionCall

_CONVOLUTION = re.compile(r"_?conv(olution|\dd|_transpose\dd)\.")
_MATMUL = re.compile(r"(mm|bmm|addmm|addbmm|baddbmm|matmul|linear|\w*scaled_dot_product\w*)\.")


def tf32_switches() -> tuple[bool, bool]:
    """For matrix products, and for convolutions, which without cuDNN are matrix products too."""
    backends = torch.backends
    matmul = backends.cuda.matmul.fp32_precision
    convolution = backends.cudnn.conv.fp32_precision if backends.cudnn.enabled else matmul
    return matmul == "tf32", convolution == "tf32"


def is_deterministic(option: bool | None) -> bool:
    """Dynamo compiles again when this switch changes."""
    return bool(torch.are_deterministic_algorithms_enabled()) if option is None else option


def may_use_tf32(nodes: Iterable[fx.Node]) -> bool:
    """Whether PyTorch itself may cut the factors of one of these operators to tf32."""
    switches = zip((_MATMUL, _CONVOLUTION), tf32_switches(), strict=True)
    allowed = [names for names, is_on in switches if is_on]
    return any(
        names.match(name_of(node)) and _is_cuda_float32(node) for node in nodes for names in allowed
    )


def launch_may_use_tf32(call: RegionCall, launch: Launch) -> bool:
    """Only if it holds for each of its products, as a kernel has one setting."""

    def allows(product: Node) -> bool:
        # A convolution into which a norm was folded has that norm for its maker.
        if product.name == "conv":
            return call.device.type == "cuda" and product.dtype == "float32" and tf32_switches()[1]
        return may_use_tf32(call.makers_of([product]))

    products = [node for node in launch.nodes if node.is_product]
    return bool(products) and all(map(allows, products))


def has_float32_convolution(graph: fx.Graph) -> bool:
    return any(_CONVOLUTION.match(name_of(x)) and _is_cuda_float32(x) for x in graph.nodes)


def _is_cuda_float32(node: fx.Node) -> bool:
    example = node.all_input_nodes[0].meta["val"]
    return bool(example.is_cuda and example.dtype == torch.float32)
