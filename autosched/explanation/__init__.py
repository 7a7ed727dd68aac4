"""Which rules and intrinsics apply to a function, and why the others do not."""

from autosched.explanation.explaining import explain
from autosched.explanation.findings import Explanation, StageExplanation

__all__ = ["Explanation", "StageExplanation", "explain"]
