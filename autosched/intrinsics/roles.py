"""What hardware offers for giving some groups the copying and others the multiplying."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from autosched.hardware import Hardware
from autosched.layout import TileMemory
from autosched.tir import ir

if TYPE_CHECKING:
    from autosched.intrinsics.records import Intrinsic


class Window(NamedTuple):
    """A strided array in global memory, and the piece of it that one bulk copy moves."""

    pointer: ir.Expr
    extents: Sequence[int]
    """Innermost first."""
    strides: Sequence[int]
    """In bytes, of all but the innermost dimension."""
    memory: TileMemory
    """The piece is one panel wide."""
    rows: int
    dtype: str = ""
    """Only where the engine adds elements does it matter what they are."""
    rounds: bool = False
    """Whether its elements are to arrive rounded, as the operand that they fill asks."""


_Load = Callable[[ir.Expr, Sequence[ir.Expr], ir.Expr, ir.Expr, int], ir.Stmt]


@dataclass(frozen=True)
class BulkCopy:
    """An engine that moves whole pieces of a tile, with zeros or nothing beyond the array."""

    name: str
    max_dimensions: int
    max_rows: int
    arrange: Callable[[int, int, int, int], TileMemory | None]
    """The layout that it can fill, given rows, columns, element size and the widest panel."""
    describe: Callable[[Window], tuple[ir.Stmt, ir.Expr]]
    """A statement for the host, and the handle that the calls below take first."""
    warm: Callable[[ir.Expr], ir.Stmt]
    expect: Callable[[ir.Expr, int], ir.Stmt]
    """Arrives at a barrier, which must now also see so many bytes land."""
    load: _Load
    """Takes coordinates, the destination, the barrier, and how many blocks get it."""
    store: Callable[[ir.Expr, Sequence[ir.Expr], ir.Expr], ir.Stmt]
    """Takes coordinates and the source."""
    wait_for_stores: Callable[[int], ir.Stmt]
    """Until no more than so many are still reading their source."""
    plain_alignment: int = 0
    """If it can also fill a tile that is just row after row: the bytes that it is aligned to."""
    add: Callable[[ir.Expr, Sequence[ir.Expr], ir.Expr], ir.Stmt] | None = None
    """As `store`, but it adds each float32 atomically, and flushes denormals."""
    load_evict_first: _Load | None = None
    """As `load`, but what it reads is the first to leave the cache."""

    def fills_plain(self, memory: TileMemory) -> bool:
        """Whether the tile is such a one, and a single piece."""
        rows, columns, size = memory.rows, memory.columns, memory.element_bytes
        is_plain = self.plain_alignment and memory == TileMemory(rows, columns, size, columns)
        is_small = is_plain and max(rows, columns) <= self.max_rows
        return bool(is_small) and columns * size % 16 == memory.bytes % self.plain_alignment == 0

    def panel(self, rows: int, columns: int, size: int) -> TileMemory | None:
        """The widest single panel that divides a tile."""
        whole = self.arrange(rows, columns, size, columns)
        return whole and replace(whole, columns=whole.panel)

    def piece_rows(self, rows: int, share: int) -> int:
        """The rows of one copy, when so many blocks share a tile's; 0 if they cannot."""
        pieces = share * -(-rows // share // self.max_rows)
        return 0 if rows % (8 * pieces) else rows // pieces


@dataclass(frozen=True)
class Roles:
    """A barrier is 8 bytes of fast memory, and flips its phase when enough have arrived."""

    init: Callable[[ir.Expr, int], ir.Stmt]
    arrive: Callable[[ir.Expr], ir.Stmt]
    arrive_in_block: Callable[[ir.Expr, ir.Expr], ir.Stmt]
    """At the same barrier in the given block of the cluster."""
    wait: Callable[[ir.Expr, ir.Expr], ir.Stmt]
    """Until the phase of the given parity is over."""
    cluster_barrier: Callable[[], ir.Stmt]
    """Orders accesses to the blocks' fast memory."""
    read_in_block: Callable[[ir.Expr, ir.Expr], ir.Expr]
    """What a load of 4 or 8 bytes from fast memory gives in the given block of the cluster."""
    draw: Callable[[ir.Expr], ir.Expr]
    """Adds one to an int32 in global memory, atomically, and gives its old value."""
    publish: Callable[[], ir.Stmt]
    """Makes ordinary stores to fast memory visible to asynchronous instructions."""
    set_registers: Callable[[int, bool], ir.Stmt]
    """Gives a group's threads so many registers, which is more (True) or fewer than they had."""
    uniform: Callable[[ir.Expr], ir.Expr]
    """Tells the compiler that neighbouring lanes agree on a value."""
    bulk: BulkCopy


def roles_on(hardware: Hardware, intrinsics: Iterable["Intrinsic"]) -> Roles | None:
    """The barriers and clusters that the hardware has, as far as the intrinsics tell."""
    return next((x.roles for x in intrinsics if x.roles and x.requires <= hardware.features), None)
