"""autosched in PyTorch: custom operators, a backend for `torch.compile`, and exported programs."""

from autosched.torch.compiling import backend
from autosched.torch.importing import to_relax
from autosched.torch.operators import custom_op

__all__ = ["backend", "custom_op", "to_relax"]
