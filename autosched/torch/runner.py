"""Running a region's kernels on PyTorch's tensors, in PyTorch's memory and on its stream."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import Any

import torch

from autosched.graph import LaunchPlan, Node, View
from autosched.runtime.binary import ALIGNMENT
from autosched.tir.symbolic import Evaluator, model_sizes
from autosched.torch.launching import Arguments, Launcher, Operand
from autosched.torch.nodes import sizes_in
from autosched.torch.placement import Placement
from autosched.torch.scratch import plan_scratch, take_scratch

_ADDRESS_OF, _IS_CONTIGUOUS = torch.Tensor.data_ptr, torch.Tensor.is_contiguous

Fixed = Callable[[Sequence[Any], Sequence[int]], tuple[list[torch.Tensor], dict[Any, Any]]]
"""From a call's arguments and sizes to what does not change, and to what kernels pack of that."""


class Runner:
    """It holds nothing of the plan, so that it can be kept on disk.

    A call's memories are the inputs, what is fixed, the new results, and the scratch.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        placements: Sequence[Placement],
        given: Mapping[Node, int],
        held: Sequence[Node],
        fixed: Fixed,
        examples: Sequence[torch.Tensor],
    ) -> None:
        """`given` has the place of each input that kernels take, and `fixed` gives the `held`."""
        self._placements, self._given, self._fixed = placements, list(given.values()), fixed
        self._turned = [at for at, n in enumerate(self._given) if not placements[n].is_plain]
        self._device, names = examples[0].device, list(model_sizes())
        new = [view.node for view in plan.outputs if view.node not in plan.in_place]
        numbers = {node: n for n, node in enumerate((*given, *held, *new))}
        (starts, scratch), last = plan_scratch(plan), len(numbers)
        numbers |= {node: numbers[old] for node, old in plan.in_place.items()}

        def operand(view: View) -> Operand:
            node = view.node
            return Operand(numbers.get(node, last), starts.get(node, 0), view.shape, node.dtype)

        arguments: list[Arguments] = [
            [*map(operand, x.inputs), *x.sizes, *map(operand, x.outputs)] for x in plan.launches
        ]
        self.launcher = Launcher(arguments, names, self._device)
        for n, launch in enumerate(plan.launches):
            if flags := {numbers[x]: plan.faults[x] for x, _ in launch.outputs if x in plan.faults}:
                self.launcher.after[n] = partial(_require, flags)
        layouts = [(tuple(sizes_in(x.shape)), tuple(sizes_in(x.stride()))) for x in examples]
        layouts += [((), ())] * (len(plan.outputs) - len(examples))
        self._layouts = Evaluator([scratch, *layouts], names)
        self._dtypes = [
            None if view.node in plan.in_place else getattr(torch, view.node.dtype)
            for view in plan.outputs
        ]
        """Of each result that is new."""
        self._results = [numbers[view.node] for view in plan.outputs[: len(examples)]]

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        """It takes the region's inputs, and then its sizes."""
        sizes, device = given[len(self._placements) :], self._device
        memories, addresses = self._memories(given, sizes)
        fixed, packed = self._fixed(given, sizes)
        scratch, *layouts = self._layouts(sizes)
        empty = _allocator(device)
        others = fixed + [
            empty(*layout, dtype)
            for layout, dtype in zip(layouts, self._dtypes, strict=True)
            if dtype is not None
        ]
        others += [take_scratch(scratch, device)] if scratch else []
        memories += others
        addresses += map(_ADDRESS_OF, others)
        self.launcher(memories, addresses, sizes, packed)
        return [
            memories[n] if dtype is not None else _laid_out(memories[n], *layout)
            for n, layout, dtype in zip(self._results, layouts, self._dtypes, strict=False)
        ]

    def _memories(
        self, given: Sequence[Any], sizes: Sequence[int]
    ) -> tuple[list[torch.Tensor], list[int]]:
        """Of the inputs, with their addresses. Most lie just as a kernel takes them."""
        memories, placements = [given[n] for n in self._given], self._placements
        for at in self._turned:
            memories[at] = placements[self._given[at]].memory(memories[at], sizes)
        addresses = list(map(_ADDRESS_OF, memories))
        if gcd(ALIGNMENT, *addresses) < ALIGNMENT or not all(map(_IS_CONTIGUOUS, memories)):
            memories = [placements[n].memory(given[n], sizes) for n in self._given]
            addresses = list(map(_ADDRESS_OF, memories))
        return memories, addresses


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """The GPU idles until all results have memory, and a forward pass has dozens. Inductor's call
    skips the dispatcher, but knows only the current device."""
    if device.type == "cuda" and device.index == torch.cuda.current_device():
        return torch._C._dynamo.guards._empty_strided_cuda
    return lambda shape, strides, x: torch.empty_strided(shape, strides, dtype=x, device=device)


def _laid_out(memory: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    is_so = memory.stride() == strides and memory.shape == shape
    return memory if is_so else memory.as_strided(shape, strides)


def _require(flags: Mapping[int, Sequence[str]], memories: Sequence[torch.Tensor]) -> None:
    """A GPU reports it as it does PyTorch's own bad indices, without making the host wait."""
    for n, faults in flags.items():
        message = f"In autosched's kernels, {', or '.join(faults)}."
        if memories[n].is_cuda:
            torch._assert_async(memories[n], message)
        elif not memories[n].item():
            raise (IndexError if "index" in message else RuntimeError)(message)
