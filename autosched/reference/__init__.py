"""Test inputs and the right answer for them. Nothing here is shared with rules or lowering."""

from autosched.reference.cases import Bounds, Case, make_cases

__all__ = ["Bounds", "Case", "make_cases"]
