"""Choosing what to measure next."""

from autosched.search.evolution import Evolution

__all__ = ["Evolution"]
