"""The hook for matrix instructions: the records that describe one, and the shipped families."""

from autosched.intrinsics.records import (
    AsyncCopy,
    Asynchrony,
    BlockScales,
    Described,
    Fragment,
    Intrinsic,
    MatrixLoad,
    Opaque,
    Operand,
    Setup,
)
from autosched.intrinsics.roles import BulkCopy, Roles, Window
from autosched.intrinsics.tensor_memory import TensorMemory

__all__ = [
    "AsyncCopy",
    "Asynchrony",
    "BlockScales",
    "BulkCopy",
    "Described",
    "Fragment",
    "Intrinsic",
    "MatrixLoad",
    "Opaque",
    "Operand",
    "Roles",
    "Setup",
    "TensorMemory",
    "Window",
]
