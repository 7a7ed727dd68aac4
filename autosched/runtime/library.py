"""Writing binaries as a shared library that needs nothing of TVM but tvm_ffi."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autosched.errors import ArgumentError
from autosched.hardware import amd
from autosched.runtime.binary import Binary, load_llvm, scratch_file
from autosched.runtime.device_code import read_device_code
from autosched.runtime.extensions import extensions_of
from autosched.runtime.toolchain import NATIVE, find_compiler, link_library
from autosched.runtime.workspace import GIVE_BACK, TAKE

CONSTANTS = "autosched_constants"
"""The packed function that gives a unit the address of its constants on its device."""
_ON_A_GPU = {
    "__tvm_set_device": "autosched_set_device",
    "runtime.cuTensorMapEncodeTiled": "autosched_encode_tensor_map",
    **{name: f"__tvm_ffi_{name}" for name in (TAKE, GIVE_BACK)},
}
_SOURCES = {"cpu": ("processor.c", "threads.c", "memory.c"), "cuda": ("launch.c", "workspace.c")}


@dataclass(frozen=True, eq=False)
class Unit:
    """A binary, and those that its host code calls, by the names that it calls them."""

    binary: Binary
    callees: Mapping[str, "Unit"] = field(default_factory=dict)
    constants: bytes | bytearray = b""

    @classmethod
    def of(cls, binary: Binary, others: Iterable[Binary] = ()) -> "Unit":
        called = {each.entry: each for each in (*others, *(row for _, row in binary.rows))}
        return cls(binary, {name: cls.of(each) for name, each in called.items()})


def write_library(entries: Mapping[str, Unit], path: str | os.PathLike[str]) -> None:
    """Needs no device and no driver."""
    for unit in entries.values():
        amd.check_runnable(unit.binary.hardware)
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes a path, not a {type(path).__name__}.")
    # A link is followed, as it would be by writing to it.
    destination, compiler = Path(os.path.realpath(os.path.expanduser(path))), find_compiler()
    kinds = sorted({unit.binary.hardware.kind for unit in entries.values()})
    sources = [str(NATIVE / x) for x in ("calls.c", *(x for kind in kinds for x in _SOURCES[kind]))]
    try:
        if destination.exists() and not destination.is_file():
            raise ArgumentError(f"Cannot write {path}: it exists, and is not a plain file.")
        # Beside it, so that it appears whole, and a process that has the old one loaded goes on.
        with tempfile.TemporaryDirectory(prefix=".export", dir=destination.parent) as folder:
            files = [*_Writer(Path(folder)).write(entries), *sources]
            os.replace(link_library(compiler, files, Path(folder), "cuda" in kinds), destination)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}.") from error


def renamed(binary: Binary, entry: str) -> str:
    """Its host code with another entry."""
    return re.sub(rf"@__tvm_ffi_{binary.entry}\b", f"@__tvm_ffi_{entry}", binary.host_code)


class _Writer:
    """An object file for each unit, and a library.c that says what each of them calls."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lines = folder, ['#include "library.h"']
        self._symbols: dict[Unit, str] = {}

    def write(self, entries: Mapping[str, Unit]) -> list[str]:
        for name, unit in entries.items():
            self._add_entry(name, unit)
        (self._folder / "library.c").write_text("\n".join([*self._lines, ""]))
        return ["library.c", *(f"{symbol}.o" for symbol in self._symbols.values())]

    def _add_entry(self, name: str, unit: Unit) -> None:
        symbol, hardware = self._add_unit(unit), unit.binary.hardware
        if hardware.is_gpu:
            body = f"return autosched_enter_gpu({symbol}, arguments, count, result);"
        else:
            listed = _listed(_braced(f'"{x}"', *rest) for x, *rest in extensions_of(hardware))
            body = (
                f"static const Extension needed[] = {listed};\n"
                f'static Processor processor = {{"{hardware.name}", needed}};\n'
                "if (autosched_check_processor(&processor)) return -1;\n"
                f"return {symbol}(0, arguments, count, result);"
            )
        self._lines.append(f"EXPORTED PACKED(__tvm_ffi_{name}) {{\n{body}\n}}")

    def _add_unit(self, unit: Unit) -> str:
        if unit in self._symbols:
            return self._symbols[unit]
        symbol = self._symbols[unit] = f"autosched_unit{len(self._symbols)}"
        is_gpu = unit.binary.hardware.is_gpu
        callees = {name: (self._add_unit(each), "0") for name, each in unit.callees.items()}
        callees |= {name: (function, "0") for name, function in _ON_A_GPU.items() if is_gpu}
        if unit.binary.device_code:
            callees |= self._add_kernels(symbol, unit.binary)
        if unit.constants and is_gpu:
            data = self._add_device_data(f"{symbol}_constants", unit.constants)
            callees[CONSTANTS] = "autosched_device_constants", data
        elif unit.constants:
            data = self._add_bytes(f"{symbol}_constants", unit.constants)
            callees[CONSTANTS] = "autosched_host_constants", data
        listed = _listed(_braced(f'"{name}"', *rest) for name, rest in callees.items())
        self._lines += [
            f"PACKED({symbol});",
            f"const Callee* {symbol}_callees = (Callee[]){listed};",
        ]
        (self._folder / f"{symbol}.o").write_bytes(_object_code(_as_unit(unit.binary, symbol)))
        return symbol

    def _add_kernels(self, symbol: str, binary: Binary) -> dict[str, tuple[str, str]]:
        cubin, kernels = read_device_code(binary.device_code)
        data, callees = self._add_device_data(f"{symbol}_cubin", cubin, binary.hardware.arch), {}
        for number, (name, letters, *switches) in enumerate(kernels):
            fields = _braced(data, f'"{name}"', f'"{letters}"', *map(int, switches))
            self._lines.append(f"static GpuKernel {symbol}_kernel{number} = {fields};")
            callees[name] = "autosched_launch", f"&{symbol}_kernel{number}"
        return callees

    def _add_device_data(self, name: str, content: bytes | bytearray, arch: str = "") -> str:
        fields = _braced(self._add_bytes(name, content), len(content), f'"{arch}"')
        self._lines.append(f"static DeviceData {name}_data = {fields};")
        return f"&{name}_data"

    def _add_bytes(self, name: str, content: bytes | bytearray) -> str:
        (self._folder / name).write_bytes(content)
        steps = (
            ".pushsection .rodata",
            ".balign 256",
            f'{name}: .incbin \\"{name}\\"',
            ".popsection",
        )
        assembly = "\\n".join(steps)
        self._lines += [f'__asm__("{assembly}");', f"extern unsigned char {name}[];"]
        return name


def _braced(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _listed(rows: Iterable[str]) -> str:
    return _braced(*rows, "{0}")


def _as_unit(binary: Binary, symbol: str) -> str:
    """TVM would look its callees up among the imports of the module that loaded it."""
    code = re.sub(rf"@__tvm_ffi_{binary.entry}\b", f"@{symbol}", binary.host_code)
    own = {
        "@__tvm_ffi__library_ctx": f"@{symbol}_callees",
        "@__TVMFFIEnvModLookupFromImports": "@autosched_look_up",
    }
    for old, new in own.items():
        code = re.sub(rf"(?m)^{old} = .*", f"{old} = external global ptr", code).replace(old, new)
    return code


def _object_code(code: str) -> bytes:
    """Not written in place, since LLVM ends the process when a disk is full."""
    with scratch_file() as path:
        load_llvm(code).write_to_file(path, "o")
        return Path(path).read_bytes()
