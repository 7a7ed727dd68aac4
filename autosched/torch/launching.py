"""Launching a region's kernels from a table of their arguments, which a call only readdresses.

A view for each argument of each launch would take the host several times as long as the launches.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm_ffi

from autosched.hardware.cpu import usable_processors
from autosched.runtime import cuda
from autosched.runtime.kernel import Kernel
from autosched.runtime.prepared import PreparedKernel
from autosched.tir import dtypes
from autosched.tir.symbolic import Evaluator

_INTEGER, _DLTENSOR = 1, 7
"""TVM's tags for an argument."""
_CPU, _CUDA = 1, 2
"""DLPack's for a device."""
_WORD = 8
_ADDRESSES = "addresses"
"""Beside what each launch has packed, under its number: where all of that lies."""
_CALL = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p
)(("TVMFFIFunctionCall", tvm_ffi.LIB))

_loaded_on_gpus: set[Kernel] = set()
"""A kernel that is freed unloads its code, which a captured CUDA graph may still launch."""

Memories = Sequence[torch.Tensor]


class Operand(NamedTuple):
    """A dense part of one of a call's tensors. Its numbers may be `Size`s."""

    memory: int
    start: int
    """In bytes."""
    shape: tuple[int, ...]
    dtype: str


Arguments = Sequence[Operand | int]
"""Of one launch. Its numbers are `Size`s."""


