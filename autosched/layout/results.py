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

    @classmethod
    def of(cls, repeats: tuple[int, int], atom: tuple[int, int], turned: bool) -> "ResultPanel":
        down, across = (
            max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * size <= _SIDE))
            for count, size in zip(repeats, atom, strict=True)
        )
        return cls((down, across), (down * atom[0], across * atom[1]), turned)

    def in_order(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.turned else (row, column)

    def memory(self, size: int) -> TileMemory:
        """Padded, so that the rows that a warp writes together begin in different banks."""
        rows, columns = self.in_order(*self.shape)
        return TileMemory(rows, columns, size, columns, padding=CHUNK_BYTES // size)
