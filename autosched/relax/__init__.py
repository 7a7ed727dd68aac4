"""Tuning the kernels of a Relax model, and building it with them."""

from autosched.relax.api import ApplyLog, extract, tune
from autosched.relax.kernels import ModelKernel

__all__ = ["ApplyLog", "ModelKernel", "extract", "tune"]
