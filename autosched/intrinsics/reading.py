"""How the fragments of an operand are read from its tile, derived from the layouts."""

from dataclasses import dataclass
from functools import cache

from autosched.errors import ScheduleError
from autosched.intrinsics.records import Described, Intrinsic, MatrixLoad, Opaque, Operand
from autosched.intrinsics.roles import BulkCopy
from autosched.layout import Layout, Run, Spread, TileMemory, bank_conflicts, fewest_conflicts
from autosched.layout.memory import CHUNK_BYTES
from autosched.tir import dtypes

_CACHE_LINE_BYTES = 64
_MOST_BROADCASTS = 8


@dataclass(frozen=True)
class Reading:
    """One way to move a fragment. Coordinates are those of the tile in memory."""

    access: Layout
    """What the lanes touch in one instruction."""
    runs: tuple[Run, ...]
    """Each instruction's displacement, and the values of the fragment that it moves."""
    load: MatrixLoad | None = None
    fragments: int = 1
    """Neighbouring fragments that are moved together."""


@cache
def plan_reading(
    operand: Operand, transposed: bool, repeats: int, vector_bytes: int
) -> Reading | None:
    """The widest instruction that fits `repeats` fragments in a line, if they have a layout."""
    if not isinstance(operand.fragment, Layout):
        return None
    for load in operand.loads:
        wanted = operand.fragment
        while wanted.values < load.delivered.values:
            wanted = wanted.doubled(axis=0)
        fragments = wanted.values // operand.fragment.values
        if repeats % fragments or wanted.values != load.delivered.values:
            continue
        in_memory = wanted.transposed() if transposed else wanted
        access = in_memory.through(load.delivered, load.addressed)
        if access.value_bits == load.addressed.value_bits:
            return Reading(access, (Run((0, 0), tuple(range(wanted.values))),), load, fragments)
    layout = operand.fragment.transposed() if transposed else operand.fragment
    length = layout.run_length(vector_bytes // dtypes.size(operand.dtype))
    along_row = tuple((0, 1 << bit) for bit in range(length.bit_length() - 1))
    return Reading(Layout(layout.lane_bits, along_row), tuple(layout.runs(length)))


@cache
def as_stored(dtype: str, transposed: bool, scope: str) -> Operand:
    """Stands for a tile that fragments are computed from: lanes read chunks of several rows."""
    layout = Layout.of(8, CHUNK_BYTES // dtypes.size(dtype), lambda lane, value: (lane, value))
    return Operand(dtype, layout.transposed() if transposed else layout, scope=scope)


def place_tile(
    operand: Operand,
    reading: Reading | None,
    other: Spread,
    strip: int | None = None,
    bulk: BulkCopy | None = None,
) -> TileMemory:
    """The layout of a tile whose fragments move by `reading`, and whose other side is `other`.

    `strip` is the width of the columns that one group walks down, if it does.
    """
    size = dtypes.size(operand.dtype)
    if dictating := operand.fragment if isinstance(operand.fragment, Described) else bulk:
        memory = dictating.arrange(other.rows, other.columns, size, strip or other.columns)
        if memory is None:
            raise ScheduleError(f"A tile of {other.rows} × {other.columns} cannot be laid out.")
        return memory
    if isinstance(operand.fragment, Opaque):
        padding = operand.fragment.padding // size
        return TileMemory(other.rows, other.columns, size, other.columns, padding)
    assert reading is not None
    if reading.access.lanes > 1:
        accesses = (reading.access, _thread_access(operand, other, reading.access.lanes))
        return fewest_conflicts(other.rows, other.columns, size, accesses, other.stacked > 1)
    if strip is not None:
        return TileMemory(other.rows, other.columns, size, strip)
    # Rows a power of two apart would compete for the same cache sets.
    return TileMemory(other.rows, other.columns, size, other.columns, _CACHE_LINE_BYTES // size)


def place_words(other: Spread, word: str) -> TileMemory:
    """The tile of an input that lanes pick out of words. It is small, and read little."""
    return TileMemory(other.rows, other.columns, dtypes.size(word), other.columns)


def conflicts(
    operand: Operand, reading: Reading | None, other: Spread, memory: TileMemory
) -> tuple[int, int]:
    """Bank conflicts on the fragments' side of a tile, and on its other side."""
    if isinstance(operand.fragment, Described):
        return 1, bank_conflicts(_thread_access(operand, other, 32), memory)
    if reading is None or reading.access.lanes == 1:
        return 1, 1
    return (
        bank_conflicts(reading.access, memory),
        bank_conflicts(_thread_access(operand, other, reading.access.lanes), memory),
    )


@cache
def _thread_access(operand: Operand, spread: Spread, lanes: int) -> Layout:
    return spread.access(lanes, longest=16 // dtypes.size(operand.dtype))


def broadcasts(intrinsic: Intrinsic, vectors: int, available: int) -> int:
    """On a CPU, the fragments of a that fit beside so many of b."""
    if intrinsic.a.dedicated:
        return intrinsic.a.dedicated
    room = available - 1 - intrinsic.spare_registers
    return max(1, min(_MOST_BROADCASTS, room // (vectors + intrinsic.biased) - 1))
