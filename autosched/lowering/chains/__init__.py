"""Lowering a chain of two contractions to one kernel, with the parts that lower a single one."""

from autosched.lowering.chains.kernel import lower_chain

__all__ = ["lower_chain"]
