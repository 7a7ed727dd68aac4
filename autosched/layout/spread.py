"""Sharing a tile out among threads, so that neighbours in memory go to neighbouring lanes."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from autosched.layout.lanes import Layout


@dataclass(frozen=True)
class Spread:
    """In each pass, each thread takes one run of `width` elements of a row."""

    rows: int
    columns: int
    width: int
    threads: int
    stacked: int = 1
    """Neighbouring threads that lie below one another, for a source that runs down the columns."""

    @property
    def across(self) -> int:
        """Threads side by side in a row."""
        common = gcd(self.columns // self.width, self.threads // self.stacked)
        return common & -common

    @property
    def down(self) -> int:
        return self.threads // self.across

    @property
    def passes_across(self) -> int:
        return self.columns // self.width // self.across

    @property
    def passes(self) -> int:
        return -(-self.rows // self.down) * self.passes_across

    def position(self, thread: Any, turn: Any) -> tuple[Any, Any]:
        """The row and the number of the run in it. The last passes may overshoot the rows."""
        stack = thread // self.stacked
        first = turn // self.passes_across * self.down + stack // self.across * self.stacked
        run = turn % self.passes_across * self.across + stack % self.across
        return first + thread % self.stacked, run

    def access(self, lanes: int, longest: int) -> Layout:
        """One instruction of the first `lanes` threads, moving at most `longest` elements each."""
        starts = (self.position(1 << bit, 0) for bit in range(lanes.bit_length() - 1))
        return Layout(
            tuple((row, run * self.width) for row, run in starts),
            tuple((0, 1 << bit) for bit in range(min(self.width, longest).bit_length() - 1)),
        )
