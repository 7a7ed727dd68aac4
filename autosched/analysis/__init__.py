"""What a function computes: its stages, their axes, and the contractions among them."""

from autosched.analysis.contraction import Contraction, Factor
from autosched.analysis.function import FunctionLike, accept
from autosched.analysis.program import Program
from autosched.analysis.stage import Axis, Stage

__all__ = ["Axis", "Contraction", "Factor", "FunctionLike", "Program", "Stage", "accept"]
