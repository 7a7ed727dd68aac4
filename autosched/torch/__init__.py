"""autosched in PyTorch: tuned functions, a backend for `torch.compile`, operators and programs."""

from autosched.torch.api import CompiledFunction, build, tune
from autosched.torch.compiling import backend
from autosched.torch.importing import to_relax
from autosched.torch.listing import FusedKernel, Listing, explain
from autosched.torch.operators import custom_op

__all__ = [
    "CompiledFunction",
    "FusedKernel",
    "Listing",
    "backend",
    "build",
    "custom_op",
    "explain",
    "to_relax",
    "tune",
]
