"""The passes that a sort's or a scatter's decisions lead to, for its rule and its lowering."""

from dataclasses import dataclass

from tvm import tirx

from autosched.steps.indexed import Scattering, Sorting
from autosched.tir import dtypes, ir, symbolic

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
    """After the first kernel, and after each pass that merges. They serve any shorter row too."""

    def held(elements: int) -> int:
        if kept == length or not symbolic.is_symbolic(elements, kept):
            return elements if kept == length else min(elements, kept)
        return ir.extent_of(tirx.Min(*(ir.cast("int32", each) for each in (elements, kept))))

    stride, levels = how.team * STREAMED, []
    span = -(-length // (how.parts * stride)) * stride if how.parts else how.tile
    while symbolic.sampled(span) < symbolic.sampled(length):
        count = -(-length // span)
        levels.append(RunLengths(span, count, held(span), held(length - (count - 1) * span)))
        span *= how.ways
    symbolic.require(kept <= length <= span, "a row is too short, or needs another pass")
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
    while symbolic.sampled(updates) > _MOST_PARTIALS * CHUNK**levels:
        levels += 1
    return levels


def has_few_updates(updates: int, rows: int, is_filled: bool) -> bool:
    """Whether only the rows that get an update should get threads. Any start is stored first."""
    return symbolic.sampled(updates) * (4 if is_filled else 1) < symbolic.sampled(rows)


def atomic_threads(how: Scattering) -> int:
    """In a block. Each that has its own totals must clear and send them all."""
    return 1024 if how.private else 128
