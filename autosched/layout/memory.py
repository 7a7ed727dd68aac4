"""Where each element of a tile lies in fast memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

CHUNK_BYTES = 16


class Swizzle(NamedTuple):
    """XOR `bits` bits of the row, from `row_bit` up, into the number of a 16-byte chunk."""

    bits: int = 0
    row_bit: int = 0
    chunk_bit: int = 0


@dataclass(frozen=True)
class TileMemory:
    """A tile cut into panels of whole columns, each stored row after row."""

    rows: int
    columns: int
    element_bytes: int
    panel: int
    """Columns in a panel."""
    padding: int = 0
    """Unused elements after each row of a panel."""
    swizzle: Swizzle = Swizzle()  # noqa: RUF009
    dealt: tuple[int, int] | None = None
    """(n, m): of every n × m rows, the m that are n apart lie side by side."""

    @property
    def stride(self) -> int:
        return self.panel + self.padding

    @property
    def elements(self) -> int:
        return self.columns // self.panel * self.rows * self.stride

    @property
    def bytes(self) -> int:
        return self.elements * self.element_bytes

    def offset(self, row: Any, column: Any) -> Any:
        """In elements. Works on integers and on symbolic expressions alike."""
        within = column % self.panel
        bits, row_bit, chunk_bit = self.swizzle
        if bits:
            step = CHUNK_BYTES // self.element_bytes << chunk_bit
            within = (within // step ^ row // (1 << row_bit) % (1 << bits)) * step + within % step
        return self.corner(row, column // self.panel * self.panel) + within

    def corner(self, row: Any, column: Any) -> Any:
        """The offset before any swizzle, which is how hardware that swizzles is told a place."""
        if self.dealt:
            n, m = self.dealt
            row = row // (n * m) * (n * m) + row % n * m + row // n % m
        panel = column // self.panel * (self.rows * self.stride)
        return panel + row * self.stride + column % self.panel
