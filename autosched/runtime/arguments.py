"""Viewing a user's arrays as TVM tensors, and saying what is wrong with them."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import tvm
import tvm_ffi

from autosched.errors import ArgumentError, summary
from autosched.runtime.binary import ALIGNMENT, Binary, Parameter
from autosched.runtime.views import byte_offset
from autosched.tir import dtypes
from autosched.tir.symbolic import Size, evaluate, is_symbolic


def as_argument(given: Any, parameter: Parameter) -> Any:
    return as_number(given, parameter) if parameter.is_scalar else as_tensor(given, parameter)


def as_number(given: Any, parameter: Parameter) -> int | float:
    """Rounded to the parameter's dtype, in a form that TVM can pass."""
    number = given.item() if isinstance(given, np.generic) else given
    is_float, (low, high) = dtypes.is_float(parameter.dtype), dtypes.limits(parameter.dtype)
    if not isinstance(number, Real if is_float else Integral):
        raise ArgumentError(
            f"Argument {parameter.name} must be a {'' if is_float else 'whole '}number "
            f"({parameter.dtype}), but it is a {type(given).__name__}."
        )
    if is_float:
        return float(dtypes.as_numpy(parameter.dtype).type(number))
    whole = int(cast(int, number))
    if not low <= whole <= high:
        raise ArgumentError(
            f"Argument {parameter.name} is {whole}, which {parameter.dtype} cannot hold."
        )
    return whole - 2**64 if whole >= 2**63 else whole


def as_tensor(array: Any, parameter: Parameter) -> Any:
    """A view, never a copy."""
    if is_from(array, "torch", "Tensor") and array.is_neg():  # DLPack cannot say so.
        raise ArgumentError(
            f"Argument {parameter.name} has PyTorch's negative bit set, so its memory holds other "
            "values than it does. Pass its resolve_neg()."
        )
    if isinstance(array, np.ndarray):
        if parameter.written and not array.flags.writeable:
            raise ArgumentError(f"Argument {parameter.name} is an output, but it is read-only.")
        if array.dtype.isbuiltin != 1 and array.dtype == dtypes.as_numpy(parameter.dtype):
            return _from_small_floats(array, parameter)
    try:
        if isinstance(array, np.ndarray):
            return _from_versioned(array)
        if is_from(array, "cupy", "ndarray"):
            # The kernel runs on CuPy's own stream, so CuPy need not synchronise.
            return tvm_ffi.from_dlpack(array.__dlpack__(stream=-1))
        if is_from(array, "torch", "Tensor"):
            array = array.detach()
        return array if isinstance(array, tvm_ffi.Tensor) else _from_dlpack(array, parameter)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        held = f" of {array.dtype}" if hasattr(array, "dtype") else ""
        raise ArgumentError(
            f"Argument {parameter.name} must be a tensor of {parameter.dtype}, but it is a "
            f"{type(array).__name__}{held} that cannot be used as one: {summary(error)}"
        ) from error


def current_stream(arrays: Sequence[Any], device: Any) -> int:
    """The stream on which the arrays' library would run its own next operation."""
    for array in arrays:
        if is_from(array, "torch", "Tensor"):
            return int(sys.modules["torch"].cuda.current_stream(device.index).cuda_stream)
        if is_from(array, "cupy", "ndarray"):
            return int(sys.modules["cupy"].cuda.get_current_stream(device.index).ptr)
    return tvm_ffi.get_raw_stream(device) or 0


def check_count(parameters: Sequence[Parameter], arrays: Sequence[Any]) -> None:
    if len(arrays) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise ArgumentError(
            f"The kernel takes {len(parameters)} arguments ({names}), outputs included, "
            f"but got {len(arrays)}."
        )


