"""The operators that TVM's importer lacks, or gets wrong for some dtypes or arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from autosched.tir.symbolic import model_sizes
from autosched.torch import dropout, gradients, indexing, ordering, pointwise, products, reductions
from autosched.torch.guarded import GuardedImporter
from autosched.torch.nodes import is_symbolic

CONVERTERS = {
    name: converter
    for family in (pointwise, indexing, reductions, ordering, products, gradients, dropout)
    for name, converter in family.CONVERTERS.items()
}
_FOR_KNOWN_SIZES = frozenset({
    "as_strided", "constant_pad_nd", "copy", "empty", "empty_permuted", "full", "full_like",
    "index_put", "index_select", "pow", "scalar_tensor", "scatter", "squeeze", "var",
})  # fmt: skip
"""With an exported program's symbolic sizes, TVM's own converters of these serve."""


class Importer(GuardedImporter):
    def create_convert_map(self) -> dict[str, Callable[[fx.Node], Any]]:
        converters = super().create_convert_map()
        for name, each in CONVERTERS.items():
            ours, theirs = partial(each, self), converters.get(name)
            is_static = theirs is not None and name.partition(".")[0] in _FOR_KNOWN_SIZES
            converters[name] = partial(_by_sizes, ours, theirs) if is_static else ours
        return {name: partial(self._guarded, each) for name, each in converters.items()}


def _by_sizes(static: Any, symbolic: Any, node: fx.Node) -> Any:
    return (symbolic if not model_sizes() and is_symbolic(node) else static)(node)
