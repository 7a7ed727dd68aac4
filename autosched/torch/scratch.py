"""Memory for what a region's kernels pass to each other on a CPU, which each thread keeps.

PyTorch would take it from malloc, which gives large blocks back, so every call would page-fault.
"""

import threading

import torch

from autosched.graph import LaunchPlan, Node
from autosched.lowering.host.workspace import MOST_KEPT, plan_workspace
from autosched.tir import ir

_kept = threading.local()


class Scratch:
    def __init__(self, plan: LaunchPlan, device: torch.device) -> None:
        made = {view.node for launch in plan.launches for view in launch.outputs}
        made -= {*(view.node for view in plan.outputs), *plan.in_place}
        buffers = {
            x: ir.new_buffer(x.name, [x.size], x.dtype) for x in made if device.type == "cpu"
        }
        uses = ([view.node for view in (*x.inputs, *x.outputs)] for x in plan.launches)
        room = plan_workspace(
            [[buffers[x] for x in dict.fromkeys(each) if x in buffers] for each in uses]
        )
        self._bytes, self._device = room.size, device
        self._spans = {
            node: slice(room.starts[buffer], room.starts[buffer] + ir.bytes_of(buffer))
            for node, buffer in buffers.items()
            if room.size <= MOST_KEPT
        }

    def tensor(self, node: Node, shape: tuple[int, ...]) -> torch.Tensor:
        """For a launch's result. One of the region's own results is always new."""
        dtype = getattr(torch, node.dtype)
        if node not in self._spans:
            return torch.empty(shape, dtype=dtype, device=self._device)
        if len(getattr(_kept, "memory", ())) < self._bytes:
            _kept.memory = torch.empty(self._bytes, dtype=torch.uint8, device=self._device)
        return _kept.memory[self._spans[node]].view(dtype)
