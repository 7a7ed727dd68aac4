"""autosched in PyTorch: custom operators, a backend for `torch.compile`, and exported programs."""

from autosched.torch.backend import backend
from autosched.torch.importing import to_relax

__all__ = ["backend", "to_relax"]
