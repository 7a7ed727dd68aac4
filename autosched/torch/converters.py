"""The operators that TVM's importer lacks, or gets wrong for some dtypes or arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from autosched.torch import indexing, pointwise, products, reductions
from autosched.torch.guarded import GuardedImporter

CONVERTERS = (
    pointwise.CONVERTERS | indexing.CONVERTERS | reductions.CONVERTERS | products.CONVERTERS
)


class Importer(GuardedImporter):
    def create_convert_map(self) -> dict[str, Callable[[fx.Node], Any]]:
        converters = super().create_convert_map()
        converters |= {name: partial(each, self) for name, each in CONVERTERS.items()}
        return {name: partial(self._guarded, each) for name, each in converters.items()}
