"""The calls that mean the same on every processor."""

from autosched.inspection.emulator.machine import Array, Warp
from autosched.inspection.emulator.models import Models


def _multiply_add(warp: Warp, a: Array, b: Array, c: Array) -> Array:
    return (a.astype("float64") * b + c).astype(c.dtype)


INSTRUCTIONS: Models = {
    r"llvm\.fmuladd|(?:llvm\.)?fma": _multiply_add,
    r"llvm\.prefetch|pthread_equal": lambda warp, *_: None,
}
