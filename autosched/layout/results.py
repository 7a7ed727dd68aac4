"""The panel of fast memory through which an accumulator's results are regrouped."""

from typing import Any, NamedTuple

from autosched.layout.memory import CHUNK_BYTES, TileMemory

_SIDE = 64


class ResultPanel(NamedTuple):
    """The fragments of an accumulator that pass through fast memory together."""

    fragments: tuple[int, int]
    shape: tuple[int, int]
    turned: bool
    """Whether memory runs along its rows."""
    interleave: int = 1
    """So many lines across that direction make one, element by element."""

    @classmethod
    def of(
        cls, repeats: tuple[int, int], atom: tuple[int, int], turned: bool, interleave: int
    ) -> "ResultPanel":
        down, across = (
            max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * size <= _SIDE))
            for count, size in zip(repeats, atom, strict=True)
        )
        shape = down * atom[0], across * atom[1]
        return cls((down, across), shape, turned, 1 if shape[turned] % interleave else interleave)

    def in_order(self, row: Any, column: Any) -> tuple[Any, Any]:
        """A place as memory has it."""
        line, along = (column, row) if self.turned else (row, column)
        return line // self.interleave, along * self.interleave + line % self.interleave

    def memory(self, size: int) -> TileMemory:
        """Padded, so that the rows that a warp writes together begin in different banks."""
        rows, columns = self.in_order(*self.shape)
        return TileMemory(rows, columns, size, columns, padding=CHUNK_BYTES // size)
