"""Lowering a program of tile operations to the code of each thread."""

from autosched.lowering.tiles.kernel import lower_tiles
from autosched.lowering.tiles.program import is_tile_program

__all__ = ["is_tile_program", "lower_tiles"]
