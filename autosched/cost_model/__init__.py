"""Predicting which candidates are fastest."""

from autosched.cost_model.boosted import BoostedRanker
from autosched.cost_model.protocol import CostModel

__all__ = ["BoostedRanker", "CostModel"]
