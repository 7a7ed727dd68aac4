"""The C compiler, which only exporting needs."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tvm_ffi import libinfo

from autosched.errors import TargetError

NATIVE = Path(__file__).with_name("native")
_COMPILERS = ("cc", "gcc", "clang")


def find_compiler() -> list[str]:
    if named := os.environ.get("CC", "").strip():
        program, *options = shlex.split(named)
        if (found := shutil.which(program)) is None:
            raise TargetError(f"The compiler that CC names, {program}, is missing.")
        return [os.path.abspath(found), *options]
    if (found := next(filter(None, map(shutil.which, _COMPILERS)), None)) is None:
        raise TargetError(
            f"Exporting needs a C compiler, and none of {', '.join(_COMPILERS)} is on the PATH. "
            "Install one, or name it in CC."
        )
    return [os.path.abspath(found)]


def include_options(for_gpu: bool) -> list[str]:
    folders = [NATIVE, libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    if for_gpu:
        from cuda import pathfinder

        folders.append(pathfinder.find_nvidia_header_directory("cudart"))
    return [f"-I{folder}" for folder in folders]


def link_library(
    compiler: Sequence[str], files: Sequence[str], folder: Path, for_gpu: bool
) -> Path:
    """From objects and C sources, which are named from the folder."""
    # Every library has the same symbols, and must keep to its own.
    options = ["-shared", "-fPIC", "-O2", "-pthread", "-fvisibility=hidden", "-Wl,-Bsymbolic"]
    command = [*compiler, *options, *include_options(for_gpu), "-o", "kernel.so", *files]
    done = subprocess.run(
        [*command, "-lm", "-ldl"], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if done.returncode or not (library := folder / "kernel.so").exists():
        said = " ".join(done.stderr.split())[:400].rstrip(".") or f"status {done.returncode}"
        raise TargetError(
            f"The compiler {os.path.basename(compiler[0])} failed: {said}. For another kind of "
            "processor than this machine's, name a cross-compiler in CC."
        )
    return library
