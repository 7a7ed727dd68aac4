"""A hash of a value that is the same in every process, and changes if its behaviour can.

A plug-in's record holds functions, so those count by their code and by whatever they refer to.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import tvm
import tvm_ffi

_VERSIONED = {"autosched", "numpy", "ml_dtypes", "tvm", "tvm_ffi", *sys.stdlib_module_names}
"""Packages whose code is known by its name, since a key holds their versions."""


class Indescribable(Exception):
    """There is no telling whether the value has changed."""


def digest(value: Any) -> str:
    try:
        return hashlib.sha256(_Describer().describe(value).encode()).hexdigest()
    except (RecursionError, RuntimeError, TypeError, ValueError) as error:
        raise Indescribable from error


class _Describer:
    def __init__(self) -> None:
        self._code_seen: dict[Any, int] = {}

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | bytes | range | slice | Enum):
            return repr(value)
        if isinstance(value, set | frozenset):
            return f"set({sorted(map(self.describe, value))})"
        parts = ",".join(map(self.describe, self._parts(value)))
        return hashlib.sha256(f"{type(value).__name__}({parts})".encode()).hexdigest()

    def _parts(self, value: Any) -> Any:
        if isinstance(value, tvm_ffi.Object):
            return [tvm.ir.save_json(value)]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, value.tobytes()
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, FunctionType | type):
            if value in self._code_seen:
                return [self._code_seen[value]]
            self._code_seen[value] = len(self._code_seen)
            return _of_class(value) if isinstance(value, type) else _of_function(value)
        if isinstance(value, ModuleType):
            if not _is_versioned(value.__name__):
                raise Indescribable
            return [value.__name__]
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if callable(value) and hasattr(value, "__name__") and _is_versioned(type(value).__module__):
            owner = getattr(value, "__self__", None)
            return value.__name__, owner
        if is_dataclass(value):
            return type(value), *(getattr(value, each.name) for each in fields(value))
        if not _is_versioned(type(value).__module__):
            return type(value), vars(value)
        raise Indescribable


def _of_function(function: FunctionType) -> Iterator[Any]:
    # What a decorator wraps is in the closure, though the wrapper bears its name.
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield function.__defaults__, function.__kwdefaults__, function.__code__
    if _is_versioned(module := function.__globals__.get("__name__", "")):
        yield module, function.__qualname__
        return
    used = [each for code in _codes(function.__code__) for each in dis.get_instructions(code)]
    imported = (each.argval for each in used if each.opname == "IMPORT_NAME")
    loaded = dict.fromkeys(each.argval for each in used if each.opname == "LOAD_GLOBAL")
    if not all(map(_is_versioned, imported)) or "open" in loaded:
        raise Indescribable
    yield from (function.__globals__.get(name) for name in loaded)


def _of_class(kind: type) -> Iterator[Any]:
    yield kind.__module__, kind.__qualname__
    if not _is_versioned(kind.__module__):
        yield kind.__bases__
        yield {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc")) or name in ("__call__", "__getitem__")
        }


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_versioned(module: str) -> bool:
    return module.partition(".")[0] in _VERSIONED