def diagnose(binary: Binary, arrays: Sequence[Any]) -> None:
    """Raise for the first argument that the kernel cannot take."""
    check_count(binary.parameters, arrays)
    given = list(map(as_argument, arrays, binary.parameters))
    viewed = list(zip(binary.parameters, given, strict=True))
    sizes, sources = _read_sizes(viewed)
    tensors = [(parameter, tensor) for parameter, tensor in viewed if not parameter.is_scalar]
    for parameter, tensor in tensors:
        if len(tensor.shape) != len(parameter.shape) and is_symbolic(*parameter.shape):
            raise ArgumentError(f"Argument {parameter.name} {_other_shape(parameter, tensor)}.")
    for n, (parameter, tensor) in enumerate(tensors):
        expected = replace(parameter, shape=tuple(evaluate(x, sizes) for x in parameter.shape))
        if expected != parameter and tuple(tensor.shape) != expected.shape:
            known = ", ".join(f"{name} = {sizes[name]} (from {sources[name]})" for name in sizes)
            problem = f"{_other_shape(parameter, tensor)}, which is {expected.shape} for {known}."
        else:
            problem = _problem(expected, tensor, binary.hardware.kind, tensors[0][1].device) or ""
        if problem:
            raise ArgumentError(f"Argument {parameter.name} {problem}") from None
        tensors[n] = expected, tensor
    if not binary.serves(sizes):
        served = (binary.rows[-1][1] if binary.rows else binary).coverage
        raise ArgumentError(f"The sizes are {sizes}, but this kernel serves {served}.") from None
    spans = [
        (parameter, tensor.data_ptr(), tensor.data_ptr() + parameter.bytes)
        for parameter, tensor in tensors
        if parameter.bytes
    ]
    for (one, start, end), (other, other_start, other_end) in combinations(spans, 2):
        if (one.written or other.written) and max(start, other_start) < min(end, other_end):
            raise ArgumentError(
                f"Arguments {one.name} and {other.name} overlap in memory, and one of them is "
                "written. Give the output memory of its own."
            ) from None


def _read_sizes(viewed: list[tuple[Parameter, Any]]) -> tuple[dict[str, int], dict[str, str]]:
    """Each size, and the first argument that tells it."""
    sizes = {parameter.name: int(given) for parameter, given in viewed if parameter.is_size}
    sources = dict.fromkeys(sizes, "its own argument")
    for parameter, tensor in viewed:
        for extent, value in zip(parameter.shape, getattr(tensor, "shape", ()), strict=False):
            if extent == Size.named(name := str(extent)) and name not in sizes:
                sizes[name], sources[name] = int(value), parameter.name
    return sizes, sources


def _other_shape(parameter: Parameter, tensor: Any) -> str:
    return f"has shape {tuple(tensor.shape)}, but this kernel was built for {parameter.shape}"


def _problem(parameter: Parameter, tensor: Any, kind: str, first_device: Any) -> str | None:
    device = tensor.device
    if device.type != kind:
        return f"is on device {device.type}, but this kernel runs on {kind}."
    if device != first_device:
        return f"is on device {device}, but the first argument is on {first_device}."
    if str(tensor.dtype) != parameter.dtype:
        return f"has dtype {tensor.dtype}, but this kernel was built for {parameter.dtype}."
    if tuple(tensor.shape) != parameter.shape:
        return f"{_other_shape(parameter, tensor)}."
    if parameter.bytes and not tensor.is_contiguous():
        return f"has strides {tuple(tensor.strides)}, but must be contiguous. Pass a copy of it."
    if parameter.bytes and tensor.data_ptr() % ALIGNMENT:
        return f"has the wrong alignment: it must be aligned to {ALIGNMENT} bytes. Pass a copy."
    if offset := byte_offset(tensor):
        return f"has a DLPack byte_offset of {offset}, which must be 0. Add it to the pointer."
    return None


def is_from(array: Any, library: str, kind: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(array, getattr(module, kind))


def _from_dlpack(array: Any, parameter: Parameter) -> Any:
    try:
        return tvm_ffi.from_dlpack(array)
    except BufferError:  # The older protocol, which TVM asks for, has no read-only arrays.
        if parameter.written:
            raise
        return _from_versioned(array)


def _from_versioned(array: Any) -> Any:
    """Only DLPack 1.0 can carry a read-only array."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def _from_small_floats(array: Any, parameter: Parameter) -> Any:
    """NumPy cannot export bfloat16 or float8, so their bits go across as integers."""
    if not array.size:
        return tvm.runtime.empty(array.shape, parameter.dtype)
    bits = _from_versioned(array.view(f"uint{8 * array.itemsize}"))
    if not bits.is_contiguous():
        raise ArgumentError(f"Argument {parameter.name} has strides, but must be contiguous.")
    retype = tvm.get_global_func("runtime.TVMTensorCreateView")
    return retype(bits, tvm_ffi.Shape(array.shape), tvm_ffi.dtype(parameter.dtype), 0)
