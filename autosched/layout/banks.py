"""Bank conflicts, and the swizzle that avoids them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from autosched.layout.lanes import Coord, Layout
from autosched.layout.memory import CHUNK_BYTES, Swizzle, TileMemory

BANKS = 32
BANK_BYTES = 4
LINE_BYTES = BANKS * BANK_BYTES
SECTOR_BYTES = 32
"""The least that moves between the caches and memory."""
SWIZZLE_PERIOD_BYTES = 8 * LINE_BYTES
"""Hardware swizzles by address, so the tiles that it reads start at multiples of this."""


@cache
def bank_conflicts(access: Layout, memory: TileMemory) -> int:
    """Passes over the banks for each one needed, when every lane touches its values at once.

    1 means no conflict. The lanes are served in groups that ask for one line between them.
    """
    width = access.values * memory.element_bytes
    together = min(access.lanes, LINE_BYTES // max(width, BANK_BYTES))
    # Layouts and swizzles are linear in a lane's bits, so one group stands for them all.
    words = {
        (memory.offset(*start) * memory.element_bytes + byte) // BANK_BYTES
        for start in _starts(access.lane_bits[: together.bit_length() - 1])
        for byte in range(0, width, BANK_BYTES)
    }
    return max(Counter(word % BANKS for word in words).values())


@cache
def _starts(lane_bits: tuple[Coord, ...]) -> list[Coord]:
    layout = Layout(lane_bits, ())
    return [layout(lane) for lane in range(layout.lanes)]


@cache
def fewest_conflicts(
    rows: int, columns: int, element_bytes: int, accesses: tuple[Layout, ...], pads: bool = False
) -> TileMemory:
    """The tile on which the given accesses conflict least, the plainest among equals.

    If it `pads`, that comes before a swizzle, which needs an address for each row of its period.
    """
    panel = min(columns & -columns, LINE_BYTES // element_bytes)
    plain = TileMemory(rows, columns, element_bytes, panel)
    chunks = panel * element_bytes // CHUNK_BYTES
    paddings = (n * CHUNK_BYTES // element_bytes for n in range(3 if pads else 0))
    padded = (replace(plain, panel=columns, padding=padding) for padding in paddings)
    return min(
        (*padded, *(replace(plain, swizzle=swizzle) for swizzle in _swizzles(chunks))),
        key=lambda memory: sum(bank_conflicts(access, memory) for access in accesses),
    )


def _swizzles(chunks: int) -> Iterator[Swizzle]:
    yield Swizzle()
    chunk_bits = chunks.bit_length() - 1
    every = [
        Swizzle(bits, row_bit, chunk_bit)
        for bits in range(1, chunk_bits + 1)
        for chunk_bit in range(chunk_bits - bits + 1)
        for row_bit in range(6 - bits)
    ]
    # Most repeat after eight rows. Lanes that each hold several rows in a run need longer ones.
    yield from sorted(every, key=lambda each: each.bits + each.row_bit > 3)
