"""The hook for matrix instructions: the records that describe one, and the shipped families."""

from autosched.intrinsics.records import (
    AsyncCopy,
    Asynchrony,
    Described,
    Fragment,
    Intrinsic,
    MatrixLoad,
    Opaque,
    Operand,
    Setup,
)

__all__ = [
    "AsyncCopy",
    "Asynchrony",
    "Described",
    "Fragment",
    "Intrinsic",
    "MatrixLoad",
    "Opaque",
    "Operand",
    "Setup",
]
