"""The order in which a CPU's microkernel reads an operand."""

from dataclasses import dataclass
from math import gcd, prod
from typing import Any

LONGEST_TURNED = 16
LONGEST_STRIDE = 4
"""Elements that lie further apart are loaded one by one, not shuffled out of whole vectors."""
SHORTEST_RUN, LONGEST_RUN = 12, 256
"""Elements of an operand that are broadcast through one address, from where they lie."""


@dataclass(frozen=True)
class Panels:
    """An operand cut into strips of its own axis. Each strip is a panel, which holds fragment after
    fragment down the whole depth. Methods work on integers and on symbolic expressions alike."""

    strip: int
    atom: int
    """A fragment's extent along the operand's own axis."""
    depth: int
    """A fragment's extent along the depth."""
    interleave: int
    """The depths of one row or column that lie side by side; they may be several fragments'."""

    def __post_init__(self) -> None:
        if (self.atom * self.depth * self.interleave).bit_count() != 1 or self.strip % self.atom:
            raise ValueError(f"{self} needs whole fragments, whose sides are powers of two")

    @property
    def period(self) -> int:
        """The depths after which a panel's pattern repeats."""
        return max(self.depth, self.interleave)

    @property
    def stride(self) -> int:
        """From one row of a fragment, as it lies in memory, to the next."""
        return self.interleave * (self.atom if self.interleave < self.depth else 1)

    def shape(self, extent: Any, depths: Any) -> list[Any]:
        inner = self.strip // self.atom, self.period // self.interleave, self.atom, self.interleave
        return [extent // self.strip, depths // self.period, *inner]

    def indices(self, own: Any, depth: Any) -> list[Any]:
        return [
            own // self.strip,
            depth // self.period,
            own % self.strip // self.atom,
            depth % self.period // self.interleave,
            own % self.atom,
            depth % self.interleave,
        ]

    def offset(self, own: Any, depth: Any, depths: Any = 0) -> Any:
        """In elements. `depths` is a panel's length, which matters only past the first panel."""
        shape, (panel, *within) = self.shape(0, 0), self.indices(own, depth)
        places = (index * prod(shape[n:]) for n, index in enumerate(within, 2))
        return sum(places, panel * self.strip * depths)


def turned_side(rows: int, columns: int) -> int:
    """Of the squares in which a CPU's shuffles transpose such a patch, or 0 if they do not."""
    side = gcd(rows, columns, LONGEST_TURNED)
    return side if side >= 4 else 0
