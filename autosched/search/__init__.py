"""Choosing what to measure next."""

from autosched.search.allotment import Curve
from autosched.search.evolution import Evolution, Hint
from autosched.search.parts import PartSearch

__all__ = ["Curve", "Evolution", "Hint", "PartSearch"]
