"""Lane and memory layouts as values."""

from autosched.layout.banks import bank_conflicts, fewest_conflicts
from autosched.layout.lanes import Coord, Layout, Run
from autosched.layout.memory import Swizzle, TileMemory
from autosched.layout.spread import Spread

__all__ = [
    "Coord",
    "Layout",
    "Run",
    "Spread",
    "Swizzle",
    "TileMemory",
    "bank_conflicts",
    "fewest_conflicts",
]
