"""The passes that a sort's or a scatter's decisions lead to, for its rule and its lowering."""

from dataclasses import dataclass

from autosched.steps.indexed import Scattering, Sorting
from autosched.tir import dtypes

STREAMED = 16
"""Elements that a streaming thread loads at once."""
CHUNK, _MOST_PARTIALS = 32, 128
"""A sorted row's terms are folded in chunks, and those in chunks again, until so few are left."""


@dataclass(frozen=True)
class RunLengths:
    """Of a row's sorted runs, which lie end to end."""

    span: int
    """The elements of the row that each is the best of."""
    count: int
    each: int
    last: int

    @property
    def total(self) -> int:
        return (self.count - 1) * self.each + self.last


def merge_levels(length: int, kept: int, how: Sorting) -> list[RunLengths]:
    """After the first kernel, and after each pass that merges."""
    stride, levels = how.team * STREAMED, []
    span = -(-length // (how.parts * stride)) * stride if how.parts else how.tile
    while span < length:
        count = -(-length // span)
        rest = length - (count - 1) * span
        levels.append(
            RunLengths(span, count, min(span, kept), rest if kept == length else min(rest, kept))
        )
        span *= how.ways
    return [*levels, RunLengths(span, 1, kept, kept)]


def key_type(dtype: str) -> str:
    """The dtype by whose bits an element is sorted."""
    if dtype.startswith("float8"):
        return "float16" if dtypes.holds("float16", dtype) else "float32"
    return "uint8" if dtype == "bool" else dtype


def item_words(key_bits: int, length: int) -> list[str]:
    """What holds a key and a position. The highest position is left for padding."""
    if key_bits > 32:
        return ["uint64", "uint32"]
    return ["uint32" if key_bits < 32 and length < 2 ** (32 - key_bits) else "uint64"]


def chunk_levels(updates: int) -> int:
    levels = 0
    while updates > _MOST_PARTIALS * CHUNK**levels:
        levels += 1
    return levels


def atomic_threads(how: Scattering) -> int:
    """In a block. Each that has its own totals must clear and send them all."""
    return 1024 if how.private else 128
