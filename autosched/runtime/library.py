"""Writing a binary as a shared library that TVM's runtime loads."""

import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from autosched.errors import ArgumentError, TargetError
from autosched.hardware import amd
from autosched.runtime.binary import Binary, calling_siblings, load_llvm, scratch_file, sized
from autosched.runtime.workspace import GIVE_BACK, TAKE, workspace_code

ENTRY = "main"
_LINKERS = ("cc", "gcc", "clang")


def write_library(binaries: list[Binary], path: str | os.PathLike[str]) -> None:
    """The first is the entry, and may call the others. Needs no device and no driver."""
    amd.check_runnable(binaries[0].hardware)
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes a path, not a {type(path).__name__}.")
    # A link is followed, as it would be by writing to it.
    destination, linker = Path(os.path.realpath(os.path.expanduser(path))), _linker()
    try:
        if destination.exists() and not destination.is_file():
            raise ArgumentError(f"Cannot write {path}: it exists, and is not a plain file.")
        # Beside it, so that it appears whole, and a process that has the old one loaded goes on.
        with tempfile.TemporaryDirectory(prefix=".export", dir=destination.parent) as folder:
            os.replace(_link(linker, _units(binaries), Path(folder)), destination)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}.") from error


def renamed(binary: Binary, entry: str) -> str:
    """Its host code with another entry."""
    return re.sub(rf"@__tvm_ffi_{binary.entry}\b", f"@__tvm_ffi_{entry}", binary.host_code)


def _units(binaries: list[Binary]) -> list[str]:
    """The LLVM IR of each object file."""
    first = binaries[0]
    others = {each.entry: each for each in (*binaries[1:], *(row for _, row in first.rows))}
    every = [first, *others.values()]
    pooled = first.hardware.is_gpu and any(each.workspace_bytes != 0 for each in every)
    siblings = [*others, *(TAKE, GIVE_BACK) * pooled]
    codes = [renamed(first, ENTRY), *(each.host_code for each in others.values())]
    units = [calling_siblings(x, [name for name in siblings if _calls(x, name)]) for x in codes]
    if cubins := [each.device_code for each in every if each.device_code]:
        units[0] += _imports(cubins)
    return units + [workspace_code(first.host_code)] * pooled


def _calls(code: str, name: str) -> bool:
    return f"@__tvm_func_handle_init.{name}(" in code


def _imports(modules: list[bytes]) -> str:
    """The constant from which TVM loads a library's imports. TVM would write it only from loaded
    modules, which need the driver. It is a tree, as compressed rows, and then each node."""
    count = len(modules)
    starts, children = [0, *[count] * (count + 1)], range(1, count + 1)
    tree = b"".join(struct.pack(f"<{len(x) + 1}Q", len(x), *x) for x in (starts, children))
    content = sized(tree + sized(b"_lib") + b"".join(sized(b"cuda") + sized(x) for x in modules))
    escaped = "\\" + content.hex("\\")
    return f'\n@__tvm_ffi__library_bin = constant [{len(content)} x i8] c"{escaped}", align 8\n'


def _linker() -> list[str]:
    if named := os.environ.get("CC", "").strip():
        if shutil.which((command := shlex.split(named))[0]) is None:
            raise TargetError(f"The linker that CC names, {command[0]}, is missing.")
        return command
    if (found := next(filter(shutil.which, _LINKERS), None)) is None:
        raise TargetError(
            f"Exporting needs a C compiler as its linker, and none of {', '.join(_LINKERS)} is on "
            "the PATH. Install one, or name it in CC."
        )
    return [found]


def _link(linker: list[str], units: list[str], folder: Path) -> Path:
    objects, library = [str(folder / f"{n}.o") for n in range(len(units))], folder / "kernel.so"
    for code, name in zip(units, objects, strict=True):
        Path(name).write_bytes(_object_code(code))
    # Every library has the same symbols, and must keep to its own.
    options = ["-shared", "-Wl,-Bsymbolic", "-o", str(library), *objects, "-lm"]
    done = subprocess.run([*linker, *options], capture_output=True, text=True, errors="replace")
    if done.returncode or not library.exists():
        said = " ".join(done.stderr.split())[:400].rstrip(".") or f"status {done.returncode}"
        raise TargetError(
            f"The linker {linker[0]} failed: {said}. For another kind of processor than this "
            "machine's, name a cross-compiler in CC."
        )
    return library


def _object_code(code: str) -> bytes:
    """Not written in place, since LLVM ends the process when a disk is full."""
    with scratch_file() as path:
        load_llvm(code).write_to_file(path, "o")
        return Path(path).read_bytes()
