"""A whole function for a library, from a record of the kernels that one of its calls launches.

Addresses say what each kernel's tensors are: part of an argument or of a result, a temporary that
an earlier kernel wrote, or a constant, which lies at the same place in every call.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from autosched.errors import WorkloadError
from autosched.lowering.host.sequence import Slice, Temporary, join_launches
from autosched.runtime.binary import Binary, Parameter
from autosched.runtime.kernel import Kernel
from autosched.runtime.library import Unit
from autosched.torch.nodes import dtype_name

_ALIGNMENT = 256


class _Access(NamedTuple):
    tensor: torch.Tensor
    parameter: Parameter

    @property
    def span(self) -> range:
        return _span(self.tensor)


class Recorder:
    def __init__(self) -> None:
        self._launches: list[tuple[Binary, list[Any]]] = []

    def watch(self, kernel: Kernel) -> Kernel:
        """Below a kernel's own packing of weights, so that those are constants too."""
        kernel._load()
        entry = kernel._entry

        def recorded(*given: Any) -> None:
            entry(*given)
            pairs = zip(given, kernel._binary.parameters, strict=True)
            held = [x if y.is_scalar else _Access(_as_tensor(x), y) for x, y in pairs]
            self._launches.append((kernel._binary, held))

        kernel._entry = recorded
        return kernel

    def unit(self, call: Callable[[], Any], arguments: Mapping[str, torch.Tensor]) -> Unit:
        """It takes these arguments, and then a tensor for each that the call returns."""
        runs = []
        for _ in range(2):  # The first one's tensors stay alive, so no temporary gets their place.
            self._launches = []
            results = [each for each in tree_leaves(call()) if isinstance(each, torch.Tensor)]
            runs.append([x for _, given in self._launches for x in given if isinstance(x, _Access)])
        accesses = runs[1]
        named = {**arguments, **{f"result{n}": each for n, each in enumerate(results)}}
        outer = _parameters(named, len(arguments), accesses)
        inner = [x for x in accesses if not any(_overlap(x.span, span) for span in outer)]
        moved = {id(y) for x, y in zip(*runs, strict=True) if x.span != y.span}
        places, constants = _placed(inner, moved)
        places |= {span: (about, 0) for span, about in outer.items()}
        spans = sorted(places, key=lambda span: span.start)

        def located(access: _Access) -> Slice:
            span = spans[bisect_right(spans, access.span.start, key=lambda x: x.start) - 1]
            if access.span.start < span.start or access.span.stop > span.stop:
                refuse("a kernel uses memory beside one of its arguments or results")
            memory, start = places[span]
            shape, dtype = tuple(access.tensor.shape), access.parameter.dtype
            return Slice(memory, start + access.span.start - span.start, shape, dtype)

        launches = [
            (binary, [located(x) if isinstance(x, _Access) else x for x in given])
            for binary, given in self._launches
        ]
        return join_launches(list(outer.values()), launches, constants, launches[0][0].hardware)


def _parameters(
    named: Mapping[str, torch.Tensor], given: int, accesses: Sequence[_Access]
) -> dict[range, Parameter]:
    written, found = [x.span for x in accesses if x.parameter.written], dict[range, Parameter]()
    for number, (name, tensor) in enumerate(named.items()):
        if not (tensor.numel() and tensor.is_contiguous()):
            refuse(f"{name} is {'not contiguous' if tensor.numel() else 'empty'}")
        span = _span(tensor)
        if shared := [about.name for other, about in found.items() if _overlap(span, other)]:
            refuse(f"{name} shares its memory with {shared[0]}")
        is_written = any(_overlap(span, each) for each in written)
        if number >= given and not is_written:
            refuse(f"no kernel writes {name}")
        found[span] = Parameter(name, tuple(tensor.shape), dtype_name(tensor.dtype), is_written)
    return found


def _placed(
    accesses: Sequence[_Access], moved: set[int]
) -> tuple[dict[range, tuple[Any, int]], bytearray]:
    """For each run of memory, a temporary or the constants, and its start there."""
    blocks: list[tuple[range, list[int]]] = []
    for number, access in sorted(enumerate(accesses), key=lambda each: each[1].span.start):
        if blocks and _overlap(access.span, last := blocks[-1][0]):
            blocks[-1][1].append(number)
            blocks[-1] = range(last.start, max(last.stop, access.span.stop)), blocks[-1][1]
        else:
            blocks.append((access.span, [number]))
    places, constants = dict[range, tuple[Any, int]](), bytearray()
    for span, numbers in blocks:
        uses = [accesses[number] for number in sorted(numbers)]
        if uses[0].parameter.written and not uses[0].parameter.updated:
            places[span] = Temporary(len(places), len(span)), 0
            continue
        if any(id(each) in moved for each in uses):
            refuse("PyTorch copies or computes a tensor that a kernel reads")
        if any(each.parameter.written for each in uses):
            refuse("it changes a tensor that is not among its arguments")
        start = len(constants) + -len(constants) % _ALIGNMENT
        constants += bytes(start - len(constants) + len(span))
        for each in {each.span: each for each in uses}.values():
            at = start + each.span.start - span.start
            content = each.tensor.reshape(-1).view(torch.uint8).cpu().numpy()
            constants[at : at + len(content)] = memoryview(content)
        places[span] = None, start
    return places, constants


def _as_tensor(given: Any) -> torch.Tensor:
    if given is None:
        refuse("one of its tensors is empty")
    return given.detach() if isinstance(given, torch.Tensor) else torch.from_dlpack(given)


def _span(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def refuse(cause: str) -> NoReturn:
    raise WorkloadError(
        f"The function cannot be exported whole, since {cause}. Each of its kernels can be, as in "
        "fast.kernels[0].kernel.export(path)."
    )
