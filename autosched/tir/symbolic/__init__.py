"""Extents that are known only at run time, and the sizes for which a kernel is right."""

from autosched.tir.symbolic.coverage import Coverage
from autosched.tir.symbolic.domain import (
    LARGEST,
    Domain,
    active,
    as_expr,
    is_symbolic,
    most,
    require,
    sampled,
)
from autosched.tir.symbolic.indices import Indices
from autosched.tir.symbolic.model import (
    ModelDomain,
    ModelSize,
    guessing,
    model_sizes,
    read_outer,
    spell_outer,
    suspended,
)
from autosched.tir.symbolic.size import (
    Evaluator,
    Size,
    divisor,
    evaluate,
    exact_quotient,
    read_size,
)

__all__ = [
    "LARGEST",
    "Coverage",
    "Domain",
    "Evaluator",
    "Indices",
    "ModelDomain",
    "ModelSize",
    "Size",
    "active",
    "as_expr",
    "divisor",
    "evaluate",
    "exact_quotient",
    "guessing",
    "is_symbolic",
    "model_sizes",
    "most",
    "read_outer",
    "read_size",
    "require",
    "sampled",
    "spell_outer",
    "suspended",
]