class Launcher:
    def __init__(
        self, arguments: Sequence[Arguments], names: Sequence[str], device: torch.device
    ) -> None:
        """`names` are those of the symbolic sizes, in the order in which a call gives them."""
        self.arguments, self.device = arguments, device
        self.kernels: Sequence[Kernel] = ()
        self.after: dict[int, Callable[[Memories], None]] = {}
        """What is done once the launch of that number has been made."""
        used = ((x.start, *x.shape) if isinstance(x, Operand) else [x] for x in chain(*arguments))
        distinct = dict.fromkeys(chain(*used))
        self.places = {number: n for n, number in enumerate(distinct)}
        self.numbers = Evaluator(list(distinct), names)
        self._own: Any = None
        """Each thread's table, from the first call on."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": None}

    def __call__(self, memories: Memories, addresses: list[int], sizes: Any, packed: Any) -> None:
        """`packed` keeps what kernels have made of their constant arguments."""
        self._own = self._own or threading.local()
        table = getattr(self._own, "table", None)
        if table is None or table.process != os.getpid():
            table = self._own.table = _Table(self)
        table.fill(addresses, sizes)
        if table.run is None:
            self._run(table, memories, packed)
            return
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        with tvm_ffi.use_raw_stream(table.device, stream):
            table.run(table, memories, packed)

    def _run(self, table: "_Table", memories: Memories, packed: Any) -> None:
        after = self.after
        for n, call in enumerate(table.calls_with(packed)):
            # A kernel that refuses its arguments has done nothing, and Python then says why.
            if call is None or _CALL(*call):
                self._by_views(n, table.numbers, memories, packed)
            if n in after:
                after[n](memories)

    def _by_views(self, n: int, numbers: Sequence[int], memories: Memories, packed: Any) -> None:
        def argument(operand: Operand | int) -> Any:
            if not isinstance(operand, Operand):
                return numbers[self.places[operand]]
            start, *shape = (numbers[self.places[x]] for x in (operand.start, *operand.shape))
            memory = memories[operand.memory]
            flat = memory.as_strided([memory.numel()], [1])
            if flat.dtype == torch.uint8:  # It may be the scratch.
                flat = flat[start : start + prod(shape) * dtypes.size(operand.dtype)]
                flat = flat.view(getattr(torch, operand.dtype))
            return flat.view(shape)

        kernel, given = self.kernels[n], tuple(map(argument, self.arguments[n]))
        if isinstance(kernel, PreparedKernel):
            kernel._call_keeping(packed, given, n)
        else:
            kernel(*given)


class _Table:
    """One thread's arguments as TVM's C interface takes them, in one array of 64-bit words."""

    def __init__(self, launcher: Launcher) -> None:
        self.process, self._launcher = os.getpid(), launcher
        self.device = tvm_ffi.device(str(launcher.device))
        self.run = cuda.keeping_device(launcher._run) if launcher.device.type != "cpu" else None
        self.numbers: Sequence[int] = ()
        self._sizes: Any = None
        self._addresses: list[int] = []
        self._words: list[int] = [0, 0]
        """The first two are for a kernel's result."""
        self._inner: list[int] = []
        """The words that point to others."""
        self._counts: list[tuple[int, int]] = []
        """Each word that holds a number, and that number's place."""
        self._data: list[tuple[int, int, int]] = []
        """Each word that points into a memory, that memory, and the place of the start."""
        self._described: dict[Operand, int] = {}
        self._packed: dict[int, list[int]] = {}
        """For each launch that packs its constants, the words that point to what it has made."""
        spans = list(map(self._add_launch, range(len(launcher.arguments))))
        self._packed_words = np.array(list(chain(*self._packed.values())), "intp")
        self._array = np.array(self._words, "int64")
        base = self._array.ctypes.data
        self._array[self._inner] = base + self._array[self._inner] * _WORD
        self._count_words, self._count_places = np.array(self._counts, "intp").reshape(-1, 2).T
        self._data_words, self._memories, self._start_places = np.array(self._data, "intp").T
        self._entries = _native_entries(launcher.kernels)
        if self.run is not None:
            _loaded_on_gpus.update(launcher.kernels)
        self._calls = [
            entry and (entry.__chandle__(), base + first * _WORD, count, base)
            for entry, (first, count) in zip(self._entries, spans, strict=True)
        ]

    def fill(self, addresses: list[int], sizes: Any) -> None:
        """PyTorch's allocators often give the same memory as for the last call."""
        if sizes != self._sizes:
            self.numbers = self._launcher.numbers(sizes)
            numbers = np.array(self.numbers, "int64")
            self._array[self._count_words] = numbers[self._count_places]
            self._starts, self._sizes = numbers[self._start_places], sizes
        elif addresses == self._addresses:
            return
        self._array[self._data_words] = np.array(addresses, "int64")[self._memories] + self._starts
        self._addresses = addresses

    def calls_with(self, packed: Any) -> Sequence[Any]:
        """None for a launch that needs Python, as one does to pack its constants."""
        if not self._packed:
            return self._calls
        if (addresses := packed.get(_ADDRESSES)) is None:
            if not self._packed.keys() <= packed.keys():
                return [None if n in self._packed else x for n, x in enumerate(self._calls)]
            made = [each.data_ptr() for n in self._packed for each in packed[n].tensors]
            addresses = packed[_ADDRESSES] = np.array(made, "int64")
        self._array[self._packed_words] = addresses
        return self._calls

    def _add_launch(self, n: int) -> tuple[int, int]:
        """The first word of its arguments, and their number."""
        given, kernel = self._launcher.arguments[n], self._launcher.kernels[n]
        tensors = [(x, self._add_tensor(x) if isinstance(x, Operand) else None) for x in given]
        if isinstance(kernel, PreparedKernel):
            self._packed[n] = [
                self._describe(x.shape, x.dtype, self._words.append) for x in kernel._made
            ]
            tensors[kernel._given : kernel._given] = [(0, at) for at in self._packed[n]]
        first = len(self._words)
        for each, tensor in tensors:
            if tensor is None:
                self._words.append(_INTEGER)
                self._add_number(each)
            else:
                self._words.append(_DLTENSOR)
                self._add_pointer(tensor)
        return first, len(tensors)

    def _add_tensor(self, operand: Operand) -> int:
        if operand not in self._described:
            at = self._describe(operand.shape, operand.dtype, self._add_number)
            self._described[operand] = at
            self._data.append((at, operand.memory, self._launcher.places[operand.start]))
        return self._described[operand]

    def _describe(self, shape: Sequence[int], dtype: str, add: Callable[[int], None]) -> int:
        """The shape, and then a DLTensor without strides, whose first word is for its data."""
        extents, device, kind = len(self._words), self._launcher.device, tvm_ffi.dtype(dtype)
        for extent in shape:
            add(extent)
        at, code = len(self._words), kind.type_code | kind.bits << 8 | kind.lanes << 16
        where = _CPU if device.type == "cpu" else _CUDA | device.index << 32
        self._words += [0, where, len(shape) | code << 32]
        self._add_pointer(extents)
        self._words += [0, 0]
        return at

    def _add_pointer(self, word: int) -> None:
        self._inner.append(len(self._words))
        self._words.append(word)

    def _add_number(self, number: Any) -> None:
        self._counts.append((len(self._words), self._launcher.places[number]))
        self._words.append(0)


def _native_entries(kernels: Sequence[Any]) -> list[Any]:
    """LLVM compiles each kernel's host code as it loads, which takes a model seconds on one core.
    The first sets up what they share."""
    found = {kernel: _native_entry(kernel) for kernel in kernels[:1]}
    if others := list(dict.fromkeys(x for x in kernels if x not in found)):
        with ThreadPoolExecutor(usable_processors()) as pool:
            found.update(zip(others, pool.map(_native_entry, others), strict=True))
    return [found[kernel] for kernel in kernels]


def _native_entry(kernel: Any) -> Any:
    """None if there is Python around it."""
    if type(kernel) not in (Kernel, PreparedKernel):
        return None
    if kernel._entry is None:
        kernel._load()
    entry = getattr(kernel._entry, "__wrapped__", kernel._entry)
    return entry if isinstance(entry, tvm_ffi.Function) else None
