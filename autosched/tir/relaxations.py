"""The promises of a kernel that a user may waive."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from autosched.errors import ArgumentError


class Relaxations(NamedTuple):
    """Those that a call allows, or that a schedule needs. The fields are named as in a log."""

    approximate: bool = False
    """`tf32=True`: float32 factors may be rounded to 10 bits."""
    nondeterministic: bool = False
    """`deterministic=False`: floats may be added by atomics, in another order on every run."""

    @classmethod
    def of_options(cls, tf32: object, deterministic: object) -> "Relaxations":
        if deterministic not in (True, False):
            raise ArgumentError(f"deterministic must be True or False, not {deterministic!r}.")
        return cls(bool(tf32), not deterministic)

    @classmethod
    def union(cls, several: Iterable["Relaxations"]) -> "Relaxations":
        return cls(*map(any, zip(*several, strict=True)))

    @classmethod
    def combinations(cls) -> Iterator["Relaxations"]:
        return map(cls._make, product((False, True), repeat=len(cls._fields)))

    def covers(self, needed: "Relaxations") -> bool:
        return all(mine or not theirs for mine, theirs in zip(self, needed, strict=True))

    def __str__(self) -> str:
        named = zip(("tf32", "deterministic=False"), self, strict=True)
        return " and ".join(name for name, is_on in named if is_on)


STRICT = Relaxations()
RELAXED = Relaxations(approximate=True, nondeterministic=True)
