"""`export`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from autosched.errors import ArgumentError
from autosched.runtime.library import write_library


def export(kernels: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write one shared library that has a packed function of each name.

    Each is a `Kernel`, or a function from `autosched.torch.tune` or `autosched.torch.build`.
    """
    if not (isinstance(kernels, Mapping) and kernels):
        raise ArgumentError('export takes kernels by name, as in {"matmul": kernel}.')
    for name, kernel in kernels.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
            raise ArgumentError(
                f"A name must be a letter, and then letters, digits or _: {name!r}."
            )
        if not hasattr(kernel, "_unit"):
            raise ArgumentError(
                f"{name} must be a Kernel, or a function from autosched.torch.tune, not a "
                f"{type(kernel).__name__}."
            )
    write_library({name: kernel._unit() for name, kernel in kernels.items()}, path)
