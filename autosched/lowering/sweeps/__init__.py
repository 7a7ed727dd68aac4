"""Lowering a sweep, which is maps and reductions over rows, to the code of each thread."""

from autosched.lowering.sweeps.kernel import lower_sweep

__all__ = ["lower_sweep"]
