"""Test inputs and the right answer for them. Nothing here is shared with rules or lowering."""

from autosched.reference.bounds import Bounds, Tolerance
from autosched.reference.cases import Case, Given, make_cases

__all__ = ["Bounds", "Case", "Given", "Tolerance", "make_cases"]
