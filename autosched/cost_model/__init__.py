"""Predicting which candidates are fastest."""

from autosched.cost_model.boosted import BoostedModel
from autosched.cost_model.prior import Prior
from autosched.cost_model.protocol import CostModel

__all__ = ["BoostedModel", "CostModel", "Prior"]
