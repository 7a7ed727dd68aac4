"""Compiled kernels on disk. Whatever is wrong with the cache costs a compile and nothing more."""

import hashlib
import json
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import tvm

from autosched import versions
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.cuda.nvrtc import require_compiler
from autosched.lowering.digest import Indescribable, digest

Made = TypeVar("Made")

VARIABLE = "AUTOSCHED_CACHE"
MAX_BYTES = 1 << 30
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")
"""An entry, or one that is being written. Other files in the folder are left alone."""
_PACKAGES = (
    "apache-tvm", "apache-tvm-ffi", "ml-dtypes", "numpy",
    "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime",
)  # fmt: skip
# Read on import, so that it is the code which runs even if the files are edited later.
_SOURCE = digest(
    [path.read_bytes() for path in sorted(Path(versions.__file__).parent.rglob("*.py"))]
)


def cached(key_parts: Sequence[Any], make: Callable[[], Made]) -> Made:
    """What `make` gave when it last had these parts: a function, steps, hardware and so on."""
    if (path := _path_of(key_parts)) is None:
        return make()
    with suppress(Exception):
        return _load(path)
    made = make()
    with suppress(OSError):
        _store(path, pickle.dumps(made))
    return made


def from_cache(key_parts: Sequence[Any]) -> Any:
    """What `to_cache` was given with these parts, or None."""
    with suppress(Exception):
        return (path := _path_of(key_parts)) and _load(path)
    return None


def to_cache(key_parts: Sequence[Any], made: Any) -> None:
    if path := _path_of(key_parts):
        with suppress(OSError, pickle.PicklingError, AttributeError):  # The last, for a closure.
            _store(path, pickle.dumps(made))


def _path_of(key_parts: Sequence[Any]) -> Path | None:
    folder = cache_folder()
    with suppress(Indescribable):
        return folder and folder / f"{digest([_tools(key_parts), *key_parts])}.kernel"
    return None


def intrinsics_in(steps: Any, known: Mapping[str, Intrinsic]) -> list[Intrinsic]:
    """Those that the steps name, for a key."""
    text = json.dumps(steps)
    return [known[name] for name in sorted(known) if json.dumps(name) in text]


def cache_folder() -> Path | None:
    setting = os.environ.get(VARIABLE, "")
    if setting.lower() in ("0", "off"):
        return None
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = os.path.join(base if os.path.isabs(base) else "~/.cache", "autosched")
    folder = os.path.expanduser(setting or default)
    return None if folder.startswith("~") else Path(folder)


def _tools(key_parts: Sequence[Any]) -> list[Any]:
    for_nvidia = any(isinstance(part, Hardware) and part.kind == "cuda" for part in key_parts)
    nvrtc = require_compiler()[0].nvrtcVersion()[1:] if for_nvidia else None
    context = tvm.transform.PassContext.current()
    passes = context.opt_level, str(context.disabled_pass), str(context.config)
    return [_SOURCE, sys.version, tvm.__version__, _installed(), nvrtc, passes]


@cache
def _installed() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        # An entry is machine code, so another user's is not run.
        is_mine = os.fstat(file.fileno()).st_uid == os.geteuid()
        seal, content = file.read(32), file.read()
    if not is_mine or seal != _seal(path, content):
        raise ValueError(f"{path} cannot be trusted")
    with suppress(OSError):
        path.touch()
    return pickle.loads(content)


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _make_room(path.parent, len(content))
    descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_seal(path, content) + content)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _make_room(folder: Path, needed: int) -> None:
    """The least recently used go first."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(OSError):
            if _OURS.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        if (needed := needed + size) > MAX_BYTES:
            with suppress(OSError):
                os.unlink(path)
