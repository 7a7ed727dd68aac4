"""The sizes of a whole model, while it is divided into kernels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from autosched.tir.symbolic.domain import LARGEST, Domain
from autosched.tir.symbolic.size import DOMAIN, evaluate, read_size


class ModelSize(NamedTuple):
    outer: Var
    """As Relax has it, in 64 bits."""
    least: int
    most: int | None
    sample: int


class ModelDomain(Domain):
    """Its variables bear the sizes' names, and become those of the kernels' functions."""

    def __init__(self, sizes: Mapping[str, ModelSize]) -> None:
        ranges = {n: range(x.least, min(x.most or LARGEST, LARGEST) + 1) for n, x in sizes.items()}
        super().__init__(ranges, {name: each.sample for name, each in sizes.items()})
        self.sizes = dict(sizes)
        self.variables = {name: Var(name, "int32") for name in self.variables}
        self.known = {var: self.size(name) for name, var in self.variables.items()}
        self._outer = {each.outer: self.size(name) for name, each in sizes.items()}


@contextmanager
def suspended() -> Iterator[None]:
    """For work on a function that has numbers, or sizes of its own."""
    token = DOMAIN.set(None)
    try:
        yield
    finally:
        DOMAIN.reset(token)


@contextmanager
def guessing() -> Iterator[None]:
    """For choices that are right either way: tests are decided at the sample, and forgotten."""
    domain = DOMAIN.get()
    before = dict(domain._conditions) if domain else {}
    try:
        yield
    finally:
        if domain:
            domain._conditions = before


def model_sizes() -> dict[str, ModelSize]:
    return domain.sizes if isinstance(domain := DOMAIN.get(), ModelDomain) else {}


def read_outer(expr: Any) -> Any:
    """One of Relax's integers as a number or a `Size`; None if it is neither."""
    if isinstance(expr, tirx.IntImm):
        return expr.value
    return (
        read_size(expr, domain._outer) if isinstance(domain := DOMAIN.get(), ModelDomain) else None
    )


def spell_outer(size: Any) -> Any:
    """The inverse. A number stays one."""
    return evaluate(size, {name: each.outer for name, each in model_sizes().items()})
