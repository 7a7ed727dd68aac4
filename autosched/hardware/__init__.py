"""What a target has: cores, memory sizes and features."""

from autosched.hardware.description import Hardware
from autosched.hardware.targets import TargetLike, describe, describe_local

__all__ = ["Hardware", "TargetLike", "describe", "describe_local"]
