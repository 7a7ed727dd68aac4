"""Scatters and sorts. Each becomes several kernels, with workspace between them."""

from autosched.lowering.indexed.expanding import is_expanded, with_indexed_expanded

__all__ = ["is_expanded", "with_indexed_expanded"]
