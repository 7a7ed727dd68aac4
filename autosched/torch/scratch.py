"""Memory for what a region's kernels pass to each other. On a CPU, each thread keeps it.

PyTorch would take it from malloc, which gives large blocks back, so every call would page-fault.
"""

import threading

import torch

from autosched.graph import LaunchPlan, Node
from autosched.lowering.host.workspace import MOST_KEPT, plan_workspace
from autosched.tir import ir

_kept = threading.local()


def plan_scratch(plan: LaunchPlan) -> tuple[dict[Node, int], int]:
    """Where each starts, and the bytes of all. The region's own results are always new."""
    made = {view.node for launch in plan.launches for view in launch.outputs}
    made -= {*(view.node for view in plan.outputs), *plan.in_place}
    buffers = {x: ir.new_buffer(x.name, [x.size], x.dtype) for x in made}
    uses = ([view.node for view in (*x.inputs, *x.outputs)] for x in plan.launches)
    room = plan_workspace([[buffers[x] for x in dict.fromkeys(each) if x in made] for each in uses])
    return {node: room.starts[buffer] for node, buffer in buffers.items()}, room.size


def take_scratch(size: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or size > MOST_KEPT:
        return torch.empty(size, dtype=torch.uint8, device=device)
    if (memory := getattr(_kept, "memory", None)) is None or memory.numel() < size:
        memory = _kept.memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory
