"""TVM tensors over memory that something else owns."""

import ctypes
from collections.abc import Sequence
from typing import Any

import tvm_ffi


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
_descriptions: list[_ManagedTensor] = []
"""TVM reads them for as long as their tensors live."""


def byte_offset(tensor: Any) -> int:
    capsule = tensor.__dlpack__()
    return int(_ManagedTensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME)).byte_offset)


def view_at(address: int, shape: Sequence[int], dtype: str, device: tvm_ffi.Device) -> Any:
    """TVM's own views keep an offset, which a compiled function refuses."""
    kind, extents = tvm_ffi.dtype(dtype), (ctypes.c_int64 * len(shape))(*shape)
    place = address, device.dlpack_device_type(), device.index
    described = _ManagedTensor(*place, len(shape), kind.type_code, kind.bits, 1, extents)
    _descriptions.append(described)
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(described), _CAPSULE_NAME, None))
