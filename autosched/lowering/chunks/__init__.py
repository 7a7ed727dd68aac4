"""Lowering a block's operations on tiles, whose state stays in registers between chunks."""

from autosched.lowering.chunks.kernel import lower_chunks

__all__ = ["lower_chunks"]
