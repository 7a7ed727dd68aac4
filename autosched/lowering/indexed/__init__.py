"""Scatters and sorts. Each becomes several kernels, with workspace between them."""

from autosched.lowering.indexed.expanding import is_written, with_indexed_written

__all__ = ["is_written", "with_indexed_written"]
