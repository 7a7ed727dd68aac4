"""A memory of their own for an instruction's sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autosched.tir import ir

if TYPE_CHECKING:
    from autosched.intrinsics.records import Fragment

_ALIGNMENT = 16
_LEAST = 32


@dataclass(frozen=True)
class TensorMemory:
    """It has columns, each with a 32-bit word for every lane of a group, and an address is that of
    a column. One thread issues the instructions that use it, and they run in the background."""

    columns: int
    """On a core."""
    allocate: Callable[[ir.Expr, int], ir.Stmt]
    """For one warp. Takes where in fast memory to write the address, and a power of two."""
    free: Callable[[ir.Expr, int], ir.Stmt]
    """For the same warp. Takes the address and the columns."""
    load: Callable[["Fragment", ir.Expr, ir.Expr, int], ir.Stmt]
    """Takes registers, an address, the lane's number in its group, and how many columns."""
    store: Callable[["Fragment", ir.Expr, ir.Expr, int], ir.Stmt]
    """Likewise. It need not be done before `release`."""
    elect: Callable[[], ir.Expr]
    """True in one lane of a warp, always the same."""
    commit: Callable[[ir.Expr, int], ir.Stmt]
    """Once the thread's instructions so far are done, arrives at a barrier in so many blocks."""
    release: Callable[[], ir.Stmt]
    """Comes between a thread's loads or stores and the barrier that tells others of them."""
    acquire: Callable[[], ir.Stmt]
    """Comes between a barrier and a thread's next use of the memory."""
    spare: int = 0
    """Columns that `emit` keeps for itself from step to step, for each tile of rows."""

    @staticmethod
    def aligned(columns: int) -> int:
        """What a region of so many takes."""
        return -(-columns // _ALIGNMENT) * _ALIGNMENT

    @staticmethod
    def allotted(columns: int) -> int:
        """What a block that needs so many gets."""
        return max(_LEAST, 1 << (columns - 1).bit_length())

    def blocks_on_core(self, columns: int) -> int:
        """That need so many each."""
        return self.columns // self.allotted(columns)
