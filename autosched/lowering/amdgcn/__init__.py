"""From a lowered kernel to AMD's assembly, through LLVM alone."""

from autosched.lowering.amdgcn.assembly import compile_amdgcn

__all__ = ["compile_amdgcn"]
