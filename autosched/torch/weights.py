"""What a region's kernels take that is the same in every call: constants and folded weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from autosched.graph import LaunchPlan, Node
from autosched.tir import dtypes
from autosched.torch.nodes import dtype_name
from autosched.torch.placement import Placement, prepared

Held = tuple[list[torch.Tensor], dict[Any, Any]]
"""The tensors, and what each launch has packed of them."""


class Constants:
    """Where none comes of an input."""

    def __init__(self, plan: LaunchPlan, held: Sequence[Node], device: torch.device) -> None:
        arrays = plan.fold(lambda origin: origin.value.numpy())
        self._arrays = [arrays[x] if x in arrays else x.origin.value.numpy() for x in held]
        self._device = device
        self._held: Held | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def __call__(self, *_: Any) -> Held:
        if self._held is None:
            self._held = [_as_tensor(each, self._device) for each in self._arrays], {}
        return self._held


class FoldedWeights:
    """Folded once, and again if PyTorch has counted a change to a weight after all."""

    def __init__(
        self,
        plan: LaunchPlan,
        held: Sequence[Node],
        device: torch.device,
        places: Mapping[Any, int],
        placements: Sequence[Placement],
    ) -> None:
        """`places` gives the input that is each origin."""
        self._plan, self._held, self._device = plan, held, device
        self._places, self._placements = places, placements
        origins = *plan.fold_origins, *(node.origin for node in held if node.origin is not None)
        self.weights = [places[origin] for origin in origins if origin in places]
        self._folded = WeakIdKeyDictionary()
        """By the first weight, since equal modules share one graph."""

    def __call__(self, tensors: Sequence[Any], sizes: Sequence[int]) -> Held:
        weights = [tensors[n] for n in self.weights]
        state = [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights]
        if (kept := self._folded.get(weights[0], [None]))[0] != state:
            kept = self._folded[weights[0]] = state, (self._fold(tensors, sizes), {})
        held: Held = kept[1]
        return held

    def _fold(self, tensors: Sequence[Any], sizes: Sequence[int]) -> list[torch.Tensor]:
        def memory(origin: Any) -> torch.Tensor:
            n = self._places[origin]
            return self._placements[n].memory(tensors[n].detach(), sizes)

        def array(origin: Any) -> Any:
            return _as_array(memory(origin)) if origin in self._places else origin.value.numpy()

        def tensor(node: Node) -> torch.Tensor:
            if node in arrays or node.origin not in self._places:
                return _as_tensor(
                    arrays[node] if node in arrays else array(node.origin), self._device
                )
            return memory(node.origin)

        arrays = self._plan.fold(array)
        return list(map(tensor, self._held))


def _as_array(tensor: torch.Tensor) -> Any:
    """By way of bytes, as NumPy has no bfloat16 of its own."""
    raw = tensor.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy()
    return raw.view(dtypes.as_numpy(dtype_name(tensor.dtype)))


def _as_tensor(array: Any, device: torch.device) -> torch.Tensor:
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return prepared(raw.view(getattr(torch, array.dtype.name)).to(device))
