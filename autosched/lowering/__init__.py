"""From a scheduled function to machine code."""

from autosched.lowering.binary import compile_function

__all__ = ["compile_function"]
