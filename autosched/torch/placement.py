"""How a region's kernels see an input: as the memory that it lies in."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tvm import relax

from autosched.relax.operators import tensor_type
from autosched.runtime.binary import ALIGNMENT
from autosched.tir.symbolic import Evaluator, model_sizes
from autosched.torch.guarded import GuardedImporter
from autosched.torch.indexing import strided
from autosched.torch.nodes import dtype_name, fills_memory, is_dense, memory_order, sizes_in


class Placement:
    """A dense tensor has its axes in their order in memory, such as channels last. Any other is a
    vector from the aligned place before its first element to its last."""

    def __init__(self, example: torch.Tensor) -> None:
        shape, strides = self._shape, self._strides = (
            sizes_in(example.shape),
            sizes_in(example.stride()),
        )
        self._order = memory_order(example) if is_dense(example) else None
        self.is_plain = self._order is not None and all(
            a < b for a, b in pairwise(n for n in self._order if shape[n] != 1)
        )
        """Whether a contiguous tensor is its own memory."""
        has_gaps = not fills_memory(_without_repeats(shape, strides), strides)
        offset = example.storage_offset() if has_gaps else 0
        self._start = offset % (ALIGNMENT // example.element_size()) if type(offset) is int else 0
        length = self._start + 1 + sum((n - 1) * x for n, x in zip(shape, strides, strict=True))
        self._layout = Evaluator([length, *strides], list(model_sizes()))
        self._seen = [length] if self._order is None else [shape[n] for n in self._order]
        self._dtype = dtype_name(example.dtype)

    def new_variable(self) -> Any:
        return relax.Var("x", tensor_type(self._seen, self._dtype))

    def value(self, importer: GuardedImporter, variable: Any) -> Any:
        """The tensor, in terms of the variable."""
        if self._order is None:
            return strided(importer, variable, self._shape, self._strides, self._start)
        return importer.emit(relax.op.permute_dims, variable, np.argsort(self._order).tolist())

    def memory(self, tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """The variable's value. It is a copy only if the tensor does not lie as the example did."""
        if self._order is not None:
            return prepared(tensor.permute(self._order))
        (length, *strides), start = self._layout(sizes), tensor.storage_offset() - self._start
        if start >= 0 and list(tensor.stride()) == strides:
            return prepared(tensor.as_strided([length], [1], start))
        memory, shape = tensor.new_empty(length), _without_repeats(tensor.shape, strides)
        memory.as_strided(shape, strides, self._start).copy_(tensor[tuple(map(slice, shape))])
        return memory


def prepared(tensor: torch.Tensor) -> torch.Tensor:
    """As a kernel can take it."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _without_repeats(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [1 if stride == 0 else n for n, stride in zip(shape, strides, strict=True)]
