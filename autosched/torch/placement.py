"""How a region's kernels see an input: as the memory that it lies in."""

from typing import Any

import numpy as np
import torch
from tvm import relax

from autosched.runtime.binary import ALIGNMENT
from autosched.torch.guarded import GuardedImporter
from autosched.torch.indexing import strided
from autosched.torch.nodes import dtype_name, is_dense, memory_order


class Placement:
    """A dense tensor has its axes in their order in memory, such as channels last. Any other is a
    vector from the aligned place before its first element to its last."""

    def __init__(self, example: torch.Tensor) -> None:
        self._shape, self._strides = example.shape, example.stride()
        self._order = memory_order(example) if is_dense(example) else None
        has_gaps = not is_dense(_without_repeats(example))
        self._start = example.storage_offset() % (ALIGNMENT // example.element_size()) * has_gaps
        steps = zip(self._shape, self._strides, strict=True)
        self._length = self._start + 1 + sum((n - 1) * stride for n, stride in steps)
        shape = [self._length] if self._order is None else [example.shape[n] for n in self._order]
        self.variable = relax.Var("x", relax.TensorType(shape, dtype_name(example.dtype)))

    def value(self, importer: GuardedImporter) -> Any:
        """The tensor, in terms of the variable."""
        if self._order is None:
            return strided(importer, self.variable, self._shape, self._strides, self._start)
        return importer.emit(relax.op.permute_dims, self.variable, np.argsort(self._order).tolist())

    def memory(self, tensor: torch.Tensor) -> torch.Tensor:
        """The variable's value. It is a copy only if the tensor does not lie as the example did."""
        if self._order is not None:
            return prepared(tensor.permute(self._order))
        start = tensor.storage_offset() - self._start
        if start >= 0 and tensor.stride() == self._strides:
            return prepared(tensor.as_strided([self._length], [1], start))
        memory = tensor.new_empty(self._length)
        own = _without_repeats(memory.as_strided(self._shape, self._strides, self._start))
        own.copy_(tensor[tuple(map(slice, own.shape))])
        return memory


def prepared(tensor: torch.Tensor) -> torch.Tensor:
    """As a kernel can take it."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    shape = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())
