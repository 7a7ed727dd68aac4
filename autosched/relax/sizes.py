"""The sizes that a model's kernels are tuned for, and those that a Relax function has."""

from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import TypeVar

import tvm
from tvm import relax, tirx
from tvm.ir import Var

from autosched.analysis.sizes import named_shapes, sizes_of
from autosched.building.shapes import Hint, ShapesLike, read_hints
from autosched.tir import ir, symbolic
from autosched.tir.symbolic import ModelDomain, ModelSize, evaluate

Made = TypeVar("Made")

_LONG, _ROOM = 4096, 4
"""Without a bound, a size is expected to grow up to the first, or by the second's factor."""
_LARGE, _LARGE_ON_A_GPU, _LARGEST = 1 << 22, 1 << 26, 1 << 29
"""Elements of an argument that varies."""
_UNSEEN = ModelSize(None, 1, None, 32)
"""Its sample decides what fuses, so `tune` and `ApplyLog` agree whatever ranges they are given."""


def shapes_for(
    func: tirx.PrimFunc, sizes: Mapping[str, ModelSize], hints: Mapping[str, Hint], is_gpu: bool
) -> dict[str, tuple[int, int] | list[int]]:
    """Each of a kernel's sizes goes up to its bound, or as far as its arguments stay modest."""
    shapes, own = named_shapes(func), {name: sizes.get(name, _UNSEEN) for name in sizes_of(func)}
    counts = [prod(shapes[param]) for param in func.params if param in shapes]

    def largest(at: Mapping[str, int]) -> int:
        return max((evaluate(x, at) for x in counts if symbolic.is_symbolic(x)), default=1)

    most = {name: hints[name].most if name in hints else each.sample for name, each in own.items()}
    budget = min(max(_LARGE_ON_A_GPU if is_gpu else _LARGE, _ROOM * largest(most)), _LARGEST)
    for _ in range(_LARGEST.bit_length()):
        for name, each in ((name, each) for name, each in own.items() if name not in hints):
            end = each.most or max(_LONG, _ROOM * each.sample)
            grown = most | {name: min(end, 1 << most[name].bit_length())}
            most = grown if largest(grown) <= (_LARGEST if each.most else budget) else most
    given = {name: list(x.likely) or (x.least, x.most) for name, x in hints.items()}
    return {name: given.get(name, (each.least, most[name])) for name, each in own.items()}


def read_model_shapes(mod: tvm.IRModule, shapes: ShapesLike) -> dict[str, Hint]:
    """A size that is not among them has the bounds of its function's attributes, if any."""
    functions = [each for each in mod.functions.values() if isinstance(each, relax.Function)]
    names = list(dict.fromkeys(var.name for each in functions for var in _variables(each)))
    hints: dict[str, Hint] = {}
    for attrs in (each.attrs or {} for each in functions):
        for name, most in attrs.get("tir_var_upper_bound", {}).items():
            least = attrs.get("tir_var_lower_bound", {}).get(name, 1)
            hints |= {str(name): Hint(max(1, int(least)), int(most))} if int(most) > 0 else {}
    return hints | read_hints(names, shapes, "module")


def domain_of(func: relax.Function) -> ModelDomain:
    found = _variables(func)
    counts = Counter(var.name for var in found)
    return ModelDomain({x.name: _UNSEEN._replace(outer=x) for x in found if counts[x.name] == 1})


def _variables(func: relax.Function) -> list[Var]:
    """Those that are whole dimensions of its tensors."""
    kinds = (each.ty for each in ir.find(func, Var) if isinstance(each.ty, relax.TensorType))
    extents = (
        x for kind in kinds if isinstance(kind.shape, relax.ShapeExpr) for x in kind.shape.values
    )
    return list(dict.fromkeys(x for x in extents if isinstance(x, Var)))


def for_every_size(make: Callable[[], Made]) -> Made | None:
    """None if what it makes would hold only for some, as nothing checks a built model's sizes."""
    if (domain := symbolic.active()) is None:
        return make()
    with symbolic.guessing():
        try:
            made = make()
        except (TypeError, ValueError, LookupError, RuntimeError):  # It needs a number.
            return None
        return None if domain.is_narrowed() else made
